"""Merge output directories into Parquet: ``python analysis/collect.py [DIR]``."""

from petreid.cli import run_script
from petreid.cli.commands.collect import command

if __name__ == "__main__":
    run_script(command)
