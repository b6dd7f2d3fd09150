import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import uniform_filter1d

from petreid.audits.corruptions import CORRUPTIONS
from petreid.cropping.cropper import FILL_COLOR

PIXELS = np.random.default_rng(0).integers(90, 160, size=(224, 224, 3), dtype=np.uint8)


def corrupt_pixels(name, pixels=PIXELS, seed=0):
    return np.asarray(CORRUPTIONS[name](Image.fromarray(pixels), np.random.default_rng(seed))).astype(float)


@pytest.mark.parametrize("name", CORRUPTIONS)
@pytest.mark.parametrize("shape", [(224, 224), (50, 90), (3, 2)])
def test_corruption_returns_a_new_image_of_the_same_size(name, shape):
    pixels = PIXELS[: shape[0], : shape[1]]
    image = Image.fromarray(pixels)
    result = CORRUPTIONS[name](image, np.random.default_rng(0))
    assert (result.size, result.mode) == (image.size, "RGB")
    assert (np.asarray(result) != pixels).any()
    np.testing.assert_array_equal(image, pixels)


@pytest.mark.parametrize(
    ("name", "region"),
    [("top", np.s_[:56]), ("bottom", np.s_[168:]), ("left", np.s_[:, :56]), ("centre", np.s_[56:168, 56:168])],
)
def test_occlusion_masks_a_quarter_of_the_image(name, region):
    expected = PIXELS.copy()
    expected[region] = FILL_COLOR
    assert expected[region].size == PIXELS.size / 4
    np.testing.assert_array_equal(corrupt_pixels(f"hide_{name}"), expected)


def test_motion_blur_is_a_horizontal_mean_of_15_pixels():
    expected = uniform_filter1d(PIXELS.astype(float), 15, axis=1, mode="nearest")
    np.testing.assert_allclose(corrupt_pixels("motion_blur"), expected, atol=0.5)


def test_noise_has_std_25_and_depends_on_the_seed():
    added = corrupt_pixels("noise") - PIXELS
    assert (added.mean(), added.std()) == pytest.approx((0, 25), abs=0.3)
    assert (corrupt_pixels("noise") == corrupt_pixels("noise")).all()
    assert (corrupt_pixels("noise") != corrupt_pixels("noise", seed=1)).any()


def test_dark_halves_the_brightness():
    np.testing.assert_allclose(corrupt_pixels("dark"), PIXELS / 2, atol=0.5)


def test_low_resolution_removes_fine_stripes_and_keeps_broad_ones():
    fine, broad = (np.broadcast_to((np.arange(224) // n % 2 * 255)[:, None], PIXELS.shape) for n in (2, 28))
    assert corrupt_pixels("low_resolution", fine.astype(np.uint8)).std() < 10
    assert corrupt_pixels("low_resolution", broad.astype(np.uint8)).std() > 110
