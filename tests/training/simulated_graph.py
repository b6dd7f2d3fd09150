"""A CUDA graph on the CPU: it records operators and their buffers, and replays them without any Python of the model."""

from contextlib import nullcontext
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

SYNCHRONIZING_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "lift_fresh"}
"""These read a tensor on the host, or copy host data to the device."""


def detach_tensors(tree):
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class SimulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in SYNCHRONIZING_OPERATORS:
            raise RuntimeError(f"{operator} is a synchronizing operation")
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self._calls.append((operator, *detach_tensors((args, kwargs or {}, result))))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self._calls:
            for buffer, value in zip(list_tensors(result), list_tensors(operator(*args, **kwargs)), strict=True):
                buffer.copy_(value)


def simulate_cuda_graphs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", SimulatedGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, *options: graph)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    for name in ("Stream", "current_stream", "current_device", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, Mock())
