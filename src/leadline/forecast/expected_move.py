"""From probabilities to the expected move in ticks, which a strategy can set against its costs."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from leadline.data.market import Floats, Market
from leadline.features.labels import Labeller
from leadline.forecast.baselines import MOVE_OUTPUT, UP_OUTPUT, subsample
from leadline.forecast.dataset import Dataset
from leadline.forecast.inference import Logits
from leadline.forecast.scoring.bootstrap import block_of_event, standard_error

_MAX_FITTED_EVENTS = 500_000

Probabilities = TypeVar("Probabilities", Floats, Tensor)


def signed_probability(p_up: Probabilities, p_move: Probabilities) -> Probabilities:
    """Returns the probability of a rise less that of a fall. The expected move is a multiple of it."""
    signed: Probabilities = p_move * (2 * p_up - 1)
    return signed


def signed_probability_of(probabilities: Probabilities) -> Probabilities:
    """Returns `signed_probability` from [..., 2], the layout of the logits."""
    return signed_probability(probabilities[..., UP_OUTPUT], probabilities[..., MOVE_OUTPUT])


@dataclass(frozen=True)
class ExpectedMoveFit:
    """The coefficients that strategies trade by, keyed by horizon. They are stored with the model, by these names."""

    ticks_per_lean: dict[str, float]  # the expected move per unit of signed probability
    typical_ticks: dict[str, float]  # the root mean square of the expected move on the validation part


def fit_expected_moves(market: Market, data: Dataset, logits: Logits, latency_ns: int) -> ExpectedMoveFit:
    """Fits the move that is left once an order has arrived, by least squares on the validation part's logits.

    The slope is shrunk by 1 - 1 / t², so one that is within its standard error of 0 becomes 0.
    """
    market = market.window(*data.split.cuts)
    rows, labeller = subsample(slice(0, len(market)), _MAX_FITTED_EVENTS), Labeller(market)
    events, logits = range(len(market))[rows], logits[rows]
    fit = ExpectedMoveFit({}, {})
    for h, (horizon, span) in enumerate(data.spans.items()):
        probabilities = torch.stack([logits.of("model", h, output) for output in (UP_OUTPUT, MOVE_OUTPUT)], 1).sigmoid()
        moves, known = labeller.moves(events, horizon, latency_ns)
        moves = moves * (market.instrument.tick_nanos / data.tick_nanos)
        signed = signed_probability_of(probabilities).cpu().numpy()[known].astype(np.float64)
        mean_square = float(np.mean(signed * signed)) if len(signed) else 0.0
        raw_slope = float(np.mean(signed * moves)) / mean_square if mean_square else 0.0
        slope = 0.0
        if raw_slope > 0:
            block = block_of_event(torch.from_numpy(np.flatnonzero(known)), len(known), -(-span // rows.step))
            error = standard_error(torch.from_numpy(signed * (moves - raw_slope * signed)), block) / mean_square
            slope = raw_slope * max(1 - (error / raw_slope) ** 2, 0)
        fit.ticks_per_lean[str(horizon)] = slope
        fit.typical_ticks[str(horizon)] = slope * mean_square**0.5
    return fit
