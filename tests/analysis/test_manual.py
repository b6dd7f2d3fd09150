import re
from pathlib import Path

MANUAL = (Path(__file__).parents[2] / "docs" / "analysis.md").read_text(encoding="utf-8")


def test_notebook_example_runs(sweep):
    sweep.add_dve_grid_study()
    variables = {}
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], variables)
    assert (len(variables["table"]), len(variables["points"]), len(variables["epochs"])) == (18, 30, 120)
    assert len(variables["front"].data) > 3
