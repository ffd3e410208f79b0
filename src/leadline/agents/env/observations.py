"""What an agent sees of the market: scaled features, a forecaster's outputs, and the volatility that scales rewards."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.signal import lfilter
from torch import Tensor, nn

from leadline.data.market import Market, MarketKind
from leadline.features.sets import FEATURE_SETS, SIGNED, UNSIGNED, compute_features
from leadline.forecast.baselines import Scaler
from leadline.forecast.forecaster import Forecaster
from leadline.forecast.signal import signed_probability

ACCOUNT_INPUTS = (  # `write_observation` in native/sim/environment.hpp
    *("position", "open_orders", "open_profit", "time_held", "drawdown", "resting", "queue_ahead", "cap", "barred"),
)
_VOLATILITY_DECISIONS = 200


@dataclass(frozen=True)
class Observations:
    """The market's part of each observation, with a row for each event."""

    market: Market
    names: tuple[str, ...]  # of the features, and then of the account's inputs
    features: NDArray[np.float32]
    signs: NDArray[np.float32]  # of the features in the mirror image
    volatility: NDArray[np.float32]  # of the mid from one decision to the next, in half ticks


def volatility(market: Market, decide_every: int, floor: float) -> NDArray[np.float32]:
    """Returns the mid's volatility per decision, from a running mean of squares over past events alone."""
    moves = np.diff(market.mid_half_ticks(), prepend=0) * ~market.resets()
    decay = 1 - 1 / (_VOLATILITY_DECISIONS * decide_every)
    sums = lfilter([1], [1, -decay], np.square(moves, dtype=np.float64))
    weights = lfilter([1], [1, -decay], np.ones(len(moves)))
    sigma: NDArray[np.float32] = np.sqrt(decide_every * sums / weights).clip(floor).astype(np.float32)
    return sigma


class ObservationBuilder(nn.Module):
    """Computes and scales the observations. Its scaling is stored with the run."""

    def __init__(self, kind: MarketKind, decide_every: int, forecaster: Forecaster | None) -> None:
        super().__init__()
        self.kind, self.decide_every, self.forecaster = kind, decide_every, forecaster
        mirror = {**FEATURE_SETS[kind].sign_by_name, "log_volatility": UNSIGNED}
        for horizon in forecaster.horizons if forecaster else ():
            mirror |= {f"lean_{horizon}": SIGNED, f"p_move_{horizon}": UNSIGNED}
        self.names = *mirror, *ACCOUNT_INPUTS
        self.signs = np.array(list(mirror.values()), np.float32)
        self.scaler = Scaler(slice(0, len(mirror)))

    def build(self, market: Market, tick_nanos: int | None, fit_on: slice | None = None) -> Observations:
        """Distances count in ticks of `tick_nanos`, and the volatility is at least half of one."""
        tick = (tick_nanos or market.instrument.tick_nanos) / market.instrument.tick_nanos
        sigma = volatility(market, self.decide_every, tick)
        columns = [compute_features(market, tick_nanos), np.log(sigma / np.float32(tick))]
        if self.forecaster:
            table = self.forecaster.predict(market)
            for horizon in self.forecaster.horizons:
                up, move = (table[f"p_{name}_{horizon}"].to_numpy() for name in ("up", "move"))
                columns += [signed_probability(up, move), move]
        raw = np.column_stack(columns)
        if fit_on:
            self.scaler.fit_rows(raw, fit_on, self.signs)
        rows: Tensor
        for rows in torch.from_numpy(raw).split(1 << 16):  # type: ignore[no-untyped-call]
            rows.copy_(self.scaler(rows))
        return Observations(market, self.names, raw, self.signs, sigma)
