import shutil
import threading

import pandas as pd

from petreid.analysis.collect import collect
from petreid.store.output_directory import OutputDirectory
from tests.analysis.fake_sweep import BASE, FakeSweep


def test_collect_merges_directories_into_a_valid_analysis_input(tmp_path, sweep, run_cli):
    sweep.add_dve_grid_study()
    other = FakeSweep(OutputDirectory.create(tmp_path / "other"))
    other.add_audit("corruptions", other.add_trial(BASE, 42), {"dark": 0.1})
    other.add_multiseed_study()
    shutil.copytree(tmp_path / "other", tmp_path / "copy")
    run_cli("collect", "runs", "other", "copy")
    results, epochs, audits = (pd.read_parquet(f"collected/{name}.parquet") for name in ("results", "epochs", "audits"))
    assert len(results) == results["trial"].nunique() == 28
    assert len(epochs) == 26 * 6
    assert epochs["loss.total"].max() == 10
    assert audits[["audit", "condition"]].to_numpy().tolist() == [["corruptions", "original"], ["corruptions", "dark"]]
    assert run_cli("summary", "collected") == run_cli("summary", "runs", "other")
    run_cli("collect", "collected")


def test_collect_writes_in_place_for_one_directory(directory, sweep, run_cli):
    sweep.add_multiseed_study()
    run_cli("collect")
    assert len(pd.read_parquet(directory.path / "epochs.parquet")) == 12 * 6


def test_collect_rejects_an_out_directory_whose_files_it_would_overwrite(tmp_path, directory, run_cli):
    OutputDirectory.create(tmp_path / "other")
    (tmp_path / "results.parquet").write_text("user data")
    assert "is the output directory of a sweep" in run_cli("collect", "runs", "other", "--out", "runs", status=2).err
    assert "contains results.parquet" in run_cli("collect", "runs", "other", "--out", ".", status=2).err
    assert (tmp_path / "results.parquet").read_text() == "user data"


def test_collect_runs_while_a_sweep_writes(directory, sweep):
    writer = threading.Thread(target=sweep.add_dve_grid_study)
    writer.start()
    row_counts = []
    while writer.is_alive():
        row_counts.append(len(collect(directory.path)["results"]))
    row_counts.append(len(collect(directory.path)["results"]))
    assert row_counts == sorted(row_counts)
    assert row_counts[-1] == 22
