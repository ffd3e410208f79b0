"""How much of the network's term each output uses. Early stopping alone does not protect long horizons."""

import numpy as np

from leadline.data.labels import Labels
from leadline.forecast.blocks import block_of_event, standard_error
from leadline.forecast.inference import Floats
from leadline.forecast.linear import MOVE, RISE, log_losses, outcomes

_CANDIDATES = np.linspace(0, 1, 11, dtype=np.float32)


def choose_factors(linear: Floats, terms: Floats, labels: Labels, horizons: tuple[int, ...]) -> Floats:
    """The factor with the least validation loss, or zero unless its gain exceeds its standard error."""
    factors = np.zeros(linear.shape[1:], np.float32)
    for h, horizon in enumerate(horizons):
        for output in (RISE, MOVE):
            known, happened = outcomes(labels[:, h], output)
            base, term = linear[known, h, output], terms[known, h, output]
            best = _CANDIDATES[
                np.argmin([log_losses(base + factor * term, happened).sum() for factor in _CANDIDATES])
            ]
            gains = log_losses(base, happened) - log_losses(base + best * term, happened)
            if gains.mean() > standard_error(gains, block_of_event(known, horizon)):
                factors[h, output] = best
    return factors
