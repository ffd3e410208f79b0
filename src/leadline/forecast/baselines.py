"""Feature scaling and the two baselines. The built-in models add their residual logits to the logistic one's."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from leadline.data.market import Float32Array, Mask
from leadline.features.labels import DOWN, FLAT, UNKNOWN, UP, Labels
from leadline.features.sets import FeatureSet
from leadline.forecast.dataset import Dataset
from leadline.forecast.outputs import CLIP, MOVE_OUTPUT, UP_OUTPUT
from leadline.nn.layers import padded_linear
from leadline.runtime.threads import chunks, thread_map

_MAX_FITTED_EVENTS = 200_000  # evenly spread; more would not move 20 coefficients
_PENALTIES = (1.0, 0.1, 1e-2, 1e-3, 1e-4)  # L2, against the mean loss; validation picks one
_MAX_PARALLEL_FITS = 10  # each holds about 150 MB
_ROWS_PER_THREAD = 8192

Matrix = NDArray[np.float64]
Probabilities = TypeVar("Probabilities", Float32Array, Tensor)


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
        self.inverse_scale[[column - self.columns.start for column in data.feature_set.unread_columns]] = 0

    def fit_rows(self, features: NDArray[np.float32], part: slice, signs: NDArray[np.float32]) -> None:
        raw = _to_float64(features[subsample(part, _MAX_FITTED_EVENTS), self.columns])
        # Centring a signed feature would break the mirror symmetry.
        centre = np.where(signs[self.columns] < 0, 0, raw.mean(axis=0))
        spread = np.sqrt(np.square(raw - centre).mean(axis=0))
        self.centre.copy_(torch.from_numpy(centre))
        # A feature that never varied in training has taught nothing, so it is switched off.
        self.inverse_scale.copy_(torch.from_numpy((spread > 1e-6) / np.maximum(spread, 1e-6)))


class Baselines(nn.Module):
    """A logistic regression on all features, which calling this gives, and one on the imbalance alone.

    Both are mirror-symmetric: swapping bids and asks negates the logit of `p_up`, and leaves that of `p_move` alone.
    """

    weight: Tensor
    bias: Tensor
    imbalance_weight: Tensor
    imbalance_bias: Tensor

    def __init__(self, features: FeatureSet, horizons: int) -> None:
        super().__init__()
        self._imbalance = features.names.index(features.baseline_feature)
        self.scaler = Scaler(slice(0, len(features)))
        self.register_buffer("weight", torch.zeros(horizons, 2, len(features)))
        for name in ("bias", "imbalance_weight", "imbalance_bias"):
            self.register_buffer(name, torch.zeros(horizons, 2))

    @property
    def device(self) -> torch.device:
        return self.weight.device

    def forward(self, features: Tensor) -> Tensor:
        logits = padded_linear(self.scaler(features), self.weight.flatten(0, 1), self.bias.flatten())
        return logits.view(*features.shape[:-1], *self.bias.shape)

    def imbalance_feature(self, features: Tensor) -> Tensor:
        """Returns the imbalance of the two best queues, or where a bar closed in its range."""
        return features[..., self._imbalance]

    def imbalance_logit(self, imbalance: Tensor, h: int, output: int) -> Tensor:
        weight, bias = float(self.imbalance_weight[h, output]), float(self.imbalance_bias[h, output])
        return (imbalance if output == UP_OUTPUT else imbalance.abs()) * weight + bias

    def parameter_count(self) -> int:
        """Counts the logistic regression's: each feature serves one output, and only `p_move` has an intercept."""
        horizons, _, features = self.weight.shape
        return horizons * (features + 1)

    def fit(self, data: Dataset) -> None:
        """Fits on the training part, on the CPU. Validation chooses the penalty."""
        import sklearn.linear_model  # noqa: F401  # before the limit is set, since it brings a BLAS of its own

        parts = [subsample(part, _MAX_FITTED_EVENTS) for part in (data.split.train, data.split.validation)]
        raw = [torch.from_numpy(_to_float64(data.features[part])) for part in parts]
        signed = data.feature_set.signs[self.scaler.columns] < 0
        columns = {UP_OUTPUT: signed, MOVE_OUTPUT: ~signed}
        self.scaler.fit(data)
        scaled = [self.scaler(x).numpy() for x in raw]
        inputs = {output: [x[:, mask] for x in scaled] for output, mask in columns.items()}
        imbalances = {UP_OUTPUT: [self.imbalance_feature(x).numpy()[:, None].copy() for x in raw]}
        imbalances[MOVE_OUTPUT] = [np.abs(x) for x in imbalances[UP_OUTPUT]]
        labels = [np.array(data.labels[part]) for part in parts]
        del raw, scaled

        def fit_output(job: tuple[int, int]) -> None:
            output, h = job
            targets = [part[:, h] for part in labels]
            weight, bias = _fit_logistic(inputs[output], targets, output, _PENALTIES)
            self.weight.numpy()[h, output, columns[output]], self.bias[h, output] = weight, bias
            weight, bias = _fit_logistic(imbalances[output], targets, output, _PENALTIES[-1:])
            self.imbalance_weight[h, output], self.imbalance_bias[h, output] = float(weight[0]), bias

        jobs = [(output, h) for output in (UP_OUTPUT, MOVE_OUTPUT) for h in range(len(data.horizons))]
        with threadpool_limits(1, "blas"):
            thread_map(fit_output, jobs, _MAX_PARALLEL_FITS)


