"""The base classes of all methods, and the interface between a trainable method and the trainer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from petreid.batches.sampler import Batch, PKSampler
from petreid.batches.transforms import MIRRORED, PLAIN, View
from petreid.models.backbones import create_trainable_backbone
from petreid.models.embedder import Embedder
from petreid.models.encoder import Encoder
from petreid.models.serialization import validate_state_dict
from petreid.training.compilation import plan_compilation
from petreid.training.context import TrialContext
from petreid.training.feature_cache import encode_views
from petreid.training.whitening import fit_whitenings

type StepInputs = dict[str, Tensor]
"""The tensors of one training step, on the trial's device. Their names and shapes change only at the unfreeze."""

_CHUNK_SIZE = 1024


class Method(Embedder):
    """A head on pretrained encoders. Without a subclass, it is `zero_shot`."""

    def __init__(self, context: TrialContext) -> None:
        super().__init__(context.recipe)
        self.context, self.settings = context, context.recipe.settings
        self.backbone: Encoder | None = None
        """The trainable copy of the backbone, if the method fine-tunes one."""
        self.tuned = False
        """Whether that copy is in use. Until then, the backbone's readouts come from the feature cache."""

    @property
    def frozen_encoders(self) -> list[str]:
        return [name for name in self.recipe.encoders if not (self.tuned and name == "backbone")]

    def fit_closed_form(self) -> None:
        """Set the parameters that have a closed form. It is called before the first epoch."""

    def fit_postprocessing(self) -> None:
        """Fit the whitening of `embed.whiten`. It is called once the head is final."""
        if self.whitening is not None:
            fit_whitenings(
                [self.whitening],
                lambda views: self.collect_features(lambda readouts: [self.head(readouts)], views),
                self.context,
            )

    @torch.no_grad()
    def embed_rows(self, rows: Sequence[int]) -> NDArray[np.float32]:
        """Return the unit embeddings of the photos at these row indices of the split table."""
        view_numbers = [PLAIN, MIRRORED] if self.settings.embed.mirror else [PLAIN]
        self._prepare_inference([View(row, number) for row in rows for number in view_numbers])
        chunks = []
        for start in range(0, len(rows), _CHUNK_SIZE):
            chunk_rows = rows[start : start + _CHUNK_SIZE]
            readouts = [self._compute_readouts([View(row, number) for row in chunk_rows]) for number in view_numbers]
            chunks.append(self.embed_readouts(readouts).cpu().numpy())
        if not all(np.isfinite(chunk).all() for chunk in chunks):
            raise FloatingPointError("the embeddings are NaN or infinite")
        return np.concatenate(chunks) if chunks else np.empty((0, 0), np.float32)

    @torch.no_grad()
    def collect_features(self, reduce: Callable[[dict[str, Tensor]], list[Tensor]], views: list[View]) -> list[Tensor]:
        """Apply `reduce` to the readouts of `views`, chunk by chunk, and concatenate each output on the CPU."""
        self._prepare_inference(views)
        chunks = [
            [output.cpu() for output in reduce(self._compute_readouts(views[start : start + _CHUNK_SIZE]))]
            for start in range(0, len(views), _CHUNK_SIZE)
        ]
        return [torch.cat(outputs) for outputs in zip(*chunks, strict=True)]

    def select_state(self, *, tuned: bool, for_training: bool = False) -> dict[str, Tensor]:
        """Return the tensors of a saved model, with the backbone's if `tuned`.

        `for_training` adds those that only training needs, such as class prototypes.
        """
        return {
            key: tensor
            for key, tensor in self.state_dict().items()
            if (tuned if key.startswith("backbone.") else for_training or key.startswith(self.STATE_PREFIXES))
        }

    def copy_state_dict(self, *, for_training: bool = False) -> dict[str, Tensor]:
        """Return a CPU copy of `select_state` in the current phase."""
        state = self.select_state(tuned=self.tuned, for_training=for_training)
        return {key: tensor.to("cpu", copy=True) for key, tensor in state.items()}

    def restore_state(
        self, state: Mapping[str, Tensor], origin: object, *, tuned: bool, for_training: bool = False
    ) -> None:
        """Load `state`, which must have exactly the tensors of `select_state`. `origin` names its file in errors."""
        validate_state_dict(state, self.select_state(tuned=tuned, for_training=for_training), origin)
        self.load_state_dict(self.state_dict() | dict(state))
        self.tuned = tuned

    def _prepare_inference(self, views: Sequence[View]) -> None:
        self.eval()
        self.context.fill_caches(views, self.frozen_encoders)

    def _compute_readouts(self, views: Sequence[View]) -> dict[str, Tensor]:
        readouts = self.context.fetch_features(views, self.frozen_encoders)
        if self.backbone is not None and self.tuned:
            readouts["backbone"] = encode_views(self.backbone, self.context.renderer, views, pad=False)
        return readouts


