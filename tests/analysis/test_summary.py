import io
import re

import numpy as np
import pandas as pd
import pytest
from rich.console import Console

from petreid.analysis import frames
from petreid.analysis.loading import load_studies
from petreid.analysis.summary import build_summary_tables, render_summary
from tests.analysis.fake_sweep import BASE, SEEDS, FakeSweep, make_dve_settings


def load_summary_table(directory):
    """Return the cells of the main table by row name, and its notes as one string."""
    (study,) = load_studies(directory.path)
    table = build_summary_tables(study)[0]
    return {row[0]: row[1:] for row in table.cells}, " ".join(table.notes)


def test_summary_shows_the_mean_and_sample_std_and_no_std_for_one_seed(directory, sweep):
    scores = [sweep.add_trial(BASE, seed).metrics["test_map"] for seed in SEEDS]
    single_score = sweep.add_trial(make_dve_settings(3, 0.2), 42).metrics["test_map"]
    sweep.record_study("grid")
    cells, _ = load_summary_table(directory)
    assert cells["dve.weight=0 (base)"][::3] == [
        "3",
        f"{100 * np.mean(scores):.1f} ± {100 * np.std(scores, ddof=1):.1f}",
    ]
    assert cells["dve.weight=0.2"][::3] == ["1", f"{100 * single_score:.1f}"]


def test_summary_notes_list_what_the_means_exclude(directory, sweep):
    finished = sweep.add_trial(BASE, 1, before_unfreeze=True)
    directory.get_trial(finished.trial).write_record(
        finished.model_copy(update={"data": finished.data.model_copy(update={"skipped": 3})})
    )
    sweep.add_trial(BASE, 2, level=0.1, status="failed", error="Traceback\nRuntimeError: out of memory")
    sweep.add_trial(BASE, 3, level=0.1, status="unfinished")
    sweep.add_trial(BASE, 5, level=0.1, status="unfinished")
    sweep.add_trial(BASE, 4, level=0.1, status="pruned")
    sweep.pending_trial_ids.append("never-started")
    sweep.record_study("grid")
    cells, notes = load_summary_table(directory)
    assert cells["dual_stream (base)*"][:2] == ["1/5", f"{100 * finished.metrics['val_map']:.1f}"]
    for text in (
        "seed 2 (RuntimeError: out of memory)",
        "Unfinished: dual_stream, seeds 3 and 5",
        "Pruned",
        "1 planned",
    ):
        assert text in notes
    assert "before the unfreeze" in notes
    assert "3 files" in notes


def test_summary_row_order_is_independent_of_trial_order(directory, sweep):
    for settings in (make_dve_settings(10, 0.2), make_dve_settings(3, 1.0), BASE, make_dve_settings(3, 0.2)):
        sweep.add_trial(settings, 42)
    sweep.add_baselines()
    sweep.record_study("grid")
    grid = ["dve.block=3 weight=0.2", "dve.block=3 weight=1", "dve.block=10 weight=0.2"]
    assert list(load_summary_table(directory)[0]) == ["zero_shot", "whitened", "dve.weight=0 (base)", *grid]


def test_summary_counts_a_seed_only_when_all_its_folds_are_done(directory, sweep):
    settings = BASE | {"split.folds": 2}
    scores = [
        sweep.add_trial(settings | {"split.fold": fold}, 7, level=0.5 + fold / 5).metrics["val_map"] for fold in (0, 1)
    ]
    sweep.add_trial(settings | {"split.fold": 0}, 42)
    sweep.record_study("folds", settings)
    cells, _ = load_summary_table(directory)
    assert cells["dual_stream (base)"][:2] == ["1/2", f"{100 * np.mean(scores):.1f}"]


def test_summary_has_a_table_per_pooled_source(directory, sweep):
    sweep.add_trial(BASE, 42, metrics={"test_map/cats": 0.25, "test_map/dogs": 0.75, "test_animals/cats": 9})
    sweep.record_study("pooled")
    (study,) = load_studies(directory.path)
    assert [(table.title, table.cells[0][2]) for table in build_summary_tables(study)[1:]] == [
        ("pooled on dogs: cats alone", "25.0"),
        ("pooled on dogs: dogs alone", "75.0"),
    ]
    assert frames.summary(study)["test_map/cats_mean"].item() == 0.25


def test_render_summary_fits_80_columns_and_labels_synthetic_data(directory):
    study = FakeSweep(directory, "demo", synthetic=True).add_multiseed_study()
    console = Console(width=80, file=io.StringIO())
    console.print(render_summary(directory, study))
    text = console.file.getvalue()
    assert "multiseed on demo (synthetic)" in text
    assert re.search(r"^dual_stream dve.weight=0.2 +3( +[\d.]+ ± [\d.]+){4}$", text, re.MULTILINE)


def test_summary_csv_has_numeric_columns(sweep, run_cli, tmp_path):
    sweep.add_multiseed_study()
    run_cli("summary", "--out", "table.csv", "--columns", "val_map,time")
    resnet = pd.read_csv(tmp_path / "table.csv").set_index("setting").loc["resnet"]
    assert resnet["vs_base_difference"] == pytest.approx(-0.2, abs=0.02)
    assert (resnet["n"], resnet["own_seconds_mean"], resnet["vs_base_verdict"]) == (3, 9, "worse")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["summary", "nowhere"], "holds no petreid results"),
        (["summary", "--out", "table.docx"], "should end in .md"),
        (["summary", "--metric", "auc"], "--metric must be one of map, rank1, rank5, rank10, got 'auc'"),
        (["summary", "--columns", "test_mpa"], "Did you mean 'test_map'"),
        (["report", "--metric", "auc"], "--metric must be one of map, rank1, rank5, rank10, got 'auc'"),
        (["pareto", "--objective", "rnak1"], "Did you mean 'rank1'"),
        (["pareto", "--objective", "map:up"], "--objective 'map:up' must be max or min"),
        (["pareto", "--objective", "map:min,map"], "--objective 'map' cannot be both maximized and minimized"),
        (["pareto", "--split", "train"], "--split must be val or test, got 'train'"),
    ],
)
def test_analysis_commands_report_invalid_input_in_one_line(sweep, run_cli, arguments, message):
    sweep.add_trial(BASE, 42)
    text = "".join(run_cli(*arguments, status=2))
    assert message in text
    assert text.count("\n") == 1


def test_every_table_has_the_animal_count_and_the_chance_level(sweep, run_cli):
    sweep.add_multiseed_study()
    tables = run_cli("summary", "--format", "markdown").out.split("**multiseed")[1:]
    assert len(tables) == 4
    assert all("Test: 40 animals; chance is 10.0 mAP and 2.5 Rank-1." in table for table in tables)
    frame = pd.read_csv(io.StringIO(run_cli("summary", "--format", "csv").out))
    assert frame[["val_animals", "test_chance_map"]].drop_duplicates().to_numpy().tolist() == [[40, 0.1]]
