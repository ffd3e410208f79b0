"""Feature scaling and the two baselines. The logistic one is also the forecaster's linear path.

Logits are [..., horizons, 2]: that the mid rises given that it moves, then that it moves.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from leadline.data.features import FeatureSet
from leadline.data.labels import DOWN, FLAT, UNKNOWN, UP, Labels
from leadline.forecast.dataset import Dataset
from leadline.nn.heads import padded_linear

RISE, MOVE = 0, 1  # the last axis of the logits
CLIP = 8.0  # standard deviations
_MOST_FITTED_EVENTS = 200_000  # evenly spread; more would not move 20 coefficients
_PENALTIES = (1.0, 0.1, 1e-2, 1e-3, 1e-4)  # L2, against the mean loss; validation picks one

Matrix = NDArray[np.float64]


class Scaler(nn.Module):
    """Takes some columns of the inputs, and standardises them as the training part did."""

    centre: Tensor
    inverse_scale: Tensor

    def __init__(self, columns: slice) -> None:
        super().__init__()
        self.columns = columns
        self.register_buffer("centre", torch.zeros(columns.stop - columns.start))
        self.register_buffer("inverse_scale", torch.ones(columns.stop - columns.start))

    def forward(self, features: Tensor) -> Tensor:
        if features.is_cuda and not features.requires_grad:
            from leadline.forecast import kernels

            return kernels.scaled(features, self.columns.start, self.centre, self.inverse_scale, CLIP)
        return ((features[..., self.columns] - self.centre) * self.inverse_scale).clamp(-CLIP, CLIP)

    def fit(self, data: Dataset) -> None:
        self.fit_rows(data.features, data.split.train, data.feature_set.signs)

    def fit_rows(self, features: NDArray[np.float32], part: slice, signs: NDArray[np.float32]) -> None:
        raw = features[thinned(part, _MOST_FITTED_EVENTS), self.columns].astype(np.float64)
        # Centring a signed feature would break the mirror.
        centre = np.where(signs[self.columns] < 0, 0, raw.mean(axis=0))
        spread = np.sqrt(np.square(raw - centre).mean(axis=0))
        self.centre.copy_(torch.from_numpy(centre))
        # A feature that never varied in training has taught nothing, so it is switched off.
        self.inverse_scale.copy_(torch.from_numpy((spread > 1e-6) / np.maximum(spread, 1e-6)))


class LinearPath(nn.Module):
    """Mirror-symmetric: swapping bids and asks negates the rise logit, and leaves the move logit alone."""

    weight: Tensor
    bias: Tensor
    imbalance_weight: Tensor
    imbalance_bias: Tensor

    def __init__(self, features: FeatureSet, horizons: int) -> None:
        super().__init__()
        self._imbalance = features.names.index(features.imbalance)
        self.scaler = Scaler(slice(0, len(features)))
        self.register_buffer("weight", torch.zeros(horizons, 2, len(features)))
        for name in ("bias", "imbalance_weight", "imbalance_bias"):
            self.register_buffer(name, torch.zeros(horizons, 2))

    def forward(self, features: Tensor) -> Tensor:
        logits = padded_linear(self.scaler(features), self.weight.flatten(0, 1), self.bias.flatten())
        return logits.view(*features.shape[:-1], *self.bias.shape)

    def imbalance(self, features: Tensor) -> Tensor:
        """The baseline that sees only the two best queues, or where a bar closed in its range."""
        top = features[..., self._imbalance]
        return torch.stack([top, top.abs()], -1)[..., None, :] * self.imbalance_weight + self.imbalance_bias

    def fit(self, data: Dataset) -> None:
        """Fit on the training part, on the CPU. Validation chooses the penalty."""
        rows = [thinned(part, _MOST_FITTED_EVENTS) for part in (data.split.train, data.split.validation)]
        raw = [data.features[own].astype(np.float64) for own in rows]
        flips = data.feature_set.signs[self.scaler.columns] < 0
        self.scaler.fit(data)
        scaled = [self.scaler(torch.from_numpy(x)).numpy() for x in raw]
        top = [x[:, [self._imbalance]] for x in raw]
        for h in range(len(data.horizons)):
            labels = [data.labels[own, h] for own in rows]
            for output, used in (RISE, flips), (MOVE, ~flips):
                weight, bias = _fit([x[:, used] for x in scaled], labels, output, _PENALTIES)
                self.weight[h, output, torch.from_numpy(used)] = torch.from_numpy(weight).float()
                self.bias[h, output] = bias
                weight, bias = _fit(
                    top if output == RISE else [np.abs(x) for x in top], labels, output, _PENALTIES[-1:]
                )
                self.imbalance_weight[h, output], self.imbalance_bias[h, output] = float(weight[0]), bias


def thinned(part: slice, most: int) -> slice:
    return slice(part.start, part.stop, -((part.start - part.stop) // most))


def outcomes(labels: Labels, output: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which events have an outcome for this output, and for those, whether it happened."""
    known = (labels == UP) | (labels == DOWN) if output == RISE else labels != UNKNOWN
    return known, labels[known] == UP if output == RISE else labels[known] != FLAT


def log_losses(logits: NDArray[np.floating], happened: NDArray[np.bool_]) -> Matrix:
    losses: Matrix = np.logaddexp(0, np.where(happened, -logits, logits), dtype=np.float64)
    return losses


def _fit(
    inputs: Sequence[Matrix], labels: Sequence[Labels], output: int, penalties: Sequence[float]
) -> tuple[Matrix, float]:
    """Logistic regression. `inputs` and `labels` each hold the training part, then the validation part."""
    from sklearn.linear_model import LogisticRegression

    (known, y), (check_known, check_y) = (outcomes(own, output) for own in labels)
    x, check_x = inputs[0][known], inputs[1][check_known]
    if output == RISE and len(y) > 1:
        # With no intercept a mirrored sample has the same loss. Mirroring here only supplies both classes.
        mirrored = y != (np.arange(len(y)) % 2 == 0)
        x, y = np.where(mirrored[:, None], -x, x), y ^ mirrored
    if y.all() or not y.any():
        odds = (y.sum() + 1) / ((~y).sum() + 1)
        return np.zeros(x.shape[1]), float(np.log(odds)) if output == MOVE else 0.0

    model = LogisticRegression(fit_intercept=output == MOVE, solver="newton-cholesky", warm_start=True)
    fits = []
    for penalty in penalties:
        # Newer versions of scikit-learn take `alpha`, which is 1 / C, and warn of C.
        strength = {"alpha": penalty * len(y)} if "alpha" in model.get_params() else {"C": 1 / (penalty * len(y))}
        model.set_params(**strength).fit(x, y)
        weight, bias = model.coef_[0].copy(), float(model.intercept_[0])
        fits.append((log_losses(check_x @ weight + bias, check_y).sum(), weight, bias))
    return min(fits, key=lambda fit: fit[0])[1:]
