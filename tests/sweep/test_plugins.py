import numpy as np
import pytest

from petreid import InputError, load_model
from tests import harness

PLUGIN_SOURCE = """
from __future__ import annotations
import torch
from torch import nn
from petreid.training.fine_tuning import FineTuning

class Stripes(nn.Sequential):
    def __init__(self, *, width: int = 8):
        super().__init__(nn.Conv2d(3, width, 8, stride=8), nn.ReLU(), nn.Conv2d(width, width, 1))

class Linear(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.layer = nn.Linear(recipe.encoders["backbone"].width, recipe.settings.neck.dim)

    def forward(self, readouts):
        return self.layer(readouts["backbone"][:, 0])

class Shrinking(FineTuning):
    Head = Linear

    def __init__(self, context: KnownOnlyToTypeCheckers, *, penalty: float = 0.1):
        super().__init__(context)
        self.penalty = penalty

    def losses(self, batch):
        losses, size = super().losses(batch), self.head.layer.weight.square().sum()
        return losses | {"total": losses["total"] + self.penalty * size, "size": size}
"""


@pytest.fixture
def plugin_path(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN_SOURCE)
    return tmp_path / "plugin.py"


def test_plugin_backbone_and_method_receive_typed_settings_and_load_only_if_trusted(pets, tmp_path, plugin_path):
    overrides = {
        "backbone": f"{plugin_path}:Stripes",
        "method": f"{plugin_path}:Shrinking",
        "own.width": "12",
        "own.penalty": "2",
    }
    trial = harness.run_test_trial(pets, tmp_path / "runs", overrides)
    record = trial.read_record()
    assert (record.settings["own.width"], record.settings["own.penalty"]) == (12, 2.0)
    assert record.code == {"backbone": PLUGIN_SOURCE, "method": PLUGIN_SOURCE}
    assert "size" in record.epochs[0].losses

    plugin_path.unlink()
    with pytest.raises(InputError, match="trust_code"):
        load_model(trial.path)
    table = harness.plan_test_trial(pets).table
    embeddings = load_model(trial.path, trust_code=True).embed(table["path"][table["split"] == "query"].tolist())
    np.testing.assert_allclose(embeddings, trial.read_arrays("embeddings")["query"], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "overrides", "extra_source", "message"),
    [
        ("Stripe", {}, "", "Did you mean 'Stripes'"),
        ("Stripes", {"own.width": "wide"}, "", "own.width cannot be 'wide'"),
        ("Stripes", {"own.widht": 3}, "", "Did you mean 'own.width'"),
        ("Stripes", {}, "def broken(:", "cannot be loaded: SyntaxError"),
        ("Stripes", {}, "def later():\n    import plugin", "in one file"),
        ("Stripes", {}, "def later():\n    from helpers.sizes import WIDTH", "imports helpers.sizes"),
    ],
)
def test_plugin_errors_are_reported_before_any_work(
    pets, tmp_path, plugin_path, name, overrides, extra_source, message
):
    plugin_path.write_text(PLUGIN_SOURCE + extra_source)
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers" / "sizes.py").write_text("WIDTH = 8")
    with pytest.raises(InputError, match=message):
        harness.run_test_trial(pets, tmp_path / "runs", {"backbone": f"{plugin_path}:{name}"} | overrides)
    assert not (tmp_path / "runs").exists()
