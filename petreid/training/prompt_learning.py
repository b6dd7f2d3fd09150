"""IndivAID's text descriptions of the training animals: learned while the backbone is frozen, then fixed."""

from collections.abc import Sequence

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from petreid.batches.transforms import View
from petreid.losses.indivaid import compute_contrastive_loss
from petreid.models.clip_text import AttentionPooling, DescriptionGenerator, TextEncoder, load_image_projection
from petreid.models.encoder import GLOBAL
from petreid.runtime.device import enable_autocast, to_device
from petreid.store.weights import locate_weights
from petreid.training.context import TrialContext
from petreid.training.method import StepInputs
from petreid.training.trial_data import get_prompt_nouns

GUIDANCE_SMOOTHING = 0.1
"""The label smoothing of `Guidance`. It is constant because `dual_stream` reads no `stage2` setting."""
_CHUNK_SIZE = 256


class Descriptions(nn.Module):
    """The learned prompts, the frozen text encoder that embeds them, and their pooling per animal."""

    projection: Tensor

    def __init__(self, context: TrialContext) -> None:
        super().__init__()
        recipe, spec = context.recipe, context.recipe.text_encoder
        self._context, self._image_encoder_name = context, "backbone" if recipe.method.is_clip_based else "clip"
        weights_path = locate_weights(spec.weights, context.cache)
        self._frozen_modules = {"text": TextEncoder(weights_path, quick_gelu=spec.quick_gelu).to(context.device)}
        """A plain dict does not register submodules, so the text encoder stays out of checkpoints."""
        self._fixed_descriptions: StepInputs = {}
        meta_net = "prompt.meta_net" in recipe.method.reads and recipe.settings.prompt.meta_net
        settings = recipe.settings.prompt.model_copy(update={"meta_net": meta_net})
        tokenizer = Tokenizer.from_file(str(locate_weights(spec.tokenizer, context.cache)))
        nouns = get_prompt_nouns(context.table, context.rows_by_label)
        self.generator = DescriptionGenerator(nouns, tokenizer, self._frozen_modules["text"], settings)
        self.pooling = AttentionPooling(spec.width).requires_grad_(meta_net and settings.pooling == "attention")
        self.register_buffer("projection", load_image_projection(weights_path), persistent=False)

    def prepare_inputs(self, views: Sequence[View], *, tuned: bool) -> StepInputs:
        """Return the inputs of `compute_alignment_losses` or, if `tuned`, of `pool_descriptions`.

        The first call with `tuned` fixes the descriptions and frees the text encoder.
        """
        if not tuned:
            return {"image_features": self.fetch_image_features(views)}
        if not self._fixed_descriptions:
            self._fixed_descriptions = self._encode_all_descriptions()
            self._frozen_modules.clear()
        return self._fixed_descriptions

    def compute_alignment_losses(self, inputs: StepInputs) -> dict[str, Tensor]:
        """Return the two terms of stage 1, Eq. 4."""
        image_features, labels = inputs["image_features"], inputs["labels"]
        text_features = self._encode_descriptions(labels, image_features)
        return {
            "i2t": compute_contrastive_loss(image_features, text_features, labels),
            "t2i": compute_contrastive_loss(text_features, image_features, labels),
        }

    def pool_descriptions(self, inputs: StepInputs) -> Tensor:
        """Return one text feature per animal, indexed by label."""
        pooled: Tensor = self.pooling(inputs["descriptions"], inputs["description_labels"], self._context.class_count)
        return pooled

    def fetch_image_features(self, views: Sequence[View]) -> Tensor:
        """Return the pretrained CLIP's features of `views` in the joint image-text space."""
        return self._context.feature_caches[self._image_encoder_name].fetch_features(views)[:, GLOBAL] @ self.projection

    @torch.no_grad()
    def _encode_all_descriptions(self) -> StepInputs:
        """Encode one description per unaugmented training photo or, without a Meta-Net, one per animal."""
        context = self._context
        if self.generator.meta_net is None:
            labels = torch.arange(context.class_count, device=context.device)
            chunks = [self._encode_descriptions(chunk, None) for chunk in labels.split(_CHUNK_SIZE)]
        else:
            views = [View(row) for row in context.training_rows]
            context.fill_caches(views, [self._image_encoder_name])
            labels, image_features = (
                to_device(context.training_labels, context.device),
                self.fetch_image_features(views),
            )
            chunks = list(map(self._encode_descriptions, labels.split(_CHUNK_SIZE), image_features.split(_CHUNK_SIZE)))
        return {"descriptions": torch.cat(chunks), "description_labels": labels}

    def _encode_descriptions(self, labels: Tensor, image_features: Tensor | None) -> Tensor:
        with enable_autocast(labels.device, self._context.recipe.settings.precision):
            text_features: Tensor = self.generator(self._frozen_modules["text"], labels, image_features)
        return text_features.float()


class Guidance(nn.Module):
    """IndivAID's image-to-text loss in the dual-stream network, through a linear map into the text space."""

    def __init__(self, context: TrialContext, embedding_dim: int) -> None:
        super().__init__()
        self.descriptions = Descriptions(context)
        self.bridge = nn.Linear(embedding_dim, context.recipe.text_encoder.width, bias=False)
        nn.init.zeros_(self.bridge.weight)  # Random weights would give the embedding random gradients at the unfreeze.

    def forward(self, embeddings: Tensor, inputs: StepInputs) -> Tensor:
        logits = self.bridge(embeddings) @ self.descriptions.pool_descriptions(inputs).T
        return cross_entropy(logits, inputs["labels"], label_smoothing=GUIDANCE_SMOOTHING)
