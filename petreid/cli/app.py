"""The entry points of the `petreid` command and of scripts, and their shared error handling."""

import pkgutil
import signal
import sys
from collections.abc import Callable
from importlib import import_module, metadata
from typing import Annotated

import typer

from petreid.cli import commands
from petreid.console import print_message, print_to_stderr
from petreid.errors import InputError

EXIT_BAD_INPUT = 2


def main() -> None:
    """Run the `petreid` command, with one subcommand per module of `petreid.cli.commands`."""
    app = _create_app(help="Find out which re-identification recipe is best on your animals.", no_args_is_help=True)
    app.callback()(_define_global_options)
    for module in pkgutil.iter_modules(commands.__path__):
        command = import_module(f"{commands.__name__}.{module.name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=module.name)
        else:
            app.command(module.name)(command)
    _run_app(app)


def run_script(command: Callable[..., None], help: str | None = None) -> None:
    """Run a function as a command-line program, with the exit statuses of `petreid`, and then exit.

    Args:
        command: A function whose parameters Typer turns into arguments and options.
        help: The text of ``--help``. By default, the function's docstring.

    Example:
        >>> from petreid.cli.commands.summary import command
        >>> run_script(command)
    """
    app = _create_app()
    app.command(help=help)(command)
    _run_app(app)


def _create_app(help: str | None = None, no_args_is_help: bool = False) -> typer.Typer:
    return typer.Typer(
        help=help,
        no_args_is_help=no_args_is_help,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def _run_app(app: typer.Typer) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Like Ctrl-C, for which Typer exits with status 130.
    try:
        app()
    except (InputError, OSError) as error:
        print_to_stderr(f"Error: {error}")
        sys.exit(EXIT_BAD_INPUT)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_message(f"petreid {metadata.version('petreid')}")
        raise typer.Exit


def _define_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass
