"""The root of a trial's settings. The defaults are those of the dual-stream paper."""

import math
from typing import Literal

from pydantic import Field, JsonValue

from petreid.config.sections import (
    ArcFaceSettings,
    AugmentSettings,
    BatchSettings,
    CacheSettings,
    CheckpointSettings,
    CircleSettings,
    Crop,
    DetectorSettings,
    DveSettings,
    EmbedSettings,
    ImageSettings,
    JoinSettings,
    MultiSimilaritySettings,
    NeckSettings,
    PartsSettings,
    PromptSettings,
    Section,
    SplitSettings,
    StageTwoSettings,
    TrainSettings,
    TripletSettings,
    WhiteningSettings,
)

Precision = Literal["fp32", "bf16", "fp16", "int8"]


class Settings(Section):
    """The model, and how it is trained."""

    method: str = "dual_stream"
    """`dual_stream`, `vit`, `resnet`, `zero_shot`, `whitened`, `joined`, `clip_zs`, `clip_ft`, `clip_reid`,
    `indivaid`, or a plug-in as `FILE.py:NAME`."""
    seed: int = Field(default=42, ge=0, lt=2**63)
    """The random seed for initialization, batch sampling, dropout and warps."""
    backbone: str = "vit_base_patch16_224.augreg_in21k"
    """A timm name, `hf-hub:OWNER/NAME` or a directory in timm's hub layout, or a plug-in as `FILE.py:NAME`."""
    weights: str = "pretrained"
    """A local weights file for `backbone`, to use instead of its pretrained weights."""
    clip: str = "vit_base_patch16_clip_quickgelu_224.openai"
    """The frozen encoder of `dual_stream`, and the backbone of IndivAID and its baselines.
    A timm name or a directory."""
    image_size: int = Field(default=224, ge=16, le=2048)
    """The height of the input image in pixels. Its width is this times `picture.aspect`."""
    crop: Crop = "none"
    """The region of each photo that the model receives."""
    precision: Precision | Literal["auto"] = "auto"
    """The encoders' precision. `auto` is bf16 if the hardware supports it, else fp16 on a GPU and fp32 on a CPU.
    `int8` is for methods that do not train. `auto` selects it instead of fp32 for `fast` and `best` on an x86 CPU."""
    loss: str = "arcface"
    """`arcface`, `triplet`, `circle`, `multi_similarity`, or a plug-in as `FILE.py:NAME`."""

    picture: ImageSettings = ImageSettings()
    detector: DetectorSettings = DetectorSettings()
    parts: PartsSettings = PartsSettings()
    neck: NeckSettings = NeckSettings()
    arcface: ArcFaceSettings = ArcFaceSettings()
    triplet: TripletSettings = TripletSettings()
    circle: CircleSettings = CircleSettings()
    multi_similarity: MultiSimilaritySettings = MultiSimilaritySettings()
    dve: DveSettings = DveSettings()
    prompt: PromptSettings = PromptSettings()
    stage2: StageTwoSettings = StageTwoSettings()
    join: JoinSettings = JoinSettings()
    whitening: WhiteningSettings = WhiteningSettings()
    embed: EmbedSettings = EmbedSettings()
    batch: BatchSettings = BatchSettings()
    train: TrainSettings = TrainSettings()
    augment: AugmentSettings = AugmentSettings()
    split: SplitSettings = SplitSettings()
    cache: CacheSettings = CacheSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    own: dict[str, JsonValue] = Field(default_factory=dict)
    """`own.NAME` sets the keyword-only parameter NAME of a plug-in loss, backbone or method."""

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width of the input image."""
        return self.image_size, round(self.image_size * self.picture.aspect)

    def get_steps_per_epoch(self, photo_count: int) -> int:
        if self.train.steps == "auto":
            return math.ceil(photo_count / (self.batch.p * self.batch.k))
        return self.train.steps
