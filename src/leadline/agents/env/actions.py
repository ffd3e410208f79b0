"""The two kinds of action: a target position, or a quote on each side. native/sim/agent_actions.hpp runs them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from leadline.data.market import Ints


@dataclass(frozen=True)
class ActionSpace:
    """An action is a choice on each branch. The simulator takes it as one number, its code."""

    choices: Mapping[str, tuple[str, ...]]  # by branch
    account_inputs: tuple[str, ...]  # what the agent observes of its account: `write_account_inputs` in environment.hpp
    first_code: int

    @property
    def branches(self) -> tuple[int, ...]:
        return tuple(map(len, self.choices.values()))

    @property
    def place_values(self) -> Ints:
        return np.cumprod([1, *self.branches[:0:-1]])[::-1].copy()

    def encode(self, actions: Ints) -> Ints:
        codes: Ints = self.first_code + actions @ self.place_values
        return codes

    def decode(self, codes: Ints) -> Ints:
        """Returns each code's choice on every branch, along a new last axis."""
        actions: Ints = (codes[..., None] - self.first_code) // self.place_values % np.array(self.branches)
        return actions


_SIZES = "small", "half", "full"
_DISTANCES = "off", "inside", "touch", "1 behind", "2 behind", "4 behind"
TICKS_BEHIND = -1, 0, 1, 2, 4  # of the distances after `off`
SHORT, HOLD, LONG, FLAT = range(4)

POSITIONS = ActionSpace(
    {
        "direction": ("short", "hold", "long", "flat"),
        "size": _SIZES,
        "type": ("market", "ioc", "passive"),
        "urgency": ("low", "medium", "high"),
    },
    ("position", "open_orders", "open_profit", "time_held", "drawdown", "resting", "queue_ahead", "cap", "barred"),
    first_code=0,
)
QUOTES = ActionSpace(
    {"bid": _DISTANCES, "ask": _DISTANCES, "bid_size": _SIZES, "ask_size": _SIZES},
    (
        "position",
        "bid_distance",
        "open_profit",
        "time_held",
        "drawdown",
        "bid_queue",
        "ask_queue",
        "cap",
        "ask_distance",
    ),
    first_code=int(np.prod(POSITIONS.branches)),
)
ACTION_SPACES = {"positions": POSITIONS, "quotes": QUOTES}


def nearest_size(lots: Ints, limit: int) -> Ints:
    """Returns the choice of size that is nearest to each count of lots."""
    sizes = np.maximum(limit >> np.array([2, 1, 0]), 1)
    return np.array(np.abs(np.abs(lots)[:, None] - sizes).argmin(1))
