"""The command-line interface. Commands import heavy libraries lazily, so that ``--help`` is fast."""

from petreid.cli.app import main, run_script
from petreid.cli.studies import run_search, run_study

__all__ = ["main", "run_script", "run_search", "run_study"]
