import numpy as np
import pytest
from PIL import Image

from petreid.audits.corruptions import CORRUPTIONS
from petreid.data.image_io import load_photo
from petreid.matching.image_quality import QualityIssue, detect_quality_issue


@pytest.fixture(scope="module")
def dog_images(real_data):
    paths = sorted((real_data / "MPDD/pytorch/train").iterdir())[::15]
    return [load_photo(path, 224).resize((224, 224), Image.Resampling.BICUBIC) for path in paths]


def compute_issue_rate(images, issue):
    return np.mean([detect_quality_issue(image) is issue for image in images])


def corrupt_images(images, corruption):
    return [CORRUPTIONS[corruption](image, np.random.default_rng(0)) for image in images]


def test_quality_check_accepts_clean_dark_noisy_and_compressed_images(dog_images):
    for images in (dog_images, *(corrupt_images(dog_images, corruption) for corruption in ("dark", "noise", "jpeg"))):
        assert compute_issue_rate(images, None) > 0.85


def test_quality_check_detects_upscaled_images(dog_images):
    assert compute_issue_rate(corrupt_images(dog_images, "low_resolution"), QualityIssue.NO_DETAIL) > 0.75


def test_quality_check_detects_motion_blur_in_both_directions(dog_images):
    blurred = corrupt_images(dog_images, "motion_blur")
    assert compute_issue_rate(blurred, QualityIssue.MOTION_BLUR) > 0.7
    assert (
        compute_issue_rate([image.transpose(Image.Transpose.ROTATE_90) for image in blurred], QualityIssue.MOTION_BLUR)
        > 0.7
    )


def test_quality_check_detects_small_and_blank_images():
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8))
    assert detect_quality_issue(noise) is None
    assert detect_quality_issue(noise.crop((0, 0, 56, 56))) is QualityIssue.TOO_SMALL
    assert detect_quality_issue(Image.new("RGB", (500, 500), "white")) is QualityIssue.NO_DETAIL
