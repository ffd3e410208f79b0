"""The built-in encoders: `vsn`, `ssm`, `attention`, `grn` and `moe`."""

import math
import re

import torch
from torch import Tensor, nn

from leadline.agents.components.base import Context, Encoder, ExtraLoss, Lesson, small_mlp
from leadline.agents.env.actions import POSITIONS, QUOTES
from leadline.nn.layers import FeatureGate, GatedResidual, SlidingAttention, StateSpace
from leadline.training.telemetry import Gauge

_INPUT_GROUPS = {
    "account": f"({'|'.join(POSITIONS.account_inputs + QUOTES.account_inputs)}|goal_.*)$",
    "forecasts": "lean_|p_move_|expected_move_",
    "volatility": ".*volatility|range|atr_",
    "time": "time_|event",
    "trades": ".*volume|trade_",
    "order flow": "order_flow",
    "returns": "mid_change|return_|vwap_",
    "shape": "bar_|body|opening_gap|wick_",
    "sizes": "imbalance|log_size|microprice|.*_depth",
    "prices": ".*spread|.*_gap",
}
_SELECTION_GAIN = 10  # lets a group fade within a run's few thousand updates
_STATE_SIZE = 16
_NUM_HEADS, _TOKEN_WIDTH = 4, 16
_LEVEL_BANDS = {"1": "1", "2": "2", "3": "3", "5": "4_5", "10": "6_10"}  # an imbalance's depth: its order flow's levels
_GATE_ENTROPY_PENALTY = 0.03  # on each sample's entropy, without which all experts would share every regime


def input_group(name: str) -> str:
    return next((group for group, pattern in _INPUT_GROUPS.items() if re.match(pattern, name)), name)


class VariableSelection(Encoder):
    """`vsn` reweights the inputs by the scores of the forecaster's gate and a small MLP, averaged within each group."""

    stage = "inputs"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.gate = FeatureGate(context.inputs)
        hidden = context.config.components.hidden
        self.mlp = small_mlp(context.inputs, hidden, context.inputs) if hidden else None
        groups = [input_group(name) for name in context.names]
        same_group = torch.tensor([[group == other for other in groups] for group in groups]).float()
        self.group_mean = nn.Buffer(same_group / same_group.sum(0), persistent=False)

    def input_weights(self, window: Tensor) -> Tensor:
        """Returns weights with a mean of 1."""
        # Under noisy rewards, the part of a score that depends on the inputs must learn more slowly than its bias.
        scores = self.gate.score(window / window.shape[-1])
        if self.mlp:
            scores = scores + self.mlp(window) / window.shape[-1]
        return torch.softmax(_SELECTION_GAIN * (scores @ self.group_mean), -1) * window.shape[-1]

    def encode(self, features: Tensor, window: Tensor) -> Tensor:
        return features * self.input_weights(window)


class StateSpaceEncoder(Encoder):
    """`ssm` runs a state-space layer over the history. It starts from zero each time, so replay has no stale state."""

    stage = "time"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.layer = StateSpace(context.width, context.width, _STATE_SIZE)
        self.layer.w_a.bias.data = torch.linspace(0, math.log(context.history), _STATE_SIZE)
        # The state is a running mean, in which one decision would otherwise start out too faint to be learned from.
        self.layer.w_b.weight.data *= context.history

    def encode(self, features: Tensor, window: Tensor) -> Tensor:
        no_resets = torch.zeros_like(features[..., 0], dtype=torch.bool)
        outputs: Tensor = self.layer(features, no_resets, features.new_zeros(len(features), _STATE_SIZE))[0]
        return features + outputs


def token_columns(names: tuple[str, ...]) -> list[list[int]]:
    """Returns each token's inputs: a band of levels' imbalance and order flow, or on bars one lag's return."""
    bands = [[f"imbalance_{depth}", f"order_flow_level_{band}"] for depth, band in _LEVEL_BANDS.items()]
    tokens = bands if bands[0][0] in names else [[name] for name in names if name.startswith("return_")]
    return [[names.index(name) for name in token] for token in tokens]


