"""Letting a policy trade a course once, with no exploration."""

from collections.abc import Sequence

import numpy as np
import torch

from leadline.agents.env.trading_env import PLACE_VALUES, EpisodeData, TradingEnv
from leadline.agents.networks.policy import Policy
from leadline.data.market import Ints
from leadline.runtime.device import matmul_precision
from leadline.trading.simulator.structs import Records
from leadline.training.capture import capture

NO_ACTION = -1
_STEPS_BETWEEN_LOOKS = 32


class PolicyRollout:
    """It can be run again, with whatever weights the policy then has."""

    def __init__(
        self, policy: Policy, episode_data: EpisodeData, terms: Records, spans: Sequence[range], unit: Ints
    ) -> None:
        self._policy, self._env = policy, TradingEnv(episode_data, terms, spans, unit)
        self._memory = policy.initial_state(len(terms))
        self._codes = torch.full((len(episode_data) + 1,), NO_ACTION, device=episode_data.device)
        self._place_values = torch.tensor(PLACE_VALUES, device=episode_data.device)
        with matmul_precision(tf32=False):
            self._advance = capture(self._step, [*self._env.state().values(), *self._memory, self._codes])

    def run(self) -> Records:
        """The accounts at the end."""
        self._env.begin()
        self._codes.fill_(NO_ACTION)
        for own in self._memory:
            own.zero_()
        while not self._env.lane_field("finished").all():
            for _ in range(_STEPS_BETWEEN_LOOKS):
                self._advance()
        return self._env.accounts()

    def actions(self) -> Ints:
        """The first lane's last run, as the backtester takes it: a code for each row of the course."""
        return np.array(self._codes[:-1].cpu().numpy())

    @torch.no_grad()
    def _step(self) -> None:
        actions, memory = self._policy.best(self._env.observation, self._memory)
        for old, new in zip(self._memory, memory, strict=True):
            old.copy_(new)
        row = self._env.lane_field("row")[:1].masked_fill(
            self._env.lane_field("finished")[:1] > 0, len(self._codes) - 1
        )
        self._codes.index_copy_(0, row, (actions[:1] * self._place_values).sum(1))
        self._env.step(actions)
