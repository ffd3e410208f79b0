"""One lane of the trading environment, for Gymnasium and the libraries that are built on it."""

from typing import Any

import gymnasium
import numpy as np
import torch
from numpy.typing import NDArray

from leadline.agents.env.observations import ObservationBuilder
from leadline.agents.env.trading_env import REWARD_PARTS, TradingEnv
from leadline.forecast.baselines import CLIP
from leadline.forecast.inference import Floats
from leadline.runtime.errors import LeadlineError
from leadline.trading.contract import Contract
from leadline.trading.simulator.params import net_pnl
from leadline.trading.simulator.structs import Records


class GymEnv(gymnasium.Env[Floats, NDArray[np.integer]]):
    """What `leadline.gym_env` returns.

    env = leadline.gym_env(market)
    observation, info = env.reset(seed=0)
    observation, reward, terminated, truncated, info = env.step(env.action_space.sample())
    """

    def __init__(self, lanes: TradingEnv, observer: ObservationBuilder, terms: Records, contract: Contract) -> None:
        self._lanes, self._terms, self._contract, self._open = lanes, terms, contract, False
        self.observation_names = observer.names
        self.observation_space = gymnasium.spaces.Box(-CLIP, CLIP, (len(observer.names),), np.float32)
        self.action_space = gymnasium.spaces.MultiDiscrete(np.array(lanes.branches))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Floats, dict[str, Any]]:
        super().reset(seed=seed)
        self._lanes.begin(int(self.np_random.integers(2**62)))
        self._open = True
        return self._lanes.observation[0].numpy().copy(), {}

    def step(self, action: NDArray[np.integer]) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        """`info` holds the reward's parts, and at an episode's end its `net_pnl` in money."""
        if not self._open:
            raise LeadlineError("Call reset() before the first step, and after an episode's end.")
        if not self.action_space.contains(chosen := np.asarray(action)):
            raise LeadlineError(
                f"An action is four whole numbers from 0, under {self._lanes.branches}, not {action!r}."
            )
        step = self._lanes.step(torch.from_numpy(chosen[None].astype(np.int64)))
        terminated, truncated = bool(step.terminal), bool(step.truncated)
        info = dict(zip(REWARD_PARTS, self._lanes.reward_parts()[0].tolist(), strict=True))
        if terminated or truncated:
            self._open, info["net_pnl"] = False, float(net_pnl(self._terms, self._lanes.accounts(), self._contract)[0])
        return step.observation[0].numpy().copy(), float(step.reward), terminated, truncated, info
