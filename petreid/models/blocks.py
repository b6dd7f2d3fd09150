"""Changes how a backbone's blocks run in training: as compiled kernels, and with their activations recomputed."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_RECOMPILE_LIMIT = 256
"""Beyond its limit, torch would run new shapes uncompiled, so a result would depend on the worker's earlier trials."""


def configure_blocks(network: Any, *, compiles: bool, recompute: float) -> None:
    """Compile the blocks of `network`, and recompute the activations of the first `recompute` of them.

    All the blocks of a shape share one compiled function, across trials too. It contains no loss weight, seed or
    learning rate, so changing those compiles nothing. Without a flat `blocks` list, all or no blocks are recomputed.
    """
    blocks = getattr(network, "blocks", None)
    if not isinstance(blocks, nn.Sequential | nn.ModuleList):
        if recompute:
            network.set_grad_checkpointing()
        return
    for index, block in enumerate(blocks):
        forward = _compile_forward() if compiles else _call_forward
        if index < math.ceil(recompute * len(blocks)):
            forward = partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=_is_stochastic(block))
        block.forward = partial(_run_block, forward, ref(block))  # A cycle would keep the weights until a collection.


def _is_stochastic(block: nn.Module) -> bool:
    """Whether recomputation must restore the random generator, which a CUDA graph may not allow."""
    return any(getattr(module, "p", 0) or getattr(module, "drop_prob", 0) for module in block.modules())


def _run_block(forward: Callable[..., Tensor], block: Callable[[], Any], *args: Any, **kwargs: Any) -> Tensor:
    """Inference is never compiled, so that a saved model gives the embeddings that its trial was scored with."""
    return (forward if torch.is_grad_enabled() else _call_forward)(block(), *args, **kwargs)


def _call_forward(block: Any, *args: Any, **kwargs: Any) -> Tensor:
    output: Tensor = type(block).forward(block, *args, **kwargs)
    return output


@cache
def _compile_forward() -> Callable[..., Tensor]:
    torch._dynamo.config.recompile_limit = _RECOMPILE_LIMIT
    # `deterministic` stops Inductor from choosing between reductions that round differently by timing them.
    return torch.compile(_call_forward, fullgraph=True, dynamic=False, options={"deterministic": True})
