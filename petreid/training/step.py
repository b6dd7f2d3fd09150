"""One optimizer step: eager or with compiled blocks, and on a GPU replayed as a CUDA graph."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from petreid.batches.sampler import Batch
from petreid.models.blocks import configure_blocks
from petreid.runtime.device import forbid_synchronization, seed_rng
from petreid.training.checkpoint import TrainingState
from petreid.training.method import StepInputs
from petreid.training.resource_limits import is_out_of_memory

_REPLAY_TOLERANCE = 1e-4


class StepRunner:
    """Takes the optimizer steps of a trial. None waits for the GPU, so the host prepares the next batches meanwhile."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._graphs: dict[tuple[torch.Size, ...], _StepGraph] = {}
        self._warm_phase: bool | None = None
        """The value of `method.tuned` at the last warm-up."""
        self._configure_backbone()

    def run_step(self, batch: Batch) -> dict[str, Tensor]:
        """Take one optimizer step, and return its losses on the device."""
        state = self._state
        if self._warm_phase != state.method.tuned:
            self._warm_up(batch)
        if state.method.compilation.captures:
            losses = self._replay_graph(batch)
        else:
            with seed_rng(batch.seed, "dropout"):
                losses = _backpropagate(state, state.method.losses(batch))
        state.scaler.step(state.optimizer)
        state.scaler.update()
        state.optimizer.zero_grad()
        return losses

    def _replay_graph(self, batch: Batch) -> dict[str, Tensor]:
        inputs = self._state.method.prepare_inputs(batch)
        if (shapes := _get_shapes(inputs)) not in self._graphs:  # Stage 1 of IndivAID has two batch sizes.
            self._graphs[shapes] = _StepGraph(self._state, inputs)
        with seed_rng(batch.seed, "dropout"):
            return self._graphs[shapes].replay(inputs)

    def _warm_up(self, batch: Batch) -> None:
        """Compile and capture the current phase's step. If either fails, turn it off and keep the reason."""
        state, method, start_time = self._state, self._state.method, time.perf_counter()
        self._graphs.clear()
        self._warm_phase = method.tuned
        if method.compilation.compiles and method.tuned:
            try:
                with _discard_step(state):
                    _backpropagate(state, method.losses(batch))
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                if is_out_of_memory(error):
                    raise
                method.compilation = method.compilation._replace(compiles=False, reason=_summarize_error(error))
                self._configure_backbone()
        if method.compilation.captures:
            inputs = method.prepare_inputs(batch)
            try:
                self._graphs[_get_shapes(inputs)] = _StepGraph(state, inputs)
            except _CaptureError as error:
                method.compilation = method.compilation._replace(captures=False, reason=str(error))
        method.context.cache_seconds += time.perf_counter() - start_time

    def _configure_backbone(self) -> None:
        method = self._state.method
        if method.backbone is not None and "backbone" not in method.recipe.code:
            recompute = method.context.resources.recompute
            configure_blocks(method.backbone.network, compiles=method.compilation.compiles, recompute=recompute)


class _CaptureError(Exception):
    """A CUDA graph cannot record the step, or does not reproduce its loss."""


class _StepGraph:
    """The forward and backward passes for inputs of fixed shapes.

    The optimizer stays outside the graph: it is a few fused kernels, and its learning rates change.
    """

    def __init__(self, state: TrainingState, inputs: StepInputs) -> None:
        method, stream = state.method, _get_capture_stream(torch.cuda.current_device())
        self._inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.empty_cache()  # Blocks that another stream has freed cannot serve this one.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), _discard_step(state):  # Libraries allocate their workspaces at first use.
            expected = _backpropagate(state, method.compute_losses(self._inputs))["total"]
        torch.cuda.current_stream().wait_stream(stream)
        with _discard_step(state, seed=1):  # Another seed, so that the replay below tests reseeding too.
            try:
                with torch.cuda.graph(self._graph, None, stream, "thread_local"), forbid_synchronization():
                    self._losses = _backpropagate(state, method.compute_losses(self._inputs))
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                raise _CaptureError(_summarize_error(error)) from error
            self._gradients = {parameter: parameter.grad for parameter in method.parameters()}
        with _discard_step(state):
            actual = self.replay(inputs)["total"]
        if not torch.allclose(actual, expected, rtol=_REPLAY_TOLERANCE, equal_nan=True):
            raise _CaptureError(f"the graph's loss is {actual.item():g}, expected {expected.item():g}")

    def replay(self, inputs: StepInputs) -> dict[str, Tensor]:
        """Set the parameters' gradients for `inputs`. Dropout reads the generator's current seed."""
        for name, tensor in inputs.items():
            self._inputs[name].copy_(tensor)
        self._graph.replay()
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient
        return {name: loss.clone() for name, loss in self._losses.items()}


def _backpropagate(state: TrainingState, losses: dict[str, Tensor]) -> dict[str, Tensor]:
    state.method.context.sample_host_memory()  # The activations are at their peak here.
    # In autograd's own thread, a recomputed block would see other thread settings, and so be compiled again.
    with torch.autograd.set_multithreading_enabled(False):
        state.scaler.scale(losses["total"]).backward()
    return {name: loss.detach() for name, loss in losses.items()}


@contextmanager
def _discard_step(state: TrainingState, seed: int = 0) -> Iterator[None]:
    """Undo the block's effect on the gradients, the batch norm statistics and the random generators."""
    buffers = {buffer: buffer.clone() for buffer in state.method.buffers()}
    try:
        with seed_rng(seed, "warm-up"):
            yield
    finally:
        state.optimizer.zero_grad()
        for buffer, value in buffers.items():
            buffer.copy_(value)


@cache
def _get_capture_stream(gpu_index: int) -> torch.cuda.Stream:
    """One stream for all captures, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(gpu_index)


def _get_shapes(inputs: StepInputs) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in inputs.values())


def _summarize_error(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)  # torch wraps a compiler's errors.
    return f"{type(cause).__name__}: {str(cause).strip().partition('\n')[0]}"
