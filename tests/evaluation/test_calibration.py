from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from petreid.errors import InputError
from petreid.evaluation.calibration import CALIBRATION_FILE, SAFETY_FACTOR, Calibration


def generate_animals(rng, animal_count, photo_count, species=None, shared_offset=0.0):
    """Return a table and its unit embeddings. `shared_offset` makes all animals more similar to each other."""
    centers = np.repeat(rng.standard_normal((animal_count, 16)), photo_count, axis=0) + shared_offset
    embeddings = centers + 0.7 * rng.standard_normal(centers.shape)
    names = np.repeat([f"{species} {animal}" for animal in range(animal_count)], photo_count)
    table = pd.DataFrame({"identity": names, "digest": rng.random(len(names)), "species": species, "source": "s"})
    return table, (embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)).astype(np.float32)


def test_threshold_is_impostor_score_at_per_comparison_rate():
    table, embeddings = generate_animals(np.random.default_rng(0), 20, 5)
    pairs = [(a, b) for a, b in combinations(range(100), 2) if a // 5 != b // 5]
    scores = sorted((embeddings[a] @ embeddings[b] for a, b in pairs), reverse=True)
    calibration = Calibration.from_validation(table, embeddings, "pets")
    for photo_count in (10, 50, 150):
        expected = scores[int(0.1 / SAFETY_FACTOR * len(pairs) / photo_count) - 1]
        assert expected <= calibration.compute_threshold(0.1, photo_count, 10).score < expected + 1e-5


@pytest.mark.parametrize("size", [5, 25, 100])
def test_false_alarm_rate_stays_below_requested_rate(size):
    rng, rates = np.random.default_rng(size), []
    for _ in range(15):
        threshold = Calibration.from_validation(*generate_animals(rng, 30, 6), "pets").compute_threshold(
            0.1, 4 * size, size
        )
        gallery, queries = generate_animals(rng, size, 4)[1], generate_animals(rng, 400, 1)[1]
        rates.append(((queries @ gallery.T).max(axis=1) > threshold.score).mean())
    assert 0.01 < np.mean(rates) < 0.1


def test_gallery_beyond_supported_size_is_uncalibrated():
    calibration = Calibration.from_validation(*generate_animals(np.random.default_rng(0), 10, 10), "pets")
    assert calibration.compute_threshold(0.1, 150, 13).score is not None
    for rate, photo_count, animal_count in [(0.1, 151, 13), (0.1, 150, 14), (0.01, 150, 13)]:
        assert calibration.compute_threshold(rate, photo_count, animal_count).score is None
    assert "up to 13 animals and 150 photos" in calibration.compute_threshold(0.1, 1000, 50).basis


@pytest.mark.parametrize("animal_count", [0, 1])
def test_threshold_requires_two_validation_animals(animal_count):
    calibration = Calibration.from_validation(*generate_animals(np.random.default_rng(0), animal_count, 4), "pets")
    assert calibration.compute_threshold(0.1, 1, 1).score is None


def test_threshold_is_strictest_of_gallery_species():
    rng = np.random.default_rng(0)
    cats, dogs = generate_animals(rng, 40, 5, "cat"), generate_animals(rng, 12, 5, "dog", shared_offset=2)
    pooled = Calibration.from_validation(pd.concat([cats[0], dogs[0]]), np.concatenate([cats[1], dogs[1]]), "pets")
    species_thresholds = {
        name: Calibration.from_validation(*samples, "pets").compute_threshold(0.1, 20, 5).score
        for name, samples in [("cat", cats), ("dog", dogs)]
    }
    assert species_thresholds["cat"] < species_thresholds["dog"]
    for gallery_species, strictest in [(["cat"], "cat"), (["dog"], "dog"), (["cat", "dog"], "dog"), ([None], "dog")]:
        assert pooled.compute_threshold(0.1, 20, 5, gallery_species).score == pytest.approx(
            species_thresholds[strictest], abs=1e-5
        )
    assert pooled.compute_threshold(0.1, 20, 5, ["lion"]).score is None


def test_calibration_round_trips_and_validates_format(tmp_path):
    calibration = Calibration.from_validation(*generate_animals(np.random.default_rng(0), 5, 3), "pets")
    calibration.write_to_directory(tmp_path)
    assert Calibration.from_directory(tmp_path) == calibration
    for content, message in [('{"format": 2}', "Upgrade petreid"), ("{", "is damaged")]:
        (tmp_path / CALIBRATION_FILE).write_text(content)
        with pytest.raises(InputError, match=message):
            Calibration.from_directory(tmp_path)
