"""Checks the 8 GB budget by running real training steps on fake tensors, which have shapes but no data."""

import weakref

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from petreid.config.hardware import GB
from petreid.config.overrides import DEFAULTS
from petreid.config.presets import apply_preset
from petreid.sweep.packing import CUDA_CONTEXT_GB
from petreid.training import trainer
from petreid.training.context import TrialContext
from petreid.training.job import ResourceAllocation
from petreid.training.memory import estimate_gpu_memory_gb
from petreid.training.step import StepRunner
from tests import harness


class MemoryTracker(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.current, self.peak, self._storage_ids = 0, 0, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in self._storage_ids:
                self._storage_ids.add(id(storage))
                self.current += storage.nbytes()
                weakref.finalize(storage, self._record_release, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.current)
        return result

    def _record_release(self, key, size):
        self._storage_ids.discard(key)
        self.current -= size


def measure_peak_gb(changes, recompute):
    paper = (
        {key: DEFAULTS[key] for key in [*harness.MINIMAL_SETTINGS, "augment.views"]} | {"precision": "bf16"} | changes
    )
    planned = harness.plan_test_trial(
        (), paper | {"backbone": apply_preset("paper", changes).backbone, "train.steps": 2}
    )
    recipe, specs = planned.job.recipe, planned.job.recipe.encoders
    resources = ResourceAllocation(threads=1, recompute=recompute)
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
    context = TrialContext(recipe, planned.table, planned.job.cache, resources)
    method = trainer.make_method(context)
    method.backbone._attention_layers.clear()  # Attention stays fused, as on a GPU.
    context.fill_caches = lambda views, names: None
    context.fetch_features = lambda views, names: {
        name: torch.empty(len(views), 2, specs[name].width) for name in names
    }
    context.renderer.render_views = lambda views: torch.empty(len(views), 3, 224, 224)
    for module in method.modules():
        for tensors in (module._parameters, module._buffers):
            tensors.update(
                {name: fake_mode.from_tensor(tensor) for name, tensor in tensors.items() if tensor is not None}
            )
    with fake_mode, MemoryTracker() as tracker:
        runner = StepRunner(trainer.create_training_state(method))
        for batch in method.start_epoch(99):
            runner.run_step(batch)
    assert tracker.current >= 2 * 4 * specs["backbone"].parameters  # Adam's two moments were counted.
    peak_gb = (tracker.peak + 4 * specs["backbone"].parameters) / GB
    return peak_gb, estimate_gpu_memory_gb(recipe, context.class_count, recompute)


@pytest.mark.parametrize(
    ("changes", "recompute", "budget_gb"),
    [
        ({"dve.weight": 1.0, "dve.block": 9}, 0, 8),
        ({"dve.weight": 1.0, "dve.block": 9}, 1, 4),
        ({}, 5 / 6, 4),
        ({"method": "resnet"}, 0, 8),
    ],
    ids=str,
)
def test_estimate_bounds_the_live_tensors_and_fits_the_budget(changes, recompute, budget_gb):
    peak_gb, estimate_gb = measure_peak_gb(changes, recompute)
    assert 1.5 < peak_gb < estimate_gb < budget_gb - CUDA_CONTEXT_GB
