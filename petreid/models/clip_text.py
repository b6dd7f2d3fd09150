"""CLIP's frozen text encoder, and IndivAID's description generator and attention pooling (section 3.2)."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import safetensors
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from petreid.config.sections import PromptSettings

_HEAD_WIDTH = 64
_PROMPT_PREFIX = "A photo of a"
_MAX_TOKENS = 77
_KEY_RENAMES = {
    "transformer.resblocks": "blocks",
    ".attn.": ".self_attn.",
    "ln_1": "norm1",
    "ln_2": "norm2",
    "mlp.c_fc": "linear1",
    "mlp.c_proj": "linear2",
}


def load_image_projection(weights: Path) -> Tensor:
    """Load the (image width, text width) matrix that projects CLIP's class token into the joint space."""
    with safetensors.safe_open(weights, "pt") as file:
        matrix: Tensor = file.get_tensor("visual.proj").to(torch.float32, copy=True)
    return matrix


def _apply_quick_gelu(values: Tensor) -> Tensor:
    return values * torch.sigmoid(1.702 * values)


class TextEncoder(nn.Module):
    """CLIP's frozen text encoder. It takes word embeddings, because learned prompt tokens have no ids."""

    def __init__(self, weights: Path, *, quick_gelu: bool) -> None:
        """`weights` is a file in open_clip's layout."""
        super().__init__()
        with safetensors.safe_open(weights, "pt") as file:
            names = [name for name in file.keys() if not name.startswith(("visual.", "logit_"))]  # noqa: SIM118
            tensors = {_rename_key(name): file.get_tensor(name).float() for name in names}
        vocabulary_size, width = tensors["token_embedding.weight"].shape
        with torch.device("meta"):
            self.token_embedding = nn.Embedding(vocabulary_size, width)
            self.positional_embedding = nn.Parameter(torch.empty(tensors["positional_embedding"].shape))
            self.blocks = nn.ModuleList(_make_block(width, quick_gelu) for _ in range(_count_blocks(tensors)))
            self.ln_final = nn.LayerNorm(width)
            self.text_projection = nn.Parameter(torch.empty(tensors["text_projection"].shape))
        self.load_state_dict(tensors, assign=True)
        self.requires_grad_(False)

    def forward(self, words: Tensor, ends: Tensor) -> Tensor:
        """Encode (batch, length, width) word embeddings. `ends` has the index of each prompt's end token.

        Attention is causal, so prompts need no padding to CLIP's 77 tokens, which would take six times as long.
        """
        length = words.shape[1]
        states = words + self.positional_embedding[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, words.device)
        with sdpa_kernel(SDPBackend.MATH):  # Fused kernels are slower on a dozen tokens.
            for block in self.blocks:
                states = block(states, mask, is_causal=True)
        features: Tensor = self.ln_final(states.take_along_dim(ends[:, None, None], 1)[:, 0]) @ self.text_projection
        return features


def _make_block(width: int, quick_gelu: bool) -> nn.Module:
    activation = _apply_quick_gelu if quick_gelu else nn.functional.gelu
    return nn.TransformerEncoderLayer(
        width, width // _HEAD_WIDTH, 4 * width, 0.0, activation, batch_first=True, norm_first=True
    )


def _rename_key(name: str) -> str:
    for open_clip_name, torch_name in _KEY_RENAMES.items():
        name = name.replace(open_clip_name, torch_name)
    return name


def _count_blocks(tensors: Mapping[str, Tensor]) -> int:
    return sum(bool(re.fullmatch(r"blocks\.\d+\.norm1\.weight", name)) for name in tensors)


class DescriptionGenerator(nn.Module):
    """Builds the prompt "A photo of a X X X X dog." with learned X per animal, shifted per image by the Meta-Net."""

    ids: Tensor
    ends: Tensor

    def __init__(
        self, species: Sequence[str], tokenizer: Tokenizer, text_encoder: TextEncoder, settings: PromptSettings
    ) -> None:
        """`species` has the noun of each animal, indexed by label."""
        super().__init__()
        tokenizer.enable_truncation(_MAX_TOKENS)
        texts = [f"{_PROMPT_PREFIX}{' X' * settings.tokens} {noun}." for noun in species]
        prompts = [torch.tensor(encoding.ids) for encoding in tokenizer.encode_batch(texts)]
        self.register_buffer("ids", nn.utils.rnn.pad_sequence(prompts, batch_first=True), persistent=False)
        self.register_buffer("ends", torch.tensor([len(prompt) - 1 for prompt in prompts]), persistent=False)
        first = len(tokenizer.encode(_PROMPT_PREFIX).ids) - 1
        self._learned_slice = slice(first, first + settings.tokens)

        width, joint_dim = text_encoder.text_projection.shape
        self.words = nn.Parameter(0.02 * torch.randn(len(species), settings.tokens, width))
        self.meta_net: nn.Module | None = None
        if settings.meta_net:
            self.meta_net = nn.Sequential(
                nn.Linear(joint_dim, joint_dim // 16), nn.ReLU(), nn.Linear(joint_dim // 16, width)
            )

    def forward(self, text_encoder: TextEncoder, labels: Tensor, image_features: Tensor | None) -> Tensor:
        """Return one text feature per label. A Meta-Net needs `image_features`, with one row per label."""
        learned = self.words.index_select(0, labels)  # Indexing would accumulate gradients nondeterministically.
        if self.meta_net is not None:
            learned = learned + self.meta_net(image_features)[:, None]
        words = text_encoder.token_embedding(self.ids[labels])
        words[:, self._learned_slice] = learned.to(words.dtype)
        features: Tensor = text_encoder(words, self.ends[labels])
        return features


class AttentionPooling(nn.Module):
    """Pools each animal's descriptions by a softmax over their dot products with a query. It starts as their mean."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(width))

    def forward(self, descriptions: Tensor, labels: Tensor, class_count: int) -> Tensor:
        scores = descriptions @ self.query
        zeros = scores.new_zeros(class_count)
        max_scores = zeros.scatter_reduce(0, labels, scores.detach(), "amax", include_self=False)
        weights = (scores - max_scores[labels]).exp()
        sums = descriptions.new_zeros(class_count, descriptions.shape[1])
        return sums.index_add(0, labels, weights[:, None] * descriptions) / zeros.index_add(0, labels, weights)[:, None]
