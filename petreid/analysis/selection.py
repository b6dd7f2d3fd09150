"""Model selection, which uses only validation scores."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from petreid.analysis.aggregation import TIE_DECIMALS, Row
from petreid.analysis.loading import StudyResults, load_studies
from petreid.analysis.population import get_population
from petreid.analysis.trials import Trial
from petreid.console import print_to_stderr
from petreid.errors import InputError
from petreid.formatting import format_count
from petreid.store.integrity import create_damage_error
from petreid.store.trial_directory import RECORD_FILE

MIN_VALIDATION_ANIMALS = 10
"""With fewer over all folds, a ranking of settings can change with which animals were drawn, so it has no winner."""


def best_trial(path: str | Path) -> Trial:
    """Find the trial with the best validation mAP, among the trials of all studies that kept their model.

    Only trials on the same data are comparable, so the candidates are those on the most recently used data.
    Synthetic data is considered only if there is no real data. If there are too few validation animals to choose
    among settings, the result is a trial of the latest study's base, and a message on stderr says so.

    Args:
        path: An output directory.

    Returns:
        The trial. Its `model` attribute is the directory to pass to `petreid.load_model`.

    Raises:
        InputError: If no finished trial has both a validation score and a model, or if a file of the best is damaged.

    Example:
        >>> model = petreid.load_model(best_trial("runs").model)
    """
    # Damage does not change the choice, which would otherwise silently become the second best.
    studies = [
        replace(study, trials=[replace(trial, damaged_paths=()) for trial in study.trials])
        for study in load_studies(path, together=True, curves=False)
    ]
    studies = [study for study in studies if _score_loadable_trials(study.rows)]
    if not studies:
        raise InputError(f"{path} holds no finished trial with a validation score.")
    study = max(reversed(studies), key=lambda study: not study.data.synthetic)
    _raise_on_damaged_record(study)
    rows = [row for row in study.rows if _score_loadable_trials([row])]
    if len(rows) > 1 and (refusal := explain_missing_winner(study)):
        rows = [_select_default_row(study, rows)]
        print_to_stderr(
            f"{refusal} Using {study.get_row_name(rows[0])}, the last that was requested. To use another "
            "trial, pass its id as --trial, or its directory as the model."
        )
    trial = _select_highest_score(_score_loadable_trials(rows))
    if damaged_paths := trial.directory.find_damaged_files(trial.record):
        raise create_damage_error(damaged_paths[0])
    return trial


def explain_missing_winner(study: StudyResults) -> str | None:
    """Return why validation cannot choose among the rows of `study`, or None if it can or there is no choice."""
    population = get_population(study, "val")
    if population is None or len(study.candidates) < 2:
        return None
    return explain_small_validation(population.animals, study.candidates[0].settings.get("split.folds", 1))


def explain_small_validation(animal_count: int, fold_count: int) -> str | None:
    """Return why no winner is named and what to do, or None if `animal_count`, over all folds, is enough."""
    if animal_count >= MIN_VALIDATION_ANIMALS:
        return None
    remedy = "Add animals, or lower split.test"
    if fold_count == 1:
        remedy = "Run again with --set split.folds=5, which validates on all but the test animals, or add animals"
    return (
        f"No winner: {format_count(animal_count, 'validation animal')} cannot tell settings apart, which takes at "
        f"least {MIN_VALIDATION_ANIMALS}. {remedy}."
    )


def rank_rows(rows: Iterable[Row], metric: str = "map") -> list[Row]:
    """Sort the rows that have a validation score by its mean, descending. Ties are broken by mAP, then by position."""
    column = f"val_{metric}"
    scored_rows = [row for row in rows if row.get_values(column) and not row.is_refit]
    return sorted(scored_rows, key=lambda row: (-round(row.get_mean(column), TIE_DECIMALS), -row.get_mean("val_map")))


def select_winner(study: StudyResults, metric: str = "map") -> Row | None:
    """Return the row with the best mean validation score, unless validation is too small. It may be untrained."""
    return None if explain_missing_winner(study) else next(iter(rank_rows(study.rows, metric)), None)


def select_featured_row(study: StudyResults, metric: str = "map") -> Row | None:
    """Return the winner or, without one, the base."""
    rows = rank_rows(study.rows, metric)
    return select_winner(study, metric) or (_select_default_row(study, rows) if rows else None)


def select_best_trial(row: Row) -> Trial:
    return _select_highest_score(_score_trials([row]))


def _raise_on_damaged_record(study: StudyResults) -> None:
    """Raise `InputError` if a trial of `study` has a damaged record, or has lost it, since it may be the best."""
    unloaded_ids = set(study.record.trials) - {trial.record.trial for trial in study.trials}
    for directory in {trial.directory for trial in study.trials}:
        for files in map(directory.get_trial, sorted(unloaded_ids)):
            if ((files.path / RECORD_FILE).exists() or files.model_path.exists()) and files.read_record() is None:
                raise create_damage_error(files.path / RECORD_FILE)


def _select_default_row(study: StudyResults, rows: list[Row]) -> Row:
    """Return the base if it is among `rows`, and otherwise the one that was requested last. No score is read."""
    return max(rows, key=lambda row: (row is study.base, max(map(study.trials.index, row.trials))))


def _score_loadable_trials(rows: Iterable[Row]) -> dict[Trial, float]:
    return {trial: score for trial, score in _score_trials(rank_rows(rows)).items() if trial.record.model_kept}


def _score_trials(rows: Iterable[Row]) -> dict[Trial, float]:
    """Score each trial by its seed's mean validation mAP over the folds, because folds validate on other animals."""
    return {
        trial: score for row in rows for seed, score in row.get_values("val_map").items() for trial in row.runs[seed]
    }


def _select_highest_score(scores: dict[Trial, float]) -> Trial:
    return max(scores, key=lambda trial: (scores[trial], trial.get_value("val_map") or 0))
