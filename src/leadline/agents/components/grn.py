"""A gated residual block on the trunk."""

from torch import Tensor

from leadline.agents.components.base import Context, Encoder
from leadline.nn.gated import GatedResidual


class GatedTrunk(Encoder):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.block = GatedResidual(context.width, context.width, context.width)

    def encode(self, features: Tensor, window: Tensor) -> Tensor:
        result: Tensor = self.block(features)
        return result
