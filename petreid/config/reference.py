"""The generator of the settings reference: ``python -m petreid.config.reference > docs/settings.md``."""

from collections.abc import Iterator
from typing import get_args

from pydantic.fields import FieldInfo

from petreid.config.overrides import DEFAULTS
from petreid.config.presets import PRESETS
from petreid.config.sections import Section
from petreid.config.settings import Settings

_HEADER = """# Settings

Change one with `--set KEY=VALUE`, sweep it with `--vary KEY=A,B`, or pass a TOML file of them with `--settings FILE`.
The defaults are the `paper` preset. `python -m petreid.config.reference > docs/settings.md` generates this page.
"""


def render_reference() -> str:
    """Return the page as Markdown."""
    return "\n".join([_HEADER, *_render_section(Settings, ""), *_render_presets()])


def _render_section(section: type[Section], prefix: str) -> Iterator[str]:
    yield f"## {prefix.rstrip('.') or 'Model'}\n\n{section.__doc__}\n\n| Setting | Default | Meaning |\n|---|---|---|"
    subsections = {}
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            subsections[name] = type(field.default)
        else:
            yield _render_setting(prefix + name, field)
    yield ""
    for name, subsection in subsections.items():
        yield from _render_section(subsection, f"{name}.")


def _render_setting(key: str, field: FieldInfo) -> str:
    default = _format_code(DEFAULTS[key]) if key in DEFAULTS else ""
    description = " ".join(str(field.description).split())
    choices = get_args(field.annotation)
    if {type(choice) for choice in choices} == {str}:
        description += f" One of {', '.join(map(_format_code, choices))}."
    return f"| `{key}` | {default} | {description} |"


def _render_presets() -> Iterator[str]:
    yield "## Presets\n\n| Preset | Methods | Changes from the defaults |\n|---|---|---|"
    for name, preset in PRESETS.items():
        for methods, overrides in ({(): preset.settings} | preset.by_method).items():
            if not overrides:
                continue
            if name != "paper" and overrides == PRESETS["paper"].by_method.get(methods):
                text = "as in `paper`"
            else:
                text = ", ".join(f"`{key}={value}`" for key, value in overrides.items())
            yield f"| `{name}` | {', '.join(map(_format_code, methods)) or 'all'} | {text} |"


def _format_code(value: object) -> str:
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


if __name__ == "__main__":
    print(render_reference())
