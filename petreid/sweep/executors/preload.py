"""Imports the modules that `$PETREID_PRELOAD` lists. Ray's prestarted workers import this while Tune starts."""

import gc
import os
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module


def import_modules(names: Iterable[str]) -> None:
    """Import modules that stay loaded, and hide their objects from the garbage collector.

    Collections would take an eighth of the import time, and then 0.3 s after each GPU trial.
    """
    gc.disable()
    try:
        for name in names:
            import_module(name)
    finally:
        gc.freeze()
        gc.enable()


if module_names := os.environ.get("PETREID_PRELOAD", "").split():
    with suppress(Exception):  # The worker's first task imports them again, and reports the error.
        import_modules(module_names)
