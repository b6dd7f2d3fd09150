"""Write the HTML report of an output directory: ``python analysis/report.py [DIR]``."""

from petreid.cli import run_script
from petreid.cli.commands.report import command

if __name__ == "__main__":
    run_script(command)
