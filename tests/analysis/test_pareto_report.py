import subprocess
import sys
from pathlib import Path

from tests.analysis.fake_sweep import FakeSweep, make_dve_settings

PARETO_SCRIPT = Path(__file__).parents[2] / "analysis" / "pareto.py"


def test_pareto_command_reports_a_saturated_score(sweep, run_cli):
    for weight in (0.1, 0.2):
        sweep.add_trial(make_dve_settings(3, weight), 42, level=0.95)
    sweep.record_study("grid")
    assert "val Rank-1 is saturated: 2 of 2" in run_cli("pareto").out


def test_pareto_script_runs_without_arguments_or_slow_imports(directory, sweep):
    FakeSweep(directory, "demo", synthetic=True).add_dve_grid_study()
    sweep.add_dve_grid_study()
    sweep.add_multiseed_study()
    command = [sys.executable, "-X", "importtime", PARETO_SCRIPT]
    process = subprocess.run(command, cwd=directory.path.parent, capture_output=True, text=True, check=True)
    headings = [line.partition(":")[0] for line in process.stdout.splitlines() if line.startswith("==")]
    assert headings == ["== dve_grid on demo (synthetic)", "== dve_grid on dogs", "== multiseed on dogs"]
    assert max(map(len, process.stdout.splitlines()[:-1])) <= 80
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "ray", "pandas", "scipy.stats"}
    assert (directory.path / "pareto.html").exists()
