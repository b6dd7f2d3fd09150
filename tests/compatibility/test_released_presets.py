"""Trial ids under each preset's real defaults, from stored descriptions of the pretrained encoders.

`stored_encoders` is the only code here that uses internal names. Update it when they move; never update the ids.
"""

import pytest

from petreid import Study
from petreid.config.encoder_spec import EncoderSpec, TextEncoderSpec
from tests.compatibility import golden

PRESETS = golden.read_json(golden.GOLDEN / "presets.json")


@pytest.fixture
def stored_encoders(monkeypatch):
    """Replace the two lookups that would download and load 2 GB of weights."""

    def get_encoder(name, weights, settings, *args, **kwargs):
        key = f"{name} {settings.shape} {settings.picture.normalise}"
        return EncoderSpec.model_validate(PRESETS["encoders"][key])

    def get_text_encoder(name, *args, **kwargs):
        return TextEncoderSpec.model_validate(PRESETS["text_encoders"][name])

    monkeypatch.setattr("petreid.sweep.resolution.resolve_encoder_spec", get_encoder)
    monkeypatch.setattr("petreid.sweep.resolution.resolve_text_encoder", get_text_encoder)


def plan_trials(root, output_directory, preset, points):
    """Return the method of each planned trial, by trial id."""
    options = golden.get_run_options(root) | {"preset": preset}
    plan = Study("presets", points, PRESETS["base"]).run(out=output_directory, dry_run=True, **options)
    return dict(zip(plan["trial"], plan["method"], strict=True))


@pytest.mark.usefixtures("stored_encoders")
@pytest.mark.parametrize("preset", PRESETS["trials"])
def test_preset_keeps_released_trial_ids(root, tmp_path, preset):
    assert plan_trials(root, tmp_path, preset, PRESETS["points"]) == PRESETS["trials"][preset]


def test_hub_encoder_keeps_released_trial_id(root, tmp_path):
    """Describes the real ViT-Tiny, which the other tests download anyway, so that the lookup is covered too."""
    (trial,) = plan_trials(root, tmp_path, "demo", [{"method": "vit"}]).items()
    assert trial in PRESETS["trials"]["demo"].items()
