"""One module per command, named after it. Its `command` is a function, or a `typer.Typer` with subcommands."""