class _LevelAttention(nn.Module):
    def __init__(self, columns: list[list[int]], width: int) -> None:
        super().__init__()
        self.columns = nn.Buffer(torch.tensor(columns), persistent=False)
        self.embed = nn.Linear(len(columns[0]), _TOKEN_WIDTH)
        self.place = nn.Parameter(torch.randn(len(columns) * _TOKEN_WIDTH))  # the position embedding
        self.query, self.out = nn.Linear(width, _TOKEN_WIDTH), nn.Linear(_TOKEN_WIDTH, width)

    def forward(self, features: Tensor, obs: Tensor) -> Tensor:
        tokens = (self.embed(obs[:, self.columns]) + self.place.view(-1, _TOKEN_WIDTH)).tanh()
        result: Tensor = self.out((self.query(features) @ tokens.mT * _TOKEN_WIDTH**-0.5).softmax(-1) @ tokens)
        return result


class AttentionEncoder(Encoder):
    """`attention` attends over the history and the book's levels. It keeps only the latest step, so follows `ssm`."""

    stage = "time"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.over_time = SlidingAttention(context.width, _NUM_HEADS, context.history)
        columns = token_columns(context.names)
        self.over_levels = _LevelAttention(columns, context.width) if columns else None

    def encode(self, features: Tensor, window: Tensor) -> Tensor:
        earlier, latest = torch.split(features, [features.shape[1] - 1, 1], 1)
        age = window[:, :-1].any(-1).sum(1, keepdim=True)
        result: Tensor = latest + self.over_time(latest, age, self.over_time.keys_and_value(earlier))[0]
        return result + self.over_levels(latest, window[:, -1]) if self.over_levels else result


class GatedResidualEncoder(Encoder):
    """`grn` adds a gated residual block to the trunk."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.block = GatedResidual(context.width, context.width, context.width)

    def encode(self, features: Tensor, window: Tensor) -> Tensor:
        result: Tensor = self.block(features)
        return result


def load_balance_weight(entropy_deficit: Tensor) -> Tensor:
    return 0.05 + entropy_deficit


class MixtureOfExperts(Encoder, ExtraLoss):
    """`moe` mixes experts by a gate that sees only the market's regime, with a load-balancing loss."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._num_experts = context.config.components.experts
        self.regime_mask = nn.Buffer(context.regime_mask(), persistent=False)
        self.gate = nn.Linear(context.inputs, self._num_experts)
        self.experts = nn.Linear(context.width, self._num_experts * context.width)
        self.gauges = [Gauge("expert_shares", "moe", (self._num_experts,))]

    def gate_log_probs(self, obs: Tensor) -> Tensor:
        return torch.log_softmax(self.gate(obs * self.regime_mask), -1)

    def encode(self, features: Tensor, window: Tensor) -> Tensor:
        expert_outputs: Tensor = self.experts(features).unflatten(1, (self._num_experts, -1)).relu()
        return (expert_outputs * self.gate_log_probs(window[:, -1]).exp()[..., None]).sum(1)

    def loss(self, lesson: Lesson) -> Tensor:
        log_probs = self.gate_log_probs(self.context.latest_obs(lesson.batch.observation))
        probs = log_probs.exp()
        load = lesson.intermediates["expert_shares"] = probs.mean(0)
        # The fraction by which the load's entropy falls short of its maximum.
        deficit = 1 + (load * (load + 1e-9).log()).sum() / math.log(self._num_experts)
        balance_loss = load_balance_weight(deficit.detach()) * deficit
        return balance_loss - _GATE_ENTROPY_PENALTY * (probs * log_probs).sum(1).mean()

    def on_update(self, lesson: Lesson) -> None:
        self.telemetry["expert_shares"].copy_(lesson.intermediates["expert_shares"])

    def health(self, lesson: Lesson) -> dict[str, Tensor]:
        return {"expert_use": self.telemetry["expert_shares"].min() * self._num_experts}
