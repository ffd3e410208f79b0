"""What a paper account reports after each call: its orders and its fills."""

from typing import NamedTuple


class Order(NamedTuple):
    """An order or a cancel that a paper account sent.

    Attributes:
        ts: When it was sent, in UTC nanoseconds.
        action: `new` or `cancel`.
        order: The order's number.
        side: `buy` or `sell`.
        qty: Its quantity, in the instrument's units.
        type: `market`, `limit`, `ioc` or `post_only`.
        price: Its limit, or None for a market order.
        reason: `strategy`, or the risk rule that sent it.
    """

    ts: int
    action: str
    order: int
    side: str
    qty: float
    type: str
    price: float | None
    reason: str


class Fill(NamedTuple):
    """A fill of a paper account, with the first columns of a backtest's `fills`.

    Attributes:
        ts: When it happened at the exchange, in UTC nanoseconds.
        side: `buy` or `sell`.
        price: Its price.
        qty: Its quantity, in the instrument's units.
        fee: What it cost, in money.
        liquidity: `maker` or `taker`.
        order: The number of the order that was filled.
        reason: `strategy`, or the risk rule that sent the order.
    """

    ts: int
    side: str
    price: float
    qty: float
    fee: float
    liquidity: str
    order: int
    reason: str


class Step(NamedTuple):
    """What one call to a paper account led to.

    Attributes:
        orders: The orders and cancels that were sent.
        fills: The fills that happened.
    """

    orders: list[Order]
    fills: list[Fill]
