"""What a strategy did, from its journal of orders, as the nearest of an agent's actions at each event."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from leadline.agents.env.actions import FLAT, LONG, POSITIONS, QUOTES, SHORT, TICKS_BEHIND, ActionSpace, nearest_size
from leadline.data.market import LEVELS, Ints, Market
from leadline.runs.settings import override
from leadline.trading.account_backtest import AccountBacktest
from leadline.trading.backtest import BacktestRequest, PreparedBacktest, prepare_backtest
from leadline.trading.simulator.exchange_view import simulated_values
from leadline.trading.simulator.structs import (
    CANCEL_SENT,
    ENDED,
    FILL,
    ORDER_TYPES,
    REJECTED,
    RESTING_TYPES,
    SENT,
    Records,
)

_PASSIVE, _URGENT = POSITIONS.choices["type"].index("passive"), POSITIONS.choices["urgency"].index("high")
_STYLES = np.array([{"market": 0, "ioc": 1}.get(name, _PASSIVE) for name in ORDER_TYPES])
_NO_QUOTE = -(2**62)


def prepare_on_all_events(market: Market, request: BacktestRequest) -> PreparedBacktest:
    """Prepares a backtest that does not leave out what the request's runs learned from."""
    return prepare_backtest(market, replace(request, config=override(request.config, {"backtest.include_seen": True})))


def held_lots(journal: Records, events: int) -> Ints:
    fills = journal[journal["kind"] == FILL]
    return np.cumsum(np.bincount(fills["event"], fills["side"] * fills["lots"], events)).astype(np.int64)


def _resting_orders(journal: Records) -> Records:
    orders: Records = journal[(journal["kind"] == SENT) & np.isin(journal["subtype"], RESTING_TYPES)]
    return orders


def _ending_events(journal: Records, orders: Records, events: int) -> Ints:
    """Returns the event at which each order was cancelled, or ended at the exchange."""
    ends = journal[np.isin(journal["kind"], (CANCEL_SENT, ENDED, REJECTED))]
    by_number = np.full(journal["order"].max(initial=0) + 1, events)
    np.minimum.at(by_number, ends["order"], ends["event"])
    return np.array(by_number[orders["order"]])


def position_actions(journal: Records, ts: Ints, latency_ns: int, limit: int, *, quotes: bool) -> Ints:
    """Returns the action at each event that is nearest to the strategy's target then, as [events, branches].

    That is its position, plus its last order while that is in flight. A maker's quotes have no side, so there it is the
    position alone. Nothing later than the event counts.
    """
    orders, events = journal[journal["kind"] == SENT], np.arange(len(ts))
    target, style = held_lots(journal, len(ts)), np.zeros(len(ts), np.int64)
    if len(orders):
        sent_at = np.searchsorted(ts, orders["ts"], "right") - 1
        last = np.searchsorted(sent_at, events, "right") - 1
        order, before = orders[last], target[sent_at[last]]
        style = _STYLES[order["subtype"]] * (last >= 0)
        waits = (style != _PASSIVE) & (events < _ending_events(journal, orders, len(ts))[last])  # for the next book
        in_flight = (last >= 0) & (waits | (ts <= order["ts"] + latency_ns)) & (not quotes)
        target = np.where(in_flight, before + order["side"] * order["lots"], target)
    direction = np.array([SHORT, FLAT, LONG])[np.sign(target) + 1]
    return np.column_stack([direction, nearest_size(target, limit), style, np.full(len(ts), _URGENT)])


def quote_actions(journal: Records, touch: Ints, limit: int) -> Ints:
    """Returns the action nearest to each side's best working quote. `touch` is [events, 2]: bid and ask, in ticks."""
    resting, distances, sizes = _resting_orders(journal), [], []
    for side, best in zip((1, -1), touch.T, strict=True):
        orders = resting[resting["side"] == side]
        orders = orders[np.argsort(side * orders["price"], kind="stable")]  # so that a better quote overwrites
        price, lots = np.full(len(best), _NO_QUOTE), np.zeros(len(best), np.int64)
        for order, end in zip(orders, _ending_events(journal, orders, len(best)), strict=True):
            price[order["event"] : end], lots[order["event"] : end] = order["price"] // 2, order["lots"]
        nearest = np.abs((side * (best - price))[:, None] - np.array(TICKS_BEHIND)).argmin(1)
        distances.append(np.where(price == _NO_QUOTE, 0, 1 + nearest))
        sizes.append(nearest_size(lots, limit))
    return np.column_stack([*distances, *sizes])


@dataclass(frozen=True)
class Demonstration:
    """One run of a strategy, with the journal of its orders."""

    account: AccountBacktest
    params: Records
    journal: Records

    @classmethod
    def of(cls, account: AccountBacktest) -> Self:
        params = account.simulation.params.build(account.config)
        replayed = account.simulation.run(account.engine, account.segments, params, journal=True, orders=True)
        return cls(account, params, replayed.journals[0])

    @property
    def has_resting_orders(self) -> bool:
        return len(_resting_orders(self.journal)) > 0

    @property
    def quotes(self) -> bool:
        is_own = bool(self.account.simulation.options.program)
        return self.account.strategy_name == "maker" or (is_own and self.has_resting_orders)

    def actions(self, space: ActionSpace) -> Ints:
        """Returns [the market's events, branches]."""
        market, (params,) = self.account.market, self.params
        limit = int(params["position_limit"])
        if space != QUOTES:
            return position_actions(self.journal, market.ts, int(params["latency_ns"]), limit, quotes=self.quotes)
        values = simulated_values(market, slice(0, len(market)))
        if market.kind == "book":
            return quote_actions(self.journal, values[:, [0, 2 * LEVELS]], limit)
        return quote_actions(
            self.journal, values[:, 3:4] + np.array([-1, 1]) * ((params["half_spread"] + 1) // 2), limit
        )
