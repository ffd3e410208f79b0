"""The ticks that are left to gain after the latency: how a model's outputs give them."""

import torch
from torch import Tensor

from leadline.forecast.baselines import signed_probability_of
from leadline.forecast.outputs import SIZE_OUTPUT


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
