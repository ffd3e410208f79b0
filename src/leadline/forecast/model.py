"""A forecaster's model: the linear path, plus the terms of its networks."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from leadline.data.market import MarketKind
from leadline.features.labels import Horizon
from leadline.features.sets import FEATURE_SETS
from leadline.forecast.baselines import LinearPath
from leadline.forecast.config import ModelConfig
from leadline.forecast.dataset import Dataset
from leadline.forecast.models import TRUNKS, Network, input_set
from leadline.forecast.models.base import State
from leadline.nn.heads import DEFAULT_OPTIONS, ForwardOptions


class ForecastModel(nn.Module):
    """`(features, reset, state) -> (logits, state)`. Where a sequence is cut never changes its forecasts.

    `features` is [lanes, steps, features] and unscaled, `reset` marks each segment's first event, and the logits are
    [lanes, steps, horizons, 2]. The logistic model has no network, and a blend may have several.
    """

    shares: Tensor  # [networks, horizons, 2]: each one's part in the term; 1 except in a blend
    factors: Tensor  # [horizons, 2]: how much of the term is used; 1 until training ends

    def __init__(self, configs: Sequence[ModelConfig], kind: MarketKind, spans: Mapping[Horizon, int]) -> None:
        """`spans` gives each horizon's length in events."""
        super().__init__()
        self.features, self.spans = input_set(kind, *configs), dict(spans)
        self.linear = LinearPath(FEATURE_SETS[kind], len(spans))
        networks = nn.ModuleList(Network(config, kind, spans) for config in configs if config.name in TRUNKS)
        self.networks = cast(Sequence[Network], networks)
        self.register_buffer("shares", torch.ones(len(networks), len(spans), 2))
        self.register_buffer("factors", torch.ones(len(spans), 2))

    @property
    def horizons(self) -> tuple[Horizon, ...]:
        return tuple(self.spans)

    @property
    def device(self) -> torch.device:
        return self.factors.device

    @property
    def strengths(self) -> Tensor:
        """[networks, horizons, 2]: what each network's term is multiplied by in the end."""
        return self.shares * self.factors

    def fit_start(self, data: Dataset) -> None:
        """Fit what comes before training: the baselines, and each network's scaling."""
        self.linear.fit(data)
        for network in self.networks:
            network.scaler.fit(data)

    def initial_state(self, lanes: int) -> State:
        return tuple(part for network in self.networks for part in network.initial_state(lanes))

    def term(
        self, features: Tensor, reset: Tensor, state: State, options: ForwardOptions = DEFAULT_OPTIONS
    ) -> tuple[Tensor, State]:
        """The networks' part of the logits, before the factors."""
        total = features.new_zeros(()).expand(*reset.shape, *self.factors.shape)
        after: State = ()
        for network, share in zip(self.networks, self.shares, strict=True):
            term, own = network(features, reset, state[len(after) :][: len(network.trunk.state_shapes)], options)
            total, after = torch.addcmul(total, share, term), after + own
        return total, after

    def combine(self, features: Tensor, term: Tensor) -> Tensor:
        return torch.addcmul(self.linear(features), self.factors, term)

    def forward(
        self, features: Tensor, reset: Tensor, state: State, options: ForwardOptions = DEFAULT_OPTIONS
    ) -> tuple[Tensor, State]:
        term, state = self.term(features, reset, state, options)
        return self.combine(features, term), state
