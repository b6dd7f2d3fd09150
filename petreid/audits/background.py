"""The background audit: scores with the background, or the animal, masked in both the queries and the gallery."""

import numpy as np

from petreid.audits.context import AuditContext
from petreid.config.sections import Crop, DetectorSettings
from petreid.cropping.cropper import Cropper
from petreid.evaluation.scoring import Metrics
from petreid.hashing import compute_hash
from petreid.store.audit_results import REFERENCE, AuditName
from petreid.store.cache import Cache

CROP_BY_CONDITION: dict[str, Crop] = {
    REFERENCE: "none",
    "box_mask": "box_mask",
    "silhouette": "silhouette",
    "erased": "erased",
}


class BackgroundAudit:
    """Scores a trial under each mask. All trials use `detector`, whichever detector they were trained with."""

    name: AuditName = "background"

    def __init__(self, detector: DetectorSettings, cache: Cache) -> None:
        self._croppers = {condition: Cropper(crop, detector, cache) for condition, crop in CROP_BY_CONDITION.items()}
        key = compute_hash([cropper.key for cropper in self._croppers.values()])
        self.detail = f"{detector.model} and {detector.segmenter} ({key[:12]})"

    def evaluate_trial(self, context: AuditContext) -> dict[str, Metrics]:
        return {condition: _score_crop(context, cropper) for condition, cropper in self._croppers.items()}


def _score_crop(context: AuditContext, cropper: Cropper) -> Metrics:
    if cropper.key == context.model.recipe.framing:  # The trial was already scored on these images.
        return context.record.metrics
    query, gallery = (
        np.concatenate([context.model.embed(images, crop=False) for images in context.iter_images(rows, cropper)])
        for rows in (context.query_rows, context.gallery_rows)
    )
    return context.score_embeddings(query, gallery)
