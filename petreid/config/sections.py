"""The sections of `Settings`. Their docstrings are the text of docs/settings.md."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator, model_validator
from pydantic_core import ErrorDetails

FlatSettings = dict[str, Any]
"""Settings as a flat mapping, such as ``{"dve.block": 3}``."""
Crop = Literal["none", "soft", "box_mask", "silhouette", "erased"]


class Section(BaseModel):
    """An immutable group of settings. The docstring under each field is its entry in the manual."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class ImageSettings(Section):
    """The preprocessing of the encoders' input image."""

    aspect: float = Field(default=1.0, ge=0.25, le=4)
    """The image's width divided by its height."""
    normalise: Literal["pretrained", "half"] = "pretrained"
    """Normalize with the mean and standard deviation of the pretrained weights, or with 0.5 for both."""
    positions: Literal["bicubic", "bilinear"] = "bicubic"
    """The interpolation that resizes a ViT's position embeddings to the image."""


class DetectorSettings(Section):
    """Animal detection, which runs unless `crop` is `none`."""

    model: str = "facebook/detr-resnet-50"
    """YOLO weights (a `.pt` file or a name such as `yolov8n.pt`), a transformers detector, or `none`."""
    classes: str = "cat+dog"
    """The detector classes to accept: case-insensitive names separated by `+` or commas, or `all`."""
    confidence: float = Field(default=0.05, gt=0, lt=1)
    """The minimum score of a box. It is low because a missed animal costs more than a loose box."""
    table_boxes: bool = True
    """Use a photo's box from your table if it has one, and run the detector only on the other photos."""
    margin: float = Field(default=0.15, ge=0, le=1)
    """The soft crop adds this fraction of the box's width and height on each side."""
    segmenter: str = "facebook/sam-vit-base"
    """The SAM model that turns a box into a silhouette: a Hugging Face name or a directory."""

    @field_validator("model", "segmenter")
    @classmethod
    def _resolve_local_path(cls, name: str) -> str:
        """Make an existing path absolute, because trials, audits and searches may run in another working directory."""
        path = Path(name).expanduser()
        return str(path.resolve()) if name not in ("", "none") and path.exists() else name


class PartsSettings(Section):
    """Part attention: the patches of highest norm, pooled and averaged with the global token."""

    count: int = Field(default=6, ge=1)
    """The number of patches to pool. If the backbone outputs fewer than six, all are pooled."""
    norms: Literal["after", "before"] = "after"
    """Whether patch norms are read after or before the backbone's final normalization layer."""


class NeckSettings(Section):
    """The layers between the encoders and the embedding."""

    clip_dim: int = Field(default=512, ge=1)
    """The dimension to which CLIP's output is projected."""
    dim: int = Field(default=512, ge=2)
    """The embedding dimension."""
    dropout: float = Field(default=0.1, ge=0, lt=1)
    """The dropout probability on the embedding during training."""
    relu: bool = True
    """End the neck with a ReLU, as in the paper's Eq. 2."""


class ArcFaceSettings(Section):
    """ArcFace: a softmax over class prototypes, with an angular margin."""

    margin: float = Field(default=0.5, ge=0, le=1.5)
    """The angular margin in radians."""
    scale: float = Field(default=64.0, gt=0)
    """The scale factor of the cosine logits."""


class TripletSettings(Section):
    """The batch-hard triplet loss, on unit embeddings."""

    margin: float = Field(default=0.3, ge=0)
    """The required gap between the distances to the hardest negative and to the hardest positive."""


class CircleSettings(Section):
    """Circle loss."""

    margin: float = Field(default=0.25, ge=0, le=1)
    """The relaxation factor m."""
    gamma: float = Field(default=64.0, gt=0)
    """The scale factor of the similarities."""


class MultiSimilaritySettings(Section):
    """Multi-Similarity loss, with its miner."""

    alpha: float = Field(default=2.0, gt=0)
    """The scale factor for positive pairs."""
    beta: float = Field(default=50.0, gt=0)
    """The scale factor for negative pairs."""
    base: float = 0.5
    """The similarity threshold between positive and negative pairs."""
    epsilon: float = Field(default=0.1, ge=0)
    """The miner's margin."""


class DveSettings(Section):
    """Descriptor vector exchange: each patch descriptor must match the same location in a warped copy of the image."""

    weight: float = Field(default=0.0, ge=0)
    """The weight of the DVE loss. At 0, DVE is off."""
    block: int = Field(default=3, ge=0)
    """The index of the backbone block from which descriptors are computed, from 0. In a CNN or a Swin, the stage."""
    dim: int = Field(default=128, ge=2)
    """The descriptor dimension."""
    temperature: float = Field(default=0.1, gt=0)
    """The softmax temperature of the descriptors' cosine similarities."""
    rotation: float = Field(default=30.0, ge=0, le=180)
    """The warp's maximum rotation in degrees."""
    scale: float = Field(default=0.15, ge=0, lt=1)
    """The warp's maximum change of scale, as a fraction."""
    shift: float = Field(default=0.1, ge=0, le=0.5)
    """The warp's maximum translation, as a fraction of the image's side."""
    detach: bool = False
    """Stop DVE's gradients before the backbone, as in the paper's diagnostic variant."""
    exchange: bool = False
    """Reconstruct each descriptor from those of another image before matching, as the original DVE does."""


