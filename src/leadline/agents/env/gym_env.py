"""A single trading environment, for Gymnasium and the libraries that are built on it."""

from typing import Any

import gymnasium
import numpy as np
import torch
from numpy.typing import NDArray

from leadline.agents.env.trading_env import REWARD_PARTS, TradingEnv
from leadline.forecast.outputs import CLIP
from leadline.runtime.messages import LeadlineError
from leadline.trading.contract import Contract
from leadline.trading.simulator.structs import net_pnl

Observation = NDArray[np.float32]
Info = dict[str, Any]


class GymEnv(gymnasium.Env[Observation, NDArray[np.integer]]):
    """The agents' environment, with Gymnasium's interface. `leadline.gym_env` makes one.

    A deep copy or an unpickled one goes on from the same state, by itself.

    Examples:
        >>> env = leadline.gym_env(market)
        >>> observation, info = env.reset(seed=0)
        >>> observation, reward, terminated, truncated, info = env.step(env.action_space.sample())
    """

    def __init__(self, env: TradingEnv, contract: Contract) -> None:
        self._env, self._contract = env, contract
        self._in_episode = False
        self.observation_names = env.names
        self.observation_space = gymnasium.spaces.Box(-CLIP, CLIP, (len(env.names),), np.float32)
        self.action_space = gymnasium.spaces.MultiDiscrete(np.array(env.branches))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, Info]:
        super().reset(seed=seed)
        self._env.reset(int(self.np_random.integers(2**62)))
        self._in_episode = True
        return self._env.observation[0].numpy().copy(), {}

    def step(self, action: NDArray[np.integer]) -> tuple[Observation, float, bool, bool, Info]:
        """`info` holds the reward's parts, and at an episode's end its `net_pnl` in money."""
        if not self._in_episode:
            raise LeadlineError("Call reset() before the first step, and after an episode's end.")
        if not self.action_space.contains(choices := np.asarray(action)):
            raise LeadlineError(f"An action is four whole numbers from 0, under {self._env.branches}, not {action!r}.")
        step = self._env.step(torch.from_numpy(choices[None].astype(np.int64)))
        terminated, truncated = bool(step.terminated), bool(step.truncated)
        info = dict(zip(REWARD_PARTS, self._env.reward_parts[0].tolist(), strict=True))
        if terminated or truncated:
            self._in_episode = False
            info["net_pnl"] = float(net_pnl(self._env.params, self._env.accounts(), self._contract)[0])
        return step.next_obs[0].numpy().copy(), float(step.reward), terminated, truncated, info
