"""How much of the network's term each output uses. Early stopping alone does not protect long horizons."""

from collections.abc import Iterable

import torch
from torch import Tensor

from leadline.forecast.baselines import MOVE, RISE
from leadline.forecast.bootstrap import Outcomes, auc, standard_error

_CANDIDATES = [tenths / 10 for tenths in range(11)]


def choose_factors(linear: Tensor, terms: Tensor, labels: Tensor, spans: Iterable[int]) -> Tensor:
    """[horizons, 2], from logits of [horizons, 2, events] and labels of [events, horizons]."""
    factors = torch.zeros(linear.shape[:2])
    for h, span in enumerate(spans):
        for output in (RISE, MOVE):
            known = Outcomes(labels[:, h], output, span)
            factors[h, output] = _factor(linear[h, output, known.events], terms[h, output, known.events], known)
    return factors


def _factor(base: Tensor, term: Tensor, known: Outcomes) -> float:
    """The one with the least validation loss, or zero unless its gain exceeds its standard error.

    A factor that lowers the AUC is passed over: it would buy calibration with a worse ranking.
    """
    by_loss = sorted(_CANDIDATES, key=lambda factor: known.log_loss(base + factor * term))
    least_auc = auc(base, known.happened) or 0
    best = next((own for own in by_loss if (auc(base + own * term, known.happened) or 0) >= least_auc), 0.0)
    gains = known.losses(base) - known.losses(base + best * term)
    return best if gains.mean(dtype=torch.float64) > standard_error(gains, known.block) else 0.0