def signed_probability(p_up: Probabilities, p_move: Probabilities) -> Probabilities:
    """Returns the probability of a rise less that of a fall."""
    signed: Probabilities = p_move * (2 * p_up - 1)
    return signed


def signed_probability_of(probabilities: Probabilities) -> Probabilities:
    """Returns `signed_probability` from [..., 2], the layout of the logits."""
    return signed_probability(probabilities[..., UP_OUTPUT], probabilities[..., MOVE_OUTPUT])


def subsample(part: slice, max_events: int) -> slice:
    """Returns evenly spread events of the part."""
    return slice(part.start, part.stop, -((part.start - part.stop) // max_events))


def _to_float64(rows: NDArray[np.float32]) -> Matrix:
    """Copies on threads, since in a large mapped cache each row costs a page fault."""
    out = np.empty_like(rows, np.float64, subok=False)
    thread_map(lambda chunk: np.copyto(out[chunk], rows[chunk]), chunks(len(rows), _ROWS_PER_THREAD))
    return out


def outcome_masks(labels: Any, output: int) -> tuple[Any, Any]:
    """Returns, for an array or a tensor of labels, which events have an outcome and at which it happened."""
    if output == UP_OUTPUT:
        return (labels == UP) | (labels == DOWN), labels == UP
    return labels != UNKNOWN, labels != FLAT


def total_log_loss(logits: Matrix, happened: Mask) -> float:
    return float(np.logaddexp(0, np.where(happened, -logits, logits)).sum())


def _fit_logistic(
    inputs: Sequence[Matrix], labels: Sequence[Labels], output: int, penalties: Sequence[float]
) -> tuple[Matrix, float]:
    """Fits a logistic regression. `inputs` and `labels` each hold the training part, then the validation part."""
    from sklearn.linear_model import LogisticRegression

    (known, happened), (valid_known, valid_happened) = (outcome_masks(part, output) for part in labels)
    x, y = inputs[0][known], happened[known]
    valid_x, valid_y = inputs[1][valid_known], valid_happened[valid_known]
    if output == UP_OUTPUT and len(y) > 1:
        # With no intercept a mirrored sample has the same loss. Mirroring here only supplies both classes.
        mirrored = y != (np.arange(len(y)) % 2 == 0)
        x *= np.where(mirrored, -1.0, 1.0)[:, None]
        y ^= mirrored
    if y.all() or not y.any():
        odds = (y.sum() + 1) / ((~y).sum() + 1)
        return np.zeros(x.shape[1]), float(np.log(odds)) if output == MOVE_OUTPUT else 0.0

    model = LogisticRegression(fit_intercept=output == MOVE_OUTPUT, solver="newton-cholesky", warm_start=True)
    fits = []
    for penalty in penalties:
        # Newer versions of scikit-learn take `alpha`, which is 1 / C, and warn of C.
        strength = {"alpha": penalty * len(y)} if "alpha" in model.get_params() else {"C": 1 / (penalty * len(y))}
        model.set_params(**strength).fit(x, y)
        weight, bias = model.coef_[0].copy(), float(model.intercept_[0])
        fits.append((total_log_loss(valid_x @ weight + bias, valid_y), weight, bias))
    return min(fits, key=lambda fit: fit[0])[1:]
