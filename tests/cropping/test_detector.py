import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from petreid.cropping.detector import Box, Detection, DetectionResult, select_subject


def test_compute_iou_matches_torchvision():
    corners = np.sort(np.random.default_rng(0).random((30, 2, 2)), axis=1).reshape(30, 4)
    actual = [[Box(*box).compute_iou(Box(*other)) for other in corners] for box in corners]
    np.testing.assert_allclose(actual, box_iou(torch.tensor(corners), torch.tensor(corners)), atol=1e-9)


def test_add_margin_is_relative_to_the_box_and_clipped_to_the_image():
    assert Box(0.2, 0.05, 0.6, 0.85).add_margin(0.15) == pytest.approx((0.14, 0, 0.66, 0.97))


@pytest.mark.parametrize(("size", "pixels"), [((300, 100), (100, 0, 200, 100)), ((50, 80), (0, 15, 50, 65))])
def test_from_center_square_gives_the_largest_centered_square(size, pixels):
    assert Box.from_center_square(size).to_pixels(size) == pixels


def test_to_pixels_covers_at_least_one_pixel():
    assert Box(0.9999, 0.9999, 1, 1).to_pixels((10, 10)) == (9, 9, 10, 10)


def test_select_subject_returns_the_largest_confident_detection():
    small, large = Box(0, 0, 0.2, 0.2), Box(0.4, 0.4, 1, 1)
    duplicate, low_score = Box(0.35, 0.4, 1, 1), Box(0, 0, 1, 1)
    detections = [Detection(*pair) for pair in ((low_score, 0.3), (duplicate, 0.85), (small, 0.99), (large, 0.9))]
    assert select_subject(detections) == DetectionResult(large, 0.9, 2)


def test_select_subject_accepts_a_low_score_and_clips_to_the_image():
    assert select_subject([Detection(Box(-0.1, 0.5, 0.5, 1.2), 0.06)]) == DetectionResult(Box(0, 0.5, 0.5, 1), 0.06, 1)
    assert select_subject([Detection(Box(1.1, 0, 1.2, 1), 0.9)]).box is None
