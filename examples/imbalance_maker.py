"""A maker skewed by the book. Run: leadline backtest FILE -o OUT --strategy imbalance_maker.py:maker"""

import leadline
from leadline import BUY, SELL


def imbalance(ctx, depth):
    """Returns 1 if all the size is on the bid, and -1 if it is all on the ask."""
    bids = asks = 0.0
    for level in range(depth):
        bids += ctx.bid_sz[level]
        asks += ctx.ask_sz[level]
    return (bids - asks) / (bids + asks)


@leadline.strategy(params={"depth": 3, "signal_skew": 1.0, "inventory_skew": 0.3, "half_spread": 0.3, "max_lots": 5})
def maker(ctx, params, state):
    lots = ctx.position / ctx.lot_size
    fair = ctx.mid + (params.signal_skew * imbalance(ctx, params.depth) - params.inventory_skew * lots) * ctx.tick_size
    bid = min(fair - params.half_spread * ctx.tick_size, ctx.bid_px[0])
    ask = max(fair + params.half_spread * ctx.tick_size, ctx.ask_px[0])
    for slot, side, price in (0, BUY, bid), (1, SELL, ask):
        if side * lots < params.max_lots:
            ctx.limit(slot, side, price, ctx.lot_size, post_only=True)
        else:
            ctx.cancel(slot)
