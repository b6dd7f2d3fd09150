"""IndivAID's training, section 3.2, and that of its baselines `clip_ft` and `clip_reid`."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from petreid.batches.sampler import Batch, make_shuffled_batches
from petreid.hashing import derive_seed
from petreid.losses.indivaid import compute_contrastive_loss, compute_hard_triplet_loss
from petreid.runtime.device import seed_rng, to_device
from petreid.training.closed_form import ClipZeroShot
from petreid.training.context import TrialContext
from petreid.training.method import StepInputs, TrainableMethod
from petreid.training.prompt_learning import Descriptions


class TwoStageTraining(ClipZeroShot, TrainableMethod):
    """Stage 1 is the frozen epochs, in which only the descriptions learn. `clip_ft` has only stage 2."""

    def __init__(self, context: TrialContext) -> None:
        super().__init__(context)
        with seed_rng(self.settings.seed, "classifiers"):
            self.classifiers = nn.ModuleList(
                _make_classifier(dim, context.class_count) for dim in self.head.projection.shape
            )
        self.descriptions: Descriptions | None = None
        if context.recipe.has_prompts:
            with seed_rng(self.settings.seed, "prompts"):
                self.descriptions = Descriptions(context)

    def make_optimizer(self) -> torch.optim.Optimizer:
        """Create one Adam for both stages, with `lr=1` so that `rate` is the absolute learning rate.

        Each stage updates only the parameters that receive a gradient in it.
        """
        return torch.optim.Adam(self.parameters(), lr=1.0, weight_decay=self.settings.train.weight_decay, fused=True)

    def rate(self, epoch: int) -> float:
        prompt, stage2 = self.settings.prompt, self.settings.stage2
        if (stage_epoch := epoch - self.recipe.frozen_epochs) < 0:
            warmup_factor = min(1, (epoch + 1) / max(1, prompt.warmup_epochs))
            return prompt.lr * warmup_factor * (1 + math.cos(math.pi * epoch / prompt.epochs)) / 2
        warmup_factor = 0.1 + 0.9 * stage_epoch / stage2.warmup_epochs if stage_epoch < stage2.warmup_epochs else 1
        decay_count = (stage_epoch >= stage2.first_decay) + (stage_epoch >= stage2.second_decay)
        return self.settings.train.backbone_lr * warmup_factor * math.pow(0.1, decay_count)

    def sample_batches(self, epoch: int) -> list[Batch]:
        if self.tuned:  # Epochs count within the stage, so that all three methods get the same batches.
            return self.sampler.sample_epoch(epoch - self.recipe.frozen_epochs)
        context, seed = self.context, derive_seed(self.settings.seed, "stage 1", epoch)
        return make_shuffled_batches(context.training_rows, context.training_labels, self.settings.prompt.batch, seed)

    @torch.no_grad()
    def prepare_inputs(self, batch: Batch) -> StepInputs:
        inputs = {"labels": to_device(batch.labels, self.context.device)}
        if self.tuned:
            inputs["images"] = self.context.renderer.render_views(batch.views)
        if self.descriptions is not None:
            inputs |= self.descriptions.prepare_inputs(batch.views, tuned=self.tuned)
        return inputs

    def compute_losses(self, inputs: StepInputs) -> dict[str, Tensor]:
        if self.descriptions is not None and not self.tuned:
            terms = self.descriptions.compute_alignment_losses(inputs)
            return {"total": terms["i2t"] + terms["t2i"]} | terms
        terms = self._compute_stage_two_terms(inputs)
        weighted = [getattr(self.settings.stage2, name) * term for name, term in terms.items()]
        return {"total": torch.stack(weighted).sum()} | terms

    def _compute_stage_two_terms(self, inputs: StepInputs) -> dict[str, Tensor]:
        """Return the terms of Eq. 11 and of Table 3, keyed by the `stage2` setting that weights each."""
        assert self.backbone is not None
        stage2, margin, labels = self.settings.stage2, self.settings.triplet.margin, inputs["labels"]
        penultimate_token, token = self.backbone.forward_class_tokens(inputs["images"])
        projected = token @ self.head.projection
        classify = partial(cross_entropy, target=labels, label_smoothing=stage2.smoothing)
        terms = {"identity": classify(self.classifiers[0](token)) + classify(self.classifiers[1](projected))}
        levels = (penultimate_token, token, projected)
        terms["triplet"] = torch.stack([compute_hard_triplet_loss(level, labels, margin) for level in levels]).sum()
        if self.descriptions is not None:
            text_features = self.descriptions.pool_descriptions(inputs)
            batch_text_features = text_features.index_select(0, labels)
            if stage2.i2tce:
                terms["i2tce"] = classify(projected @ text_features.T)
            if stage2.i2t:
                terms["i2t"] = compute_contrastive_loss(projected, batch_text_features, labels)
            if stage2.t2i:
                terms["t2i"] = compute_contrastive_loss(batch_text_features, projected, labels)
        return terms


def _make_classifier(dim: int, class_count: int) -> nn.Module:
    """Create a BN neck with a frozen bias, and a linear layer initialized near zero."""
    neck, linear = nn.BatchNorm1d(dim), nn.Linear(dim, class_count, bias=False)
    neck.bias.requires_grad_(False)
    nn.init.normal_(linear.weight, std=0.001)
    return nn.Sequential(neck, linear)
