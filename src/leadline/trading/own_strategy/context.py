"""`ctx`, the first argument of a user's strategy: what it reads, and its calls that ask for orders.

Numba compiles this same code, so it keeps to what Numba takes, and its errors have constant messages. A call only
writes to the slots and the takers. native/sim/user_strategy.hpp then sends the orders.
"""

import math
from collections import namedtuple
from typing import Any

from leadline.data.market import LEVELS
from leadline.native import _core
from leadline.trading.contract import MAX_LOTS, Float64Array
from leadline.trading.simulator.structs import ORDER_TYPES

_MARKET, _LIMIT, _IOC, _POST_ONLY = map(ORDER_TYPES.index, ("market", "limit", "ioc", "post_only"))
_UNSENT, _AFTER_CANCEL = 1, 2  # as `Request` in native/sim/state.hpp
_MAX_TAKERS = _core.MAX_TAKERS
_TOO_MANY_TAKERS = f"one event can send {_MAX_TAKERS} market and IOC orders at most"


def limit(ctx: Any, slot: int, side: int, price: float, qty: float, post_only: bool = False) -> None:
    """Wants this order in the slot. One that already works there with this side, price and `qty` keeps its place."""
    order, ticks, lots = _order_in(ctx, slot), _ticks(ctx, side, price), _lots(ctx, qty)
    if lots == 0:
        _cancel(ctx, order)
    elif not order.open or order.cancelling or order.price_ticks != ticks or order.lots != lots or order.side != side:
        order.unsent = _AFTER_CANCEL if order.cancelling else max(order.unsent, _UNSENT)
        order.open, order.cancelling, ctx.native_account[0].has_requests = True, False, 1
        ctx.native_account[0].slots_used = max(ctx.native_account[0].slots_used, slot + 1)
        order.side, order.price_ticks, order.lots = _sign(side), ticks, lots
        order.type = _POST_ONLY if post_only else _LIMIT
        order.price = ticks * ctx.native_layout[0].tick_nanos / 1e9
        order.leaves_qty = lots * ctx.native_layout[0].lot_nanos / 1e9
        order.filled_qty, order.queue_ahead = 0.0, math.inf


def cancel(ctx: Any, slot: int) -> None:
    """Cancels the slot's order, if it has one. That stays open, and may fill, until the exchange has answered."""
    _cancel(ctx, _order_in(ctx, slot))


def cancel_all(ctx: Any) -> None:
    """Cancels the order in every slot."""
    for slot in range(ctx.native_account[0].slots_used):
        _cancel(ctx, ctx.native_slots[slot])


def market(ctx: Any, side: int, qty: float) -> None:
    """Sends a market order."""
    _take(ctx, _MARKET, _sign(side), 0, _lots(ctx, qty))


def ioc(ctx: Any, side: int, price: float, qty: float) -> None:
    """Sends an order that takes what it can up to this price, and does not rest."""
    _take(ctx, _IOC, side, _ticks(ctx, side, price), _lots(ctx, qty))


METHODS = limit, cancel, cancel_all, market, ioc


def _order_in(ctx: Any, slot: int) -> Any:
    if not 0 <= slot < len(ctx.native_slots):
        raise IndexError("there is no such slot. They count from 0, and `slots=` on the decorator sets their number")
    return ctx.native_slots[slot]


def _cancel(ctx: Any, order: Any) -> None:
    if order.open and not order.cancelling:
        order.cancelling, order.unsent, ctx.native_account[0].has_requests = True, 0, 1


def _take(ctx: Any, order_type: int, side: int, ticks: int, lots: int) -> None:
    account = ctx.native_account[0]
    if lots:
        if account.takers >= _MAX_TAKERS:
            raise ValueError(_TOO_MANY_TAKERS)
        taker = ctx.native_takers[account.takers]
        taker.type, taker.side, taker.price_ticks, taker.lots = order_type, _sign(side), ticks, lots
        account.takers, account.has_requests = account.takers + 1, 1


