"""The simulator's structs as NumPy records: building `AccountParams` from settings, and reading P&L back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import NANO
from leadline.native import _core
from leadline.runs.settings import duration_ns
from leadline.runtime.messages import LeadlineError
from leadline.trading.config import BacktestConfig, StrategyConfig, is_own, risk_rules
from leadline.trading.contract import Contract, Float64Array
from leadline.trading.quantities import to_lots

Records = NDArray[np.void]

_DTYPES = [np.dtype(fields) for fields in _core.simulator_types()]
ACCOUNT_PARAMS, ACCOUNT, ORDER, CONSUMED_LIQUIDITY, TABLE_ORDER, JOURNAL_ROW, PRINT, SIM_BATCH = _DTYPES
PERFORMANCE, USER_LAYOUT, USER_ACCOUNT, _SLOT_WORDS, TAKER_ORDER = (
    np.dtype(fields, align=True) for fields in _core.strategy_types()
)
ORDER_SLOT = np.dtype(
    {
        "names": (_names := _SLOT_WORDS.names or ()),
        "formats": ["?" if name in ("open", "cancelling") else _SLOT_WORDS[name] for name in _names],
        "offsets": range(0, _SLOT_WORDS.itemsize, 8),
    },
    align=True,
)
NEVER = np.iinfo(np.int64).max

# The enums of native/sim/state.hpp, in their order.
ORDER_TYPES = "market", "limit", "ioc", "post_only"
LIQUIDITY = "maker", "taker"
REASONS = "strategy", "circuit_breaker", "margin", "trailing_stop", "holding_time", "segment_end"
STRATEGIES = (
    *("taker", "maker", "ensemble", "random", "momentum", "mean-reversion", "vwap"),
    *("positions", "orders", "buy-and-hold", "agent", "user"),
)
RESTING_TYPES = ORDER_TYPES.index("limit"), ORDER_TYPES.index("post_only")
FILL, SENT, CANCEL_SENT, FUNDING, RESTED, ENDED, REJECTED = range(7)


def as_words(records: Records) -> NDArray[Any]:
    """Returns the same memory as rows of int64, which is how the native code takes it."""
    return records.view(np.int64).reshape(*records.shape, records.itemsize // 8)


@dataclass(frozen=True)
class ParamsBuilder:
    """Holds what an account's parameters depend on besides the settings."""

    strategy: str
    contract: Contract
    columns: Mapping[str | None, int] = field(default_factory=lambda: {None: 0})  # of the moves, by `strategy.horizon`
    decide_every: int = 1  # events between an agent's decisions

    def build(self, *configs: BacktestConfig) -> Records:
        """Returns a row of `AccountParams` for each configuration. A user's parameters follow as `own.<name>`."""
        rows = [self._fields(config) for config in configs]
        own = [(name, "f8" if isinstance(value, float) else "i8") for name, value in rows[0].items() if "." in name]
        dtype = np.dtype([*ACCOUNT_PARAMS.descr, *own])
        return np.array([tuple(row[name] for name in dtype.names or ()) for row in rows], dtype)

    def _fields(self, config: BacktestConfig) -> dict[str, object]:
        costs, strategy, contract = config.costs, config.strategy, self.contract
        risk, own = risk_rules(self.strategy, config), {}
        if is_own(self.strategy):
            own, strategy = {f"own.{name}": value for name, value in strategy if name != "name"}, StrategyConfig()
        elif self.strategy == "agent":
            strategy = StrategyConfig()
        has_latency = contract.kind == "book"
        gets_reports = has_latency and self.strategy != "orders"  # a table of orders never reacts to a fill
        size = to_lots(strategy.size, contract.lot_nanos, "strategy.size")
        fees = costs.maker_fee, costs.taker_fee
        return {
            "latency_ns": duration_ns(costs.latency) if has_latency else 0,
            "response_ns": duration_ns(costs.response_latency or costs.latency) if gets_reports else 0,
            "probabilistic": costs.queue == "probabilistic",
            "order_level": costs.queue == "order-level",
            "inverse": contract.is_inverse,
            "queue_half_powers": 0 if costs.queue_weight == "log" else round(2 * costs.queue_weight),
            "fee_per_lot": tuple(fee * contract.lot_nanos / NANO / contract.cash_unit for fee in fees),
            "fee_rate": (costs.maker_rate, costs.taker_rate),
            "half_spread": costs.spread * contract.spread_ticks,
            "slippage": round(2 * costs.slippage) * contract.spread_ticks,
            "volume_share": 0 if has_latency else costs.volume_share,
            "strategy": STRATEGIES.index("user" if is_own(self.strategy) else self.strategy),
            "signal_column": self.columns.get(strategy.horizon, 0),
            "sample_ns": duration_ns(config.backtest.sample),
            **{name: value for name, value in vars(strategy).items() if name not in ("name", "horizon", "half_spread")},
            "quote_half_spread": -1 if strategy.half_spread is None else strategy.half_spread,
            "decide_every": self.decide_every,
            "size": size,
            "inverse_size": 1 / size,
            "equity": config.risk.equity / contract.cash_unit,
            **{name: getattr(risk, name) for name in ("margin", "breaker", "trailing_stop", "kelly")},
            "position_limit": to_lots(risk.position_limit, contract.lot_nanos, "risk.position_limit"),
            "atr_ns": duration_ns(risk.atr_interval),
            "hold_ns": duration_ns(risk.max_hold) if risk.max_hold else 0,
            "flat_at_end": risk.flat_at_end,
            **own,
        }


def traded_value(accounts: Records, contract: Contract) -> NDArray[Any]:
    """Returns each account's turnover by liquidity, in the cash unit."""
    return np.asarray(accounts["exchange"]["coin_value" if contract.is_inverse else "value"])


def fees_paid(params: Records, accounts: Records, contract: Contract) -> Float64Array:
    """Returns each account's total fees, in the cash unit."""
    per_lot = params["fee_per_lot"] * accounts["exchange"]["lots"]
    fees: Float64Array = (per_lot + params["fee_rate"] * traded_value(accounts, contract)).sum(-1)
    return fees


def gross_profit(accounts: Records, contract: Contract) -> Float64Array:
    """Returns each account's P&L before fees and funding, in the cash unit, with its position marked at the mid."""
    totals = accounts["exchange"]
    held = totals["position"].astype(np.longdouble) * contract.lot_worth(accounts["last_mid"])
    return np.asarray(held + totals["coin_cash" if contract.is_inverse else "cash"], np.float64)


def net_pnl(params: Records, accounts: Records, contract: Contract) -> Float64Array:
    costs = fees_paid(params, accounts, contract) + accounts["exchange"]["funding"]
    net: Float64Array = contract.money(gross_profit(accounts, contract) - costs)
    return net


def fill_fees(params: Records, fills: Records, contract: Contract) -> Float64Array:
    """Returns the fee of each of one account's fills, in the cash unit."""
    per_lot, rate = params["fee_per_lot"][0, fills["subtype"]], params["fee_rate"][0, fills["subtype"]]
    fees: Float64Array = fills["lots"] * (per_lot + rate * np.abs(contract.lot_worth(fills["price"])))
    return fees


OVERFLOW = (
    "The traded value would overflow the integer accounts, which count lots times half ticks up to 2.3e18. "
    "Trade smaller sizes or a shorter period, or give a larger --lot-size or --tick-size."
)


def require_no_overflow(accounts: Records) -> None:
    if accounts["overflowed"].any():
        raise LeadlineError(OVERFLOW)
