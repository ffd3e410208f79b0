"""Prioritised replay of n-step transitions, in float32 on the device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from leadline.agents.env.vector import Transition

_MIN_PRIORITY = 1e-3
_ALMOST_ONE = 1 - 2**-20  # so that a rounded draw stays under its total


class Batch(NamedTuple):
    observation: Tensor
    later: Tensor  # the observation up to n steps on
    actions: Tensor
    returns: Tensor
    discounts: Tensor  # of the later value: 0 after a terminal step
    moves: Tensor  # [batch, 2]: the sum of the market's moves until then, and of their squares
    places: Tensor  # in the replay


def row_width(inputs: int, branches: int) -> int:
    return 2 * inputs + branches + 4


def _columns(rows: Tensor, inputs: int) -> list[Tensor]:
    observation, later, actions, sums = rows.tensor_split([inputs, 2 * inputs, rows.shape[-1] - 4], -1)
    return [observation, later, actions, sums[..., 0], sums[..., 1], sums[..., 2:]]


class NStep:
    """Each lane's last n transitions, which take in rewards until they are n steps long or their episode ends."""

    def __init__(self, observation: Tensor, branches: int, steps: int, discount: float) -> None:
        (lanes, self._inputs), self._discount = observation.shape, discount
        self.rows = observation.new_zeros(steps, lanes, row_width(self._inputs, branches))  # oldest first
        self.growing = observation.new_zeros(steps, lanes)

    def add(self, observation: Tensor, actions: Tensor, step: Transition) -> Tensor:
        """Returns the rows that began n - 1 steps ago."""
        if self.rows.is_cuda:
            from leadline.agents import kernels

            kernels.add_to_window(self.rows, self.growing, observation, actions, step, self._discount)
            return self.rows[0]
        self.rows.copy_(self.rows.roll(-1, 0))
        self.growing.copy_(self.growing.roll(-1, 0))[-1].fill_(1)
        first, later, taken, returns, discounts, moves = _columns(self.rows, self._inputs)
        first[-1].copy_(observation)
        taken[-1].copy_(actions)
        self.rows[-1, :, -4:].zero_()
        discounts[-1].fill_(1)

        grows = self.growing > 0
        returns.addcmul_(discounts * self.growing, step.reward)
        moves.addcmul_(self.growing[..., None], torch.stack([step.move, step.move.square()], 1))
        discounts.mul_(torch.where(grows, self._discount * (1 - step.terminal), 1))
        later.copy_(torch.where(grows[..., None], step.observation, later))
        self.growing.mul_(1 - step.terminal - step.truncated)
        return self.rows[0]

    def latest(self) -> tuple[Tensor, Tensor]:
        """The last step's actions, and the returns that it completed."""
        _, _, actions, returns, *_ = _columns(self.rows, self._inputs)
        return actions[-1], returns[0]


class Replay:
    """Priorities stand in a square, so that a draw takes two short running sums, each in a fixed order."""

    def __init__(self, observation: Tensor, branches: int, capacity: int, exponent: float) -> None:
        (lanes, self._inputs), self._exponent = observation.shape, exponent
        self.capacity = -(-capacity // lanes) * lanes
        side = math.isqrt(self.capacity - 1) + 1
        self.rows = observation.new_zeros(self.capacity, row_width(self._inputs, branches))
        self._square = observation.new_zeros(side, side)
        self.priorities, self.largest = self._square.view(-1), observation.new_ones(())
        self._places = torch.arange(lanes, device=observation.device)

    @property
    def returns(self) -> Tensor:
        return _columns(self.rows, self._inputs)[3]

    def state(self) -> dict[str, Tensor]:
        return {"rows": self.rows, "priorities": self.priorities, "largest": self.largest, "places": self._places}

    def add(self, rows: Tensor) -> None:
        """New rows get the largest priority of the last batch."""
        self.rows.index_copy_(0, self._places, rows)
        self.priorities.index_copy_(0, self._places, self.largest.expand(len(rows)))
        self._places.add_(len(rows)).remainder_(self.capacity)

    def sample(self, count: int, importance: Tensor | float) -> tuple[Batch, Tensor]:
        """The batch and its importance weights, of which the largest is 1."""
        draws = torch.empty(2, count, 1, device=self.rows.device).uniform_(0, _ALMOST_ONE)
        places, weights = self._drawn(draws, importance)
        return self.at(places), weights / weights.max()

    def _drawn(self, draws: Tensor, importance: Tensor | float) -> tuple[Tensor, Tensor]:
        if draws.is_cuda:
            from leadline.agents import kernels

            return kernels.drawn(
                self._square, draws, torch.as_tensor(importance, dtype=draws.dtype, device=draws.device)
            )
        totals = self._square.sum(1)[None].cumsum(1)[0]
        row = torch.searchsorted(totals, draws[0, :, 0] * totals[-1], right=True).clamp_(max=len(totals) - 1)
        within = self._square[row].cumsum(1)
        column = torch.searchsorted(within, draws[1] * within[:, -1:], right=True)[:, 0]
        places = torch.add(column, row, alpha=len(totals)).clamp_(max=self.capacity - 1)
        return places, self.priorities[places].pow(-importance)

    def at(self, places: Tensor) -> Batch:
        observation, later, actions, returns, discounts, moves = _columns(self.rows[places], self._inputs)
        return Batch(observation, later, actions.long(), returns, discounts, moves, places)

    def ahead(self, places: Tensor, steps: Tensor) -> Tensor:
        """The same lanes' places so many steps later, or else their own, where nothing is stored there yet."""
        later = torch.add(places, steps, alpha=len(self._places)) % self.capacity
        return torch.where(self.priorities[later] > 0, later, places)

    def update(self, places: Tensor, errors: Tensor) -> None:
        """An error that is not finite counts as the least."""
        priorities = errors.nan_to_num(0, 0, 0).clamp_(min=_MIN_PRIORITY).pow_(self._exponent)
        self.priorities.scatter_reduce_(0, places, priorities, "amax", include_self=False)
        self.largest.copy_(priorities.max())
