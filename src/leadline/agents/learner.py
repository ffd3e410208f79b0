"""What the learners share: a round that never asks the host anything, the optimiser's guard, and the signal bus."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from leadline.agents.config import LearnConfig
from leadline.agents.policy import Policy
from leadline.agents.vector import VectorEnv
from leadline.runtime.optimizer import AdamW, Group
from leadline.runtime.ring import Ring
from leadline.runtime.signals import Bus, Slot

_WARM_UP_UPDATES = 50
_SHARED_SIGNALS = "gradient_norm", "reward"


class Learner(ABC):
    """A round acts, and then makes `updates_a_round` optimiser updates."""

    def __init__(
        self,
        env: VectorEnv,
        policy: Policy,
        others: Sequence[nn.Module],
        config: LearnConfig,
        updates_a_round: int,
        signals: Sequence[str],
        clip_norm: float,
    ) -> None:
        device = env.observation.device
        self.env, self.policy, self.updates_a_round = env, policy.to(device), updates_a_round
        self.rounds, self.last_round = (
            torch.zeros((), dtype=torch.int64, device=device),
            -(-config.steps // updates_a_round),
        )
        parameters = [own for module in (policy, *others) for own in module.to(device).parameters()]
        steps = self.last_round * updates_a_round
        group = Group(parameters, config.learning_rate, clip_norm=clip_norm)
        self.optimizer = AdamW([group], steps=steps, warm_up_steps=min(_WARM_UP_UPDATES, steps // 10))
        self._signals = *signals, *_SHARED_SIGNALS
        self.bus = Bus([*(Slot(name, type(self).__name__) for name in self._signals), *env.slots], device)
        self.ring = Ring(self.bus, self.rounds, [self.optimizer.skipped, self.optimizer.longest_streak])

    def __call__(self) -> None:
        reward, measured = self._round()
        with torch.no_grad():
            self.bus.span(self._signals).copy_(torch.stack([*measured, self.optimizer.gradient_norm, reward.mean()]))
            self.env.measure(self.bus)
            self.rounds += 1
            self.ring.record()

    def prepare(self) -> None:  # noqa: B027
        """Whatever must happen once, before the first round of a new run."""

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a round changes and a later round reads."""
        parts = {
            "optimizer": self.optimizer.state(),
            "env": self.env.state(),
            "signals": self.bus.named(self.bus.values),
        }
        named = {f"{part}.{name}": tensor for part, own in parts.items() for name, tensor in own.items()}
        return named | {"rounds": self.rounds} | self._own_state()

    @abstractmethod
    def _round(self) -> tuple[Tensor, Sequence[Tensor]]:
        """The rewards that it got, and a number for each of its signals."""

    @abstractmethod
    def _own_state(self) -> dict[str, Tensor]: ...
