"""A grid of orders on fixed prices. Run: leadline backtest FILE -o OUT --strategy grid.py:grid"""

import leadline
from leadline import BUY, SELL

RUNGS = 4  # on each side


@leadline.strategy(params={"spacing": 2, "max_lots": 8}, state={"first_rung": 0, "is_laid": False}, slots=2 * RUNGS)
def grid(ctx, params, state):
    """Buys a lot for every `spacing` ticks down, and sells it a rung higher. It runs on books and on bars."""
    step, lots = params.spacing * ctx.tick_size, round(ctx.position / ctx.lot_size)
    if not state.is_laid:
        state.first_rung, state.is_laid = round(ctx.mid / step), True
    for side in BUY, SELL:
        for distance in range(RUNGS):
            rung = state.first_rung - lots - side * (distance + 1)
            slot = rung % RUNGS + (RUNGS if side == SELL else 0)  # a rung keeps its slot, and so its place in the queue
            has_room = side * lots + distance < params.max_lots
            ctx.limit(slot, side, rung * step, ctx.lot_size if has_room else 0.0)
