import numpy as np
import pytest

from petreid.analysis.charts import charts
from petreid.analysis.loading import load_studies
from tests.analysis.fake_sweep import ZERO_SHOT, make_dve_settings


def test_charts_plot_the_stored_values(full_studies):
    search, _, grid = full_studies
    figures, rows = charts(grid), {row.label: row for row in grid.rows}
    difference = rows["dve.block=6 weight=0.5"].get_mean("test_map") - grid.base.get_values("test_map")[42]
    assert figures["dve_grid"].data[1].z[1][3] == pytest.approx(100 * difference)
    cmc = next(trace for trace in figures["cmc"].data if trace.name == "zero_shot")
    assert cmc.y[4] == pytest.approx(100 * rows["zero_shot"].get_mean("test_rank5"))
    base = next(trace for trace in figures["front_seed_mean"].data if "base" in (trace.name or ""))
    assert base.error_y.array[0] == pytest.approx(100 * grid.base.get_spread("val_map").std)
    assert (figures["corruptions"].data[0].y, figures["corruptions"].data[0].x) == (("motion_blur", "dark"), (-20, -2))
    assert {shape.x0 for shape in figures["training"].layout.shapes} == {2.5}
    pruned, done, best = charts(search)["search_history"].data
    assert pruned.x == (3, 6, 9, 12)
    assert best.y == tuple(np.maximum.accumulate(done.y))


def test_front_chart_zooms_in_when_a_baseline_compresses_the_trained_points(directory, sweep):
    for weight, score in ((0.1, 0.90), (0.2, 0.91)):
        sweep.add_trial(make_dve_settings(3, weight), 42, metrics={"val_map": score})
    assert "xaxis2" not in charts(*load_studies(directory.path))["front_seed_42"].layout
    sweep.add_trial(ZERO_SHOT, level=0.5)
    zoomed_axis = charts(*load_studies(directory.path))["front_seed_42"].layout.yaxis2
    assert zoomed_axis.range == pytest.approx((89.88, 91.12))
