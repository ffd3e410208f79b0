"""What resting orders earn on the synthetic market with no edge and no fees."""

import numpy as np
import pyarrow as pa
from simulating import backtest

from leadline.data.synthetic import synthetic_market


def quotes_behind(market, ticks, size, every=200):
    """Returns an order table that quotes `ticks` behind each touch, and leaves the quotes for `every` events."""
    events = np.arange(0, len(market) - every, every).repeat(2)
    sides = np.resize([1, -1], len(events))
    prices = (market.values[events, 1 - sides, 0] - sides * ticks) * market.tick_size
    times = {"ts": market.ts[events], "cancel_ts": market.ts[events + every]}
    kinds = {"side": np.where(sides > 0, "buy", "sell"), "type": ["post_only"] * len(events)}
    return pa.table(times | kinds | {"qty": np.full(len(events), size), "price": prices})


def ticks_a_lot(seeds, events, *, behind=None, size=1, **costs):
    """Returns each seed's net P&L, and its P&L at the mid 100 ms after each fill, in ticks a lot that rested.

    The second has the same mean on a martingale, without the noise of the position that is held.
    Without `behind` the built-in maker quotes.
    """
    rows = []
    for seed in seeds:
        market = synthetic_market(events, edge=0, seed=seed)
        if behind is None:
            strategy = {"strategy": "maker", "settings": {"strategy.size": size}}
        else:
            strategy = {"orders": quotes_behind(market, behind, size)}
        metrics = backtest(market, maker_fee=0, multiplier=1 / market.tick_size, **strategy, **costs).metrics
        rows.append((metrics["net_pnl"] / metrics["volume"]["maker"], metrics["markouts"]["maker"]["100ms"]))
    return np.array(rows).T
