"""The vector environment as a learner sees it, and wrappers around one."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from leadline.training.telemetry import Gauge, Telemetry


class Transition(NamedTuple):
    """Holds the outcome of a step, with a row per env. The flags are 0 or 1. The next step may overwrite it."""

    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    next_obs: Tensor  # where the step ended, before any auto-reset
    move: Tensor  # of the market, in units of its volatility


class VectorEnv(Protocol):
    """Environments that step together, and reset themselves when an episode ends."""

    names: tuple[str, ...]  # of an observation's inputs
    branches: tuple[int, ...]  # the number of choices in each part of an action
    observation: Tensor  # [num_envs, inputs]; a step changes it in place
    gauges: list[Gauge]

    def step(self, actions: Tensor) -> Transition: ...

    def scripted_actions(self) -> Tensor | None:
        """Returns what scripted strategies would do now, if the task has any. A branch that they leave open is -1."""

    def record_gauges(self, telemetry: Telemetry) -> None:
        """Records the last step in its gauges."""

    def health(self) -> dict[str, Tensor]: ...

    def state(self) -> dict[str, Tensor]: ...


class Wrapper:
    """Forwards to another environment. Checkpoints store its observation as `state_key`."""

    def __init__(self, env: VectorEnv, observation: Tensor, state_key: str) -> None:
        self.env, self.observation = env, observation
        self.names, self.branches, self.gauges = env.names, env.branches, env.gauges
        self._state_key = state_key

    def step(self, actions: Tensor) -> Transition:
        return self.env.step(actions)

    def scripted_actions(self) -> Tensor | None:
        return self.env.scripted_actions()

    def record_gauges(self, telemetry: Telemetry) -> None:
        self.env.record_gauges(telemetry)

    def health(self) -> dict[str, Tensor]:
        return self.env.health()

    def state(self) -> dict[str, Tensor]:
        return self.env.state() | {self._state_key: self.observation}


class FrameStack(Wrapper):
    """Observes the last `history` observations end to end. Those from before the episode are zeros."""

    def __init__(self, env: VectorEnv, history: int) -> None:
        self._inputs = env.observation.shape[1]
        super().__init__(env, functional.pad(env.observation, ((history - 1) * self._inputs, 0)), state_key="stacked")

    def step(self, actions: Tensor) -> Transition:
        transition = self.env.step(actions)
        earlier = self.observation[:, self._inputs :]
        next_obs = torch.cat([earlier, transition.next_obs], 1)
        kept = earlier * (1 - transition.terminated - transition.truncated)[:, None]
        torch.cat([kept, self.env.observation], 1, out=self.observation)
        return transition._replace(next_obs=next_obs)
