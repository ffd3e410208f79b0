"""The gated residual network of the temporal fusion transformer."""

from torch import Tensor, nn
from torch.nn import functional


class AddAndNorm(nn.Module):
    """`LayerNorm(skipped + GLU(x))`"""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.gated, self.norm = nn.Linear(inputs, 2 * outputs), nn.LayerNorm(outputs)

    def forward(self, x: Tensor, skipped: Tensor) -> Tensor:
        result: Tensor = self.norm(skipped + functional.glu(self.gated(x)))
        return result


class GatedResidual(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(inputs, width), nn.ELU(), nn.Linear(width, width))
        self.skip = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs)
        self.add = AddAndNorm(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.add(self.layers(x), self.skip(x))
        return result
