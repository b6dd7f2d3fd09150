import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import adjust_saturation

from petreid import InputError
from petreid.batches.transforms import RANDOM_VALUE_COUNT, View, augment_images
from petreid.config.sections import AugmentSettings
from tests import harness

NO_AUGMENTATION = {"augment.crop": 0, "augment.jitter": 0, "augment.flip": False, "picture.aspect": 0.5}


def test_plain_view_is_the_resized_photo(pets):
    context = harness.make_test_method(pets).context
    with Image.open(context.table["path"][5]) as photo:
        expected = np.asarray(photo.convert("RGB").resize((32, 32), Image.Resampling.BICUBIC)) / 255
    assert np.abs(context.renderer.render_views([View(5)])[0].permute(1, 2, 0).numpy() - expected).mean() < 0.01


def test_cache_images_rejects_a_photo_that_changed_after_planning(pets, tmp_path, monkeypatch):
    monkeypatch.setenv("PETREID_CACHE", str(tmp_path / "cache"))
    context = harness.make_test_method(shutil.copytree(pets, tmp_path / "pets")).context
    shutil.copy(context.table["path"][1], context.table["path"][0])
    with pytest.raises(InputError, match="has changed"):
        context.renderer.cache_images([View(0)])


def test_render_views_does_not_depend_on_the_rest_of_the_batch(pets):
    renderer = harness.make_test_method(pets, {"augment.pad": 2, "augment.erase": 0.5}).context.renderer
    views = [View(row, number) for row in range(5) for number in range(-1, 3)]
    batched = renderer.render_views(views)
    assert torch.equal(batched, torch.cat([renderer.render_views([view]) for view in views]))
    assert len(batched.flatten(1).unique(dim=0)) == 20
    assert 0 <= batched.min() < batched.max() <= 1


def test_odd_views_are_flipped(pets):
    renderer = harness.make_test_method(pets, {"augment.crop": 0, "augment.jitter": 0}).context.renderer
    plain, odd, even = renderer.render_views([View(0, 0), View(0, 1), View(0, 2)])
    torch.testing.assert_close(odd, plain.flip(-1))
    torch.testing.assert_close(even, plain)


def test_padding_translates_by_whole_pixels_with_zero_fill(pets):
    renderer = harness.make_test_method(pets, NO_AUGMENTATION | {"augment.pad": 2}).context.renderer
    padded = torch.nn.functional.pad(renderer.render_views([View(0)])[0], (2, 2, 2, 2))
    crops = torch.stack([padded[:, y : y + 32, x : x + 16] for y in range(5) for x in range(5)])
    augmented = renderer.render_views([View(0, number) for number in range(1, 301)])
    errors = (augmented[:, None] - crops).abs().amax((2, 3, 4))
    assert errors.amin(1).max() < 1e-4
    assert len(errors.argmin(1).unique()) == 25


def test_random_erasing_replaces_a_box_in_half_of_the_views(pets):
    renderer = harness.make_test_method(
        pets, NO_AUGMENTATION | {"augment.erase": 0.5, "image_size": 64}
    ).context.renderer
    augmented = renderer.render_views([View(0, number) for number in range(1, 201)])
    changed = (augmented - renderer.render_views([View(0)])).abs().amax(1) > 1e-4
    boxes = changed.any(1)[:, None] & changed.any(2)[:, :, None]
    area_fractions = boxes.float().mean((1, 2))
    assert 0.4 < (area_fractions > 0).float().mean() < 0.6
    assert 0.015 < area_fractions[area_fractions > 0].min() < 0.05 < 0.3 < area_fractions.max() < 0.36
    assert changed.sum() > 0.99 * boxes.sum()


def test_jitter_applies_saturation_then_contrast_then_brightness():
    image = torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    random_values = torch.zeros(1, 1 + RANDOM_VALUE_COUNT)
    random_values[0, 7:10] = torch.tensor([-0.5, 0.4, 0.8])
    saturated = adjust_saturation(image * 0.5 + 0.25, 1.4)
    expected = (0.5 + (saturated - 0.5) * 1.2) * 0.75
    actual = augment_images(image * 0.5 + 0.25, random_values, AugmentSettings(crop=0, jitter=0.5))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
