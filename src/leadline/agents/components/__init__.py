"""Parts that change a learner, chosen by name. Each meets one of three interfaces, and costs nothing when off."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from leadline.runtime.errors import LeadlineError

if TYPE_CHECKING:
    from leadline.agents.replay import Batch


class Sizes(NamedTuple):
    inputs: int
    width: int
    branches: tuple[int, ...]


class Encoder(nn.Module):
    """Observations [..., inputs] to features [..., width]. It takes the place of the plain network's two layers."""


class ExtraLoss(nn.Module):
    """Added to the DQN's loss. Its own parameters learn too."""

    def forward(self, batch: "Batch", features: Tensor, values: Tensor) -> Tensor:
        """`features` are the encoder's, and `values` each choice's Q: [batch, branches, choices]."""
        raise TypeError(f"{type(self).__name__} must define forward")


class ReplayTransform(nn.Module):
    """Changes each batch that the DQN draws, before it learns from it."""

    def forward(self, batch: "Batch") -> "Batch":
        raise TypeError(f"{type(self).__name__} must define forward")


class Mlp(Encoder):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(sizes.inputs, sizes.width), nn.ReLU(), nn.Linear(sizes.width, sizes.width), nn.ReLU()
        )

    def forward(self, observation: Tensor) -> Tensor:
        features: Tensor = self.layers(observation)
        return features


COMPONENTS: dict[str, Callable[[Sizes], Encoder | ExtraLoss | ReplayTransform]] = {}


@dataclass
class Chosen:
    encoder: Encoder
    losses: list[ExtraLoss] = field(default_factory=list)
    transforms: list[ReplayTransform] = field(default_factory=list)


def choose(names: Sequence[str], sizes: Sizes) -> Chosen:
    if unknown := [name for name in names if name not in COMPONENTS]:
        raise LeadlineError(f"Unknown component {unknown[0]!r}. The known ones are: {', '.join(COMPONENTS) or 'none'}.")
    made = [COMPONENTS[name](sizes) for name in names]
    encoders = [own for own in made if isinstance(own, Encoder)]
    if len(encoders) > 1:
        raise LeadlineError(f"Of the components {', '.join(names)}, only one may be an encoder.")
    losses, transforms = (
        [own for own in made if isinstance(own, ExtraLoss)],
        [own for own in made if isinstance(own, ReplayTransform)],
    )
    return Chosen(encoders[0] if encoders else Mlp(sizes), losses, transforms)
