import csv
import io

import pytest
from markdown_it import MarkdownIt

from petreid.store.output_directory import OutputDirectory
from tests.analysis.fake_sweep import BASE, FakeSweep

MARKUP_NAMES = ["<b>rex</b>", "a_b*c*", "=1+1", "[red]x[/red]", "a|b & 5% #1 $x$ {\\~^}"]


@pytest.fixture
def markup_study(tmp_path, monkeypatch):
    """A study in the default output directory, whose names are markup or formulas in at least one format."""
    monkeypatch.chdir(tmp_path)
    sweep = FakeSweep(OutputDirectory.create(tmp_path / "runs"), "=1+1")
    for name in MARKUP_NAMES:
        sweep.add_trial(BASE | {"method": name}, 42)
    sweep.add_trial(BASE, 42, status="failed", error="\x1b[2Jcleared")
    sweep.record_study("@study")


@pytest.mark.parametrize("command", ["summary", "pareto"])
def test_terminal_output_escapes_markup_and_control_characters(markup_study, run_cli, command):
    text = "".join(run_cli(command))
    assert all(name in text for name in MARKUP_NAMES)
    assert "\x1b" not in text


def test_to_markdown_escapes_markup(markup_study, run_cli):
    tokens = MarkdownIt().enable("table").parse(run_cli("summary", "--format", "markdown").out)
    cells = [tokens[index + 1].children for index, token in enumerate(tokens) if token.type == "td_open"]
    assert {child.type for children in cells for child in children} == {"text"}
    assert set(MARKUP_NAMES) <= {children[0].content for children in cells}


def test_to_latex_escapes_special_characters(markup_study, run_cli, tmp_path):
    run_cli("summary", "--out", "table.tex")
    text = (tmp_path / "table.tex").read_text()
    assert r"\textless{}b\textgreater{}rex" in text
    assert r"a\_b{*}c{*} & 1 &" in text
    assert "\n{[}red{]}x" in text
    assert r"a\textbar{}b \& 5\% \#1 \$x\$ \{\textbackslash{}\textasciitilde{}\textasciicircum{}\}" in text
    assert all(rule in text for rule in (r"\toprule", r"\midrule", r"\bottomrule"))
    assert text.isascii()
    assert "\x1b" not in text


def test_to_csv_escapes_formulas(markup_study, run_cli):
    rows = list(csv.DictReader(io.StringIO(run_cli("summary", "--format", "csv").out)))
    assert {(row["study"], row["data"]) for row in rows} == {("'@study", "'=1+1")}
    assert {row["setting"] for row in rows} == {"dual_stream", *MARKUP_NAMES[:2], "'=1+1", *MARKUP_NAMES[3:]}