class PromptSettings(Section):
    """Learned text prompts for the training animals. They train while the backbone is frozen, and then supervise it."""

    weight: float = Field(default=0.0, ge=0)
    """The weight of the image-to-text loss in `dual_stream`. At 0, it has no prompts."""
    tokens: int = Field(default=4, ge=1, le=32)
    """The number of learned tokens per animal."""
    meta_net: bool = True
    """Add the output of a small image-conditioned network to those tokens, so that each photo has a distinct prompt."""
    pooling: Literal["attention", "mean"] = "attention"
    """How the prompts of an animal's photos are pooled into one."""
    lr: float = Field(default=3.5e-4, gt=0)
    """The learning rate of the prompts."""
    epochs: int = Field(default=40, ge=1)
    """The number of epochs of stage 1, which precede `train.epochs`. `dual_stream` uses its frozen epochs."""
    warmup_epochs: int = Field(default=5, ge=0)
    """The number of warm-up epochs in the cosine learning rate schedule of stage 1."""
    batch: int = Field(default=64, ge=2)
    """The batch size of stage 1. `dual_stream` uses `batch.p` and `batch.k` instead."""


class StageTwoSettings(Section):
    """The fine-tuning of CLIP's image encoder in `clip_ft`, `clip_reid` and `indivaid`."""

    warmup_epochs: int = Field(default=10, ge=0)
    """The learning rate rises from 10% to 100% of `train.backbone_lr` over this many epochs."""
    first_decay: int = Field(default=30, ge=1)
    """The learning rate is divided by 10 after this many epochs of stage 2."""
    second_decay: int = Field(default=50, ge=1)
    """The learning rate is divided by 10 again after this many epochs of stage 2."""
    smoothing: float = Field(default=0.1, ge=0, lt=1)
    """Label smoothing in the identity loss and in `i2tce`."""
    identity: float = Field(default=0.25, ge=0)
    """The weight of the identity loss."""
    triplet: float = Field(default=1.0, ge=0)
    """The weight of the triplet loss, whose margin is `triplet.margin`."""
    i2tce: float = Field(default=1.0, ge=0)
    """The weight of the image-to-text cross-entropy over the prompts of all animals."""
    i2t: float = Field(default=0.0, ge=0)
    """The weight of the image-to-text contrastive loss within a batch."""
    t2i: float = Field(default=0.0, ge=0)
    """The weight of the text-to-image contrastive loss within a batch."""


class JoinSettings(Section):
    """The features that `joined` extracts from its frozen backbones."""

    backbones: str = "none"
    """Backbones in addition to `backbone`: timm names or directories, separated by `+`."""
    blocks: int = Field(default=6, ge=1)
    """The number of final ViT blocks whose class token and mean patch token are used. Other networks use their last."""
    runs: int = Field(default=2, ge=1)
    """Those blocks are averaged in this many consecutive groups. Each adds two token vectors to the embedding."""

    @property
    def extra_backbones(self) -> list[str]:
        return [] if self.backbones == "none" else [name.strip() for name in self.backbones.split("+")]


class WhiteningSettings(Section):
    """The closed-form fit of `whitened`, `joined` and `embed.whiten`."""

    shrink: float = Field(default=1.0, gt=0)
    """Shrinkage: this multiple of the within-animal covariance's mean eigenvalue is added to its diagonal."""
    power: float = Field(default=0.5, ge=0, le=2)
    """Features are divided by that covariance to this power."""
    emphasis: Annotated[float, Field(ge=0)] | Literal["auto"] = 0.0
    """After whitening, the directions that separate the training animals are scaled up by at most this fraction.
    `auto` selects it by cross-validation on the training animals."""
    views: int = Field(default=1, ge=1)
    """The number of views of each photo to fit on. The first is not augmented."""


class EmbedSettings(Section):
    """Post-processing of the embeddings of any method."""

    mirror: bool = False
    """Average each embedding with that of the horizontally flipped image, at twice the cost."""
    whiten: bool = False
    """Whiten the embeddings of a trained model, or of `clip_zs`."""


class BatchSettings(Section):
    """PK sampling."""

    p: int = Field(default=10, ge=2)
    """The number of animals in a batch."""
    k: int = Field(default=4, ge=1)
    """The number of photos of each animal in a batch."""


