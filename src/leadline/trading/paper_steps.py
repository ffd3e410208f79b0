"""What a paper account reports after each call: its orders and its fills."""

from typing import NamedTuple

import numpy as np

from leadline.trading.account_backtest import fills_table
from leadline.trading.contract import Contract
from leadline.trading.simulator import structs
from leadline.trading.simulator.structs import FILL, ORDER_TYPES, Records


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
    """A fill of a paper account, with the columns of a backtest's `fills`.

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


def step_of(journal: Records, params: Records, contract: Contract) -> Step:
    """Returns the orders and the fills in an account's journal."""
    if not len(journal):
        return Step([], [])
    fills = journal[journal["kind"] == FILL]
    orders = [
        Order(
            ts=int(row["ts"]),
            action="cancel" if row["kind"] == structs.CANCEL_SENT else "new",
            order=int(row["order"]),
            side="buy" if row["side"] > 0 else "sell",
            qty=float(contract.quantities(row["lots"])),
            type=ORDER_TYPES[row["subtype"]],
            price=None if ORDER_TYPES[row["subtype"]] == "market" else float(contract.prices(row["price"])),
            reason=structs.REASONS[row["reason"]],
        )
        for row in journal[np.isin(journal["kind"], (structs.SENT, structs.CANCEL_SENT))]
    ]
    table = fills_table(fills, structs.fill_fees(params, fills, contract), contract).to_pylist() if len(fills) else []
    return Step(orders, [Fill(**row) for row in table])
