"""An audit's inputs: a finished trial's test photos, their stored embeddings, and its model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd
from PIL import Image

from petreid.analysis.trials import Trial
from petreid.cropping.cropper import Cropper
from petreid.data.file_scan import inspect_files
from petreid.errors import InputError
from petreid.evaluation.scoring import Metrics, score_rankings
from petreid.evaluation.similarity import Floats, iter_similarity_blocks, validate_embeddings
from petreid.store.cache import Cache
from petreid.store.trial_directory import Arrays
from petreid.training.trial_data import load_seen_photos

if TYPE_CHECKING:
    from petreid.models.inference import Model

CHUNK_SIZE = 64


class AuditContext:
    """Loads the embeddings and the model on first use, so an audit that needs no model does not import torch."""

    def __init__(self, trial: Trial, cache: Cache) -> None:
        self.record, self.cache = trial.record, cache
        self._directory = trial.directory.get_trial(trial.record.trial)
        self._directory.verify_files(self.record)
        table = trial.directory.read_split(trial.record)
        self.query_rows, self.gallery_rows = (table[table["split"] == split] for split in ("query", "gallery"))
        if self.record.model_kept and self._directory.has_intact_model(self.record):
            seen_photos = load_seen_photos(self._directory.model_path, self.record, table)
            action = f"audit trial {self.record.trial} on its test photos"
            seen_photos.raise_on_overlap(pd.concat([self.query_rows, self.gallery_rows]), action)

    @cached_property
    def embeddings(self) -> Arrays:
        """The stored embeddings, by split."""
        return self._directory.read_arrays("embeddings", self.record)

    @cached_property
    def model(self) -> Model:
        from petreid.models.inference import load_model

        if not self.record.model_kept:
            raise InputError(
                f"A hyperparameter search deleted the weights of trial {self.record.trial}, or they were replaced "
                "since it was scored on these photos. Audit the search's finalists instead, or run its study again."
            )
        return load_model(self._directory.model_path, cache=self.cache)

    def iter_images(self, rows: pd.DataFrame, cropper: Cropper) -> Iterator[list[Image.Image]]:
        """Yield the images of `rows` at the model's input size, in chunks of `CHUNK_SIZE`."""
        from petreid.batches.image_cache import resize_image

        self._verify_digests(rows)
        shape = self.model.settings.shape
        cropper.prepare_detections(rows)
        with ThreadPoolExecutor() as pool:
            for start in range(0, len(rows), CHUNK_SIZE):
                chunk = rows.iloc[start : start + CHUNK_SIZE].itertuples()
                arrays = pool.map(lambda row: resize_image(cropper.render_row(row, max(shape)), shape), chunk)
                yield [Image.fromarray(array.transpose(1, 2, 0)) for array in arrays]

    def score_embeddings(self, query: Floats, gallery: Floats) -> Metrics:
        return self.score_blocks(iter_similarity_blocks(*validate_embeddings(query, gallery)))

    def score_blocks(self, blocks: Iterable[Floats]) -> Metrics:
        """Return the test metrics, given row blocks of the query-by-gallery similarity matrix."""
        return score_rankings(blocks, self.query_rows, self.gallery_rows).add_prefix("test").metrics

    def _verify_digests(self, rows: pd.DataFrame) -> None:
        current_digests = inspect_files(rows["path"].unique().tolist(), self.cache)["digest"]
        if changed_paths := rows["path"][rows["digest"] != rows["path"].map(current_digests)].tolist():
            raise InputError(
                f"{len(changed_paths):,} of the test photos of trial {self.record.trial} have changed or moved, such "
                f"as {changed_paths[0]}. Run its study again on the current photos, and then repeat the audit."
            )
