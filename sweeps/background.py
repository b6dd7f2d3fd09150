"""How much of a score comes from the background? Train on three crops, then test each with increasing masking.

SAM segments every photo once, which takes about 20 seconds per photo on one CPU core.
"""

from pathlib import Path

from pandas import DataFrame

from petreid import InputError, Study, grid
from petreid.cli import run_script
from petreid.cli.commands import audit
from petreid.cli.studies import runs_trials
from petreid.sweep.options import Options

study = Study("background", points=grid({"crop": ["none", "soft", "silhouette"]}), seeds=[7, 42, 123])


@runs_trials()
def main(options: Options) -> DataFrame:
    if not options.sources and not options.dry_run:
        raise InputError("--data is required: the synthetic set has no real animals for a detector to find.")
    results = study.run(**vars(options))
    if not options.dry_run and (results["status"] == "done").any():
        audit.background(Path(options.out), study=study.name, cache_dir=Path(options.cache) if options.cache else None)
    return results


if __name__ == "__main__":
    run_script(main, help=__doc__)
