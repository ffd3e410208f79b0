"""All that a learner knows of an environment, and that interface around an ordinary Gymnasium task."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np
import torch
from torch import Tensor

from leadline.runtime.errors import LeadlineError
from leadline.runtime.signals import Bus, Slot


class Transition(NamedTuple):
    """A value a lane, valid until the next step. The flags are 0 or 1."""

    reward: Tensor
    terminal: Tensor
    truncated: Tensor
    observation: Tensor  # where the step ended, before any restart
    move: Tensor  # of the market, in units of its volatility


class VectorEnv(Protocol):
    """Lanes that step together, and restart by themselves."""

    names: tuple[str, ...]  # of an observation's values
    branches: tuple[int, ...]  # the choices in each part of an action
    observation: Tensor  # [lanes, inputs]; a step changes it in place
    slots: list[Slot]

    def step(self, actions: Tensor) -> Transition: ...

    def scripted_actions(self) -> Tensor | None:
        """What simple rules would do now, if the task has any. A branch that they leave open is -1."""

    def measure(self, bus: Bus) -> None:
        """Put the last step's own signals on the bus."""

    def health(self) -> dict[str, Tensor]: ...

    def state(self) -> dict[str, Tensor]: ...


class Wrapper:
    """An environment around another one. It changes nothing until a subclass does."""

    def __init__(self, env: VectorEnv, observation: Tensor) -> None:
        self.env, self.observation = env, observation
        self.names, self.branches, self.slots = env.names, env.branches, env.slots

    def step(self, actions: Tensor) -> Transition:
        return self.env.step(actions)

    def scripted_actions(self) -> Tensor | None:
        return self.env.scripted_actions()

    def measure(self, bus: Bus) -> None:
        self.env.measure(bus)

    def health(self) -> dict[str, Tensor]:
        return self.env.health()

    def state(self) -> dict[str, Tensor]:
        return self.env.state() | {type(self).__name__.lower(): self.observation}


class GymVector:
    """For tasks with a flat box of observations and discrete actions. It runs on the CPU."""

    def __init__(self, make: Callable[[], gymnasium.Env[Any, Any]], lanes: int, seed: int) -> None:
        mode = gymnasium.vector.AutoresetMode.SAME_STEP
        self._envs = gymnasium.vector.SyncVectorEnv([make] * lanes, autoreset_mode=mode)
        space = self._envs.single_action_space
        if not isinstance(space, gymnasium.spaces.Discrete | gymnasium.spaces.MultiDiscrete):
            raise LeadlineError(f"The learners need discrete actions, not {space}.")
        self.branches = tuple(
            np.atleast_1d(space.n if isinstance(space, gymnasium.spaces.Discrete) else space.nvec).tolist()
        )
        self._action_shape = (lanes, *(space.shape or ()))
        self.observation = torch.tensor(self._envs.reset(seed=seed)[0], dtype=torch.float32)
        self.names = tuple(map(str, range(self.observation.shape[1])))
        self.slots: list[Slot] = []

    def step(self, actions: Tensor) -> Transition:
        result: tuple[Any, ...] = self._envs.step(actions.numpy().reshape(self._action_shape))
        observation, reward, terminal, truncated, info = result
        last = observation.copy()
        for lane in np.flatnonzero(terminal | truncated):
            last[lane] = info["final_obs"][lane]
        self.observation.copy_(torch.from_numpy(observation))
        columns = reward, terminal, truncated & ~terminal, last, np.zeros_like(reward)
        return Transition(*(torch.tensor(own, dtype=torch.float32) for own in columns))

    def scripted_actions(self) -> None:
        return None

    def measure(self, bus: Bus) -> None:
        """A Gymnasium task has no signals of its own."""

    def health(self) -> dict[str, Tensor]:
        return {}

    def state(self) -> dict[str, Tensor]:
        return {"observation": self.observation}