class TrainSettings(Section):
    """The schedule and the optimizer: AdamW, or Adam in IndivAID and its baselines."""

    epochs: int = Field(default=100, ge=1)
    """The maximum number of epochs, including frozen ones. In IndivAID and its baselines, those of stage 2."""
    frozen_epochs: int = Field(default=10, ge=0)
    """The number of initial epochs in which the backbone is frozen."""
    warmup_epochs: int = Field(default=5, ge=0)
    """The learning rates rise from 20% to 100% over this many epochs, and then follow a cosine schedule."""
    steps: PositiveInt | Literal["auto"] = "auto"
    """The number of batches in an epoch. `auto` samples as many photos as the training set has."""
    lr: float = Field(default=3e-4, gt=0)
    """The learning rate of the heads."""
    backbone_lr: float = Field(default=3e-6, ge=0)
    """The learning rate of the backbone."""
    weight_decay: float = Field(default=5e-4, ge=0)
    """The optimizer's weight decay."""
    patience: int = Field(default=15, ge=1)
    """Early stopping: the number of epochs without a better validation score, counted from the unfreeze."""
    select: Literal["map", "rank1", "last"] = "map"
    """The validation metric that selects the epoch to keep. `last` runs every epoch and keeps the last."""
    min_photos: int = Field(default=1, ge=1)
    """Exclude training animals that have fewer photos than this."""
    max_photos: PositiveInt | Literal["all"] = "all"
    """Subsample each training animal to at most this many photos."""
    deterministic: bool = False
    """Use only deterministic GPU kernels, which are slower, so that a seed repeats exactly. On a CPU it always does."""


class AugmentSettings(Section):
    """Augmented views of the training photos."""

    views: PositiveInt | Literal["unlimited"] = "unlimited"
    """The number of views of each photo, including the unaugmented one. With few, frozen features are soon cached."""
    flip: bool = True
    """Flip half of the views horizontally."""
    crop: float = Field(default=0.15, ge=0, lt=1)
    """The maximum fraction of the width and of the height that the random crop removes."""
    jitter: float = Field(default=0.1, ge=0, lt=1)
    """The maximum change of brightness, contrast and saturation, as a fraction."""
    pad: int = Field(default=0, ge=0)
    """Pad with this many black pixels, and crop back to size at a random offset."""
    erase: float = Field(default=0.0, ge=0, le=1)
    """The probability of random erasing, which replaces a rectangle of the view with noise."""


class SplitSettings(Section):
    """The split of the animals into training, validation and test sets."""

    seed: int = Field(default=0, ge=0)
    """The random seed of the split. It is independent of a trial's `seed`."""
    published: bool = True
    """Keep a dataset's published split. If false, its animals are split again."""
    test: float = Field(default=0.2, gt=0)
    """The fraction of animals held out for testing, if no test set is published. A value of 1 or more is a count."""
    val: float = Field(default=0.2, ge=0)
    """The fraction of training animals held out for validation. A value of 1 or more is a count."""
    folds: int = Field(default=1, ge=1)
    """The number of folds for cross-validation by animal. Above 1, every trial is repeated for each fold.
    A winner needs ten validation animals over all folds."""
    fold: int = Field(default=0, ge=0)
    """The index of the validation fold, from 0. A study sets it for each of its trials."""
    refit: bool = False
    """Train on the validation animals too. Such a trial keeps its last epoch and has no validation scores."""
    queries: Literal["half", "one", "all"] = "half"
    """Which of a test animal's photos are queries, if no list is published."""
    gallery: Literal["rest", "one"] = "rest"
    """Which of a test animal's other photos are in the gallery, if no list is published."""
    near_duplicates: Literal["all", "copies", "none"] = "all"
    """The near-duplicates that are grouped: `all` is copies, bursts and video frames. Given groups always apply."""

    @field_validator("test", "val")
    @classmethod
    def _validate_holdout_size(cls, size: float) -> float:
        if size > 1 and size % 1:
            raise ValueError("should be a fraction below 1 or a whole number of animals")
        return size

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.fold >= self.folds:
            raise ValueError(
                f"split.fold counts from 0, so it must be below split.folds={self.folds}, got {self.fold}."
            )
        if self.queries == "all" and self.gallery == "one":
            raise ValueError("gallery cannot be 'one' with queries=all, which puts every test photo in the gallery.")
        return self


class CacheSettings(Section):
    """The cache of intermediate data that trials share. It never changes a result."""

    max_gb: float = Field(default=20.0, ge=0)
    """The size limit in GB. Beyond it, values are computed on demand and not stored."""


class CheckpointSettings(Section):
    """The checkpoints from which an interrupted trial resumes. They never change a result."""

    seconds: float = Field(default=60.0, ge=0)
    """The minimum interval between checkpoints, in seconds. A checkpoint is saved only at the end of an epoch."""


def format_validation_error(details: ErrorDetails) -> str:
    """Return pydantic's message as a predicate that can follow "it", such as "should be greater than 0"."""
    return details["msg"].removeprefix("Input ").removeprefix("Value error, ")
