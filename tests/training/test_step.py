"""Compiling, recomputing and replaying a step as a CUDA graph change its speed and memory, and not its result."""

import pytest
import torch

from petreid.models import blocks
from petreid.runtime.device import forbid_synchronization
from petreid.training import compilation
from petreid.training.step import StepRunner
from petreid.training.trainer import create_training_state, run_epochs
from tests import harness
from tests.compatibility.golden import GOLDEN
from tests.training.simulated_graph import SimulatedGraph, simulate_cuda_graphs

TINY_ENCODERS = {"backbone": str(GOLDEN / "encoders" / "vit"), "clip": str(GOLDEN / "encoders" / "clip")}
DVE_AND_PROMPTS = {"method": "dual_stream", "dve.weight": 0.5, "dve.block": 0, "prompt.weight": 0.5}
INDIVAID = {"method": "indivaid", "prompt.epochs": 1, "train.epochs": 1, "stage2.i2t": 1, "stage2.t2i": 1}
GPU = {"gpu": 1, "gpu_gb": 8}
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need an NVIDIA GPU")
CASES = pytest.mark.parametrize(
    ("changes", "epoch"),
    [(DVE_AND_PROMPTS, 0), (DVE_AND_PROMPTS, 1), (INDIVAID, 0), (INDIVAID, 1)],
    ids=["dual_stream frozen", "dual_stream tuned", "indivaid stage 1", "indivaid stage 2"],
)


def start_method(pets, changes, epoch, **resources):
    """Return a method in training mode, and the inputs of two steps of equal batch size."""
    settings = TINY_ENCODERS | {"neck.dropout": 0, "prompt.batch": 4} | changes
    method = harness.make_test_method(pets, settings, **resources)
    method.fit_closed_form()
    batches = method.start_epoch(epoch)[:2]
    return method.train(), [method.prepare_inputs(batch) for batch in batches]


def compute_gradients(method, compute_losses, inputs):
    losses = compute_losses(inputs)
    parameters = {name: parameter for name, parameter in method.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(losses["total"], list(parameters.values()), allow_unused=True)
    return {name: loss.detach() for name, loss in losses.items()} | {
        name: gradient for name, gradient in zip(parameters, gradients, strict=True) if gradient is not None
    }


@CASES
def test_compute_losses_traces_once_without_graph_breaks(pets, changes, epoch):
    method, steps = start_method(pets, changes, epoch)
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        method.compute_losses, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph.forward
    )
    for inputs in steps:
        assert not any(tensor.requires_grad for tensor in inputs.values())
        expected = compute_gradients(method, method.compute_losses, inputs)
        torch.testing.assert_close(compute_gradients(method, compiled, inputs), expected)
    assert len(graphs) == 1


def make_method(pets, changes, **resources):
    method = harness.make_test_method(pets, TINY_ENCODERS | {"train.epochs": 3} | changes, **resources)
    method.fit_closed_form()
    return method


def train_losses(method):
    return [epoch.losses["total"] for epoch in run_epochs(create_training_state(method))]


@pytest.fixture
def always_compile(monkeypatch):
    monkeypatch.setattr(compilation, "MIN_COMPILED_FLOPS", {"cpu": 0, "cuda": 0})
    monkeypatch.setattr(compilation, "find_spec", lambda name: True)
    torch.compiler.reset()


def test_all_trials_of_a_shape_share_one_compiled_block(pets, always_compile, monkeypatch):
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph.forward

    compiled = torch.compile(blocks._call_forward, fullgraph=True, dynamic=False, backend=record_graph)
    monkeypatch.setattr(blocks, "_compile_forward", lambda: compiled)
    for changes in ({}, {"dve.weight": 0.1}, {"dve.weight": 0}, {"seed": 1}, {"train.backbone_lr": 1e-3}):
        method = make_method(pets, DVE_AND_PROMPTS | changes, recompute=0.5 * ("seed" in changes))
        train_losses(method)
        assert method.compilation.compiles
    assert len(graphs) == 1


@pytest.mark.parametrize("resources", [{}, pytest.param(GPU, marks=requires_cuda)], ids=["cpu", "cuda"])
def test_compiled_blocks_train_as_eager_ones_do(pets, resources, request):
    expected = train_losses(make_method(pets, DVE_AND_PROMPTS, **resources))
    request.getfixturevalue("always_compile")
    method = make_method(pets, DVE_AND_PROMPTS, **resources)
    compiled = train_losses(method)
    assert method.compilation.compiles, method.compilation.reason
    assert compiled == pytest.approx(expected, rel=1e-4)
    assert train_losses(make_method(pets, DVE_AND_PROMPTS, recompute=1, **resources)) == compiled


