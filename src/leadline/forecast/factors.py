"""How much of the network's term each output uses. Early stopping alone does not protect long horizons."""

from collections.abc import Iterable

import numpy as np

from leadline.data.labels import Labels
from leadline.forecast.blocks import auc, block_of_event, standard_error
from leadline.forecast.inference import Floats
from leadline.forecast.linear import MOVE, RISE, log_losses, outcomes

_CANDIDATES = np.linspace(0, 1, 11, dtype=np.float32)


def choose_factors(linear: Floats, terms: Floats, labels: Labels, spans: Iterable[int]) -> Floats:
    """The factor with the least validation loss, or zero unless its gain exceeds its standard error.

    A factor that lowers the AUC is passed over: it would buy calibration with a worse ranking.
    """
    factors = np.zeros(linear.shape[1:], np.float32)
    for h, span in enumerate(spans):
        for output in (RISE, MOVE):
            known, happened = outcomes(labels[:, h], output)
            base, term = linear[known, h, output], terms[known, h, output]
            by_loss = sorted(_CANDIDATES, key=lambda f: log_losses(base + f * term, happened).sum())
            least_auc = auc(base, happened) or 0
            best = next(f for f in by_loss if (auc(base + f * term, happened) or 0) >= least_auc)
            gains = log_losses(base, happened) - log_losses(base + best * term, happened)
            if gains.mean() > standard_error(gains, block_of_event(known, span)):
                factors[h, output] = best
    return factors
