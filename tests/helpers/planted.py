"""Bars with a planted edge, for which the best policy is known."""

import numpy as np

import leadline
from leadline.data.market import DAY_NS, NANO, SYNTHETIC_SYMBOL, Instrument, Market, Trades
from leadline.research.statistics import t_statistic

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
    for index, shock in enumerate(noise.tolist()):
        moves[index] = move = 2 * int((shock + edge * side) // 2) + 1  # odd, so never 0
        side = 1 if move > 0 else -1
    close = 10**6 + np.cumsum(moves)
    opened = close - moves
    values = np.column_stack(
        [opened, np.maximum(opened, close), np.minimum(opened, close), close, np.full(count, 1000)]
    )
    ts = 11_000 * DAY_NS + 60 * NANO * np.arange(count)
    return Market(
        Instrument(SYNTHETIC_SYMBOL, NANO, NANO), ts, values.astype(np.int32), Trades.none(), np.zeros(1, np.int64)
    )


def best_positions(market, lots=4):
    return lots * np.sign(market.values[:, 3] - market.values[:, 0])


_STEPS_A_BAR, _MEMORY_BARS = 16, 10
FREE = {"costs.spread": 0, "costs.taker_fee": 0, "costs.multiplier": 1, "risk.equity": 1e9}


def drifting_bars(count, pull, seed=0):
    """Bars of 16 steps of a tick, and each bar's drift in ticks. The drift is `pull` times the last close's distance
    from the running mean of the closes.

    With `pull` 0 every step is a fair coin, within a bar too, so no strategy and no stop can expect a profit at the
    costs `FREE`. Otherwise the most is made by always holding the drift's side.
    """
    draws, paths, drifts = np.random.default_rng(seed).random((count, _STEPS_A_BAR)), [], []
    distance = 0.0
    for draw in draws:
        drifts.append(pull * distance)
        paths.append(np.where(draw < (1 + drifts[-1] / _STEPS_A_BAR) / 2, 1, -1))
        distance = (distance + paths[-1].sum()) * (1 - 1 / _MEMORY_BARS)
    prices = 10**6 + np.cumsum(paths).reshape(count, -1)
    prices = np.column_stack([np.append(10**6, prices[:-1, -1]), prices])
    values = np.column_stack([prices[:, 0], prices.max(1), prices.min(1), prices[:, -1], np.full(count, 1000)])
    ts = 11_000 * DAY_NS + 60 * NANO * np.arange(count)
    instrument = Instrument(SYNTHETIC_SYMBOL, NANO, NANO)
    return Market(instrument, ts, values.astype(np.int32), Trades.none(), np.zeros(1, np.int64)), np.array(drifts)


PULL = 0.041  # gives the best policy a t-statistic of about 5 on the part that a study keeps back


def tuned_verdicts(pull, seeds, **options):
    """Tune and then validate on a market a seed. With each, the best policy's t-statistic on the same events."""
    for seed in seeds:
        market, drifts = drifting_bars(16_000, pull, seed)
        study = leadline.tune(market, seed=seed, device="cpu", settings=FREE, **options or {"strategy": "momentum"})
        found = leadline.validate(market, device="cpu", settings=study["best_settings"])
        best = np.sign(drifts) * (market.values[:, 3] - market.values[:, 0])
        yield found, t_statistic(best[-found["events"] :])
