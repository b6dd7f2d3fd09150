import shlex
import shutil
import sys
from dataclasses import dataclass

import pytest
from playwright.sync_api import sync_playwright

from petreid.analysis.loading import load_studies
from petreid.analysis.report import format_train_command
from petreid.config.overrides import from_dotted, parse_assignments, to_dotted
from tests import harness
from tests.analysis.fake_sweep import (
    BASE,
    MARKUP_DATA_NAME,
    MARKUP_IDENTITY,
    MARKUP_METHOD,
    ZERO_SHOT,
    make_dve_settings,
)


@dataclass
class RenderedPage:
    errors: list[str]
    """Console errors and warnings, uncaught exceptions, and the URLs of any requests."""
    charts: list[dict]
    text: str
    button_titles: list[str]
    injected_tag_count: int
    image_widths: list[int]


def inspect_page(chromium, path):
    """Open `path` in an offline browser, and wait until its charts are rendered."""
    errors = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(offline=True)
        page.on("console", lambda message: message.type in ("error", "warning") and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: request.url != path.as_uri() and errors.append(request.url))
        page.goto(path.as_uri())
        page.evaluate("window.chartsRendered.then(() => {})")
        rendered_charts = page.eval_on_selector_all(
            ".chart",
            """charts => charts.map(chart => ({
                title: chart.querySelector(".gtitle").textContent,
                text: chart.textContent,
                marks: chart.querySelectorAll(".cartesianlayer :is(.point, .js-line, .hm image)").length,
            }))""",
        )
        return RenderedPage(
            errors=errors,
            charts=rendered_charts,
            text=page.inner_text("body"),
            button_titles=page.eval_on_selector_all(".modebar-btn", "all => all.map(button => button.dataset.title)"),
            injected_tag_count=page.locator("b, i, u").count(),
            image_widths=page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)"),
        )


def test_report_renders_every_figure_offline_and_escapes_names(full_studies, directory, run_cli, chromium):
    run_cli("report")
    page = inspect_page(chromium, directory.path / "report.html")
    assert page.errors == []
    assert all(chart["marks"] and MARKUP_DATA_NAME in chart["text"] for chart in page.charts)
    titles = " | ".join(chart["title"] for chart in page.charts)
    for kind in ("seed mean", "DVE against", "Training", "CMC", "ROC", "Corrupted", "Background", "search", "mattered"):
        assert kind in titles
    assert all("unfreeze" in chart["text"] for chart in page.charts if chart["title"].startswith("Training"))
    assert any(MARKUP_METHOD in chart["text"] for chart in page.charts)
    assert page.text.index("Best on validation is dve.block=3 weight=0.2") < 100
    assert all(text in page.text for text in (MARKUP_DATA_NAME, MARKUP_IDENTITY, MARKUP_METHOD, "reranked", "torch"))
    assert page.injected_tag_count == 0
    assert any("Download" in title for title in page.button_titles)
    assert not any("Share" in title or "Cloud" in title for title in page.button_titles)
    assert page.image_widths == [60] * 72


@pytest.mark.parametrize("objectives", ["map", "map,time,memory"])
def test_pareto_page_renders_offline(directory, sweep, run_cli, chromium, objectives):
    sweep.add_multiseed_study()
    run_cli("pareto", "--objective", objectives)
    page = inspect_page(chromium, directory.path / "pareto.html")
    assert page.errors == []
    assert [chart["marks"] for chart in page.charts] == [6 if objectives == "map" else 12] * 4


def test_report_without_photos_contains_no_image_identity_or_path(full_studies, tmp_path, run_cli):
    run_cli("report", "--no-photos", "--out", "shared.html")
    page = (tmp_path / "shared.html").read_text().partition("<script>")[0]
    assert "Best on validation" in page
    assert not any(text in page for text in ("data:image", "rex", str(tmp_path)))


def test_report_shows_a_placeholder_for_a_missing_photo(full_studies, tmp_path, directory, run_cli):
    shutil.rmtree(tmp_path / "photos")
    run_cli("report", "--study", "dve_grid")
    assert (directory.path / "report.html").read_text().count("photo not found") == 36


@pytest.mark.parametrize(
    "trials",
    [[(BASE, 42, "failed")], [(ZERO_SHOT, None, "done")], [(BASE | {"split.refit": True}, 42, "done")]],
    ids=["failed", "untrained", "refit"],
)
def test_analysis_commands_accept_a_study_with_one_trial(sweep, run_cli, trials):
    for settings, seed, status in trials:
        sweep.add_trial(settings, seed, status=status)
    sweep.record_study("minimal")
    for command in (["report"], ["pareto"], ["summary"], ["summary", "--format", "csv"], ["collect"]):
        run_cli(*command, status=0)


def test_format_train_command_round_trips_the_settings(directory, sweep):
    settings = make_dve_settings(3, 0.1 + 0.2) | {"loss": "my loss; rm.py:Loss", "dve.detach": True}
    sweep.add_trial(settings, 7)
    (study,) = load_studies(directory.path)
    arguments = shlex.split(format_train_command(study, study.rows[0]))
    assert arguments[:6] == ["petreid", "train", "--data", "PHOTOS", "--seeds", "7"]
    assert settings.items() <= to_dotted(from_dotted(parse_assignments(arguments[7::2]))).items()


def test_analysis_imports_neither_torch_nor_ray():
    modules = "petreid.analysis.report, petreid.analysis.collect, petreid.analysis.saving, petreid.rendering.tables"
    script = f"import sys, {modules}; assert not {{'torch', 'ray'}} & set(sys.modules)"
    harness.run_subprocess(sys.executable, "-c", script)
