import asyncio
from xml.etree import ElementTree

from petreid.analysis.charts import charts
from petreid.analysis.saving import save_figures
from tests.analysis.fake_sweep import MARKUP_DATA_NAME, ZERO_SHOT, FakeSweep


def test_save_figures_writes_svg_and_pdf_inside_an_event_loop(full_studies, tmp_path, chromium):
    async def save_from_coroutine():
        return save_figures({"grid": charts(full_studies[-1])["dve_grid"]}, tmp_path / "figures")

    svg, pdf = asyncio.run(save_from_coroutine())
    assert MARKUP_DATA_NAME in "".join(ElementTree.parse(svg).getroot().itertext())
    assert pdf.read_bytes().startswith(b"%PDF")


def test_report_command_sanitizes_figure_file_names(directory, tmp_path, run_cli, chromium):
    sweep = FakeSweep(directory, "../My dogs")
    sweep.add_trial(ZERO_SHOT)
    sweep.record_study("plain")
    run_cli("report", "--figures", "figures")
    names = {path.name for path in (tmp_path / "figures").iterdir()}
    assert names == {
        f"plain-my-dogs-{kind}.{suffix}" for kind in ("front_no_training", "cmc", "roc") for suffix in ("svg", "pdf")
    }
