"""From probabilities to the expected move in ticks, which a strategy can set against its costs."""

from typing import TypeVar

from torch import Tensor

from leadline.data.market import Floats
from leadline.forecast.baselines import MOVE_OUTPUT, UP_OUTPUT

Probabilities = TypeVar("Probabilities", Floats, Tensor)


def signed_probability(p_up: Probabilities, p_move: Probabilities) -> Probabilities:
    """Returns the probability of a rise less that of a fall. The expected move is a multiple of it."""
    signed: Probabilities = p_move * (2 * p_up - 1)
    return signed


def signed_probability_of(probabilities: Probabilities) -> Probabilities:
    """Returns `signed_probability` from [..., 2], the layout of the logits."""
    return signed_probability(probabilities[..., UP_OUTPUT], probabilities[..., MOVE_OUTPUT])