def test_failing_compiler_leaves_the_step_eager_and_gives_the_reason(pets, always_compile, monkeypatch):
    def fail(graph, inputs):
        raise OSError("Python.h is missing")

    monkeypatch.setattr(blocks, "_compile_forward", lambda: torch.compile(blocks._call_forward, backend=fail))
    method, eager = make_method(pets, DVE_AND_PROMPTS), make_method(pets, DVE_AND_PROMPTS)
    eager.compilation = eager.compilation._replace(compiles=False)
    assert train_losses(method) == train_losses(eager)
    assert not method.compilation.compiles
    assert "Python.h is missing" in method.compilation.reason


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=requires_cuda)])
def graph_resources(request, monkeypatch):
    if request.param == "cuda":
        return GPU
    simulate_cuda_graphs(monkeypatch)
    return {}


def make_captured_and_eager(pets, changes, resources):
    captured, eager = (make_method(pets, changes, **resources) for _ in range(2))
    captured.compilation = captured.compilation._replace(captures=True, reason="")
    eager.compilation = eager.compilation._replace(captures=False)
    return captured, eager


@pytest.mark.parametrize(
    ("changes", "recompute"),
    [
        (DVE_AND_PROMPTS | {"dve.exchange": True}, 0),
        (DVE_AND_PROMPTS | {"precision": "bf16"}, 1),
        (DVE_AND_PROMPTS | {"precision": "fp16"}, 0),
        (INDIVAID | {"prompt.batch": 8}, 0),  # Stage 1 has two batch sizes.
    ],
    ids=["dual_stream", "bf16 recomputed", "fp16", "indivaid"],
)
def test_cuda_graph_trains_as_eager_steps_do(pets, changes, recompute, graph_resources):
    captured, eager = make_captured_and_eager(pets, changes, graph_resources | {"recompute": recompute})
    assert train_losses(captured) == pytest.approx(train_losses(eager), rel=1e-4)
    assert captured.compilation.captures, captured.compilation.reason
    if not graph_resources:
        torch.testing.assert_close(captured.state_dict(), eager.state_dict(), rtol=0, atol=0)


@requires_cuda
@CASES
def test_step_never_waits_for_the_gpu(pets, changes, epoch):
    method = make_method(pets, changes | {"prompt.batch": 4}, **GPU)
    runner, (first, second, *_) = StepRunner(create_training_state(method)), method.start_epoch(epoch)
    runner.run_step(first)
    with forbid_synchronization():
        losses = runner.run_step(second)
    assert losses["total"].isfinite()


def test_graph_that_does_not_reproduce_the_loss_is_not_used(pets, monkeypatch):
    simulate_cuda_graphs(monkeypatch)
    monkeypatch.setattr(SimulatedGraph, "replay", lambda graph: None)
    method, eager = make_captured_and_eager(pets, DVE_AND_PROMPTS, {})
    assert train_losses(method) == train_losses(eager)
    assert "the graph's loss is" in method.compilation.reason


def test_step_that_synchronizes_is_not_captured(pets, graph_resources):
    method, eager = make_captured_and_eager(pets, {"loss": "triplet"}, graph_resources)
    assert train_losses(method) == pytest.approx(train_losses(eager), rel=1e-4)
    assert "synchroniz" in method.compilation.reason


@pytest.mark.parametrize("resources", [{}, pytest.param(GPU, marks=requires_cuda)], ids=["cpu", "cuda"])
@pytest.mark.parametrize("changes", [DVE_AND_PROMPTS, INDIVAID], ids=["dual_stream", "indivaid"])
def test_deterministic_trial_repeats_exactly(pets, changes, resources):
    methods, modes = [make_method(pets, changes | {"train.deterministic": True}, **resources) for _ in range(2)], set()
    next(methods[0].backbone.parameters()).register_hook(
        lambda gradient: modes.add(torch.are_deterministic_algorithms_enabled())
    )
    assert train_losses(methods[0]) == train_losses(methods[1])
    torch.testing.assert_close(*(method.state_dict() for method in methods), rtol=0, atol=0)
    assert modes == {True}
    assert not torch.are_deterministic_algorithms_enabled()
