"""`precision=int8`: a ViT's linear layers as integer matrix products on an x86 CPU. It needs no calibration data.

Weights have a scale per output channel, and activations a scale per token. Both are first rotated by the same
orthogonal matrix, which leaves their product unchanged and spreads a ViT's outlier channels over their neighbors.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import torch
from timm.layers import Attention, GluMlp, Mlp
from torch import Tensor, nn

INT8_BATCH_SIZE = 64
"""Enough images to keep the threads of `encode_separately` busy. It changes no result."""
_GROUP_SIZE = 32
"""The number of consecutive channels that are rotated together."""
_HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 5) / _GROUP_SIZE**0.5
_ROTATION = _HADAMARD * torch.tensor([(-1) ** (row & row >> 1).bit_count() for row in range(_GROUP_SIZE)])[:, None]
"""The row signs keep the positive mean of a GELU's outputs from accumulating in one channel."""
_MAX_VALUE, _ZERO_POINT = 127, 128
_ROUNDING_OFFSET = 2.0**23
"""Adding it to a small positive float32 rounds that to an integer, which is then the low byte of the sum."""


class Int8Linear(nn.Module):
    """Replaces a frozen `nn.Linear`. Its state dict still has the float weights."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        rotated = _rotate_channels(weight.detach())
        # Without VNNI, the products of each two adjacent channels are summed in 16 bits, with saturation. Bounding
        # the sum of their weights prevents that, so every CPU computes the same integers.
        pair_sums = rotated[:, 0::2] + rotated[:, 1::2]
        scales = torch.maximum(_compute_scales(rotated), _compute_scales(pair_sums))
        integers = rotated.div_(scales).round_()
        self._scales, self._zero_points = scales.flatten(), torch.zeros(len(scales), dtype=torch.long)
        self._offsets = -_ZERO_POINT * integers.sum(1) * self._scales
        self._packed_weight = torch.ops.onednn.qlinear_prepack(integers.to(torch.int8), None)

    def __reduce__(self) -> tuple[type, tuple[Tensor, Tensor | None]]:
        """The packed weight cannot be copied or pickled, so it is rebuilt."""
        return Int8Linear, (self.weight, self.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        rotated = _rotate_channels(inputs)
        token_scales = _compute_scales(rotated)
        rounded = rotated.mul_(token_scales.reciprocal()).add_(_ROUNDING_OFFSET + _ZERO_POINT)
        outputs: Tensor = torch.ops.onednn.qlinear_pointwise(
            *(rounded.view(torch.int32).to(torch.uint8), 1.0, 0),
            *(self._packed_weight, self._scales, self._zero_points, self._offsets),
            *(1.0, 0, torch.float32, "none", [], ""),  # A float result, with no fused activation.
        )
        if self.bias is None:
            return outputs.mul_(token_scales)
        return torch.addcmul(self.bias, outputs, token_scales, out=outputs)


def quantize_network(network: nn.Module) -> nn.Module:
    """Replace the linear layers of timm's attention and MLP modules in place. Other modules may read their weights."""
    for parent in list(network.modules()):
        for name, layer in parent.named_children() if type(parent) in (Attention, Mlp, GluMlp) else ():
            if type(layer) is nn.Linear and layer.in_features % _GROUP_SIZE == 0:
                setattr(parent, name, Int8Linear(layer.weight, layer.bias))
    return network


def encode_separately(encoder: nn.Module, images: Tensor) -> Tensor:
    """Encode each image alone, on one of `torch.get_num_threads()` threads.

    Quantization amplifies differences in rounding, so an image's result must depend on neither its batch nor the
    thread count. One image's activations also fit in the CPU's cache.
    """
    thread_count = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            return torch.cat(list(pool.map(torch.inference_mode()(encoder), images.split(1))))
    finally:
        torch.set_num_threads(thread_count)  # The workers also changed the default of later threads.


def _rotate_channels(rows: Tensor) -> Tensor:
    return torch.mm(rows.reshape(-1, _GROUP_SIZE), _ROTATION).view(rows.shape)


def _compute_scales(rows: Tensor) -> Tensor:
    """Return the divisor that maps each row into [-127, 127]."""
    return torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)).clamp_(min=1e-30) / _MAX_VALUE
