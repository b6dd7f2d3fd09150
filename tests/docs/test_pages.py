"""The manual's generated pages are current, and its links resolve."""

import re
import runpy

import pytest

from petreid.config.reference import render_reference
from tests import harness

PAGES = [harness.ROOT / "README.md", *sorted((harness.ROOT / "docs").glob("*.md"))]


def test_settings_page_matches_generated_reference():
    assert (harness.ROOT / "docs" / "settings.md").read_text().strip() == render_reference().strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_anchors(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_results_tables_match_csv_files():
    results = runpy.run_path(str(harness.ROOT / "benchmarks" / "results.py"))
    assert results["render_page"]() == results["PAGE_PATH"].read_text("utf-8")
