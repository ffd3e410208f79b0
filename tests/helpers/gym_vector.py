"""A `VectorEnv` around an ordinary Gymnasium task, whose known solution checks the learners."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from leadline.agents.env.vector import Transition
from leadline.training.telemetry import Gauge, Telemetry


class GymVector:
    """Takes tasks with a flat box of observations and discrete actions. It runs on the CPU."""

    def __init__(self, make: Callable[[], gymnasium.Env[Any, Any]], num_envs: int, seed: int) -> None:
        mode = gymnasium.vector.AutoresetMode.SAME_STEP
        self._envs = gymnasium.vector.SyncVectorEnv([make] * num_envs, autoreset_mode=mode)
        space = self._envs.single_action_space
        self.branches = tuple(
            np.atleast_1d(space.n if isinstance(space, gymnasium.spaces.Discrete) else space.nvec).tolist()
        )
        self._action_shape = (num_envs, *(space.shape or ()))
        self.observation = torch.tensor(self._envs.reset(seed=seed)[0], dtype=torch.float32)
        self.names = tuple(map(str, range(self.observation.shape[1])))
        self.gauges: list[Gauge] = []

    def step(self, actions: Tensor) -> Transition:
        result: tuple[Any, ...] = self._envs.step(actions.numpy().reshape(self._action_shape))
        observation, reward, terminal, truncated, info = result
        next_obs = observation.copy()
        for index in np.flatnonzero(terminal | truncated):
            next_obs[index] = info["final_obs"][index]
        self.observation.copy_(torch.from_numpy(observation))
        columns = reward, terminal, truncated & ~terminal, next_obs, np.zeros_like(reward)
        return Transition(*(torch.tensor(column, dtype=torch.float32) for column in columns))

    def scripted_actions(self) -> None:
        return None

    def record_gauges(self, telemetry: Telemetry) -> None:
        """A Gymnasium task has no gauges."""

    def health(self) -> dict[str, Tensor]:
        return {}

    def state(self) -> dict[str, Tensor]:
        return {"observation": self.observation}
