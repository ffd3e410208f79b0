"""The three interfaces that a component may implement, and the values that it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal, TypeVar

import torch
from torch import Tensor, nn

from leadline.agents.config import AgentConfig
from leadline.agents.env.actions import POSITIONS, QUOTES
from leadline.agents.env.vector import VectorEnv
from leadline.agents.experience.replay import Batch, NStepBuffer, ReplayBuffer
from leadline.data.market import UNSIGNED
from leadline.features.sets import FEATURE_SETS
from leadline.training.optimizer import AdamW
from leadline.training.telemetry import Gauge, Telemetry

_UNSIGNED = {
    name for features in FEATURE_SETS.values() for name, sign in features.sign_by_name.items() if sign == UNSIGNED
}
ModuleT = TypeVar("ModuleT", bound=nn.Module)


@dataclass(frozen=True)
class Context:
    """Describes the task and the network that a component is built for. Its `__init__` receives one.

    Attributes:
        names: The name of each input of an observation, in order.
        branches: The number of choices in each branch of an action: direction, size, order type and urgency,
            or for quotes each side's distance and size.

    Examples:
        >>> class Gain(leadline.Encoder):
        ...     def __init__(self, context):
        ...         super().__init__(context)
        ...         self.gain = torch.nn.Parameter(torch.ones(context.width))
        ...
        ...     def encode(self, features, window):
        ...         return features * self.gain
    """

    names: tuple[str, ...]
    branches: tuple[int, ...]
    config: AgentConfig

    @property
    def inputs(self) -> int:
        """The number of inputs in one observation."""
        return len(self.names)

    @property
    def width(self) -> int:
        """The number of features that the network's trunk gives, which is `agent.width`."""
        return self.config.agent.width

    @property
    def history(self) -> int:
        """The number of observations that the network sees at once. They lie end to end, the latest last."""
        return self.config.agent.history or 1

    @property
    def is_trading(self) -> bool:
        return self.branches in (POSITIONS.branches, QUOTES.branches) and "position" in self.names

    @property
    def targets_positions(self) -> bool:
        return self.is_trading and self.branches == POSITIONS.branches

    def has_controller(self, name: str) -> bool:
        return "adaptive" in self.config.enabled and name not in self.config.components.without

    def latest_obs(self, stacked_obs: Tensor) -> Tensor:
        return stacked_obs[..., -self.inputs :]

    def latest_input(self, stacked_obs: Tensor, name: str) -> Tensor:
        return stacked_obs[..., self.names.index(name) - self.inputs]

    def regime_mask(self) -> Tensor:
        """Returns 1 at each input that has no direction, such as the spread. A task with none gets 1 everywhere."""
        unsigned = torch.tensor([name in _UNSIGNED or name == "log_volatility" for name in self.names])
        return (unsigned | ~unsigned.any()).float()

    def action_mask(self) -> Tensor:
        """Returns [branches, choices]: 1 at each valid choice, and 0 where a branch is padded to the widest."""
        return (torch.arange(max(self.branches)) < torch.tensor(self.branches)[:, None]).float()


@dataclass
class Samples:
    """Holds what an update of either online learner has: its transitions, and the trunk's features of them."""

    batch: Batch
    features: Tensor
    losses: dict[str, Tensor] = field(default_factory=dict, kw_only=True)  # so far, by component; "Q" is the TD loss
    intermediates: dict[str, Tensor] = field(default_factory=dict, kw_only=True)  # what `loss` leaves for `on_update`


@dataclass
class Lesson(Samples):
    """Holds what the DQN has computed for one update. `ExtraLoss.loss` receives one.

    Attributes:
        batch: The sampled transitions, after every `ReplayTransform`.
        features: The trunk's features of `batch.observation`, as [batch, width].

    Examples:
        >>> class SmallValues(leadline.ExtraLoss):
        ...     def loss(self, lesson):
        ...         return 1e-3 * lesson.values.square().mean()
    """

    importance_weights: Tensor  # [batch]
    outputs: Tensor  # [batch, branches, choices, atoms]
    taken_outputs: Tensor  # [batch, branches, atoms], at the batch's actions
    td_target: Tensor  # [batch, 1 or branches, atoms]
    td_errors: Tensor  # [batch, branches]
    next_features: Tensor  # from the target network
    next_actions: Tensor  # the online network's greedy ones
    expected_value: Callable[[Tensor], Tensor]  # turns outputs into Q-values
    target_copies: Mapping[nn.Module, nn.Module]  # each component's copy in the target network
    branch_losses: dict[str, Tensor] = field(default_factory=dict)  # [branches], whose means are in `losses`

    @cached_property
    def values(self) -> Tensor:
        """The Q-value of each choice, as [batch, branches, choices], with branches padded to the widest."""
        return self.expected_value(self.outputs)

    @cached_property
    def taken_values(self) -> Tensor:
        return self.values.gather(2, self.batch.actions[..., None])[..., 0]

    @cached_property
    def is_finite(self) -> Tensor:
        return torch.stack(list(self.losses.values())).isfinite().all()

    def target_copy(self, component: ModuleT) -> ModuleT:
        target = self.target_copies[component]
        assert isinstance(target, type(component))
        return target


