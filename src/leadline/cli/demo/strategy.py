"""The demo's strategy. Change it, and run it from the demo's folder:

leadline backtest synthetic.mbp-10.dbn.zst -o mine --run . --strategy strategy.py:taker --multiplier 50 --taker-fee 1.25
"""

from typing import Any

import leadline
from leadline import BUY, SELL


@leadline.strategy(params={"entry_ticks": 1.5, "exit_ticks": -0.5})
def taker(ctx: Any, params: Any, state: Any) -> None:
    """Takes one lot when the expected move passes `entry_ticks`, and leaves when it falls under `exit_ticks`."""
    # In ticks, at the second shortest horizon if there is one. Within the shortest, no move pays for the spread.
    move = ctx.expected_move[min(1, len(ctx.expected_move) - 1)]
    if ctx.pending_qty:  # an order is on its way, so the position is not yet known
        return
    if ctx.position == 0 and abs(move) > params.entry_ticks:
        ctx.market(BUY if move > 0 else SELL, ctx.lot_size)
    elif ctx.position > 0 and move < params.exit_ticks:
        ctx.market(SELL, ctx.position)
    elif ctx.position < 0 and -move < params.exit_ticks:
        ctx.market(BUY, -ctx.position)
