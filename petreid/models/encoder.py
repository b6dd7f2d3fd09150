"""One interface to any image network: a global token, a part vector, and the output of a block."""

import inspect
from typing import Any, Self

import torch
from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import interpolate

from petreid.config.encoder_spec import EncoderSource
from petreid.config.sections import PartsSettings
from petreid.runtime.device import enable_autocast

GLOBAL, PART = 0, 1
"""The indices of the global token and the part vector in an encoder's output, which is called its readout."""


class Encoder(nn.Module):
    """Wraps an image network. It takes RGB in [0, 1], and normalizes it as the pretrained weights expect."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, source: EncoderSource, parts: PartsSettings, precision: str) -> None:
        super().__init__()
        self.network: Any = network
        self.parts, self.precision = parts, precision
        self._attention_layers = [module for module in network.modules() if isinstance(module, Attention)]
        size: Any = source.arguments.get("img_size")
        self._input_shape = (size, size) if isinstance(size, int) else size and tuple(size)
        self.register_buffer("mean", torch.tensor(source.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(source.std).view(3, 1, 1), persistent=False)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, but keep batch norms in eval mode: the head was trained on their statistics."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        """Return the readout, (batch, 2, width) in fp32."""
        return self.forward_with_blocks(images, [])[0]

    def forward_with_blocks(self, images: Tensor, block_indices: list[int]) -> tuple[Tensor, list[Tensor]]:
        """Return the readout and, from the same pass, those blocks' outputs as (batch, channels, height, width)."""
        if self.training and can_split_last_block(self.network) and self._last_block_index not in block_indices:
            return self._forward_sparse(images, block_indices)
        uses_raw_norms = self.parts.norms == "before"
        indices = sorted({*block_indices, self._last_block_index} if uses_raw_norms else block_indices)
        with self._enable_mixed_precision(images.device):
            if indices:
                final, outputs = self.network.forward_intermediates(self._preprocess_images(images), indices=indices)
            else:
                final, outputs = self.forward_features(images), []
        token, patches = self.split_tokens(final.float())
        norms = outputs[-1].float().flatten(2).norm(dim=1) if uses_raw_norms else patches.norm(dim=-1)
        readout = torch.stack([token, pool_top_patches(patches, norms, self.parts.count)], dim=1)
        return readout, [outputs[indices.index(block_index)] for block_index in block_indices]

    def forward_class_tokens(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return a ViT's class token before the last block, and after the final normalization."""
        with self._enable_mixed_precision(images.device):
            tokens, _ = forward_to_last_block(self.network, self._preprocess_images(images), [])
            _, final = forward_last_mlp(self.network, forward_last_attention(self.network, tokens)[:, 0])
        return tokens[:, 0].float(), final

    def forward_features(self, images: Tensor) -> Tensor:
        """Return the network's last output before pooling, in the network's native layout."""
        final: Tensor = getattr(self.network, "forward_features", self.network)(self._preprocess_images(images))
        return final

    def forward_block(self, images: Tensor, block_index: int) -> Tensor:
        """Return one block's output without running the later blocks."""
        with self._enable_mixed_precision(images.device):
            outputs: list[Tensor] = self.network.forward_intermediates(
                self._preprocess_images(images), indices=[block_index], stop_early=True, intermediates_only=True
            )
        return outputs[0]

    def split_tokens(self, final: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class token, or else the mean patch, and the patches without any register tokens."""
        if final.ndim == 4:
            channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
            patches = final.flatten(1, 2) if channels_last else final.flatten(2).mT
        else:
            patches = final.view(len(final), -1, final.shape[-1])[:, getattr(self.network, "num_prefix_tokens", 0) :]
        has_class_token = final.ndim == 3 and getattr(self.network, "cls_token", None) is not None
        return final[:, 0] if has_class_token else patches.mean(1), patches

    @property
    def _last_block_index(self) -> int:
        return len(self.network.feature_info) - 1

    def _forward_sparse(self, images: Tensor, block_indices: list[int]) -> tuple[Tensor, list[Tensor]]:
        """Compute `forward_with_blocks`, but backpropagate through the last MLP for the pooled tokens only."""
        vit, norm_index = self.network, ("before", "after").index(self.parts.norms)
        with self._enable_mixed_precision(images.device):
            tokens, outputs = forward_to_last_block(vit, self._preprocess_images(images), block_indices)
            token, patches = self.split_tokens(forward_last_attention(vit, tokens))
            _, token = forward_last_mlp(vit, token)  # First, or autocast would cache weights cast without gradients.
            with torch.no_grad():
                norms = forward_last_mlp(vit, patches)[norm_index].norm(dim=-1)
                top_indices = norms.topk(min(self.parts.count, patches.shape[1])).indices
            pooled = forward_last_mlp(vit, patches.take_along_dim(top_indices[..., None], dim=1))
        part_vector = pool_top_patches(pooled[1], pooled[norm_index].norm(dim=-1), self.parts.count)
        return torch.stack([token, part_vector], dim=1), outputs

    def _enable_mixed_precision(self, device: torch.device) -> torch.autocast:
        """In bf16 on a CPU, unfused attention trains three to five times as fast as the fused kernel."""
        use_fused_kernel = device.type != "cpu" or self.precision == "fp32"
        for attention in self._attention_layers:
            if attention.fused_attn != use_fused_kernel:  # Without a write, a compiled step has no side effect.
                attention.fused_attn = use_fused_kernel
        return enable_autocast(device, self.precision)

    def _preprocess_images(self, images: Tensor) -> Tensor:
        if self._input_shape and self._input_shape != images.shape[-2:]:
            images = interpolate(images, self._input_shape, mode="bilinear", antialias=True)
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)


class BlockEncoder(Encoder):
    """An encoder whose readout covers every block of a ViT."""

    def forward(self, images: Tensor) -> Tensor:
        """Return (batch, blocks, 2, width) in fp32: the global token and the mean patch, after the final norm."""
        with self._enable_mixed_precision(images.device):
            if self._has_class_tokens():
                blocks = self.network.forward_intermediates(
                    self._preprocess_images(images),
                    return_prefix_tokens=True,
                    norm=True,
                    output_fmt="NLC",
                    intermediates_only=True,
                )
                pairs = [(prefix[:, 0], patches) for patches, prefix in blocks]
            else:
                pairs = [self.split_tokens(self.forward_features(images))]
        return torch.stack([torch.stack([token.float(), patches.float().mean(1)], 1) for token, patches in pairs], 1)

    def _has_class_tokens(self) -> bool:
        forward = getattr(self.network, "forward_intermediates", None)
        returns_prefix = forward is not None and "return_prefix_tokens" in inspect.signature(forward).parameters
        return returns_prefix and getattr(self.network, "cls_token", None) is not None


def pool_top_patches(patches: Tensor, norms: Tensor, count: int) -> Tensor:
    """Part attention, Eq. 1 of the dual-stream paper: the softmax-weighted mean of the `count` highest-norm patches."""
    top = norms.topk(min(count, norms.shape[1]))
    selected = patches.take_along_dim(top.indices[..., None], dim=1)
    return (top.values.softmax(1)[..., None] * selected).sum(1)


def can_split_last_block(network: Any) -> bool:
    """Whether this is a standard ViT, whose last MLP acts per token and so can run on the pooled tokens only."""
    is_standard = type(network) is VisionTransformer and type(network.blocks[-1]) is Block
    return is_standard and network.cls_token is not None and len(network.blocks) > 1


def forward_to_last_block(vit: Any, images: Tensor, block_indices: list[int]) -> tuple[Tensor, list[Tensor]]:
    """Return the input tokens of the last block, and earlier blocks' outputs as (batch, channels, height, width)."""
    indices = sorted({*block_indices, len(vit.blocks) - 2})
    outputs = vit.forward_intermediates(
        images, indices, return_prefix_tokens=True, stop_early=True, intermediates_only=True
    )
    patches, prefix = outputs[-1]
    tokens = torch.cat([prefix, patches.flatten(2).mT], dim=1)
    return tokens, [outputs[indices.index(block_index)][0] for block_index in block_indices]


def forward_last_attention(vit: Any, tokens: Tensor) -> Tensor:
    block = vit.blocks[-1]
    attended: Tensor = tokens + block.drop_path1(block.ls1(block.attn(block.norm1(tokens))))
    return attended


def forward_last_mlp(vit: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the network's output for `tokens` in fp32, before and after the final normalization."""
    block = vit.blocks[-1]
    raw = tokens + block.drop_path2(block.ls2(block.mlp(block.norm2(tokens))))
    return raw.float(), vit.norm(raw).float()
