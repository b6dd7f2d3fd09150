"""Serializable descriptions of encoders, so that planning does not have to load them."""

from pydantic import BaseModel, JsonValue

from petreid.config.plugins import Plugin
from petreid.hashing import compute_hash


class WeightsFile(BaseModel, frozen=True):
    """A file of pretrained weights."""

    path: str
    """Relative to `repository` if that is set, and otherwise a local path."""
    sha256: str
    repository: str | None = None
    """The Hugging Face repository that contains the file."""
    revision: str | None = None
    """The commit of that repository. Models stored by version 0.1 have none."""


class EncoderSource(BaseModel, frozen=True):
    """The inputs for building an encoder: a timm architecture with its weights, or a plug-in."""

    architecture: str | Plugin
    arguments: dict[str, JsonValue] = {}
    weights: WeightsFile | None = None
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bilinear_positions: bool = False
    """Whether to resize the pretrained position embeddings as IndivAID's code does, instead of as timm does."""


class EncoderSpec(BaseModel, frozen=True):
    """The shapes and costs of an encoder at one image size."""

    source: EncoderSource
    fingerprint: str
    """The SHA-256 of its weights."""
    width: int
    """The dimension of its output tokens."""
    patches: int
    """The number of patch tokens."""
    blocks: list[tuple[int, int, int]]
    """The channels, height and width of each block's output. Empty if the network does not expose its blocks."""
    depth: int = 1
    """The number of blocks that output a class token. If none does, the final output counts as one block."""
    convolutional: bool
    parameters: int
    flops: int
    """The cost of the forward pass of one image."""
    activation_bytes: int
    """The size of the activations that one image saves for the backward pass, in fp32."""

    @property
    def key(self) -> str:
        """A hash that is equal for encoders that compute the same function, whatever the paths of their files."""
        return compute_hash(
            self.source.model_dump(mode="json", exclude={"weights"}, exclude_defaults=True), self.fingerprint
        )


class TextEncoderSpec(BaseModel, frozen=True):
    """The files and dimensions of CLIP's text encoder."""

    weights: WeightsFile
    tokenizer: WeightsFile
    width: int
    """The dimension of the joint image-text embedding space."""
    quick_gelu: bool
