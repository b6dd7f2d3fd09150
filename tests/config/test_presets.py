import pytest

from petreid.config.presets import PRESETS, apply_preset


@pytest.mark.parametrize("name", PRESETS)
def test_apply_preset_selects_a_resnet_backbone_unless_overridden(name):
    assert apply_preset(name, {"method": "resnet", "backbone": None}).backbone.startswith("resnet")
    assert apply_preset(name, {"method": "resnet", "backbone": "convnext_nano"}).backbone == "convnext_nano"