def small_mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    """Returns a network with one hidden layer, or a linear one if `hidden` is 0."""
    if not hidden:
        return nn.Linear(inputs, outputs)
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def gather_actions(outputs: Tensor, actions: Tensor) -> Tensor:
    """Selects [batch, branches, n] from [batch, branches, choices, n] at each branch's action."""
    return outputs.gather(2, actions[:, :, None, None].expand(-1, -1, 1, outputs.shape[-1])).squeeze(2)


@dataclass(frozen=True)
class LearnerView:
    """Holds the objects of the DQN that a component may use."""

    telemetry: Telemetry
    network: nn.Module
    optimizer: AdamW
    components: Mapping[str, nn.Module]
    unwrapped_env: VectorEnv
    n_step_buffer: NStepBuffer
    replay: ReplayBuffer
    rounds: Tensor
    extra_state: dict[str, Tensor]  # a tensor that a component adds here is checkpointed


class Component(nn.Module):
    """The base of the three interfaces. Its hooks are not public. The DQN calls them all, and PPO those of a component
    that is `on_policy`, but for `on_round_start` and `health`.

    On a GPU, `adjust_scores` runs concurrently with `transform` and `loss`, and `on_update` with the optimiser. So only
    `on_round_start` may change a buffer or what `adjust_scores` reads, and `on_update` may not read a parameter.
    """

    run_order: ClassVar[int] = 0  # lower ones run first
    on_policy: ClassVar[bool] = False  # it needs only `Samples` and the gauge `progress`, so PPO takes it too
    biased_until: ClassVar[float] = 0.0  # it biases Q-values for this fraction of the run, whose weights are not kept
    required_settings: ClassVar[Mapping[str, tuple[object, str]]] = {}  # key: (value, reason)
    gauges: Sequence[Gauge] = ()  # that it adds to the telemetry
    telemetry: Telemetry  # the learner's

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context

    @classmethod
    def is_applicable(cls, context: Context) -> bool:
        return True

    @classmethod
    def extra_input_names(cls, context: Context) -> Sequence[str]:
        """Names the inputs that `wrap_env` appends in training. The trained agent sees them as 0."""
        return ()

    def wrap_env(self, env: VectorEnv) -> VectorEnv:
        return env

    def attach(self, learner: LearnerView) -> None:
        """Takes what its other hooks need of the DQN, before the first round."""

    def on_round_start(self, learner: LearnerView) -> None:
        """Runs before acting and learning, once the round's scheduled values are in the telemetry."""

    def adjust_scores(self, scores: Tensor, features: Tensor, stacked_obs: Tensor, *, exploring: bool) -> Tensor:
        """Changes the scores, [batch, branches, choices], of which each branch then takes the argmax."""
        return scores

    def on_update(self, lesson: Lesson) -> None:
        """Records an update's measurements in the telemetry."""

    def on_validation(self, moments: Tensor) -> None:
        """Takes the mean and the mean square of each input over a validation, between two rounds."""

    def health(self, lesson: Lesson) -> Mapping[str, Tensor]:
        return {}


class Encoder(Component, ABC):
    """A component that changes the network's features before its head. It is a PyTorch module, whose parameters learn.

    Args:
        context: The task's and the network's sizes. A subclass's `__init__` passes it on.

    Examples:
        >>> class Squash(leadline.Encoder):
        ...     def encode(self, features, window):
        ...         return features.tanh()
    """

    stage: ClassVar[Literal["inputs", "time", "top"]] = "top"  # where in `Trunk` it runs

    @abstractmethod
    def encode(self, features: Tensor, window: Tensor) -> Tensor:
        """Computes new features, both in training and in the trained agent.

        Args:
            features: The trunk's features, as [batch, width].
            window: The observations, as [batch, history, inputs], the latest last.

        Returns:
            The new features, as [batch, width].

        Examples:
            >>> def encode(self, features, window):
            ...     return features + window[:, -1, :1]
        """


class ExtraLoss(Component, ABC):
    """A component that adds a term to the DQN's loss. It is a PyTorch module, whose parameters learn.

    Args:
        context: The task's and the network's sizes. A subclass's `__init__` passes it on.

    Examples:
        >>> class Shrink(leadline.ExtraLoss):
        ...     def loss(self, lesson):
        ...         return 1e-3 * lesson.features.square().mean()
    """

    @abstractmethod
    def loss(self, lesson: Lesson) -> Tensor:
        """Computes the term for one update.

        Args:
            lesson: The update's batch, features and Q-values.

        Returns:
            A scalar tensor, which is added to the loss as it is.

        Examples:
            >>> def loss(self, lesson):
            ...     return 1e-3 * lesson.values.abs().mean()
        """


class ReplayTransform(Component, ABC):
    """A component that changes each batch that the DQN samples from its replay buffer. It is a PyTorch module.

    Args:
        context: The task's and the network's sizes. A subclass's `__init__` passes it on.

    Examples:
        >>> class Myopic(leadline.ReplayTransform):
        ...     def transform(self, batch):
        ...         return batch._replace(discounts=0.5 * batch.discounts)
    """

    @abstractmethod
    def transform(self, batch: Batch) -> Batch:
        """Changes one batch before the DQN learns from it.

        Args:
            batch: The sampled transitions.

        Returns:
            `batch._replace(...)`, with tensors of the same shapes.

        Examples:
            >>> def transform(self, batch):
            ...     return batch._replace(returns=batch.returns.clamp(-5, 5))
        """
