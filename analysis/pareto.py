"""Show the Pareto fronts of the studies in an output directory: ``python analysis/pareto.py [DIR]``."""

from petreid.cli import run_script
from petreid.cli.commands.pareto import command

if __name__ == "__main__":
    run_script(command)
