"""What the validation part decides after training: how much of a network to use, and the expected move."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import nnls
from threadpoolctl import threadpool_limits
from torch import Tensor

from leadline.data.market import Ints
from leadline.features.labels import Labeller, labels_of
from leadline.forecast.baselines import subsample
from leadline.forecast.dataset import Dataset
from leadline.forecast.inference import Logits
from leadline.forecast.outputs import MOVE_OUTPUT, SIZE_OUTPUT, UP_OUTPUT, ExpectedMoveFit
from leadline.forecast.pooling import root_mean_square
from leadline.forecast.predictor import FitResult, ForecastModel
from leadline.forecast.scoring.scores import Outcomes, auc, block_of_event, shrunk_slope, standard_error
from leadline.runtime.transfers import to_device

MAX_FITTED_EVENTS = 1_000_000
_CANDIDATE_FACTORS = [tenths / 10 for tenths in range(11)]
_MANY_SPANS = 300  # of a horizon, in the validation part


@dataclass(frozen=True)
class ValidationSample:
    """Evenly spread events of the validation part, in the order of time, with what followed them."""

    logits: Logits
    ts: Ints
    labels: Tensor  # [events, horizons]
    late_moves: NDArray[np.float64]  # [events, horizons], from an order's arrival, in the features' ticks, or NaN
    spans: list[float]  # how many of these events each horizon covers
    scales: NDArray[np.float64] | None = None  # with several instruments: the typical move of each event's own

    @classmethod
    def of(cls, logits: Logits, data: Dataset, max_events: int) -> Self:
        """`logits` start with the validation part. The sample holds copies, so that they can be freed."""
        part = data.market.window(*data.split.cuts)
        rows = subsample(slice(0, len(part)), max_events)
        events = np.arange(rows.start, rows.stop, rows.step)
        labels = to_device(data.labels[data.split.validation][events], logits.outputs.device)
        moves = Labeller(part).move_table(events, data.horizons, data.latency_ns)
        moves *= part.instrument.tick_nanos / data.tick_nanos
        return cls(logits[events], part.ts[events], labels, moves, [span / rows.step for span in data.spans.values()])

    @classmethod
    def joined(cls, samples: Sequence[Self]) -> Self:
        ts = np.concatenate([sample.ts for sample in samples])
        order = np.argsort(ts, kind="stable")
        moves = [sample.late_moves for sample in samples]
        scales = [np.broadcast_to(list(map(root_mean_square, own.T)), own.shape) for own in moves]
        return cls(
            Logits.joined([sample.logits for sample in samples])[order],
            ts[order],
            torch.cat([sample.labels.cpu() for sample in samples])[order],
            np.concatenate(moves)[order],
            np.sum([sample.spans for sample in samples], 0).tolist(),
            np.concatenate(scales)[order],
        )

    @property
    def whole_spans(self) -> list[int]:
        return np.ceil(self.spans).astype(int).tolist()  # type: ignore[no-any-return]


def calibrate(model: ForecastModel, fit: FitResult, sample: ValidationSample) -> None:
    """Sets the model's factors, and then the coefficients of its expected move."""
    if fit.factors is not None:
        model.factors.copy_(fit.factors)
    elif model.predictor.is_residual:
        logits, late = sample.logits, sample.labels.new_tensor(labels_of(sample.late_moves))
        model.factors.copy_(choose_factors(logits.logistic, logits.outputs, sample.labels, late, sample.whole_spans))
    with threadpool_limits(1, "blas"):  # its idle threads would spin beside PyTorch's
        model.expected_move = fit_expected_moves(sample)


def choose_factors(
    baseline: Tensor, residuals: Tensor, labels: Tensor, late_labels: Tensor, spans: Iterable[int]
) -> Tensor:
    """Returns how much of each residual logit to use, since early stopping alone does not protect long horizons.

    The logits are [horizons, 2, events], the labels [events, horizons], and the result [horizons, 2].
    """
    factors = torch.zeros(baseline.shape[:2])
    for h, span in enumerate(spans):
        for output in (UP_OUTPUT, MOVE_OUTPUT):
            now, late = (Outcomes(part[:, h], output, span) for part in (labels, late_labels))
            base, residual = baseline[h, output], residuals[h, output]
            factor = _best_factor(base[now.events], residual[now.events], now)
            gain, late_gain = (_gain_in_standard_errors(base, factor * residual, outcomes) for outcomes in (now, late))
            # The weights were chosen on these events too, which inflates a gain most where there are few.
            survives = len(labels) >= _MANY_SPANS * span and min(gain, late_gain) > 1
            factors[h, output] = factor if gain > 2 or survives else 0
    return factors


def _best_factor(baseline: Tensor, residual: Tensor, outcomes: Outcomes) -> float:
    """Returns the factor with the lowest loss, of those that do not buy calibration with a lower AUC."""
    by_loss = sorted(_CANDIDATE_FACTORS, key=lambda factor: outcomes.log_loss(baseline + factor * residual))
    min_auc = auc(baseline, outcomes.happened) or 0
    keeps_auc = (factor for factor in by_loss if (auc(baseline + factor * residual, outcomes.happened) or 0) >= min_auc)
    return next(keeps_auc, 0.0)


def _gain_in_standard_errors(baseline: Tensor, residual: Tensor, outcomes: Outcomes) -> float:
    gains = outcomes.losses(baseline[outcomes.events]) - outcomes.losses((baseline + residual)[outcomes.events])
    if not len(gains):
        return 0.0
    return float(gains.mean(dtype=torch.float64)) / max(standard_error(gains, outcomes.block), 1e-30)


def fit_expected_moves(sample: ValidationSample) -> ExpectedMoveFit:
    """Fits the move that is left once an order has arrived. Each of several instruments weighs alike.

    The term that scales with the volatility is always there for several instruments. For one, it takes a size head
    whose network validation kept, or which gains two standard errors over the slope alone.
    """
    logits, model, fit = sample.logits, sample.logits.model, ExpectedMoveFit()
    is_pooled = sample.scales is not None and logits.log_volatility is not None
    is_sized = is_pooled or model.predictor.outputs > SIZE_OUTPUT
    for h, (key, span) in enumerate(zip(map(str, model.horizons), sample.whole_spans, strict=True)):
        known, signed = ~np.isnan(sample.late_moves[:, h]), logits.signed_probability("model", h)
        ticks = torch.stack([signed, logits.sized_move(h) if is_sized else 0 * signed], 1).cpu().double().numpy()[known]
        scales = np.ones(len(ticks)) if sample.scales is None else sample.scales[known, h]
        x, moves = ticks / scales[:, None], sample.late_moves[known, h] / scales
        coefficients = np.array([shrunk_slope(x[:, 0], moves, known, span), 0])
        if is_sized and len(x):
            mix = nnls(x, moves)[0]
            mix *= shrunk_slope(x @ mix, moves, known, span)
            gains = torch.from_numpy(np.square(moves - x @ coefficients) - np.square(moves - x @ mix))
            error = standard_error(gains, block_of_event(torch.from_numpy(np.flatnonzero(known)), len(known), span))
            if is_pooled or model.factors[h, UP_OUTPUT] or gains.mean() > 2 * error:
                coefficients = mix
        fit.ticks_per_lean[key], fit.size_weight[key] = coefficients.tolist()
        fit.typical_ticks[key] = float(np.sqrt(np.square(ticks @ coefficients).mean())) if len(x) else 0.0
    return fit
