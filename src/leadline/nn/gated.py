"""The gated residual network of the temporal fusion transformer."""

from torch import Tensor, nn
from torch.nn import functional


class AddAndNorm(nn.Module):
    """Computes `LayerNorm(residual + GLU(x))`."""

    def __init__(self, d_in: int, d_out: int) -> None:
        super().__init__()
        self.gated = nn.Linear(d_in, 2 * d_out)
        self.norm = nn.LayerNorm(d_out)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        result: Tensor = self.norm(residual + functional.glu(self.gated(x)))
        return result


class GatedResidual(nn.Module):
    """The gated residual network (GRN) of the temporal fusion transformer."""

    def __init__(self, d_in: int, d_hidden: int, d_out: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(d_in, d_hidden), nn.ELU(), nn.Linear(d_hidden, d_hidden))
        self.skip = nn.Identity() if d_in == d_out else nn.Linear(d_in, d_out)
        self.add = AddAndNorm(d_hidden, d_out)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.add(self.layers(x), self.skip(x))
        return result
