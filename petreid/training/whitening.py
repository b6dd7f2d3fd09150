"""Fits whitenings on the training animals, and selects `whitening.emphasis=auto` by cross-validation."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from petreid.batches.transforms import MIRRORED, View
from petreid.evaluation.scoring import score_validation
from petreid.models.whitening import Scatter, Whitening
from petreid.training.context import TrialContext

EMPHASIS_CANDIDATES = (0.0, 0.5, 1.0, 1.5)
FOLD_COUNT = 4
MAX_HELD_OUT_PHOTOS = 2000
"""Cross-validation stops after the fold in which this many held-out photos have been scored."""


def fit_whitenings(
    whitenings: Sequence[Whitening], extract_streams: Callable[[list[View]], list[Tensor]], context: TrialContext
) -> None:
    """Fit `whitenings` in place on the training photos.

    `extract_streams` maps views to the input features of each whitening.
    """
    settings = context.recipe.settings
    view_numbers = [*range(settings.whitening.views), *[MIRRORED] * settings.embed.mirror]
    streams = extract_streams([View(row, number) for number in view_numbers for row in context.training_rows])
    labels = torch.from_numpy(context.training_labels).repeat(len(view_numbers))
    emphasis = settings.whitening.emphasis
    if emphasis == "auto":
        emphasis = select_emphasis(streams, labels, context)
    for whitening, stream in zip(whitenings, streams, strict=True):
        whitening.fit_scatter(Scatter(stream, labels, settings.whitening), emphasis)


def select_emphasis(streams: list[Tensor], labels: Tensor, context: TrialContext) -> float:
    """Return the candidate with the best mAP on held-out folds of the training animals.

    Emphasis helps only if the training animals span the directions in which unseen ones differ. The validation
    animals are not used, so their scores stay unbiased and a refit needs none.
    """
    if context.class_count < 2 * FOLD_COUNT:
        return EMPHASIS_CANDIDATES[0]
    photos, settings = context.table.iloc[context.training_rows], context.recipe.settings.whitening
    map_sums, scored_count = np.zeros(len(EMPHASIS_CANDIDATES)), 0
    for fold in range(FOLD_COUNT):
        is_fitted = labels % FOLD_COUNT != fold
        # These index the unaugmented views, which come first in each stream.
        held_out = np.flatnonzero(context.training_labels % FOLD_COUNT == fold)[:MAX_HELD_OUT_PHOTOS].tolist()
        scatters = [Scatter(stream[is_fitted], labels[is_fitted], settings) for stream in streams]
        for index, emphasis in enumerate(EMPHASIS_CANDIDATES):
            whitened = [
                normalize(scatter.transform_features(normalize(stream[held_out]) - scatter.mean, emphasis))
                for scatter, stream in zip(scatters, streams, strict=True)
            ]
            scores = score_validation(torch.cat(whitened, 1).numpy(), photos.iloc[held_out])
            map_sums[index] += scores.metrics["val_map"] or 0
        scored_count += len(held_out)
        if scored_count >= MAX_HELD_OUT_PHOTOS:
            break
    return EMPHASIS_CANDIDATES[int(map_sums.argmax())]
