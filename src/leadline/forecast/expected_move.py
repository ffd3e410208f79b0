"""From probabilities to the expected move in ticks, which a strategy can set against its costs.

The lean, `p_move * (2 * p_up - 1)`, is the chance of a rise less that of a fall. The move is a multiple of it.
"""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from leadline.data.market import Market
from leadline.features.labels import Labeller
from leadline.forecast.baselines import MOVE, RISE, thinned
from leadline.forecast.bootstrap import block_of_event, standard_error
from leadline.forecast.dataset import Dataset
from leadline.forecast.inference import Floats
from leadline.forecast.logits import Logits

_MAX_EVENTS = 500_000

Chances = TypeVar("Chances", Floats, Tensor)


def signed_probability(p_up: Chances, p_move: Chances) -> Chances:
    leans: Chances = p_move * (2 * p_up - 1)
    return leans


def signed_probability_of(probabilities: Chances) -> Chances:
    """From [..., horizons, 2]."""
    return signed_probability(probabilities[..., RISE], probabilities[..., MOVE])


@dataclass(frozen=True)
class ExpectedMoveFit:
    """The coefficients that strategies trade by, keyed by horizon. They are stored with the model, by these names."""

    ticks_per_lean: dict[str, float]  # the expected move per unit of signed probability
    typical_ticks: dict[str, float]  # the root mean square of the expected move on the validation part


def fit_expected_moves(market: Market, data: Dataset, logits: Logits, latency_ns: int) -> ExpectedMoveFit:
    """Least squares on the validation part, for the move that is left once an order has arrived.

    The slope is shrunk by 1 - 1 / t², so one that is within its standard error of 0 becomes 0.
    """
    market = market.window(*data.split.cuts)
    part, labeller = thinned(slice(0, len(market)), _MAX_EVENTS), Labeller(market)
    events, logits = range(len(market))[part], logits[part]
    fitted = ExpectedMoveFit({}, {})
    for h, (horizon, span) in enumerate(data.spans.items()):
        leans = (
            signed_probability_of(torch.stack([logits.of("model", h, output) for output in (RISE, MOVE)], 1).sigmoid())
            .cpu()
            .numpy()
        )
        moves, known = labeller.moves(events, horizon, latency_ns)
        moves, own = moves * (market.instrument.tick_nanos / data.tick_nanos), leans[known].astype(np.float64)
        slope, power = 0.0, float(np.mean(own * own)) if len(own) else 0.0
        if power and (raw := float(np.mean(own * moves)) / power) > 0:
            block = block_of_event(torch.from_numpy(np.flatnonzero(known)), len(known), -(-span // part.step))
            error = standard_error(torch.from_numpy(own * (moves - raw * own)), block) / power
            slope = raw * max(1 - (error / raw) ** 2, 0)
        fitted.ticks_per_lean[str(horizon)], fitted.typical_ticks[str(horizon)] = slope, slope * power**0.5
    return fitted
