"""`petreid status`: prints the progress of studies, and the disk usage."""

from collections import Counter

from rich.filesize import decimal
from rich.table import Table

from petreid.cli import options
from petreid.console import console, print_message, to_plain_text
from petreid.store.cache import Cache, measure_disk_usage
from petreid.store.locks import is_directory_locked, is_lock_held
from petreid.store.output_directory import OutputDirectory

_STATES = ("done", "running", "unfinished", "pruned", "failed")


def command(out: options.DirectoryArgument = options.DEFAULT_OUT, cache_dir: options.CacheOption = None) -> None:
    """Show each study's progress, and the disk usage."""
    from petreid.analysis.loading import repair_results
    from petreid.analysis.trials import read_trials

    directory, cache = OutputDirectory.open(out), Cache.from_directory(cache_dir)
    trials = {(trial.record.trial, trial.record.data.cohort): trial for trial in read_trials([directory])}
    repair_results(directory)
    is_locked = is_directory_locked(directory.path)
    states = {
        key: "running"
        if is_locked and not trial.done and is_lock_held(directory.get_trial(trial.record.trial).get_lock())
        else trial.status
        for key, trial in trials.items()
    }
    recorded_ids = {trial_id for trial_id, _ in trials}
    table = Table("study", "data", *_STATES, box=None, pad_edge=False)
    for study in directory.read_studies():
        keys = [(trial_id, study.cohort) for trial_id in study.trials if (trial_id, study.cohort) in trials]
        counts = Counter(states[key] for key in keys) + Counter(unfinished=len(set(study.trials) - recorded_ids))
        if counts:
            data_name = trials[keys[0]].record.data.name if keys else ""
            table.add_row(
                to_plain_text(study.name), to_plain_text(data_name), *(str(counts[state]) for state in _STATES)
            )
    console.print(table)
    for key, trial in trials.items():
        record = trial.record
        if states[key] == "failed":
            print_message(f"{record.trial} failed: {record.error}")
        elif trial.damaged_paths:
            print_message(f"{record.trial} is unfinished: {trial.error}.")
        elif states[key] in ("running", "unfinished") and record.epochs:
            max_epochs = record.settings["train.epochs"] + record.settings.get("prompt.epochs", 0)
            progress = f"{len(record.epochs)} of at most {max_epochs} epochs"
            print_message(f"{record.trial} is {states[key]}, with {progress} saved.")
    print_message(f"Output: {decimal(measure_disk_usage(directory.path))} in {out}")
    print_message(f"Cache:  {decimal(measure_disk_usage(cache.directory))} in {cache.root}")
