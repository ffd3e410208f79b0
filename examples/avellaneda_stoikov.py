"""Avellaneda and Stoikov's maker (2008). Run: leadline backtest FILE -o OUT --strategy avellaneda_stoikov.py:maker"""

import math

import leadline
from leadline import BUY, SELL

MEMORY_S = 60  # of the variance's estimate


@leadline.strategy(
    params={"risk_aversion": 0.02, "fill_decay": 4.0, "horizon_s": 5.0, "max_lots": 5},
    state={"ts": 0, "mid": 0.0, "squares": 0.0, "seconds": 0.0},
)
def maker(ctx, params, state):
    """Prices count ticks. The horizon is fixed, since the market does not end, and `fill_decay` is the paper's k."""
    if state.ts:
        elapsed_s = (ctx.ts - state.ts) / 1e9
        kept = math.exp(-elapsed_s / MEMORY_S)
        state.squares = kept * state.squares + ((ctx.mid - state.mid) / ctx.tick_size) ** 2
        state.seconds = kept * state.seconds + min(elapsed_s, MEMORY_S)
    state.ts, state.mid = ctx.ts, ctx.mid
    if state.seconds < MEMORY_S / 10:
        return

    lots = ctx.position / ctx.lot_size
    risk = params.risk_aversion * state.squares / state.seconds * params.horizon_s
    reservation = ctx.mid - lots * risk * ctx.tick_size
    half_spread = risk / 2 + math.log(1 + params.risk_aversion / params.fill_decay) / params.risk_aversion
    bid = min(reservation - half_spread * ctx.tick_size, ctx.bid_px[0])
    ask = max(reservation + half_spread * ctx.tick_size, ctx.ask_px[0])
    ctx.limit(0, BUY, bid, ctx.lot_size if lots < params.max_lots else 0.0, post_only=True)
    ctx.limit(1, SELL, ask, ctx.lot_size if lots > -params.max_lots else 0.0, post_only=True)