def _sign(side: int) -> int:
    if side != 1 and side != -1:
        raise ValueError("a side is leadline.BUY, which is 1, or leadline.SELL, which is -1")
    return 1 if side == 1 else -1


def _ticks(ctx: Any, side: int, price: float) -> int:
    """Rounds a buy's price down and a sale's up. A price within rounding error of a tick is on it."""
    sign = _sign(side)
    ticks: float = sign * price * ctx.native_layout[0].ticks_per_unit
    if not abs(ticks) <= ctx.native_layout[0].max_ticks:
        raise ValueError("the price is NaN, infinite or too large")
    return sign * int(math.floor(ticks + (1e-7 + abs(ticks) * 2e-15)))  # noqa: RUF046  # on a GPU, floor gives a float


def _lots(ctx: Any, qty: float) -> int:
    lots = qty * ctx.native_layout[0].lots_per_unit
    whole = int(lots + 0.5) if 0 <= lots <= MAX_LOTS else 0
    if lots != whole:
        if not -1e-6 <= lots <= MAX_LOTS:
            raise ValueError("the quantity is negative, NaN or too large")
        if abs(lots - whole) > 1e-6 + lots * 1e-13 or (whole == 0 and lots > 1e-9):
            raise ValueError("the quantity is not a whole number of lots")
    return whole


_SHARED_FIELDS = (
    *("ts", "mid", "tick_size", "lot_size", "expected_move", "p_up", "features"),
    *("position", "pnl", "entry_price", "pending_qty", "orders"),
    "native_slots",  # the orders again, which plain Python too may write to
    "native_layout",  # this and the account are arrays of one record, since Numba cannot return a tuple of records
    "native_account",
    "native_takers",
)


def _context_type(name: str, *market_fields: str) -> Any:
    context = namedtuple(name, _SHARED_FIELDS + market_fields)  # type: ignore[misc]
    for method in METHODS:
        setattr(context, method.__name__, method)
    return context


BookContext = _context_type("BookContext", "buy_volume", "sell_volume", "bid_px", "bid_sz", "ask_px", "ask_sz")
BarContext = _context_type("BarContext", "open", "high", "low", "close", "volume")
CONTEXTS = {"book": BookContext, "bars": BarContext}


def _shared(ts: int, pnl: float, row: Float64Array, signals: Any, layout: Any, account: Any) -> Any:
    """Returns the fields from `ts` to `pending_qty`."""
    entry_price = float(account.entry_price) if account.position else math.nan
    known = float(account.position), pnl, entry_price, float(account.pending_qty)
    return (ts, float(row[0]), float(layout.tick_size), float(layout.lot_size)) + signals + known  # noqa: RUF005


def book_context(
    ts: int, pnl: float, row: Float64Array, signals: Any, layout: Any, account: Any, slots: Any, takers: Any
) -> Any:
    bids, asks, end = 1, 1 + 2 * LEVELS, 1 + 4 * LEVELS
    book = row[bids : bids + LEVELS], row[bids + LEVELS : asks], row[asks : asks + LEVELS], row[asks + LEVELS : end]
    others = slots, slots, layout, account, takers, float(row[end]), float(row[end + 1])
    return BookContext(*(_shared(ts, pnl, row, signals, layout[0], account[0]) + others + book))


def bar_context(
    ts: int, pnl: float, row: Float64Array, signals: Any, layout: Any, account: Any, slots: Any, takers: Any
) -> Any:
    bar = float(row[1]), float(row[2]), float(row[3]), float(row[4]), float(row[5])
    others = slots, slots, layout, account, takers
    return BarContext(*(_shared(ts, pnl, row, signals, layout[0], account[0]) + others + bar))


# A row has the mid, the market and two volumes, and then the signals: expected moves, `p_up` and features. With a fixed
# length for the first part, the compiler sees that making a context cannot fail, and keeps none of it in memory.
SIGNALS_START = {"book": 3 + 4 * LEVELS, "bars": 3 + 5}
CONTEXT_MAKERS = {"book": book_context, "bars": bar_context}
