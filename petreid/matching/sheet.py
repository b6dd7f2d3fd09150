"""Renders a search result as a self-contained HTML page, with the photos side by side."""

from pathlib import Path

from petreid.cropping.preview import to_thumbnail_url
from petreid.data.image_io import THUMBNAIL_SIZE, load_thumbnail
from petreid.matching.result import GalleryPhoto, SearchResult, Verdict
from petreid.rendering.html import write_html


def write_sheet(result: SearchResult, path: str | Path) -> None:
    """Write a page that shows the query beside each candidate's nearest photos. It needs no network or other file.

    Args:
        result: The result of `Gallery.search`.
        path: The HTML file to write.

    Example:
        >>> write_sheet(petreid.Gallery("gallery").search("lost.jpg"), "sheet.html")
    """
    queries = [(query.name, to_thumbnail_url(query.image)) for query in result.queries if query.used]
    write_html(
        path,
        "search_sheet.html",
        result=result,
        queries=queries,
        load_thumbnail_url=_load_thumbnail_url,
        likely_verdict=Verdict.LIKELY,
        thumbnail_size=THUMBNAIL_SIZE,
    )


def _load_thumbnail_url(photo: GalleryPhoto) -> str | None:
    """Return the photo as a data URL, or None if its file has moved: a gallery stores no pixels."""
    thumbnail = load_thumbnail(photo.path)
    return to_thumbnail_url(thumbnail, photo.box) if thumbnail else None
