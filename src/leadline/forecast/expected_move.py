"""The ticks that are left to gain after the latency: how a model's outputs give them, and the stored coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from leadline.features.labels import Horizon
from leadline.forecast.baselines import SIZE_OUTPUT, signed_probability_of


@dataclass(frozen=True)
class ExpectedMoveFit:
    """The coefficients that strategies trade by, keyed by horizon. They are stored with the model, by these names."""

    ticks_per_lean: dict[str, float] = field(default_factory=dict)  # per unit of signed probability
    typical_ticks: dict[str, float] = field(default_factory=dict)  # the root mean square on the validation part
    size_weight: dict[str, float] = field(default_factory=dict)  # per unit of `sized_move`

    def coefficients(self, horizons: Sequence[Horizon]) -> Tensor:
        """Returns [2, horizons]: those of the signed probability, and those of `sized_move`."""
        fitted = self.ticks_per_lean, self.size_weight
        return torch.tensor([[values.get(str(h), 0.0) for h in horizons] for values in fitted], dtype=torch.float32)


def sized_move(signed: Tensor, size: Tensor | None, log_volatility: Tensor) -> Tensor:
    """Returns the size head's output in ticks. A model that has no such head offers its signed probability."""
    return (signed if size is None else size) * log_volatility.exp()


def forecasts(probabilities: Tensor, outputs: Tensor, log_volatility: Tensor | None, coefficients: Tensor) -> Tensor:
    """Returns `p_up`, `p_move` and the expected move as [..., horizons, 3]. A live stream does the same natively."""
    signed = signed_probability_of(probabilities)
    expected = signed * coefficients[0]
    if log_volatility is not None:
        size = outputs[..., SIZE_OUTPUT] if outputs.shape[-1] > SIZE_OUTPUT else None
        expected = expected + sized_move(signed, size, log_volatility[..., None]) * coefficients[1]
    return torch.cat([probabilities, expected[..., None]], -1)