class TrainableMethod(Method, ABC):
    """A method that learns by gradient descent: first on cached features, then with its copy of the backbone.

    A step has two halves. `prepare_inputs` does all the host work, and `compute_losses` is a function of tensors and
    parameters only, so that it can be compiled and captured as a CUDA graph.
    """

    def __init__(self, context: TrialContext) -> None:
        super().__init__(context)
        self.sampler = PKSampler(context.rows_by_label, self.settings)
        if self.recipe.unfreezes:
            self.backbone = create_trainable_backbone(self.recipe, context.cache)
        step_count = self.settings.get_steps_per_epoch(len(context.training_rows))
        self.compilation = plan_compilation(self.recipe, step_count, context.device.type)
        self.is_in_prefix = False
        """Whether the current epoch must not depend on the settings that `compute_prefix_key` ignores."""

    def start_epoch(self, epoch: int) -> list[Batch]:
        """Freeze or unfreeze the backbone, fill the caches for the epoch's batches, and return those batches."""
        self.tuned = epoch >= self.recipe.frozen_epochs
        batches = self.sample_batches(epoch)
        self.context.fill_caches([view for batch in batches for view in batch.views], self.frozen_encoders)
        if self.tuned:
            self.context.release_encoders()
        return batches

    def end_prefix(self, optimizer: torch.optim.Optimizer) -> None:
        """Turn the state after the shared frozen epochs into this trial's."""
        self.is_in_prefix = False

    def weigh_prefix_losses(self, losses: dict[str, float]) -> dict[str, float]:
        """Return the mean losses of a shared epoch, with this trial's `total`."""
        return losses

    def sample_batches(self, epoch: int) -> list[Batch]:
        return self.sampler.sample_epoch(epoch)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Run the forward pass of one training step: `prepare_inputs`, then `compute_losses`.

        Args:
            batch: The views, labels and seed of the step.

        Returns:
            Scalar tensors: the loss to minimize as `total`, and any other terms to record for each epoch.

        Example:
            >>> class Halved(FineTuning):
            ...     def losses(self, batch):
            ...         losses = super().losses(batch)
            ...         return losses | {"total": losses["total"] / 2}
        """
        return self.compute_losses(self.prepare_inputs(batch))

    @abstractmethod
    def make_optimizer(self) -> torch.optim.Optimizer:
        """Create the optimizer with each group's base learning rate. The first group's is the one recorded."""

    @abstractmethod
    def rate(self, epoch: int) -> float:
        """Return the factor on the base learning rates in `epoch`, counted from 0."""

    @abstractmethod
    def prepare_inputs(self, batch: Batch) -> StepInputs:
        """Read the caches, augment, and run any frozen encoder. No gradient flows through this."""

    @abstractmethod
    def compute_losses(self, inputs: StepInputs) -> dict[str, Tensor]:
        """Return the result of `losses`, without I/O, NumPy, reseeding or reading a tensor's value on the host."""
