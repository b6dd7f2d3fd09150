"""`petreid sweep`: runs a grid of settings as a study."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from petreid.cli.studies import runs_trials
from petreid.config.overrides import parse_assignments
from petreid.sweep.options import Options
from petreid.sweep.study import Study, grid

if TYPE_CHECKING:
    from pandas import DataFrame


@runs_trials()
def command(
    options: Options,
    vary: Annotated[
        list[str] | None, Option(metavar="KEY=A,B,C", help="The values of one setting; repeat for a grid.")
    ] = None,
    name: Annotated[str, Option(help="The name of the study in the results.")] = "sweep",
) -> "DataFrame":
    """Run every combination of the given settings on Ray Tune."""
    axes = {
        key: [value.strip() for value in values.strip(",").split(",")]
        for key, values in parse_assignments(vary).items()
    }
    return Study(name, grid(axes)).run(**vars(options))
