"""The Kelly cap's statistics and the trailing stop's distance, pooled over the lanes.

A training episode is too short to measure either, so each new account starts from the pool. It then meets the risk
rules as an account does that has traded for long. Validation and backtests are left alone.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from leadline.agents.components.base import Component, Context
from leadline.agents.env.trading_env import TradingEnv
from leadline.training.telemetry import Gauge

if TYPE_CHECKING:
    from leadline.agents.algorithms.dqn import Dqn

_PACE = 0.01


def pooled(usual: Tensor, seen: Tensor, closed: Tensor) -> Tensor:
    """`closed` is the new wins, losses, sum won and sum lost. The result is those for one trade."""
    count = closed[0] + closed[1]
    pace = (1 - (1 - _PACE) ** count).maximum(count / (seen + count).clamp(min=1))
    return usual.lerp(closed / count.clamp(min=1), pace)


def kelly_share(statistics: Tensor) -> Tensor:
    """p - (1 - p) / b, where b is the mean win over the mean loss."""
    wins, _, won, lost = statistics.unbind()
    return (wins - wins * lost / won.clamp(min=1e-9)).clamp(min=0)


class RiskStatistics(Component):
    @classmethod
    def applies(cls, context: Context) -> bool:
        return context.trades and "cap" in context.names

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.gauges = [
            Gauge("trade_statistics", "risk", (4,), "never", logged=False),
            Gauge("trades_closed", "risk", resets="never", logged=False),
            *(Gauge(name, "risk") for name in ("kelly", "stop_distance")),
        ]

    def attach(self, learner: "Dqn") -> None:
        super().attach(learner)
        env = learner.task
        assert isinstance(env, TradingEnv)
        self._trades, self._kelly = env.account_fields("belief", "wins", 4), env.account_fields("belief", "kelly")
        self._atr, self._periods = env.account_fields("range", "mean"), env.account_fields("range", "periods")
        self._decisions = env.lane_field("decisions")[:, None]
        self._counted = learner.extra_state["counted_trades"] = self._trades.clone()

    def steer(self) -> None:
        telemetry, fresh = self.telemetry, self._decisions == 0
        closed = ((self._trades - self._counted) * ~fresh).sum(0).float()
        statistics = telemetry["trade_statistics"].copy_(
            pooled(telemetry["trade_statistics"], telemetry["trades_closed"], closed)
        )
        worth = telemetry["trades_closed"].add_(closed[:2].sum()).clamp(max=1 / _PACE)
        self._counted.copy_(self._trades.copy_(torch.where(fresh, statistics * worth, self._trades)))
        self._kelly.copy_(torch.where(fresh, telemetry["kelly"].copy_(kelly_share(statistics)), self._kelly))

        known = self._periods > 0
        atr = (self._atr * known).sum() / known.sum().clamp(min=1)
        telemetry["stop_distance"].copy_(atr * (self.context.config.risk.trailing_stop / 2))  # the ATR is in half ticks
        unmeasured = fresh & ~known & (atr > 0)
        self._atr.copy_(torch.where(unmeasured, atr, self._atr))
        self._periods.add_(unmeasured)
