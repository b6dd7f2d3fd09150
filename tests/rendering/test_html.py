import re
from types import SimpleNamespace

import pytest
from jinja2 import UndefinedError

from petreid.rendering.html import write_html

TITLE = "<b>Rex</b> & co"
SEARCH_RESULT = SimpleNamespace(
    headline=TITLE, threshold=SimpleNamespace(basis=""), animals=0, photos=0, warnings=[], matches=[]
)
VARIABLES_BY_TEMPLATE = {
    "contact_sheet.html": {"title": TITLE, "lines": [], "sections": {}, "thumbnail_size": 256},
    "search_sheet.html": {"result": SEARCH_RESULT, "queries": [], "thumbnail_size": 256},
    "report.html": {"title": TITLE, "sections": [], "plotly_js": ""},
}


def render_page(directory, template_name, **overrides):
    path = directory / "page.html"
    write_html(path, template_name, **VARIABLES_BY_TEMPLATE[template_name] | overrides)
    return path.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("template_name", "omitted_name"),
    [(template_name, name) for template_name, variables in VARIABLES_BY_TEMPLATE.items() for name in variables],
)
def test_write_html_raises_on_an_undefined_variable(tmp_path, template_name, omitted_name):
    variables = {name: value for name, value in VARIABLES_BY_TEMPLATE[template_name].items() if name != omitted_name}
    with pytest.raises(UndefinedError, match=f"'{omitted_name}' is undefined"):
        write_html(tmp_path / "page.html", template_name, **variables)
    assert not (tmp_path / "page.html").exists()


def test_write_html_raises_on_an_undefined_attribute(tmp_path):
    with pytest.raises(UndefinedError, match="no attribute 'headline'"):
        render_page(tmp_path, "search_sheet.html", result=SimpleNamespace())


@pytest.mark.parametrize("template_name", VARIABLES_BY_TEMPLATE)
def test_base_template_escapes_the_title_exactly_once(tmp_path, template_name):
    page = render_page(tmp_path, template_name)
    assert page.startswith("<!doctype html>")
    assert re.findall(r"<(?:title|h1)>(.*?)</", page) == ["&lt;b&gt;Rex&lt;/b&gt; &amp; co"] * 2


@pytest.mark.parametrize(
    ("template_name", "script_source"),
    [("contact_sheet.html", "'none'"), ("search_sheet.html", "'none'"), ("report.html", "'unsafe-inline'")],
)
def test_content_security_policy_blocks_requests_and_unneeded_scripts(tmp_path, template_name, script_source):
    (policy,) = re.findall(r'"Content-Security-Policy"\s+content="(.*?)"', render_page(tmp_path, template_name))
    assert dict(directive.split(" ", 1) for directive in policy.split("; ")) == {
        "default-src": "'none'",
        "style-src": "'unsafe-inline'",
        "img-src": "data: blob:",
        "script-src": script_source,
    }
