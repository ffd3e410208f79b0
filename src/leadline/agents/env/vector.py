"""All that a learner knows of an environment."""

from typing import NamedTuple, Protocol

from torch import Tensor

from leadline.training.telemetry import Gauge, Telemetry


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
    gauges: list[Gauge]

    def step(self, actions: Tensor) -> Transition: ...

    def scripted_actions(self) -> Tensor | None:
        """What simple rules would do now, if the task has any. A branch that they leave open is -1."""

    def measure(self, telemetry: Telemetry) -> None:
        """Put the last step's own signals on the bus."""

    def health(self) -> dict[str, Tensor]: ...

    def state(self) -> dict[str, Tensor]: ...


class Wrapper:
    """An environment around another one. It changes nothing until a subclass does."""

    def __init__(self, env: VectorEnv, observation: Tensor) -> None:
        self.env, self.observation = env, observation
        self.names, self.branches, self.gauges = env.names, env.branches, env.gauges

    def step(self, actions: Tensor) -> Transition:
        return self.env.step(actions)

    def scripted_actions(self) -> Tensor | None:
        return self.env.scripted_actions()

    def measure(self, telemetry: Telemetry) -> None:
        self.env.measure(telemetry)

    def health(self) -> dict[str, Tensor]:
        return self.env.health()

    def state(self) -> dict[str, Tensor]:
        return self.env.state() | {type(self).__name__.lower(): self.observation}
