"""Prioritised replay of n-step transitions, in float32 on the device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from leadline.agents.env.vector import Transition

_MIN_PRIORITY = 1e-3
_ALMOST_ONE = 1 - 2**-20  # so that a uniform number times a total stays under the total after rounding


class Batch(NamedTuple):
    """Holds n-step transitions that were sampled from the replay buffer. `ReplayTransform.transform` receives one.

    Attributes:
        observation: The observations that the actions were chosen from, as [batch, history * inputs].
        later: The observations up to `dqn.n_step` steps afterwards, in the same shape.
        actions: The index of each branch's choice, as [batch, branches].
        returns: The discounted sums of the rewards between the two observations, as [batch].
        discounts: The factors on the values of `later`, as [batch]. They are 0 after a terminal step.

    Examples:
        >>> class LossAversion(leadline.ReplayTransform):
        ...     def transform(self, batch):
        ...         return batch._replace(returns=batch.returns + 0.5 * batch.returns.clamp(max=0))
    """

    observation: Tensor
    later: Tensor
    actions: Tensor
    returns: Tensor
    discounts: Tensor
    moves: Tensor  # [batch, 2]: the sum of the market's moves between the two observations, and of their squares
    indices: Tensor  # in the replay buffer


def row_width(inputs: int, branches: int) -> int:
    """Returns the number of floats in a stored transition, which are `Batch`'s fields up to `moves`."""
    return 2 * inputs + branches + 4


def _split_columns(rows: Tensor, inputs: int) -> list[Tensor]:
    obs, next_obs, actions, scalars = rows.tensor_split([inputs, 2 * inputs, rows.shape[-1] - 4], -1)
    return [obs, next_obs, actions, scalars[..., 0], scalars[..., 1], scalars[..., 2:]]


class NStepBuffer:
    """Holds each env's last n transitions, which accumulate rewards for n steps or until their episode ends."""

    def __init__(self, obs: Tensor, branches: int, n_step: int, discount: float) -> None:
        num_envs, self._inputs = obs.shape
        self._discount = discount
        self.rows = obs.new_zeros(n_step, num_envs, row_width(self._inputs, branches))  # oldest first
        self.accumulating = obs.new_zeros(n_step, num_envs)  # 0 once a row's episode has ended

    @property
    def latest_actions(self) -> Tensor:
        return _split_columns(self.rows[-1], self._inputs)[2]

    @property
    def completed_returns(self) -> Tensor:
        return _split_columns(self.rows[0], self._inputs)[3]

    def add(self, obs: Tensor, actions: Tensor, transition: Transition) -> Tensor:
        """Adds a step, and returns the rows that it completes, which began n - 1 steps ago."""
        if self.rows.is_cuda:
            from leadline.agents.experience.kernels import add_n_step

            add_n_step(self.rows, self.accumulating, obs, actions, transition, self._discount)
            return self.rows[0]
        self.rows.copy_(self.rows.roll(-1, 0))
        self.accumulating.copy_(self.accumulating.roll(-1, 0))[-1].fill_(1)
        first_obs, next_obs, first_actions, returns, discounts, moves = _split_columns(self.rows, self._inputs)
        first_obs[-1].copy_(obs)
        first_actions[-1].copy_(actions)
        self.rows[-1, :, -4:].zero_()
        discounts[-1].fill_(1)

        active = self.accumulating > 0
        returns.addcmul_(discounts * self.accumulating, transition.reward)
        moves.addcmul_(self.accumulating[..., None], torch.stack([transition.move, transition.move.square()], 1))
        discounts.mul_(torch.where(active, self._discount * (1 - transition.terminated), 1))
        next_obs.copy_(torch.where(active[..., None], transition.next_obs, next_obs))
        self.accumulating.mul_(1 - transition.terminated - transition.truncated)
        return self.rows[0]


class ReplayBuffer:
    """A ring buffer with proportional prioritisation (Schaul and others, 2016).

    The priorities lie in a square grid, so that a sample takes two short cumulative sums, each in a fixed order.
    """

    def __init__(self, obs: Tensor, branches: int, capacity: int, alpha: float) -> None:
        self.num_envs, self._inputs = obs.shape
        self._alpha = alpha
        self.capacity = -(-capacity // self.num_envs) * self.num_envs
        self.rows = obs.new_zeros(self.capacity, row_width(self._inputs, branches))
        side = math.isqrt(self.capacity - 1) + 1
        self._grid = obs.new_zeros(side, side)
        self.priorities = self._grid.view(-1)
        self._max_priority = obs.new_ones(())  # of the last batch
        self._cursor = torch.arange(self.num_envs, device=obs.device)  # where each env's next row goes

    @property
    def returns(self) -> Tensor:
        return _split_columns(self.rows, self._inputs)[3]

    def state(self) -> dict[str, Tensor]:
        return {"rows": self.rows, "priorities": self.priorities, "largest": self._max_priority, "places": self._cursor}

    def add(self, rows: Tensor) -> None:
        self.rows.index_copy_(0, self._cursor, rows)
        self.priorities.index_copy_(0, self._cursor, self._max_priority.expand(len(rows)))
        self._cursor.add_(len(rows)).remainder_(self.capacity)

    def sample(self, batch_size: int, beta: Tensor | float) -> tuple[Batch, Tensor]:
        """Returns a batch and its importance weights, of which the largest is 1."""
        uniforms = torch.empty(2, batch_size, 1, device=self.rows.device).uniform_(0, _ALMOST_ONE)
        indices, weights = self._sample_indices(uniforms, beta)
        return self.gather(indices), weights / weights.max()

    def _sample_indices(self, uniforms: Tensor, beta: Tensor | float) -> tuple[Tensor, Tensor]:
        if uniforms.is_cuda:
            from leadline.agents.experience.kernels import sample_prioritized

            beta = torch.as_tensor(beta, dtype=uniforms.dtype, device=uniforms.device)
            return sample_prioritized(self._grid, uniforms, beta)
        row_cdf = self._grid.sum(1)[None].cumsum(1)[0]
        row = torch.searchsorted(row_cdf, uniforms[0, :, 0] * row_cdf[-1], right=True).clamp_(max=len(row_cdf) - 1)
        column_cdf = self._grid[row].cumsum(1)
        column = torch.searchsorted(column_cdf, uniforms[1] * column_cdf[:, -1:], right=True)[:, 0]
        indices = torch.add(column, row, alpha=len(row_cdf)).clamp_(max=self.capacity - 1)
        return indices, self.priorities[indices].pow(-beta)

    def gather(self, indices: Tensor) -> Batch:
        obs, next_obs, actions, returns, discounts, moves = _split_columns(self.rows[indices], self._inputs)
        return Batch(obs, next_obs, actions.long(), returns, discounts, moves, indices)

    def future_indices(self, indices: Tensor, steps: Tensor) -> Tensor:
        """Returns the same envs' indices `steps` later. An index stays as it is where nothing is stored there yet."""
        future = torch.add(indices, steps, alpha=self.num_envs) % self.capacity
        return torch.where(self.priorities[future] > 0, future, indices)

    def update_priorities(self, indices: Tensor, td_errors: Tensor) -> None:
        """An error that is not finite gets the minimum priority."""
        priorities = td_errors.nan_to_num(0, 0, 0).clamp_(min=_MIN_PRIORITY).pow_(self._alpha)
        self.priorities.scatter_reduce_(0, indices, priorities, "amax", include_self=False)
        self._max_priority.copy_(priorities.max())
