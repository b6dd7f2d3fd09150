import pytest

from petreid.training import compilation
from petreid.training.compilation import plan_compilation
from tests import harness

LONG_EPOCH_STEPS = 10**9


@pytest.mark.parametrize(
    ("changes", "step_count", "device_type", "expected"),
    [
        ({}, LONG_EPOCH_STEPS, "cuda", "compiled, in a CUDA graph"),
        ({}, LONG_EPOCH_STEPS, "cpu", "not compiled (compiling pays only with CUDA)"),
        ({}, 2, "cuda", "not compiled, in a CUDA graph (compiling would take longer than it saves)"),
        ({"loss": "circle"}, LONG_EPOCH_STEPS, "cuda", "compiled (loss=circle selects its pairs on the host)"),
        (
            {"backbone": "resnet18.a1_in1k", "method": "resnet"},
            LONG_EPOCH_STEPS,
            "cuda",
            "not compiled, in a CUDA graph (only the blocks of a timm ViT share compiled code)",
        ),
        (
            {"loss": f"{harness.ROOT / 'sweeps' / 'cosface.py'}:CosFace"},
            LONG_EPOCH_STEPS,
            "cuda",
            "compiled (a CUDA graph would skip the plug-in's Python code)",
        ),
    ],
)
def test_plan_names_the_reason_for_what_is_off(pets, monkeypatch, changes, step_count, device_type, expected):
    monkeypatch.setattr(compilation, "find_spec", lambda name: True)
    monkeypatch.setenv("CC", "true")
    recipe = harness.plan_test_trial(pets, changes).job.recipe
    assert str(plan_compilation(recipe, step_count, device_type)) == expected


def test_step_is_not_compiled_without_a_compiler(pets, monkeypatch):
    recipe = harness.plan_test_trial(pets).job.recipe
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(compilation, "find_spec", lambda name: True)
    assert plan_compilation(recipe, LONG_EPOCH_STEPS, "cuda") == (False, True, "Triton needs gcc or clang")
