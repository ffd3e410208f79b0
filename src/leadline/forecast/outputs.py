"""The layout of a model's outputs, and the stored coefficients that turn them into expected moves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from leadline.data.market import Float32Array
from leadline.features.labels import Horizon
from leadline.runtime.messages import TrainingError

# Logits are [..., horizons, 2]. The last axis holds that of `p_up`, a rise given a move, and that of `p_move`.
# A network with a size head has a third output, and among finished forecasts the expected move stands there.
UP_OUTPUT, MOVE_OUTPUT, SIZE_OUTPUT = 0, 1, 2
EXPECTED_MOVE = SIZE_OUTPUT
OUTPUT_SIGNS = -1.0, 1.0, -1.0  # what the mirror image multiplies each by
CLIP = 8.0  # of the scaled inputs, in standard deviations

Forecasts = TypeVar("Forecasts", bound=Any)  # an array or a tensor


@dataclass(frozen=True)
class ExpectedMoveFit:
    """The coefficients that strategies trade by, keyed by horizon. They are stored with the model, by these names."""

    ticks_per_lean: dict[str, float] = field(default_factory=dict)  # per unit of signed probability
    typical_ticks: dict[str, float] = field(default_factory=dict)  # the root mean square on the validation part
    size_weight: dict[str, float] = field(default_factory=dict)  # per unit of `sized_move`

    def coefficients(self, horizons: Sequence[Horizon]) -> Float32Array:
        """Returns [2, horizons]: those of the signed probability, and those of `sized_move`."""
        fitted = self.ticks_per_lean, self.size_weight
        return np.array([[values.get(str(h), 0.0) for h in horizons] for values in fitted], np.float32)


def require_finite(forecasts: Forecasts) -> Forecasts:
    """Returns the forecasts, or raises if one is NaN or infinite: scores and strategies would take it for a number."""
    if not math.isfinite(forecasts.sum()):
        raise TrainingError(
            "The model's forecasts are not finite, so its weights are damaged or its training diverged. Restore the "
            "run's model.safetensors, or train again."
        )
    return forecasts
