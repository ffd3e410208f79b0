"""Feature scaling and the two baselines. The logistic one is also the forecaster's linear path.

Logits are [..., horizons, 2]: that the mid rises given that it moves, then that it moves.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from leadline.data.market import Mask
from leadline.features.labels import DOWN, FLAT, UNKNOWN, UP, Labels
from leadline.features.sets import FeatureSet
from leadline.forecast.dataset import Dataset
from leadline.nn.heads import padded_linear
from leadline.runtime.threads import chunks, thread_map

RISE, MOVE = 0, 1  # the last axis of the logits
CLIP = 8.0  # standard deviations
_MAX_FITTED_EVENTS = 200_000  # evenly spread; more would not move 20 coefficients
_PENALTIES = (1.0, 0.1, 1e-2, 1e-3, 1e-4)  # L2, against the mean loss; validation picks one
_FITS_AT_ONCE = 5  # each holds about 150 MB
_ROWS_A_THREAD = 8192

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
        raw = _gathered(features[thinned(part, _MAX_FITTED_EVENTS), self.columns])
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

    def top(self, features: Tensor) -> Tensor:
        """The imbalance of the two best queues, or where a bar closed in its range."""
        return features[..., self._imbalance]

    def imbalance(self, top: Tensor, h: int, output: int) -> Tensor:
        """One logit of the baseline that sees only `top`."""
        weight, bias = (float(own[h, output]) for own in (self.imbalance_weight, self.imbalance_bias))
        return (top if output == RISE else top.abs()) * weight + bias

    def fit(self, data: Dataset) -> None:
        """Fit on the training part, on the CPU. Validation chooses the penalty."""
        import sklearn.linear_model  # noqa: F401  # before the limit is set, since it brings a BLAS of its own

        rows = [thinned(part, _MAX_FITTED_EVENTS) for part in (data.split.train, data.split.validation)]
        raw = [torch.from_numpy(_gathered(data.features[own])) for own in rows]
        flips = data.feature_set.signs[self.scaler.columns] < 0
        self.scaler.fit(data)
        scaled, top = [self.scaler(x).numpy() for x in raw], [self.top(x).numpy()[:, None].copy() for x in raw]
        inputs = {RISE: [x[:, flips] for x in scaled], MOVE: [x[:, ~flips] for x in scaled]}
        tops = {RISE: top, MOVE: [np.abs(x) for x in top]}
        labels = [np.array(data.labels[own]) for own in rows]
        del raw, scaled

        def fit_output(job: tuple[int, int]) -> None:
            output, h = job
            own = [part[:, h] for part in labels]
            weight, bias = _fit(inputs[output], own, output, _PENALTIES)
            self.weight.numpy()[h, output, flips == (output == RISE)], self.bias[h, output] = weight, bias
            weight, bias = _fit(tops[output], own, output, _PENALTIES[-1:])
            self.imbalance_weight[h, output], self.imbalance_bias[h, output] = float(weight[0]), bias

        with threadpool_limits(1, "blas"):
            thread_map(fit_output, list(product((RISE, MOVE), range(len(data.horizons)))), _FITS_AT_ONCE)


def thinned(part: slice, most: int) -> slice:
    return slice(part.start, part.stop, -((part.start - part.stop) // most))


def _gathered(rows: NDArray[np.float32]) -> Matrix:
    """On threads, since in a large mapped cache each row costs a page fault."""
    out = np.empty_like(rows, np.float64, subok=False)
    thread_map(lambda own: np.copyto(out[own], rows[own]), chunks(len(rows), _ROWS_A_THREAD))
    return out


def outcomes(labels: Labels, output: int) -> tuple[Mask, Mask]:
    """Which events have an outcome for this output, and for those, whether it happened."""
    known, happened = outcome_masks(labels, output)
    return known, happened[known]


def outcome_masks(labels: Any, output: int) -> tuple[Any, Any]:
    """Of an array or a tensor: which events have an outcome, and where it happened if they do."""
    return ((labels == UP) | (labels == DOWN), labels == UP) if output == RISE else (labels != UNKNOWN, labels != FLAT)


def total_log_loss(logits: Matrix, happened: Mask) -> float:
    return float(np.logaddexp(0, np.where(happened, -logits, logits)).sum())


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
        x *= np.where(mirrored, -1.0, 1.0)[:, None]
        y ^= mirrored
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
        fits.append((total_log_loss(check_x @ weight + bias, check_y), weight, bias))
    return min(fits, key=lambda fit: fit[0])[1:]
