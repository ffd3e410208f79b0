"""What the learners share: a round that never asks the host anything, the optimiser's guard, and the signal bus."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from leadline.agents.components.base import Component, Context
from leadline.agents.components.registry import assemble
from leadline.agents.config import AgentConfig
from leadline.agents.env.vector import VectorEnv
from leadline.agents.networks.frame_stack import Stacked, policy_of
from leadline.agents.networks.policy import Network
from leadline.training.optimizer import AdamW, ParamGroup
from leadline.training.telemetry import Gauge, Telemetry
from leadline.training.telemetry_log import TelemetryBuffer

_WARM_UP_UPDATES = 50

Own = TypeVar("Own", bound=Network)


class Learner(ABC, Generic[Own]):
    """A round acts, unless the learner is offline, and then makes `updates_a_round` optimiser updates."""

    signals: ClassVar[tuple[str, ...]]  # that a round returns
    knobs: ClassVar[tuple[str, ...]] = ()  # that it sets on the bus itself
    clip_norm: ClassVar[float] = 1.0
    acts: ClassVar[bool] = True

    def __init__(self, env: VectorEnv, config: AgentConfig, divergence: float = 0.0, updates_a_round: int = 1) -> None:
        device, self.task, self.updates_a_round = env.observation.device, env, updates_a_round
        self.context, self.parts = assemble(env.names, env.branches, config, divergence)
        self.config, self.network = self.context.config, self.make_network(self.context, self.parts).to(device).eval()
        self.policy = policy_of(self.network, self.context, len(env.names))
        for part in self.parts.values():
            env = part.wrap(env)
        self.env = Stacked(env, self.context.history) if self.context.history > 1 else env

        self.rounds = torch.zeros((), dtype=torch.int64, device=device)
        self.last_round = -(-config.agent.steps // updates_a_round)
        steps = self.last_round * updates_a_round
        group = ParamGroup(list(self.network.parameters()), config.agent.learning_rate)
        self.optimizer = AdamW(
            [group], steps=steps, warm_up_steps=min(_WARM_UP_UPDATES, steps // 10), clip_norm=self.clip_norm
        )
        self._measured = *self.signals, "gradient_norm"
        gauges = [Gauge(name, type(self).__name__) for name in (*self._measured, *self.knobs)]
        gauges += [*env.gauges * self.acts, *(gauge for part in self.parts.values() for gauge in part.gauges)]
        self.telemetry, self.extra_state = (
            Telemetry(gauges, device),
            dict[str, Tensor](),
        )  # the second is for components to add to
        self.telemetry_buffer = TelemetryBuffer(
            self.telemetry, self.rounds, [self.optimizer.skipped, self.optimizer.longest_streak]
        )

    @staticmethod
    @abstractmethod
    def make_network(context: Context, parts: Mapping[str, Component]) -> Own: ...

    @property
    def decisions(self) -> int:
        """How many it learns from in the whole run."""
        return self.last_round * len(self.env.observation)

    @property
    def first_kept_round(self) -> float:
        return self.last_round * max((own.fades_by for own in self.parts.values()), default=0)

    def __call__(self) -> None:
        measured = self._round()
        with torch.no_grad():
            torch.stack([*measured, self.optimizer.gradient_norm], out=self.telemetry.span(self._measured))
            if self.acts:
                self.env.measure(self.telemetry)
            self.rounds += 1
            self.telemetry_buffer.record()

    def prepare(self) -> None:
        """Whatever must happen once, before the first round of a new run."""

    def health(self) -> dict[str, Tensor]:
        """Measured between rounds, outside the graph."""
        return self.env.health() if self.acts else {}

    def learned(self) -> dict[str, Tensor]:
        """All that the policy depends on."""
        saved = self.network.state_dict()
        buffers = {f"buffer.{name}": own for name, own in self.network.named_buffers() if name in saved}
        return {"optimizer.weights": self.optimizer.weights} | buffers

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a round changes and a later round reads."""
        parts = {
            "optimizer": self.optimizer.state(),
            "env": self.env.state(),
            "extra": self.extra_state,
            "signals": self.telemetry.named(self.telemetry.values),
        }
        named = {f"{part}.{name}": tensor for part, own in parts.items() for name, tensor in own.items()}
        return named | self.learned() | {"rounds": self.rounds} | self._own_state()

    def lasting(self) -> dict[str, Tensor]:
        """The part of the state that a later fold may start from."""
        signals = {f"signals.{name}": own for name, own in self.telemetry.named(self.telemetry.values).items()}
        return self.learned() | signals

    def start_fold(self, earlier: Mapping[str, Tensor]) -> None:
        """Go on from an earlier learner on new data, with its weights and those signals that outlast a fold."""
        for name, own in self.learned().items():
            own.copy_(earlier[name])
        if (target := self.state().get("target")) is not None:
            target.copy_(self.optimizer.weights)
        self.telemetry.inherit({name.removeprefix("signals."): own for name, own in earlier.items()}, "fold")

    def _trailing_copy(self) -> tuple[Own, Tensor]:
        """A target network, which shares the buffers, and its weights as one tensor."""
        target = copy.deepcopy(self.network, {id(own): own for own in self.network.buffers()}).requires_grad_(False)
        weights = self.optimizer.weights.clone()
        for source, parameter in zip(self.network.parameters(), target.parameters(), strict=True):
            parameter.data = self.optimizer.part(weights, source)
        return target, weights

    @abstractmethod
    def _round(self) -> Sequence[Tensor]:
        """A number for each of its signals."""

    @abstractmethod
    def _own_state(self) -> dict[str, Tensor]: ...
