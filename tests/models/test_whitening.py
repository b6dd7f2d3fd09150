import numpy as np
import pytest
import scipy.linalg
import torch

from petreid.config.sections import WhiteningSettings
from petreid.models.whitening import Scatter, Whitening


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def fit_and_whiten(features, labels, emphasis, **settings):
    whitening, rows = Whitening(features.shape[1]), torch.tensor(features).float()
    whitening.fit_scatter(Scatter(rows, torch.tensor(labels), WhiteningSettings(**settings)), emphasis)
    return whitening.whiten_features(rows)


@pytest.mark.parametrize("dim", [12, 64], ids=["many photos", "few photos"])
@pytest.mark.parametrize(("shrink", "power", "emphasis"), [(1, 0.5, 0), (8, 1, 0), (2, 1, 1.5)])
def test_whitening_matches_the_closed_form(dim, shrink, power, emphasis):
    features, labels, identity = np.random.default_rng(0).normal(size=(30, dim)), np.arange(30) % 7, np.eye(dim)
    normalized = normalize_rows(features)
    residuals = [row - normalized[labels == label].mean(0) for row, label in zip(normalized, labels, strict=True)]
    within = sum(np.outer(residual, residual) for residual in residuals) / 30
    matrix = scipy.linalg.fractional_matrix_power(within + shrink * np.trace(within) / dim * identity, -power).real
    rows = normalize_rows((normalized - normalized.mean(0)) @ matrix)
    between = sum(np.outer(center, center) for center in (rows[labels == label].mean(0) for label in range(7))) / 7
    expected = normalize_rows(rows @ (identity + emphasis * between @ np.linalg.inv(between + identity / dim)))
    np.testing.assert_allclose(
        fit_and_whiten(features, labels, emphasis, shrink=shrink, power=power), expected, atol=1e-4
    )


def test_whitening_only_centers_with_one_photo_per_animal():
    features = np.random.default_rng(0).normal(size=(9, 16))
    expected = normalize_rows(normalize_rows(features) - normalize_rows(features).mean(0))
    np.testing.assert_allclose(fit_and_whiten(features, np.arange(9), 0), expected, atol=1e-5)
