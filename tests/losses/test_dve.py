import pytest
import torch

from petreid.config.sections import DveSettings
from petreid.losses.dve import DveLoss, warp_images


def to_coordinates(row, column, rows, columns):
    return torch.tensor([(2 * column + 1) / columns - 1, (2 * row + 1) / rows - 1])


@pytest.mark.parametrize("exchange", [False, True])
def test_dve_loss_matches_equation_4(exchange):
    torch.manual_seed(0)
    settings = DveSettings(dim=5, exchange=exchange, shift=0.3)
    loss, plain, warped = DveLoss(6, settings), torch.randn(2, 6, 3, 4), torch.randn(2, 6, 3, 4)
    matrices = warp_images(torch.zeros(2, 3, 8, 8), settings, seed=1)[1]
    cells = [(row, column) for row in range(3) for column in range(4)]

    def normalize_vector(vector):
        return vector / vector.norm()

    def match_descriptor(descriptor, block, values):
        weights = [(descriptor @ normalize_vector(loss.head(block[:, r, c])) / 0.1).exp() for r, c in cells]
        return sum(weight * value for weight, value in zip(weights, values, strict=True)) / sum(weights)

    errors = []
    for index in range(2):
        for row, column in cells:
            descriptor, other = normalize_vector(loss.head(plain[index, :, row, column])), plain[1 - index]
            if exchange:
                descriptor = normalize_vector(
                    match_descriptor(descriptor, other, [normalize_vector(loss.head(other[:, r, c])) for r, c in cells])
                )
            true_coordinates = matrices[index, :, :2] @ to_coordinates(row, column, 3, 4) + matrices[index, :, 2]
            if true_coordinates.abs().max() <= 1:
                matched_coordinates = match_descriptor(
                    descriptor, warped[index], [to_coordinates(r, c, 3, 4) for r, c in cells]
                )
                errors.append((matched_coordinates - true_coordinates).square().sum())
    assert 0 < len(errors) < 24
    torch.testing.assert_close(loss(plain, warped, matrices), sum(errors) / len(errors))


def test_warp_images_moves_a_point_as_its_matrix_specifies():
    images = torch.zeros(20, 3, 64, 64)
    images[..., 19:22, 39:42] = 1
    warped, matrices = warp_images(images, DveSettings(), seed=0)
    for image, matrix in zip(warped[:, 0], matrices, strict=True):
        actual = to_coordinates(*(image > 0.5).nonzero().float().mean(0), 64, 64)
        assert (actual - matrix[:, :2] @ to_coordinates(20, 40, 64, 64) - matrix[:, 2]).abs().max() < 2 / 64
    scales = matrices[..., :2].det().sqrt()
    assert 0.85 <= scales.min() < 0.95 < 1.05 < scales.max() <= 1.15
    assert 20 < torch.atan2(matrices[:, 1, 0], matrices[:, 0, 0]).rad2deg().abs().max() <= 30
