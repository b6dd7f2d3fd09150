"""The export of figures to SVG and PDF. Plotly renders in a browser, so this drives Chromium, offline."""

import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from petreid.errors import InputError
from petreid.store.file_io import write_bytes

_WIDTH_PIXELS = 1000
_RENDER_SVG_SCRIPT = """async ([json, width]) => {
    const figure = JSON.parse(json);
    const url = await Plotly.toImage(figure, {format: "svg", width, height: figure.layout.height});
    const svg = decodeURIComponent(url.slice(url.indexOf(",") + 1));
    document.body.innerHTML = svg;
    return svg;
}"""


def save_figures(figures: Mapping[str, go.Figure], directory: str | Path) -> list[Path]:
    """Write ``NAME.svg`` and ``NAME.pdf`` for each figure.

    Args:
        figures: Plotly figures by name, as `charts` returns them.
        directory: The directory to write to. It is created if necessary.

    Returns:
        The paths of the files.

    Raises:
        InputError: If Playwright is not installed, or if neither Chromium nor Google Chrome starts.

    Example:
        >>> save_figures(charts(study), "figures")
    """
    # The synchronous API of Playwright cannot run on a thread that has an event loop, as a notebook's has.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(_render_figures, figures, Path(directory).expanduser()).result()


def _render_figures(figures: Mapping[str, go.Figure], directory: Path) -> list[Path]:
    try:
        from playwright.sync_api import Error, sync_playwright
    except ImportError:
        raise InputError("Saving figures needs Playwright: run `pip install playwright`.") from None
    paths = []
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium") or shutil.which("chromium-browser")
        try:
            browser = playwright.chromium.launch(executable_path=chromium, channel=None if chromium else "chrome")
        except Error as error:
            reason = error.message.splitlines()[0]
            raise InputError(f"Saving figures needs chromium on PATH, or Google Chrome. {reason}") from None
        page = browser.new_page(offline=True)
        page.set_content("<style>body { margin: 0 } body > svg { display: block }</style>")
        page.add_script_tag(content=get_plotlyjs())
        for name, figure in figures.items():
            svg = page.evaluate(_RENDER_SVG_SCRIPT, [figure.to_json(), _WIDTH_PIXELS])
            pdf = page.pdf(width=f"{_WIDTH_PIXELS}px", height=f"{figure.layout.height}px", page_ranges="1")
            for suffix, content in (("svg", svg.encode()), ("pdf", pdf)):
                path = directory / f"{name}.{suffix}"
                write_bytes(path, content)
                paths.append(path)
        browser.close()
    return paths
