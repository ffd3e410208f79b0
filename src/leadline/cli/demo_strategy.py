"""The demo's strategy. Copy it, change it, and give it to a command as --strategy strategy.py:taker."""

from typing import Any

import leadline
from leadline import BUY, SELL


@leadline.strategy(params={"entry_ticks": 1.0, "exit_ticks": 0.0})
def taker(ctx: Any, params: Any, state: Any) -> None:
    """Takes one lot when the expected move passes `entry_ticks`, and leaves when it falls under `exit_ticks`."""
    move = ctx.expected_move[0]  # in ticks, at the shortest horizon
    if ctx.pending_qty:  # an order is on its way, so the position is not yet known
        return
    if ctx.position == 0 and abs(move) > params.entry_ticks:
        ctx.market(BUY if move > 0 else SELL, ctx.lot_size)
    elif ctx.position > 0 and move < params.exit_ticks:
        ctx.market(SELL, ctx.position)
    elif ctx.position < 0 and -move < params.exit_ticks:
        ctx.market(BUY, -ctx.position)
