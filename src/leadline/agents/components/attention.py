"""Attention over the book's levels, and over the last decisions."""

import torch
from torch import Tensor, nn

from leadline.agents.components.base import Context, Encoder
from leadline.nn.windows import SlidingAttention

_HEADS, _TOKEN = 4, 16
_BANDS = {"1": "1", "2": "2", "3": "3", "5": "4_5", "10": "6_10"}


def level_columns(names: tuple[str, ...]) -> list[list[int]]:
    """A band of levels has its imbalance and its order flow. Bars have none, so there a token is one lag's return."""
    bands = [[f"imbalance_{depth}", f"order_flow_level_{band}"] for depth, band in _BANDS.items()]
    tokens = bands if bands[0][0] in names else [[name] for name in names if name.startswith("return_")]
    return [[names.index(name) for name in token] for token in tokens]


class _OverLevels(nn.Module):
    columns: Tensor

    def __init__(self, columns: list[list[int]], width: int) -> None:
        super().__init__()
        self.register_buffer("columns", torch.tensor(columns), persistent=False)
        self.embed, self.place = nn.Linear(len(columns[0]), _TOKEN), nn.Parameter(torch.randn(len(columns) * _TOKEN))
        self.query, self.out = nn.Linear(width, _TOKEN), nn.Linear(_TOKEN, width)

    def forward(self, features: Tensor, observation: Tensor) -> Tensor:
        tokens = (self.embed(observation[:, self.columns]) + self.place.view(-1, _TOKEN)).tanh()
        result: Tensor = self.out((self.query(features) @ tokens.mT * _TOKEN**-0.5).softmax(-1) @ tokens)
        return result


class Attention(Encoder):
    """Only the newest step asks, so it is the last encoder over time."""

    stage = "time"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.over_time, columns = SlidingAttention(context.width, _HEADS, context.history), level_columns(context.names)
        self.over_levels = _OverLevels(columns, context.width) if columns else None

    def encode(self, features: Tensor, window: Tensor) -> Tensor:
        earlier, newest = torch.split(features, [features.shape[1] - 1, 1], 1)
        age = window[:, :-1].any(-1).sum(1, keepdim=True)
        result: Tensor = newest + self.over_time(newest, age, self.over_time.keys_and_value(earlier))[0]
        return result + self.over_levels(newest, window[:, -1]) if self.over_levels else result
