"""The dual-stream paper's training, sections 3.3 to 3.6, for `dual_stream`, `vit` and `resnet`."""

import math
from pkgutil import resolve_name

import torch
from torch import Tensor, nn

from petreid.batches.sampler import Batch
from petreid.config.registry import LOSSES
from petreid.hashing import derive_seed
from petreid.losses.dve import DveLoss, warp_images
from petreid.runtime.device import seed_rng, to_device
from petreid.training.context import TrialContext
from petreid.training.method import StepInputs, TrainableMethod
from petreid.training.prompt_learning import Guidance


class FineTuning(TrainableMethod):
    """Train the head on cached features, then the backbone as well. A custom method subclasses this.

    A subclass may override `losses` (or its halves, `prepare_inputs` and `compute_losses`), `make_optimizer` and
    `rate`, and set `Head` and `like`. Its keyword-only constructor arguments become the settings `own.NAME`.

    Args:
        context: The trial's recipe, photos and caches. Pass it on to `super().__init__`.

    Example:
        >>> class Penalized(FineTuning):
        ...     def losses(self, batch):
        ...         losses = super().losses(batch)
        ...         penalty = sum(parameter.square().sum() for parameter in self.head.parameters())
        ...         return losses | {"total": losses["total"] + 1e-4 * penalty}
    """

    like = "vit"
    """For a subclass: the method whose settings and encoders it uses."""

    def __init__(self, context: TrialContext) -> None:
        super().__init__(context)
        recipe, settings = context.recipe, self.settings
        with seed_rng(settings.seed, "loss"):
            self.criterion = self._make_criterion()
        self.dve: DveLoss | None = None
        if settings.dve.weight:
            with seed_rng(settings.seed, "dve"):
                self.dve = DveLoss(recipe.encoders["backbone"].blocks[settings.dve.block][0], settings.dve)
        self.guidance: Guidance | None = None
        if recipe.has_prompts:
            with seed_rng(settings.seed, "prompts"):
                self.guidance = Guidance(context, self.embedding_dim)

    def make_optimizer(self) -> torch.optim.Optimizer:
        """Create AdamW with one parameter group each for the heads, the backbone and the prompts.

        Returns:
            The optimizer. In each epoch, the trainer multiplies each group's initial `lr` by `rate`.

        Example:
            >>> class WithAdam(FineTuning):
            ...     def make_optimizer(self):
            ...         return torch.optim.Adam(self.parameters(), lr=self.settings.train.backbone_lr)
        """
        train = self.settings.train
        heads = [value for name, value in self.named_parameters() if not name.startswith(("backbone.", "guidance."))]
        groups: list[dict[str, object]] = [{"params": heads, "lr": train.lr}]
        if self.backbone is not None:
            groups.append({"params": list(self.backbone.parameters()), "lr": train.backbone_lr})
        if self.guidance is not None:
            groups.append({"params": list(self.guidance.parameters()), "lr": self.settings.prompt.lr})
        return torch.optim.AdamW(groups, weight_decay=train.weight_decay, fused=True)

    def rate(self, epoch: int) -> float:
        """Compute the learning rate schedule: a linear warm-up, then cosine decay.

        Args:
            epoch: The index of the epoch, from 0.

        Returns:
            The factor on each parameter group's initial learning rate.

        Example:
            >>> class StepDecay(FineTuning):
            ...     def rate(self, epoch):
            ...         return 0.1 ** (epoch // 30)
        """
        warmup, epochs = self.settings.train.warmup_epochs, self.settings.train.epochs
        if epoch < warmup:
            return 0.2 + 0.8 * epoch / (warmup - 1) if warmup > 1 else 1.0
        return (1 + math.cos(math.pi * (epoch - warmup) / (epochs - warmup))) / 2

    @torch.no_grad()
    def prepare_inputs(self, batch: Batch) -> StepInputs:
        """Fetch a batch's cached features, render its images and run any frozen encoder, without gradients.

        Args:
            batch: The views, labels and seed of one training step.

        Returns:
            The tensors for `compute_losses`: `labels`, each frozen encoder's readout under the encoder's name, the
            inputs of DVE and of the prompts if enabled, and `images` (RGB in [0, 1]) once `self.tuned` is true.

        Example:
            >>> class Darkened(FineTuning):
            ...     def prepare_inputs(self, batch):
            ...         inputs = super().prepare_inputs(batch)
            ...         return inputs | {"images": 0.8 * inputs["images"]} if self.tuned else inputs
        """
        context, dve = self.context, self.settings.dve
        inputs = context.fetch_features(batch.views, self.frozen_encoders)
        inputs["labels"] = to_device(batch.labels, context.device)
        if self.tuned or self.dve:
            images = context.renderer.render_views(batch.views)
        if self.tuned:
            inputs["images"] = images
        if self.dve:
            warped_images, inputs["warp_matrices"] = warp_images(images, dve, derive_seed(batch.seed, "warp"))
            if self.tuned:
                inputs["warped_images"] = warped_images
            else:
                encoder = context.feature_caches["backbone"].encoder
                inputs["block"] = encoder.forward_block(images, dve.block)
                inputs["warped_block"] = encoder.forward_block(warped_images, dve.block)
        if self.guidance:
            inputs |= self.guidance.descriptions.prepare_inputs(batch.views, tuned=self.tuned)
        return inputs

    def compute_losses(self, inputs: StepInputs) -> dict[str, Tensor]:
        """Run the unfrozen backbone, the head and the losses, using only tensor operations.

        Args:
            inputs: The result of `prepare_inputs`.

        Returns:
            The scalar loss to minimize as `total`. With DVE or prompts, also its unweighted terms.

        Example:
            >>> class Penalized(FineTuning):
            ...     def compute_losses(self, inputs):
            ...         losses = super().compute_losses(inputs)
            ...         penalty = sum(parameter.square().sum() for parameter in self.head.parameters())
            ...         return losses | {"total": losses["total"] + 1e-4 * penalty, "penalty": penalty}
        """
        readouts, labels = {name: inputs[name] for name in self.frozen_encoders}, inputs["labels"]
        blocks: list[Tensor] = []
        if self.backbone is not None and self.tuned:
            block_indices = [self.settings.dve.block] if self.dve is not None else []
            readouts["backbone"], blocks = self.backbone.forward_with_blocks(inputs["images"], block_indices)
        embeddings = self.head(readouts)
        identity = total = self.criterion(embeddings, labels)
        terms = {}
        if self.dve is not None:
            terms["dve"] = self.dve(*self._compute_dve_blocks(inputs, blocks), inputs["warp_matrices"])
            total = total + (1 if self.is_in_prefix else self.settings.dve.weight) * terms["dve"]
        if self.guidance is not None and self.tuned:
            terms["i2tce"] = self.guidance(embeddings, inputs)
            total = total + self.settings.prompt.weight * terms["i2tce"]
        elif self.guidance is not None:
            terms |= self.guidance.descriptions.compute_alignment_losses(inputs)
            total = total + terms["i2t"] + terms["t2i"]
        return {"total": total, "identity": identity, **terms} if terms else {"total": total}

    def end_prefix(self, optimizer: torch.optim.Optimizer) -> None:
        """Apply `dve.weight`, which was 1 in the shared epochs.

        There, DVE's gradient reaches only its descriptor head, and Adam's update is invariant to that gradient's scale,
        apart from its epsilon. So the weight affects only Adam's moments.
        """
        super().end_prefix(optimizer)
        for parameter in self.dve.parameters() if self.dve else ():
            optimizer.state[parameter]["exp_avg"] *= self.settings.dve.weight
            optimizer.state[parameter]["exp_avg_sq"] *= self.settings.dve.weight**2

    def weigh_prefix_losses(self, losses: dict[str, float]) -> dict[str, float]:
        if self.dve is None:
            return losses
        unweighted = sum(value for name, value in losses.items() if name not in ("total", "dve"))
        return losses | {"total": unweighted + self.settings.dve.weight * losses["dve"]}

    def _compute_dve_blocks(self, inputs: StepInputs, blocks: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the DVE block's output for the original and warped images. Once unfrozen, `blocks` has the first."""
        if self.backbone is None or not self.tuned:
            return inputs["block"], inputs["warped_block"]
        dve = self.settings.dve
        with torch.set_grad_enabled(not dve.detach):
            warped_block = self.backbone.forward_block(inputs["warped_images"], dve.block)
        return blocks[0].detach() if dve.detach else blocks[0], warped_block

    def _make_criterion(self) -> nn.Module:
        shape, name = (self.context.class_count, self.settings.neck.dim), self.settings.loss
        plugin = self.recipe.code.get("loss")
        criterion: nn.Module = (
            plugin(*shape) if plugin else resolve_name(LOSSES[name].loss)(*shape, **dict(getattr(self.settings, name)))
        )
        return criterion
