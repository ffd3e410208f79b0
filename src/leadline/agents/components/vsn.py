"""Variable selection over groups of inputs."""

import re

import torch
from torch import Tensor

from leadline.agents.components.base import Context, Encoder
from leadline.agents.env.observations import ACCOUNT_INPUTS
from leadline.nn.layers import FeatureGate

_GROUPS = {
    "account": f"({'|'.join(ACCOUNT_INPUTS)}|goal_.*)$",
    "forecasts": "lean_|p_move_",
    "volatility": ".*volatility|range|atr_",
    "time": "time_|event",
    "trades": ".*volume|trade_",
    "order flow": "order_flow",
    "returns": "mid_change|return_|vwap_",
    "shape": "bar_|body|opening_gap|wick_",
    "sizes": "imbalance|log_size|microprice|.*_depth",
    "prices": ".*spread|.*_gap",
}
_GAIN = 10  # lets a group fade within a run's few thousand updates


def group_of(name: str) -> str:
    return next((group for group, pattern in _GROUPS.items() if re.match(pattern, name)), name)


class GroupSelection(Encoder):
    """The forecaster's gate, with its scores evened out within each group."""

    stage = "inputs"
    averaging: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.gate, groups = FeatureGate(context.inputs), list(map(group_of, context.names))
        together = torch.tensor([[own == other for other in groups] for own in groups]).float()
        self.register_buffer("averaging", together / together.sum(0), persistent=False)

    def weights(self, window: Tensor) -> Tensor:
        """They have a mean of 1. Under noisy rewards, the part that depends on the inputs must learn more slowly."""
        scores = self.gate.score(window / window.shape[-1]) @ self.averaging
        return torch.softmax(_GAIN * scores, -1) * window.shape[-1]

    def encode(self, features: Tensor, window: Tensor) -> Tensor:
        return features * self.weights(window)
