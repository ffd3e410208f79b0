"""What the algorithms share: the network's setup, the optimiser, the telemetry, and the state that is checkpointed."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from leadline.agents.component_registry import build_components
from leadline.agents.components.base import ExtraLoss, ReplayTransform
from leadline.agents.config import AgentConfig
from leadline.agents.env.vector import FrameStack, VectorEnv
from leadline.agents.networks.policy import Network, make_policy
from leadline.training.optimizer import AdamW, ParamGroup
from leadline.training.telemetry import Gauge, Telemetry, TelemetryBuffer

_WARM_UP_UPDATES = 50

NetworkT = TypeVar("NetworkT", bound=Network)


def _prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


class Learner(ABC, Generic[NetworkT]):
    """Calling a learner runs one round: it acts, if it is online, and makes `updates_per_round` optimiser updates.

    A round never waits for the host, so that it can be captured as one CUDA graph.
    """

    network_class: type[NetworkT]
    metric_names: ClassVar[tuple[str, ...]]  # the gauges whose values `_round` returns
    schedule_names: ClassVar[tuple[str, ...]] = ()  # the gauges that `_round` sets itself
    max_grad_norm: ClassVar[float] = 1.0
    is_online: ClassVar[bool] = True

    def __init__(self, env: VectorEnv, config: AgentConfig, updates_per_round: int = 1) -> None:
        self.device, self.num_envs = env.observation.device, len(env.observation)
        self.context, self.components = build_components(env.names, env.branches, config)
        self.config = self.context.config
        self._losses = {name: loss for name, loss in self.components.items() if isinstance(loss, ExtraLoss)}
        self._transforms = [item for item in self.components.values() if isinstance(item, ReplayTransform)]
        self.network = self.network_class(self.context, self.components).to(self.device).eval()
        self.policy = make_policy(self.network, self.context, len(env.names))
        self.unwrapped_env = env
        for component in self.components.values():
            env = component.wrap_env(env)
        self.env = FrameStack(env, self.context.history) if self.context.history > 1 else env

        self.updates_per_round = updates_per_round
        self.rounds = torch.zeros((), dtype=torch.int64, device=self.device)  # done so far
        self.num_rounds = -(-config.agent.steps // updates_per_round)
        self.num_transitions = self.num_rounds * self.num_envs  # that the whole run learns from
        steps = self.num_rounds * updates_per_round
        warm_up_steps = min(_WARM_UP_UPDATES, steps // 10)
        group = ParamGroup(list(self.network.parameters()), config.agent.learning_rate)
        self.optimizer = AdamW([group], steps=steps, warm_up_steps=warm_up_steps, clip_norm=self.max_grad_norm)

        self._metric_names = *self.metric_names, "gradient_norm"
        gauges = [Gauge(name, type(self).__name__) for name in (*self._metric_names, *self.schedule_names)]
        gauges += env.gauges if self.is_online else []
        gauges += [gauge for component in self.components.values() for gauge in component.gauges]
        self.telemetry = Telemetry(gauges, self.device)
        for component in self.components.values():
            component.telemetry = self.telemetry
        counters = [self.optimizer.skipped, self.optimizer.longest_streak]
        self.telemetry_buffer = TelemetryBuffer(self.telemetry, self.rounds, counters)

        # A subclass adds what its rounds change to the first, and components add theirs to the second.
        self._algorithm_state = {"rounds": self.rounds}
        self._extra_state: dict[str, Tensor] = {}

    @abstractmethod
    def _round(self) -> Sequence[Tensor]:
        """Acts and learns, and returns a scalar for each of `metric_names`."""

    def prepare(self) -> None:
        """Does what must happen once, before the first round of a new run."""

    def __call__(self) -> None:
        metrics = self._round()
        with torch.no_grad():
            torch.stack([*metrics, self.optimizer.gradient_norm], out=self.telemetry.span(self._metric_names))
            if self.is_online:
                self.env.record_gauges(self.telemetry)
            self.rounds += 1
            self.telemetry_buffer.record()

    def on_validation(self, moments: Tensor) -> None:
        for component in self.components.values():
            component.on_validation(moments)

    def health(self) -> dict[str, Tensor]:
        """Measures the health metrics. It runs between rounds, outside the graph."""
        return self.env.health() if self.is_online else {}

    def policy_tensors(self) -> dict[str, Tensor]:
        """Returns the weights and the persistent buffers, which are all that the policy depends on."""
        persistent = self.network.state_dict()
        buffers = {name: buffer for name, buffer in self.network.named_buffers() if name in persistent}
        return {"optimizer.weights": self.optimizer.weights} | _prefixed("buffer", buffers)

    def warm_start_state(self) -> dict[str, Tensor]:
        """Returns the policy's tensors and the gauges, which `start_fold` takes."""
        return self.policy_tensors() | _prefixed("signals", self.telemetry.named(self.telemetry.values))

    def state(self) -> dict[str, Tensor]:
        """Returns every tensor that a round changes and a later round reads."""
        state = _prefixed("optimizer", self.optimizer.state()) | _prefixed("env", self.env.state())
        return state | _prefixed("extra", self._extra_state) | self.warm_start_state() | self._algorithm_state

    def start_fold(self, previous: Mapping[str, Tensor]) -> None:
        """Warm-starts from the previous fold's weights, and from those of its gauges that outlast a fold."""
        for name, tensor in self.policy_tensors().items():
            tensor.copy_(previous[name])
        if "target" in self._algorithm_state:
            self._algorithm_state["target"].copy_(self.optimizer.weights)
        self.telemetry.inherit({name.removeprefix("signals."): tensor for name, tensor in previous.items()}, "fold")

    def _make_target_network(self) -> tuple[NetworkT, Tensor]:
        """Returns a copy of the network that shares its buffers, and the copy's weights as one flat tensor."""
        shared = {id(buffer): buffer for buffer in self.network.buffers()}
        target_network = copy.deepcopy(self.network, shared).requires_grad_(False)
        weights = self._algorithm_state["target"] = self.optimizer.weights.clone()
        for source, parameter in zip(self.network.parameters(), target_network.parameters(), strict=True):
            parameter.data = self.optimizer.part(weights, source)
        return target_network, weights
