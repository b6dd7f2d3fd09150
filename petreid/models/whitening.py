"""Whitening: a closed-form linear map that shrinks within-class variation, such as pose and lighting."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from petreid.config.sections import WhiteningSettings


class Scatter:
    """The within-class scatter of labelled features, and their between-class scatter after whitening."""

    def __init__(self, features: Tensor, labels: Tensor, settings: WhiteningSettings) -> None:
        unit_features, labels = normalize(features.cpu()), labels.cpu().unique(return_inverse=True)[1]
        self.mean, dim = unit_features.mean(0), features.shape[1]
        residuals = unit_features - _compute_class_means(unit_features, labels)[labels]
        variances, self._within_axes = _compute_principal_axes(residuals)
        # With one photo per animal the covariance is zero, and the transform only centers.
        ridge = settings.shrink * variances.sum() / dim + 1e-12
        self._within_gains = (ridge / (variances + ridge)) ** settings.power - 1
        whitened = normalize(self._whiten_centered(unit_features - self.mean))
        variances, self._between_axes = _compute_principal_axes(_compute_class_means(whitened, labels))
        self._between_gains = variances / (variances + 1 / dim)  # Near zero for low-variance axes, which are noise.

    def transform_features(self, centered: Tensor, emphasis: float) -> Tensor:
        whitened = self._whiten_centered(centered)
        return whitened + (whitened @ self._between_axes * (emphasis * self._between_gains)) @ self._between_axes.T

    def _whiten_centered(self, centered: Tensor) -> Tensor:
        return centered + (centered @ self._within_axes * self._within_gains) @ self._within_axes.T


def _compute_class_means(rows: Tensor, labels: Tensor) -> Tensor:
    counts = labels.bincount()
    return rows.new_zeros(len(counts), rows.shape[1]).index_add_(0, labels, rows) / counts[:, None]


def _compute_principal_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean squares along the axes that `rows` span, and those axes as columns."""
    use_row_gram = len(rows) < rows.shape[1]  # The smaller of the two Gram matrices.
    values, vectors = torch.linalg.eigh((rows @ rows.T if use_row_gram else rows.T @ rows).double())
    is_nonzero = values > 1e-6 * values[-1].clamp(min=1e-6)
    axes = vectors[:, is_nonzero].float()
    return values[is_nonzero].float() / len(rows), normalize(rows.T @ axes, dim=0) if use_row_gram else axes


class Whitening(nn.Module):
    """The fitted transform. Before `fit_scatter`, it only normalizes."""

    mean: Tensor
    matrix: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("matrix", torch.eye(dim))

    def whiten_features(self, features: Tensor) -> Tensor:
        return normalize((normalize(features) - self.mean) @ self.matrix)

    def fit_scatter(self, scatter: Scatter, emphasis: float) -> None:
        self.mean.copy_(scatter.mean)
        self.matrix.copy_(scatter.transform_features(torch.eye(len(self.mean)), emphasis))
