"""Recognising the events that a run learned from, so that they are never scored.

File hashes alone would miss a file that was unpacked, converted or cut. So a run also keeps digests of some
of its events, each a time with the best bid and ask or the bar, from which no price can be read back.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from leadline.data.market import Market

_LANDMARKS = 512


def describe(market: Market, test_start: int, tick_nanos: int) -> dict[str, Any]:
    """What the manifest records of the training data."""
    events = np.unique(np.linspace(0, test_start - 1, _LANDMARKS).astype(np.int64))
    whole = hashlib.sha256()
    for column in (market.ts, market.values, market.segment_starts, *vars(market.trades).values()):
        whole.update(np.ascontiguousarray(column).data)
    return {
        "symbol": market.symbol,
        "publisher": market.instrument.publisher,
        "tick_nanos": tick_nanos,
        "lot_nanos": market.instrument.lot_nanos,
        "files": [vars(source) for source in market.sources],
        "events": len(market),
        "events_sha256": whole.hexdigest(),
        "first_ts": int(market.ts[0]),
        "test_from_ts": int(market.ts[test_start]),
        "landmarks": {str(market.ts[event]): _digest(market, event) for event in events},
    }


def seen_events(trained_on: Mapping[str, Any], market: Market) -> slice:
    """The range of `market` that lay in the run's training or validation part. Empty for other data."""
    bounds = np.array([trained_on["first_ts"], trained_on["test_from_ts"]])
    known = {file["sha256"]: file["first_ts"] for file in trained_on["files"]}
    # The same file may have been given another date or time zone.
    shifts = [source.first_ts - known[source.sha256] for source in market.sources if source.sha256 in known]
    if shifts and market.symbol == trained_on["symbol"]:
        return slice(*map(int, np.searchsorted(market.ts, bounds + shifts[0])))
    start, stop = map(int, np.searchsorted(market.ts, bounds))
    matches = []
    for ts, digest in trained_on["landmarks"].items():
        if same_time := range(*np.searchsorted(market.ts, [int(ts), int(ts) + 1])):
            matches.append(any(_digest(market, event) == digest for event in same_time))
    return slice(start, stop) if matches and np.mean(matches) >= 0.5 else slice(0, 0)


def _digest(market: Market, event: int) -> str:
    tick, lot = market.instrument.tick_nanos, market.instrument.lot_nanos
    values = market.values[event, :, 0] if market.kind == "book" else market.values[event]
    units = [tick, lot] * 2 if market.kind == "book" else [tick] * 4 + [lot]
    top = [int(value) * unit for value, unit in zip(values, units, strict=True)]
    return hashlib.sha256(repr((int(market.ts[event]), top)).encode()).hexdigest()[:4]
