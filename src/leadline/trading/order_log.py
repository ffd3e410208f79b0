"""An account's journal as tables: the life of each order, and each fill with what led to it and what followed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from leadline.data.market import ASK_PX, BID_PX, PRICES, SIZES, Ints, Market, Mask
from leadline.runs.schemas import QuoteChart
from leadline.trading.contract import Contract, Float64Array
from leadline.trading.simulator import structs
from leadline.trading.simulator.exchange_view import UNKNOWN_DEPTH_LOTS
from leadline.trading.simulator.structs import NEVER, ORDER_TYPES, Records

_STATUSES = "filled", "rejected", "cancelled", "expired"
_CLOSE_UP_FILLS, _CLOSE_UP_EVENTS, _CLOSE_UP_ORDERS = 12, 1500, 1000


@dataclass(frozen=True)
class OrderLog:
    market: Market
    segments: Sequence[range]
    contract: Contract
    journal: Records
    latency_ns: int

    @cached_property
    def fills(self) -> Records:
        return self.journal.compress(self.journal["kind"] == structs.FILL)

    @cached_property
    def fills_and_funding(self) -> Records:
        return self.journal.compress(np.isin(self.journal["kind"], (structs.FILL, structs.FUNDING)))

    @cached_property
    def sent(self) -> Records:
        """A row for each order, by its number."""
        sent = self.journal.compress(self.journal["kind"] == structs.SENT)
        return sent.take(sent["order"].argsort())

    @cached_property
    def order_of_fill(self) -> Ints:
        return np.searchsorted(self.sent["order"], self.fills["order"])

    @cached_property
    def rested_ts(self) -> Ints:
        return self._by_order([structs.RESTED], "ts", NEVER)

    @cached_property
    def entry_queue(self) -> Float64Array:
        """The quantity that was ahead of each order when it began to rest, or NaN if that is not known."""
        lots = self._by_order([structs.RESTED], "queue_ahead", np.nan)
        limit = UNKNOWN_DEPTH_LOTS if not self.market.instrument.has_sizes else 2.0**63
        return self.contract.quantities(np.where((lots < limit) & (self.market.kind == "book"), lots, np.nan))

    @cached_property
    def end_ts(self) -> Ints:
        """An order that was far from the market when its cancel or its segment's end came has no row for that."""
        ended = self._by_order([structs.ENDED, structs.REJECTED], "ts", NEVER)
        stops = np.array([segment.stop for segment in self.segments])
        last_ts = self.market.ts[stops[np.searchsorted(stops, self.sent["event"], "right")] - 1]
        cancelled_ts = self._by_order([structs.CANCEL_SENT], "ts", NEVER - self.latency_ns) + self.latency_ns
        return np.where(ended == NEVER, np.minimum(cancelled_ts, last_ts), ended)

    @cached_property
    def fill_levels(self) -> Float64Array:
        """How many of the book's levels were better than each maker's fill when its order was sent, or NaN."""
        if self.market.kind != "book":
            return np.full(len(self.fills), np.nan)
        sent, rows = self.sent[self.order_of_fill], np.arange(len(self.fills))
        seen = np.minimum(np.searchsorted(self.market.ts, sent["ts"], "right") - 1, sent["event"]).clip(0)
        books, half = self.market.values[seen], (sent["side"] < 0).astype(np.int64)
        prices, sizes = books[:, PRICES][rows, half].astype(np.int64), books[:, SIZES][rows, half]
        better = (sizes > 0) & (sent["side"][:, None] * (2 * prices - sent["price"][:, None]) > 0)
        return np.where(self.fills["subtype"] == structs.LIQUIDITY.index("maker"), better.sum(1), np.nan)

    def orders_table(self) -> pa.Table:
        sent, fills, contract, count = self.sent, self.fills, self.contract, len(self.sent)
        filled = np.bincount(self.order_of_fill, fills["lots"], count)
        power = -1.0 if contract.is_inverse else 1.0  # an inverse contract's mean price is harmonic
        total = np.bincount(self.order_of_fill, fills["lots"] * fills["price"] ** power, count)
        mean_price = (total / np.where(filled, filled, np.nan)) ** power
        may_rest = np.isin(sent["subtype"], structs.RESTING_TYPES)
        is_rejected = self._by_order([structs.REJECTED], "order", 0) > 0
        status = np.select([filled == sent["lots"], is_rejected, may_rest], [0, 1, 2], 3)
        arrival_ts = np.where(
            status == _STATUSES.index("cancelled"), self.rested_ts, np.minimum(self.rested_ts, self.end_ts)
        )
        cancel_ts = self._by_order([structs.CANCEL_SENT], "ts", NEVER)
        columns = {
            "order": _array(sent["order"]),
            "slot": _array(sent["slot"], sent["slot"] < 0),
            "side": _side_names(sent),
            "type": _names(ORDER_TYPES, sent["subtype"]),
            "price": _array(contract.prices(sent["price"]), sent["subtype"] == ORDER_TYPES.index("market")),
            "qty": contract.quantities(sent["lots"]),
            "sent_ts": _array(sent["ts"]),
            "arrival_ts": _array(arrival_ts, arrival_ts == NEVER),
            "cancel_ts": _array(cancel_ts, cancel_ts == NEVER),
            "end_ts": self.end_ts,
            "status": _names(_STATUSES, status),
            "filled_qty": contract.quantities(filled),
            "fill_price": _array(contract.prices(mean_price)),
            "queue_ahead": _array(self.entry_queue),
            "reason": _names(structs.REASONS, sent["reason"]),
        }
        return pa.table(columns)

    def fills_table(self, fees: Float64Array, signals: Float64Array, markouts: Mapping[str, Float64Array]) -> pa.Table:
        fills, order, levels = self.fills, self.order_of_fill, self.fill_levels
        is_maker, slots = fills["subtype"] == structs.LIQUIDITY.index("maker"), self.sent["slot"][order]
        columns = {
            "ts": _array(fills["ts"]),
            "side": _side_names(fills),
            "price": self.contract.prices(fills["price"]),
            "qty": self.contract.quantities(fills["lots"]),
            "fee": self.contract.money(fees),
            "liquidity": _names(structs.LIQUIDITY, fills["subtype"]),
            "order": _array(fills["order"]),
            "reason": _names(structs.REASONS, fills["reason"]),
            "slot": _array(slots, slots < 0),
            "level": _array(levels).cast(pa.int64()),
            "mid": self.contract.prices(fills["mid"]),
            "signal": _array(signals),
            "queue_ahead": _array(np.where(is_maker, self.entry_queue[order], np.nan)),
            "resting_ns": np.where(is_maker, fills["ts"] - self.rested_ts[order], 0),
            **{f"markout_{lag.replace(' ', '_')}": _array(ticks) for lag, ticks in markouts.items()},
        }
        return pa.table(columns)

    def close_up(self) -> QuoteChart | None:
        """Returns the touch, the resting orders and the fills around the middle fill. Times are in milliseconds."""
        fills, market = self.fills, self.market
        if not (len(fills) and (self.rested_ts != NEVER).any()):
            return None
        middle = len(fills) // 2
        event, around = (
            fills["event"][middle],
            fills["event"][max(middle - _CLOSE_UP_FILLS, 0) : middle + _CLOSE_UP_FILLS],
        )
        segment = next(segment for segment in self.segments if event < segment.stop)
        start = max(around[0] - 20, event - _CLOSE_UP_EVENTS // 2, segment.start)
        rows = slice(start, min(around[-1] + 20, start + _CLOSE_UP_EVENTS, segment.stop))
        ts, prices = market.ts[rows], self.contract.prices
        touch = [market.mid_half_ticks(rows)]
        if market.kind == "book":
            touch = [2 * market.values[rows, side, 0].astype(np.int64) for side in (BID_PX, ASK_PX)]
        shown = np.flatnonzero((self.rested_ts <= ts[-1]) & (self.end_ts >= ts[0]))[:_CLOSE_UP_ORDERS]
        spans = np.clip([self.rested_ts[shown], self.end_ts[shown]], ts[0], ts[-1]) / 1e6
        fills = fills[(fills["ts"] >= ts[0]) & (fills["ts"] <= ts[-1])][:_CLOSE_UP_ORDERS]
        return {
            "ms": (ts / 1e6).tolist(),
            "touch": [prices(side).tolist() for side in touch],
            "orders": np.column_stack([self.sent["side"][shown], prices(self.sent["price"][shown]), *spans]).tolist(),
            "fills": fill_points(fills, self.contract),
        }

    def _by_order(self, kinds: list[int], field: str, absent: float) -> NDArray[Any]:
        """Returns a field of each order's row of these kinds."""
        rows = np.isin(self.journal["kind"], kinds)
        values = np.full(len(self.sent), absent, self.journal.dtype[field])
        values[np.searchsorted(self.sent["order"], self.journal["order"][rows])] = self.journal[field][rows]
        return values


def fill_points(fills: Records, contract: Contract) -> dict[str, list[float]]:
    columns = {"ms": fills["ts"] / 1e6, "side": fills["side"], "price": contract.prices(fills["price"])}
    return {name: column.tolist() for name, column in columns.items()}


def _array(values: NDArray[Any], is_null: Mask | None = None) -> pa.Array:
    """NaN becomes null too."""
    return pa.array(np.ascontiguousarray(values), mask=is_null, from_pandas=True)


def _names(names: Sequence[str], codes: Ints) -> pa.Array:
    return pa.array(names).take(np.ascontiguousarray(codes))


def _side_names(rows: Records) -> pa.Array:
    return _names(("sell", "buy"), (rows["side"] > 0).astype(np.int64))
