"""Plug-ins: a custom loss, backbone or method, referenced as ``FILE.py:NAME``."""

import ast
import inspect
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Self, get_type_hints

from pydantic import BaseModel, JsonValue, PydanticUserError, TypeAdapter, ValidationError

from petreid.errors import InputError, format_suggestion
from petreid.hashing import compute_hash


def is_plugin_reference(value: str) -> bool:
    return ".py:" in value


class Plugin(BaseModel, frozen=True):
    """A plug-in's source code at planning time. It is serialized with the trial, so workers do not need the file."""

    file: str
    name: str
    source: str
    options: dict[str, JsonValue] = {}
    """The values of its keyword-only parameters, which are the `own.*` settings."""

    @classmethod
    def from_reference(cls, reference: str, overrides: dict[str, JsonValue]) -> Self:
        """Load ``FILE.py:NAME``, and validate the `overrides` that it accepts against its type annotations."""
        file, _, name = reference.rpartition(":")
        path = Path(file).expanduser()
        plugin = cls(file=path.name, name=name, source=path.read_text(encoding="utf-8-sig"))
        parameters = inspect.signature(plugin.load_object()).parameters.values()
        _reject_local_imports(path, plugin.source)
        options = {
            parameter.name: plugin._validate_option(parameter, overrides)
            for parameter in parameters
            if parameter.kind is parameter.KEYWORD_ONLY
        }
        return plugin.model_copy(update={"options": options})

    @property
    def label(self) -> str:
        """The reference with a hash of the source, so that results of different versions are never averaged."""
        return f"{self.file}:{self.name}@{compute_hash(self.source)[:8]}"

    def load_object(self) -> Any:
        """Execute the source, once per process, and return the object called `name`."""
        namespace = vars(_load_module(self.file, self.source))
        if self.name not in namespace:
            raise InputError(f"{self.file} defines no '{self.name}'.{format_suggestion(self.name, namespace)}")
        return namespace[self.name]

    def __call__(self, *arguments: Any) -> Any:
        return self.load_object()(*arguments, **self.options)

    def _validate_option(self, parameter: inspect.Parameter, overrides: dict[str, JsonValue]) -> JsonValue:
        key, value = f"own.{parameter.name}", overrides.get(parameter.name, parameter.default)
        example = f"`{parameter.name}: float = 0.5`"
        if parameter.annotation is parameter.empty:
            raise InputError(f"{key} has no type annotation in {self.file}. Add one, as in {example}.")
        if value is parameter.empty:
            raise InputError(f"{key} has no value. Set it, or add a default in {self.file}, as in {example}.")
        try:
            annotated = SimpleNamespace(__annotations__={"value": parameter.annotation})  # It may be a string.
            hints = get_type_hints(annotated, vars(_load_module(self.file, self.source)), include_extras=True)
            adapter: TypeAdapter[Any] = TypeAdapter(hints["value"])
            validated: JsonValue = adapter.dump_python(adapter.validate_python(value), mode="json")
        except ValidationError as error:
            raise InputError(f"{key} cannot be {value!r}: {error.errors()[0]['msg']}.") from None
        except (NameError, PydanticUserError):
            raise InputError(
                f"{key} has the unsupported type {inspect.formatannotation(parameter.annotation)}. "
                "Use a type such as float, int, bool or str."
            ) from None
        return validated


@cache
def _load_module(file: str, source: str) -> ModuleType:
    module = ModuleType(f"petreid_plugin_{compute_hash(source)}")
    sys.modules[module.__name__] = module  # The dataclass decorator looks up the module of its class.
    try:
        exec(compile(source, file, "exec"), vars(module))
    except Exception as error:
        raise InputError(f"{file} cannot be loaded: {type(error).__name__}: {error}") from None
    return module


def _reject_local_imports(path: Path, source: str) -> None:
    """Reject imports from the plug-in's directory. They are not hashed, so an edit to one would reuse stale results."""
    for name in _iter_imported_modules(source):
        top_level = (name or ".").split(".")[0]
        if top_level != "petreid" and (
            path.with_name(f"{top_level}.py").exists() or any(path.parent.glob(f"{top_level or '.'}/*.py"))
        ):
            raise InputError(f"{path} imports {name or 'code'} from the same directory. Put your code in one file.")


def _iter_imported_modules(source: str) -> Iterator[str | None]:
    """Yield the name of each module that `source` imports, or ``None`` for ``from . import x``."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
