"""The heads, which map the encoders' readouts to an embedding. `config.registry` names each method's head."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from petreid.config.recipe import Recipe
from petreid.models.encoder import GLOBAL
from petreid.models.whitening import Whitening


class Neck(nn.Module):
    """Fusion and the BN neck, Eq. 2 of the dual-stream paper.

    It is the head of `dual_stream`, of `vit` without CLIP, and of `resnet` without part attention either.
    """

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        neck, clip = recipe.settings.neck, recipe.encoders.get("clip")
        self.with_parts = "parts" in recipe.method.reads
        self.projection: nn.Module | None = None
        if clip:
            self.projection = nn.Sequential(nn.Linear(clip.width, neck.clip_dim), nn.LayerNorm(neck.clip_dim))
        self.bottleneck = nn.Sequential(
            nn.Linear(recipe.encoders["backbone"].width + (neck.clip_dim if clip else 0), neck.dim, bias=False),
            nn.BatchNorm1d(neck.dim),
            nn.ReLU() if neck.relu else nn.Identity(),
            nn.Dropout(neck.dropout),
        )

    def forward(self, readouts: dict[str, Tensor]) -> Tensor:
        fused = readouts["backbone"].mean(1) if self.with_parts else readouts["backbone"][:, GLOBAL]
        if self.projection is not None:
            fused = torch.cat([self.projection(readouts["clip"][:, GLOBAL]), fused], dim=1)
        embeddings: Tensor = self.bottleneck(fused)
        return embeddings


class ClipHead(nn.Module):
    """The head of IndivAID and its baselines: CLIP's class token, concatenated with its projection."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.projection = nn.Parameter(torch.zeros(recipe.encoders["backbone"].width, recipe.text_encoder.width))

    def forward(self, readouts: dict[str, Tensor]) -> Tensor:
        token = readouts["backbone"][:, GLOBAL]
        return torch.cat([token, token @ self.projection], dim=1)


class GlobalToken(nn.Module):
    """The head of `zero_shot`: the backbone's global token."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()

    def forward(self, readouts: dict[str, Tensor]) -> Tensor:
        return readouts["backbone"][:, GLOBAL]


class WhitenedToken(Whitening):
    """The head of `whitened`: the backbone's global token, whitened."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe.encoders["backbone"].width)

    def extract_streams(self, readouts: dict[str, Tensor]) -> list[Tensor]:
        return [readouts["backbone"][:, GLOBAL]]

    def forward(self, readouts: dict[str, Tensor]) -> Tensor:
        return self.whiten_features(*self.extract_streams(readouts))


class JoinedBlocks(nn.Module):
    """The head of `joined`: the class tokens and mean patches of each backbone's last blocks, whitened per backbone."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.settings = join = recipe.settings.join
        self.whitenings = nn.ModuleDict()
        for name, spec in recipe.encoders.items():
            self.whitenings[name] = Whitening(2 * min(join.runs, join.blocks, spec.depth) * spec.width)

    def extract_streams(self, readouts: dict[str, Tensor]) -> list[Tensor]:
        """Return the input features of each whitening."""
        return [self._pool_blocks(readouts[name]) for name in self.whitenings]

    def forward(self, readouts: dict[str, Tensor]) -> Tensor:
        pairs = zip(self.whitenings.values(), self.extract_streams(readouts), strict=True)
        return torch.cat([whitening.whiten_features(stream) for whitening, stream in pairs], dim=1)  # type: ignore[operator]

    def _pool_blocks(self, readout: Tensor) -> Tensor:
        blocks = normalize(readout[:, -self.settings.blocks :], dim=-1)
        groups = blocks.tensor_split(min(self.settings.runs, blocks.shape[1]), dim=1)
        return normalize(torch.cat([group.sum(1) for group in groups], dim=1), dim=-1).flatten(1)
