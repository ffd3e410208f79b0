"""The three interfaces that a component may meet, and what each is told."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from leadline.agents.config import AgentConfig
from leadline.agents.env.trading_env import BRANCHES
from leadline.agents.env.vector import VectorEnv
from leadline.agents.replay import Batch
from leadline.features.sets import FEATURE_SETS, UNSIGNED
from leadline.training.telemetry import Gauge

if TYPE_CHECKING:
    from leadline.agents.algorithms.dqn import Dqn
    from leadline.agents.networks.value_heads import Returns

_UNSIGNED = {name for own in FEATURE_SETS.values() for name, sign in own.mirror.items() if sign == UNSIGNED}


@dataclass(frozen=True)
class Context:
    """What a component is made for. A stacked observation is `history` observations end to end, the newest last."""

    names: tuple[str, ...]
    branches: tuple[int, ...]
    config: AgentConfig
    divergence: float = 0.0  # of the validation part's states from the training part's

    @property
    def inputs(self) -> int:
        return len(self.names)

    @property
    def width(self) -> int:
        return self.config.agent.width

    @property
    def history(self) -> int:
        return self.config.agent.history or 1

    @property
    def trades(self) -> bool:
        return self.branches == tuple(map(len, BRANCHES.values())) and "position" in self.names

    def column(self, stacked: Tensor, name: str) -> Tensor:
        """One value of the newest observation."""
        return stacked[..., self.names.index(name) - self.inputs]

    def newest(self, stacked: Tensor) -> Tensor:
        return stacked[..., -self.inputs :]

    def regime(self) -> Tensor:
        """1 at each input that tells the market's state and not its direction. In any other task, all do."""
        unsigned = torch.tensor([name in _UNSIGNED or name == "log_volatility" for name in self.names])
        return (unsigned | ~unsigned.any()).float()

    def exists(self) -> Tensor:
        """[branches, choices]: branches are padded to the widest, and this is 0 at the choices that one lacks."""
        return (torch.arange(max(self.branches)) < torch.tensor(self.branches)[:, None]).float()


@dataclass
class Lesson:
    """One update of the DQN."""

    batch: Batch
    weights: Tensor  # [batch]: of importance
    features: Tensor  # [batch, width]
    outputs: Tensor  # [batch, branches, choices, atoms]
    chosen: Tensor  # [batch, branches, atoms]
    goal: Tensor
    errors: Tensor  # [batch, branches]
    later_features: Tensor  # by the target network
    later_actions: Tensor  # the best ones, by the online network
    returns: "Returns"
    twins: Mapping[nn.Module, Any]  # each component's copy in the target network
    losses: dict[str, Tensor] = field(default_factory=dict)  # so far, by name
    notes: dict[str, Tensor] = field(default_factory=dict)  # from a component's `loss` to its `watch`

    @cached_property
    def values(self) -> Tensor:
        """Each choice's Q: [batch, branches, choices]."""
        return self.returns.mean(self.outputs)

    @cached_property
    def taken_values(self) -> Tensor:
        return self.values.gather(2, self.batch.actions[..., None])[..., 0]

    @cached_property
    def finite(self) -> Tensor:
        return torch.stack(list(self.losses.values())).isfinite().all()


class Component(nn.Module):
    """Its parameters learn, and its buffers are saved. The hooks below are private, and all but `wrap` the DQN's.

    On a GPU, `advise` runs beside `transform` and `loss`, and `watch` beside the optimiser. So only `steer` may
    change a buffer or what `advise` reads, and `watch` may not read a parameter.
    """

    rank: ClassVar[int] = 0  # lower ones come first
    fades_by: ClassVar[float] = 0.0  # the share of the run until which it distorts the values, so none are kept
    needs: ClassVar[Mapping[str, tuple[Any, str]]] = {}  # settings that it insists on, each with the reason

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context, self.gauges = context, list[Gauge]()

    @classmethod
    def applies(cls, context: Context) -> bool:
        return True

    @classmethod
    def added_names(cls, context: Context) -> Sequence[str]:
        """Inputs that `wrap` appends in training. Afterwards they are 0."""
        return ()

    def wrap(self, env: VectorEnv) -> VectorEnv:
        return env

    def attach(self, learner: "Dqn") -> None:
        self.telemetry = learner.telemetry

    def steer(self) -> None:
        """At the start of a round, once the schedules are on the bus."""

    def advise(self, scores: Tensor, features: Tensor, stacked: Tensor, *, exploring: bool) -> Tensor:
        """The scores, [batch, branches, choices], of which each branch takes the highest."""
        return scores

    def watch(self, lesson: Lesson) -> None:
        """Put what the update showed on the bus."""

    def health(self, lesson: Lesson) -> Mapping[str, Tensor]:
        return {}


class Encoder(Component, ABC):
    """Changes the network's features before its head."""

    stage: ClassVar[Literal["inputs", "time", "top"]] = "top"  # see `Trunk`

    @abstractmethod
    def encode(self, features: Tensor, window: Tensor) -> Tensor:
        """From and to [batch, width]. `window` is the observations as [batch, history, inputs]."""


class ExtraLoss(Component, ABC):
    """Adds to the DQN's loss."""

    @abstractmethod
    def loss(self, lesson: Lesson) -> Tensor:
        """One number."""


class ReplayTransform(Component, ABC):
    """Changes each batch that the DQN draws, before it learns from it."""

    @abstractmethod
    def transform(self, batch: Batch) -> Batch: ...
