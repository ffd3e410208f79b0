"""Bars with a planted edge, for which the best policy is known."""

import numpy as np

from leadline.data.market import DAY_NS, NANO, SYNTHETIC_SYMBOL, Instrument, Market, Trades

NOISE_TICKS = 8
# One tick of spread, and no rule that a policy must learn around.
SETTINGS = {
    "risk.kelly": "off",
    "risk.trailing_stop": "off",
    "risk.equity": 1e9,
    "costs.multiplier": 1,
    "costs.taker_fee": 0.5,
    "costs.maker_fee": 0.5,
}


def planted_bars(count, edge, seed=0):
    """Each bar moves by noise, plus `edge` ticks in the direction of the bar before it. It has no wicks, so a limit
    fills only in a bar that closes against it.

    Crossing costs 1 a lot, half in spread and half in fee, so turning costs 2 and gains `2 * edge` in the next bar
    alone. With an edge over 1, the best policy thus holds the largest position in the last bar's direction.
    """
    noise, moves, side = np.random.default_rng(seed).normal(0, NOISE_TICKS, count), np.empty(count, np.int64), 1
    for index, own in enumerate(noise.tolist()):
        moves[index] = move = 2 * int((own + edge * side) // 2) + 1  # odd, so never 0
        side = 1 if move > 0 else -1
    close = 10**6 + np.cumsum(moves)
    opened = close - moves
    values = np.column_stack([opened, np.maximum(opened, close), np.minimum(opened, close), close, np.full(count, 10)])
    ts = 11_000 * DAY_NS + 60 * NANO * np.arange(count)
    return Market(
        Instrument(SYNTHETIC_SYMBOL, NANO, NANO), ts, values.astype(np.int32), Trades.none(), np.zeros(1, np.int64)
    )


def best_positions(market, lots=4):
    return lots * np.sign(market.values[:, 3] - market.values[:, 0])
