"""Labels for the auxiliary heads, which forecast two horizons shorter than any of the run's, and only in training.

Short moves are less noisy and overlap less, so they teach the shared layers more for each event.
"""

import torch
from torch import Tensor
from torch.nn import functional

from leadline.features.labels import UNKNOWN

_MIN_MOVE_TICKS = 0.01  # above the rounding of a sum of features


def auxiliary_lags(shortest_span: int, window: int) -> tuple[int, int]:
    """Returns their horizons, in events. Most labels must end within the window."""
    lag = max(min(shortest_span // 5, window // 8), 1)
    return lag, 2 * lag


def auxiliary_labels(mid_changes: Tensor, resets: Tensor, lags: tuple[int, int]) -> Tensor:
    """Returns [batch, steps, 2], from the window's own feature `mid_change`. None reaches past a reset or the end."""
    mids, segments = (mid_changes.sign() * mid_changes.abs().expm1()).cumsum(1), resets.cumsum(1)
    labels = []
    for lag in lags:
        moves = mids[:, lag:] - mids[:, :-lag]
        signs = (moves.sign() * (moves.abs() > _MIN_MOVE_TICKS)).to(torch.int8)
        known = signs.masked_fill(segments[:, lag:] != segments[:, :-lag], UNKNOWN)
        labels.append(functional.pad(known, (0, mids.shape[1] - known.shape[1]), value=UNKNOWN))
    return torch.stack(labels, -1)
