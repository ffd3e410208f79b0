"""A taker with a stop. Run: leadline backtest FILE -o OUT --run RUN --strategy taker_with_stop.py:taker"""

import leadline
from leadline import BUY, SELL


@leadline.strategy(params={"margin": 0.0, "stop": 4.0, "target": 6.0, "pause_s": 5.0}, state={"left_ts": 0})
def taker(ctx, params, state):
    """All but the pause count ticks. It enters when the expected move beats half the spread by `margin`."""
    if ctx.pending_qty:  # an order is on its way, so the position is not yet known
        return
    if ctx.position:
        side = BUY if ctx.position > 0 else SELL
        gain = side * (ctx.mid - ctx.entry_price) / ctx.tick_size
        if gain <= -params.stop or gain >= params.target:
            ctx.market(-side, abs(ctx.position))
            state.left_ts = ctx.ts
    elif ctx.ts - state.left_ts > params.pause_s * 1e9:
        move, half_spread = ctx.expected_move[0], (ctx.ask_px[0] - ctx.mid) / ctx.tick_size
        if move > half_spread + params.margin:
            ctx.ioc(BUY, ctx.ask_px[0], ctx.lot_size)
        elif -move > half_spread + params.margin:
            ctx.ioc(SELL, ctx.bid_px[0], ctx.lot_size)
