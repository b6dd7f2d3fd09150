"""Embeds a table of photos through the shard cache, so that an interrupted run resumes, and writes the result."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched, chain, pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from rich.progress import Progress

from petreid.batches import image_cache
from petreid.config.hardware import count_usable_cpus
from petreid.console import error_console
from petreid.data.schema import EMBEDDING_COLUMNS
from petreid.errors import InputError
from petreid.evaluation.similarity import Floats
from petreid.hashing import compute_hash
from petreid.matching.gallery_store import to_embedding_column
from petreid.models.inference import Model
from petreid.store.file_io import write_atomically
from petreid.store.shards import ShardStore


def embed_rows(model: Model, table: pd.DataFrame) -> Floats:
    """Return the embeddings of the photos in `table`, cropped as in training. Boxes in `table` replace detection."""
    cropper, shape = model.cropper, model.settings.shape
    cropper.prepare_detections(table)
    rows = list(table.itertuples())
    with (
        Progress(console=error_console, transient=True, disable=not error_console.is_terminal) as progress,
        ThreadPoolExecutor(count_usable_cpus()) as pool,
    ):
        task = progress.add_task("Embedding photos", total=len(rows))

        def render_image(index: int) -> Image.Image:
            image = image_cache.resize_image(cropper.render_row(rows[index], max(shape)), shape)
            return Image.fromarray(image.transpose(1, 2, 0))

        def embed_indices(indices: Sequence[int]) -> Floats:
            # `pool.map` submits its batch at once, so the next batch is decoded while this one is encoded.
            submitted = (pool.map(render_image, batch) for batch in batched(indices, model.batch_size))
            batches = []
            for images, _ in pairwise(chain(submitted, [iter(())])):
                batches.append(model.embed(images, crop=False))
                progress.advance(task, len(batches[-1]))
            return np.concatenate(batches)

        stage_key = compute_hash(model.key, model.precision, cropper.key, image_cache.VERSION)
        store = ShardStore(model.cache, "embeddings", stage_key, (model.embedding_dim,), np.float32)
        row_keys = [bytes.fromhex(compute_hash(cropper.get_photo_key(row))) for row in rows]
        store.store_missing(row_keys, embed_indices)
        return store.fetch_rows(row_keys, embed_indices)


def validate_embeddings_path(path: Path) -> None:
    """Require `path` to be new or to contain embeddings, so that a typo cannot overwrite labels or results."""
    with suppress(OSError, ValueError):
        if not path.exists() or pq.read_schema(path).names == EMBEDDING_COLUMNS:
            return
    raise InputError(f"{path} exists and contains something other than embeddings. Pass a new file as --out.")


def write_embeddings(path: Path, table: pd.DataFrame, embeddings: Floats) -> None:
    """Write a Parquet file with one row per photo. The identity of an unlabeled photo is null."""
    labels = table.reindex(columns=EMBEDDING_COLUMNS[:-1]).astype(object)
    columns = [pa.array(labels[name], pa.string(), from_pandas=True) for name in labels]
    with write_atomically(path) as temporary_path:
        pq.write_table(pa.table([*columns, to_embedding_column(embeddings)], EMBEDDING_COLUMNS), temporary_path)
