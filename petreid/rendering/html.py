"""The Jinja environment of all HTML pages. Every value is escaped, and an undefined variable is an error.

Each page extends `templates/base.html`, whose content security policy blocks the network.
"""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from petreid.errors import InputError
from petreid.store.file_io import write_bytes

_PAGE_SIGNATURES = (
    b"style-src 'unsafe-inline'; img-src data: blob:",
    b"font: 15px/1.45 system-ui, sans-serif; margin: 1.5rem",
)
"""One of these starts every page of petreid: the policy in `base.html`, or the style of version 0.1's sheets."""
_ENVIRONMENT = Environment(
    loader=PackageLoader("petreid.rendering"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters["type_name"] = lambda value: type(value).__name__


def write_html(path: str | Path, template_name: str, /, **variables: object) -> None:
    """Render a template from `templates/` to `path`, unless that is a file that petreid did not write.

    Undecodable bytes in a file name become `?`.
    """
    path = Path(path).expanduser()
    header = path.read_bytes()[:4096] if path.is_file() else b""
    if header and not any(signature in header for signature in _PAGE_SIGNATURES):
        raise InputError(f"{path} exists, and petreid did not write it. Move it, or choose another file name.")
    write_bytes(path, _ENVIRONMENT.get_template(template_name).render(variables).encode(errors="replace"))
