from petreid import export_model
from tests import harness


def test_model_card_lists_no_threshold_for_a_gallery_of_zero_animals(pets, tmp_path):
    """Three animals have enough pairs of photos for one gallery photo, but too few pairs of animals."""
    harness.run_test_trial(pets, tmp_path / "runs", {"method": "zero_shot", "split.val": 3})
    thresholds = export_model(tmp_path / "runs", tmp_path / "model")[-1]
    assert thresholds.notes == ["There were too few validation animals to set a threshold."]
