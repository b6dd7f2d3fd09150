"""Orchestrates a search: explore at one seed, confirm the finalists at all seeds, and write the winner's settings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pandas as pd
from filelock import FileLock

from petreid.analysis.selection import explain_small_validation
from petreid.config.effective_settings import select_effective_settings
from petreid.config.overrides import drop_replicate_keys
from petreid.config.sections import FlatSettings
from petreid.errors import InputError
from petreid.hashing import compute_hash
from petreid.store.file_io import write_settings
from petreid.sweep import reporting
from petreid.sweep.callbacks import CallbackList
from petreid.sweep.planner import Planner
from petreid.sweep.recorder import StudyRecorder
from petreid.sweep.reporting import ProgressReporter, TrialLabeler
from petreid.sweep.runner import open_runner
from petreid.sweep.search.history import SearchHistory
from petreid.sweep.search.searcher import Family, Point, Searcher, compute_mean_scores, rank_points
from petreid.sweep.search.space import Space, list_boundary_points
from petreid.sweep.search.spec import SearchSpec


def execute_search(spec: SearchSpec) -> pd.DataFrame:
    """Return the search's rows of `results.parquet`, or after a dry run the statuses of its base and baselines."""
    options, (base_settings,) = spec.options, spec.build_settings([{}])
    spaces = [(fixed, spec.build_family_space(fixed)) for fixed in spec.families]
    boundary = spec.build_settings([point for fixed, space in spaces for point in list_boundary_points(space, fixed)])
    baselines = spec.build_baseline_settings()
    database_path = Path(options.out).expanduser() / "search" / f"{spec.name}.db"
    point_count = spec.max_points * len(spec.families)

    with open_runner(options, base_settings.cache.max_gb, point_count) as runner:
        planner, recorder = runner.planner, runner.recorder
        # Planning the boundary points validates every choice and every bound before any work.
        boundary_trials = runner.plan_trials(boundary, future_count=point_count)
        reference_plan = planner.plan_trials([*baselines, *spec.build_settings([{}], all_seeds=True)])
        base_trials = planner.plan_trials([base_settings])
        base = base_trials[0]
        if not base.data.val_count:
            raise InputError("A search needs validation animals, and the split has none. Refit the winner afterwards.")
        val_animal_count = sum(trial.table.query("split == 'val'")["identity"].nunique() for trial in base_trials)
        if refusal := explain_small_validation(val_animal_count, len(base_trials)):
            planner.notes.append(refusal)

        with _lock_database(database_path, dry_run=options.dry_run):
            families = [_open_family(spec, fixed, space, planner, database_path) for fixed, space in spaces]
            searcher = Searcher(spec, families, base, planner, recorder)
            remaining_count = searcher.count_remaining_points()
            future = base_trials * remaining_count
            planner.notes.append(f"Optuna has {remaining_count} points left to choose; finalists follow.")
            runner.preview_plan(spec.name, reference_plan, future)
            if options.dry_run:
                return recorder.build_status_table(reference_plan)

            # Explore.
            labeler = TrialLabeler(reference_plan, [*spec.space, *(key for fixed in spec.families for key in fixed)])
            recorder.register_study(spec.name, [], base)
            if future:
                runner.check_nodes(boundary_trials)
                runner.prepare_trials([*boundary_trials, *future])
                with ProgressReporter([base], labeler, future_count=len(future) - 1) as progress:
                    callbacks = CallbackList([progress, searcher])
                    runner.execute_trials(searcher.iter_trials(callbacks), callbacks)
                searcher.save_elapsed_time()
            if damaged := recorder.find_damaged_trials(searcher.list_scored_trials()):  # No point is sampled twice.
                recorder.register_study(spec.name, damaged, base)
                runner.run_pending_trials(damaged, labeler)
            exploration = recorder.register_study(spec.name, [], base, search=_compute_importances(families))

            # Confirm.
            finalists = searcher.select_finalists()
            # Plan them before they run, because editing a plug-in meanwhile would change their ids.
            candidates = [
                replace(point, trials=planner.plan_trials(spec.build_settings([point.overrides], all_seeds=True)))
                for point in [*finalists, Point(families[0], {}, base_trials)]
            ]
            candidate_settings = spec.build_settings([point.overrides for point in candidates], all_seeds=True)
            plan = planner.plan_trials([*baselines, *candidate_settings])
            confirmation = recorder.register_study(f"{spec.name}_finalists", plan, base)
            reporting.print_finalist_count(len(finalists))
            runner.run_pending_trials(plan, labeler)

            # Report.
            explored_ids = _select_reported_trials(exploration.trials, searcher, recorder)
            results = runner.report_results(confirmation, plan, explored_ids)
            winner_path = None
            if winner := _select_winner(spec, candidates[-1:] if refusal else candidates, recorder):
                winner_path = database_path.with_name(f"{spec.name}_winner.toml")
                _write_winner_settings(spec, winner, winner_path)
            reporting.print_search_files(database_path, winner_path, is_base=bool(refusal))
            return results


@contextmanager
def _lock_database(path: Path, *, dry_run: bool) -> Iterator[None]:
    """Wait until no other command runs this search. A dry run creates no file, so it takes no lock."""
    if dry_run:
        yield
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        yield


def _open_family(spec: SearchSpec, fixed: FlatSettings, space: Space, planner: Planner, database_path: Path) -> Family:
    """Open the history whose name hashes all that the family's scores depend on, so different searches never merge.

    The ids of the boundary trials cover the photos, and the content of any plug-in or weights that the space names.
    """
    trials = planner.plan_trials(spec.build_settings(list_boundary_points(space, fixed)))
    key = compute_hash([trial.job.trial for trial in trials], repr(fixed), repr(space), list(spec.objectives))
    name = " ".join([spec.name, *map(str, fixed.values()), key[:8]])
    history = SearchHistory(database_path, name, space, spec.objectives, spec.seeds[0], dry_run=spec.options.dry_run)
    return Family(fixed, history)


def _compute_importances(families: Sequence[Family]) -> dict[str, dict[str, float]]:
    return {
        " ".join([objective, *map(str, family.fixed.values())]): importances
        for family in families
        for objective, importances in family.history.compute_importances().items()
    }


def _select_reported_trials(trial_ids: Sequence[str], searcher: Searcher, recorder: StudyRecorder) -> list[str]:
    """Return `trial_ids` without the trials that failed, or were left unfinished, in earlier runs."""
    finished_ids = {record.trial for record in recorder.directory.read_records() if record.status in ("done", "pruned")}
    return [trial_id for trial_id in trial_ids if trial_id in finished_ids or trial_id in searcher.ended_records]


def _select_winner(spec: SearchSpec, candidates: Sequence[Point], recorder: StudyRecorder) -> Point | None:
    """Return the candidate with the best validation mean over all seeds, among those that finished at every seed."""
    confirmed = []
    for point in candidates:
        if not recorder.find_pending_trials(point.trials):
            records = [record for trial in point.trials if (record := recorder.read_record(trial))]
            confirmed.append(replace(point, scores=compute_mean_scores(records, spec.objectives)))
    return rank_points(confirmed)[0] if confirmed else None


def _write_winner_settings(spec: SearchSpec, winner: Point, path: Path) -> None:
    (settings,) = spec.build_settings([winner.overrides])
    values = select_effective_settings(settings, winner.trials[0].job.recipe.method)
    plugin_values = {f"own.{name}": value for name, value in settings.own.items()}
    write_settings(path, drop_replicate_keys(values | plugin_values))
