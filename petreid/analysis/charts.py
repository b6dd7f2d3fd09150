"""All the figures of a study, by name."""

from collections.abc import Iterable

import pandas as pd
import plotly.graph_objects as go

from petreid.analysis import frames
from petreid.analysis.figures.audits import plot_background_matrix, plot_corruptions
from petreid.analysis.figures.curves import plot_cmc_curves, plot_open_set_curves, plot_roc_curves, plot_training_curves
from petreid.analysis.figures.hyperparameters import plot_dve_heatmap, plot_search_history, plot_search_importance
from petreid.analysis.figures.pareto import plot_front
from petreid.analysis.loading import StudyResults
from petreid.analysis.pareto import DEFAULT_OBJECTIVES, compute_fronts, parse_objectives


def charts(
    study: StudyResults, objectives: Iterable[str] = DEFAULT_OBJECTIVES, split: str = "val", metric: str = "map"
) -> dict[str, go.Figure]:
    """Plot every figure for which a study has data.

    Args:
        study: A study from `load_studies`.
        objectives: The objectives of the Pareto fronts, each as ``NAME``, ``NAME:max`` or ``NAME:min``.
        split: The split of an objective that names none: ``"val"`` or ``"test"``.
        metric: The score that the DVE heat map shows, such as ``"map"`` or ``"rank1"``.

    Returns:
        Plotly figures by name: the fronts, such as ``front_seed_mean`` and ``front_seed_42``, and then any of
        ``dve_grid``, ``training``, ``cmc``, ``roc``, ``open_set``, ``corruptions``, ``background``,
        ``search_history`` and ``search_importance``.

    Raises:
        InputError: If an objective or `split` is invalid.

    Example:
        >>> charts(load_studies("runs")[-1])["front_seed_mean"].show()
    """
    fronts = [front for front in compute_fronts(study, parse_objectives(objectives, split, [study])) if front.points]
    front_figures = {f"front {front.name}".replace(" ", "_"): plot_front(study, front) for front in fronts}
    return front_figures | build_diagnostic_charts(study, frames.audits(study.trials), metric)


def build_diagnostic_charts(study: StudyResults, audits: pd.DataFrame, metric: str) -> dict[str, go.Figure]:
    """Return all figures except the fronts. A figure without data is omitted."""
    figures = {
        "dve_grid": plot_dve_heatmap(study, metric),
        "training": plot_training_curves(study),
        "cmc": plot_cmc_curves(study),
        "roc": plot_roc_curves(study),
        "open_set": plot_open_set_curves(study),
        "corruptions": plot_corruptions(study, audits),
        "background": plot_background_matrix(study, audits),
        "search_history": plot_search_history(study),
        "search_importance": plot_search_importance(study),
    }
    return {name: figure for name, figure in figures.items() if figure is not None}
