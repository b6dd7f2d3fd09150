"""Find out which re-identification recipe is best on your animals, and use it.

The public names are imported lazily, so ``import petreid`` loads neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from petreid.data.image_io import load_photo
    from petreid.data.source import Source
    from petreid.errors import InputError
    from petreid.evaluation.reranking import rerank
    from petreid.evaluation.retrieval import retrieval_metrics
    from petreid.export.bundle import export_model
    from petreid.matching.gallery import Gallery
    from petreid.matching.indexing import index_photos, undo_index
    from petreid.models.inference import load_model
    from petreid.sweep.search.definition import Search
    from petreid.sweep.search.space import Range
    from petreid.sweep.study import Study, grid

__all__ = [
    "Gallery",
    "InputError",
    "Range",
    "Search",
    "Source",
    "Study",
    "export_model",
    "grid",
    "index_photos",
    "load_model",
    "load_photo",
    "rerank",
    "retrieval_metrics",
    "undo_index",
]

_MODULE_BY_NAME = {
    "Gallery": "matching.gallery",
    "InputError": "errors",
    "Range": "sweep.search.space",
    "Search": "sweep.search.definition",
    "Source": "data.source",
    "Study": "sweep.study",
    "export_model": "export.bundle",
    "grid": "sweep.study",
    "index_photos": "matching.indexing",
    "load_model": "models.inference",
    "load_photo": "data.image_io",
    "rerank": "evaluation.reranking",
    "retrieval_metrics": "evaluation.retrieval",
    "undo_index": "matching.indexing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'petreid' has no attribute {name!r}")
    return getattr(import_module(f"petreid.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
