"""The registry of methods and losses. Entries hold import paths, so that planning does not import torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MethodEntry:
    head: str
    """The import path of the module class that maps the encoders' outputs to an embedding."""
    method_class: str
    """The import path of the `Method` class that fits the head."""
    reads: tuple[str, ...]
    """The setting keys and sections that the method reads, in addition to those common to all methods."""

    @property
    def trains(self) -> bool:
        """Whether the method learns by gradient descent."""
        return "seed" in self.reads

    @property
    def is_clip_based(self) -> bool:
        """Whether the backbone is CLIP's image encoder."""
        return "backbone" not in self.reads

    @property
    def reads_all_blocks(self) -> bool:
        """Whether the head reads the output of every encoder block, instead of only the last."""
        return "join" in self.reads


@dataclass(frozen=True)
class LossEntry:
    loss: str
    """The import path of the loss class or factory function."""
    needs_pairs: bool
    """Whether the loss needs positive pairs: two photos of one animal in a batch."""


_NECK, _CLIP_HEAD = "petreid.models.heads:Neck", "petreid.models.heads:ClipHead"
_FINE_TUNING, _TWO_STAGE = "petreid.training.fine_tuning:FineTuning", "petreid.training.two_stage:TwoStageTraining"
_WHITENED = "petreid.training.closed_form:Whitened"


def _expand_keys(section: str, names: str) -> tuple[str, ...]:
    return tuple(f"{section}.{name}" for name in names.split())


_BACKBONE_KEYS = ("backbone", "weights")
_TRAINING_KEYS = ("seed", "batch", "augment", "embed.whiten")
_RESNET_KEYS = (*_BACKBONE_KEYS, *_TRAINING_KEYS, "loss", "dve", "train", *_expand_keys("neck", "dim dropout relu"))
_PROMPT_KEYS = _expand_keys("prompt", "weight tokens meta_net pooling lr")
_CLIP_FT_KEYS = (
    *("clip", *_TRAINING_KEYS, "triplet"),
    *_expand_keys("train", "epochs steps backbone_lr weight_decay patience select min_photos max_photos deterministic"),
    *_expand_keys("stage2", "warmup_epochs first_decay second_decay smoothing identity triplet"),
)
_CLIP_REID_KEYS = (*_CLIP_FT_KEYS, "stage2", *_expand_keys("prompt", "tokens lr epochs warmup_epochs batch"))

METHODS = {
    "dual_stream": MethodEntry(_NECK, _FINE_TUNING, (*_RESNET_KEYS, "parts", "clip", "neck.clip_dim", *_PROMPT_KEYS)),
    "vit": MethodEntry(_NECK, _FINE_TUNING, (*_RESNET_KEYS, "parts")),
    "resnet": MethodEntry(_NECK, _FINE_TUNING, _RESNET_KEYS),
    "zero_shot": MethodEntry("petreid.models.heads:GlobalToken", "petreid.training.method:Method", _BACKBONE_KEYS),
    "whitened": MethodEntry("petreid.models.heads:WhitenedToken", _WHITENED, (*_BACKBONE_KEYS, "whitening")),
    "joined": MethodEntry("petreid.models.heads:JoinedBlocks", _WHITENED, (*_BACKBONE_KEYS, "whitening", "join")),
    "clip_zs": MethodEntry(_CLIP_HEAD, "petreid.training.closed_form:ClipZeroShot", ("clip", "embed.whiten")),
    "clip_ft": MethodEntry(_CLIP_HEAD, _TWO_STAGE, _CLIP_FT_KEYS),
    "clip_reid": MethodEntry(_CLIP_HEAD, _TWO_STAGE, _CLIP_REID_KEYS),
    "indivaid": MethodEntry(_CLIP_HEAD, _TWO_STAGE, (*_CLIP_REID_KEYS, "prompt.meta_net", "prompt.pooling")),
}
BASELINES = ("zero_shot", "whitened")
"""The methods that every study includes."""
REFERENCES = (*BASELINES, "clip_zs")
"""The methods against which a study's other configurations are compared."""

LOSSES = {
    "arcface": LossEntry("petreid.losses.arcface:ArcFace", needs_pairs=False),
    "triplet": LossEntry("petreid.losses.pairwise:create_triplet_loss", needs_pairs=True),
    "circle": LossEntry("petreid.losses.pairwise:create_circle_loss", needs_pairs=True),
    "multi_similarity": LossEntry("petreid.losses.pairwise:create_multi_similarity_loss", needs_pairs=True),
}
