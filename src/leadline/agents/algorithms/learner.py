"""What the algorithms share: the network's setup, the optimiser, the telemetry, and the state that is checkpointed."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from leadline.agents.component_registry import build_components
from leadline.agents.components.base import Component, Context
from leadline.agents.config import AgentConfig
from leadline.agents.env.vector import FrameStack, VectorEnv
from leadline.agents.experience.replay import Batch, NStepBuffer, ReplayBuffer
from leadline.agents.networks.policy import Network, make_policy
from leadline.runtime.errors import LeadlineError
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

    metric_names: ClassVar[tuple[str, ...]]  # the gauges whose values `_round` returns
    schedule_names: ClassVar[tuple[str, ...]] = ()  # the gauges that `_round` sets itself
    max_grad_norm: ClassVar[float] = 1.0
    is_online: ClassVar[bool] = True

    def __init__(
        self, env: VectorEnv, config: AgentConfig, divergence: float = 0.0, updates_per_round: int = 1
    ) -> None:
        self.device, self.num_envs = env.observation.device, len(env.observation)
        self.context, self.components = build_components(env.names, env.branches, config, divergence)
        self.config = self.context.config
        self.network = self.make_network(self.context, self.components).to(self.device).eval()
        self.policy = make_policy(self.network, self.context, len(env.names))
        self.unwrapped_env = env
        for component in self.components.values():
            env = component.wrap_env(env)
        self.env = FrameStack(env, self.context.history) if self.context.history > 1 else env

        self.updates_per_round = updates_per_round
        self.rounds = torch.zeros((), dtype=torch.int64, device=self.device)  # done so far
        self.num_rounds = -(-config.agent.steps // updates_per_round)
        steps = self.num_rounds * updates_per_round
        warm_up_steps = min(_WARM_UP_UPDATES, steps // 10)
        group = ParamGroup(list(self.network.parameters()), config.agent.learning_rate)
        self.optimizer = AdamW([group], steps=steps, warm_up_steps=warm_up_steps, clip_norm=self.max_grad_norm)

        self._metric_names = *self.metric_names, "gradient_norm"
        gauges = [Gauge(name, type(self).__name__) for name in (*self._metric_names, *self.schedule_names)]
        gauges += env.gauges if self.is_online else []
        gauges += [gauge for component in self.components.values() for gauge in component.gauges]
        self.telemetry = Telemetry(gauges, self.device)
        counters = [self.optimizer.skipped, self.optimizer.longest_streak]
        self.telemetry_buffer = TelemetryBuffer(self.telemetry, self.rounds, counters)
        self._extra_state: dict[str, Tensor] = {}  # components add to it

    @staticmethod
    @abstractmethod
    def make_network(context: Context, components: Mapping[str, Component]) -> NetworkT: ...

    @abstractmethod
    def _round(self) -> Sequence[Tensor]:
        """Acts and learns, and returns a scalar for each of `metric_names`."""

    @abstractmethod
    def _algorithm_state(self) -> dict[str, Tensor]: ...

    @property
    def num_transitions(self) -> int:
        """The number of transitions that the whole run learns from."""
        return self.num_rounds * self.num_envs

    @property
    def first_eligible_round(self) -> float:
        """The round from which weights may be kept as the best, since no component biases them any longer."""
        return self.num_rounds * max((component.biased_until for component in self.components.values()), default=0)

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
        state |= _prefixed("extra", self._extra_state) | self.warm_start_state()
        return state | {"rounds": self.rounds} | self._algorithm_state()

    def start_fold(self, previous: Mapping[str, Tensor]) -> None:
        """Warm-starts from the previous fold's weights, and from those of its gauges that outlast a fold."""
        for name, tensor in self.policy_tensors().items():
            tensor.copy_(previous[name])
        if (target_weights := self.state().get("target")) is not None:
            target_weights.copy_(self.optimizer.weights)
        self.telemetry.inherit({name.removeprefix("signals."): tensor for name, tensor in previous.items()}, "fold")

    def _make_target_network(self) -> tuple[NetworkT, Tensor]:
        """Returns a copy of the network that shares its buffers, and the copy's weights as one flat tensor."""
        shared = {id(buffer): buffer for buffer in self.network.buffers()}
        target_network = copy.deepcopy(self.network, shared).requires_grad_(False)
        weights = self.optimizer.weights.clone()
        for source, parameter in zip(self.network.parameters(), target_network.parameters(), strict=True):
            parameter.data = self.optimizer.part(weights, source)
        return target_network, weights


class OfflineLearner(Learner[NetworkT]):
    """Learns from a dataset of `n_step` transitions, which it collects once from scripted or logged actions."""

    is_online = False

    def __init__(self, env: VectorEnv, config: AgentConfig, n_step: int) -> None:
        super().__init__(env, config)
        self._n_step_buffer = NStepBuffer(self.env.observation, len(env.branches), n_step, config.agent.discount)
        self.dataset = ReplayBuffer(self.env.observation, len(env.branches), self.config.capacity, alpha=0)
        self._batch_size = config.batch_size(self.device.type)

    @property
    def num_transitions(self) -> int:
        return self.dataset.capacity

    def prepare(self) -> None:
        # A log is followed as it is. Scripts get some random choices, or most choices would never be seen.
        epsilon = 0 if self.config.offline.logs else self.config.offline.noise
        for step in range(1 - len(self._n_step_buffer.rows), self.dataset.capacity // self.num_envs):
            if (scripted := self.env.scripted_actions()) is None:
                raise LeadlineError("An offline learner needs a task with scripted or logged actions.")
            random_actions = self.network.random_actions(self.num_envs)
            explore = torch.rand_like(random_actions, dtype=torch.float32) < epsilon
            actions = torch.where(explore | (scripted < 0), random_actions, scripted)
            obs = self.env.observation.clone()
            rows = self._n_step_buffer.add(obs, actions, self.env.step(actions))
            if step >= 0:
                self.dataset.add(rows)

    def _sample(self) -> Batch:
        return self.dataset.gather(torch.randint(self.dataset.capacity, (self._batch_size,), device=self.device))

    def _algorithm_state(self) -> dict[str, Tensor]:
        return {"data": self.dataset.rows}
