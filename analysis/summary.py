"""Show or export mean ± std tables and comparisons: ``python analysis/summary.py [DIR]``."""

from petreid.cli import run_script
from petreid.cli.commands.summary import command

if __name__ == "__main__":
    run_script(command)
