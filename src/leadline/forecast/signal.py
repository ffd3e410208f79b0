"""What forecasters tell a strategy: a column of expected moves for each horizon that it may use."""

from dataclasses import dataclass
from typing import Any

from leadline.forecast.forecaster import Forecaster
from leadline.forecast.outputs import EXPECTED_MOVE, MOVE_OUTPUT, UP_OUTPUT


@dataclass(frozen=True)
class Signal:
    """Some of one forecaster's horizons."""

    model: Forecaster
    keys: list[str]
    outputs: int = 1  # the columns of the expected moves come first, then any of `p_up`, and then of `p_move`

    @property
    def width(self) -> int:
        return len(self.keys) * self.outputs

    @property
    def horizon_indices(self) -> list[int]:
        return [list(map(str, self.model.horizons)).index(key) for key in self.keys]

    def columns(self, forecasts: Any) -> list[Any]:
        """Returns each output, from an array or a tensor of [..., horizons, 3]."""
        chosen = forecasts[..., self.horizon_indices, :]
        return [chosen[..., output] for output in (EXPECTED_MOVE, UP_OUTPUT, MOVE_OUTPUT)[: self.outputs]]
