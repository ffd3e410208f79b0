"""An agent in a paper account: from the forecasts, features and account inputs of one event to its action."""

import numpy as np
import torch
from numpy.typing import NDArray

from leadline.agents.env.actions import QUOTES
from leadline.agents.env.trading_env import ObservationBuilder, mean_square_sums, reward_unit, volatility_decay
from leadline.agents.networks.policy import Policy
from leadline.data.market import Market
from leadline.features.extra import WithExtra, extra_of
from leadline.features.sets import standard_set
from leadline.forecast.provenance import Provenance
from leadline.forecast.signal import Signal
from leadline.runtime.device import default_precision, matmul_precision
from leadline.trading.paper_agent import AgentState
from leadline.trading.simulator.structs import Records


class LivePolicy:
    """It meets the `LiveAgent` protocol."""

    def __init__(self, policy: Policy, observer: ObservationBuilder, provenance: Provenance, *, kelly: bool) -> None:
        self._policy, self._observer, self._kelly = policy, observer, kelly
        self.provenance, self.decide_every = provenance, observer.decide_every
        self.extra = extra_of(observer.features)
        self.features = *standard_set(observer.kind, 1).names, *(column.name for column in self.extra)
        self.memory = policy.initial_state(1)
        model = observer.forecaster
        self.signals = [Signal(model, list(map(str, model.horizons)), outputs=3)] if model else []
        self._cuts = np.cumsum([sum(signal.width for signal in self.signals), len(self.features) - len(self.extra)])

    @property
    def weights(self) -> list[torch.Tensor]:
        return [*self._policy.state_dict().values(), *self._observer.state_dict().values()]

    def start(self, state: AgentState, params: Records, tick: float) -> None:
        state["quotes"], state["unit"] = self._observer.actions == QUOTES, reward_unit(params, kelly=self._kelly)[0]
        state["decay"], state["min_volatility"] = volatility_decay(self.decide_every), tick

    def warm_up(self, state: AgentState, market: Market) -> None:
        state["squares"], state["weights"] = (sums[-1] for sums in mean_square_sums(market, self.decide_every))

    def act(self, state: AgentState, inputs: NDArray[np.float64]) -> int:
        observer, tick = self._observer, float(state["min_volatility"])
        forecasts, built_in, extra = np.split(inputs[None], self._cuts, 1)
        features = built_in.astype(np.float32)
        if isinstance(observer.features, WithExtra):
            features = observer.features.merged(features, extra)
        moves, p_up, p_move = forecasts.reshape(3, -1, 1).astype(np.float32)
        volatility = np.array([state["volatility"]], np.float32)
        raw = observer.columns(features, volatility, tick, list(zip(p_up, p_move, moves, strict=True)))
        with default_precision(), torch.no_grad(), matmul_precision(tf32=False):
            account = torch.tensor(state["account_inputs"][None], dtype=torch.float32)
            obs = torch.cat([observer.scaler(torch.from_numpy(raw)), account], 1)
            actions, self.memory = self._policy.greedy_actions(
                obs.to(next(self._policy.parameters()).device), self.memory
            )
        return int(observer.actions.encode(actions[0].cpu().numpy()))
