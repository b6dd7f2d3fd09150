"""`petreid train`: a study of one point, run in this process."""

from dataclasses import replace
from typing import TYPE_CHECKING

from petreid.cli.studies import runs_trials
from petreid.sweep.options import Options
from petreid.sweep.study import Study

if TYPE_CHECKING:
    from pandas import DataFrame


@runs_trials("baselines", "address", "ray")
def command(options: Options) -> "DataFrame":
    """Train one trial for each seed, without Ray."""
    return Study("train").run(**vars(replace(options, baselines=False, ray=False)))
