"""Recognising the events that a run learned from, so that they are never scored.

File hashes alone would miss a file that was unpacked, converted or cut. So a run also keeps digests of some
of its events, each a time with the best bid and ask or the bar, from which no price can be read back.
"""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from leadline.data.market import SYNTHETIC_SYMBOL, Market, iso
from leadline.features.splits import Split
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError
from leadline.runtime.threads import chunks, thread_map

_LANDMARKS = 512
_ROWS_A_PIECE = 1 << 18  # stored digests depend on it


def describe(
    market: Market, split: Split, tick_nanos: int, earlier: Sequence[Mapping[str, Any]] = ()
) -> dict[str, Any]:
    """What the manifest records of the training data. `earlier` describes what the weights had learned before."""
    test_start = split.test.start
    events = np.unique(np.linspace(0, test_start - 1, _LANDMARKS).astype(np.int64))
    return {
        "symbol": market.symbol,
        "publisher": market.instrument.publisher,
        "tick_nanos": tick_nanos,
        "lot_nanos": market.instrument.lot_nanos,
        "multiplier": market.instrument.multiplier if market.instrument.has_multiplier else None,
        "venue": market.venue,
        "depth": market.depth(test_start),
        "trading": int(np.searchsorted(market.trades.event, test_start)) / test_start,  # trades an event
        "gap_ns": market.gap_ns,
        "files": [vars(source) for source in market.sources],
        "events": len(market),
        "events_sha256": events_digest(market),
        "first_ts": int(market.ts[0]),
        "validation_from_ts": int(market.ts[split.validation.start]),
        "test_from_ts": int(market.ts[test_start]),
        "landmarks": {str(market.ts[event]): _digest(market, event) for event in events},
        "earlier": list(earlier),
    }


def events_digest(market: Market) -> str:
    """The SHA-256 of the SHA-256s of each column's pieces, which lets all cores share the work."""
    columns = market.ts, market.values, market.segment_starts, *vars(market.trades).values()
    pieces = [column[rows] for column in columns for rows in chunks(len(column), _ROWS_A_PIECE)]
    digests = thread_map(lambda piece: hashlib.sha256(np.ascontiguousarray(piece).data).digest(), pieces)
    return hashlib.sha256(b"".join(digests)).hexdigest()


def lineage(trained_on: Mapping[str, Any]) -> list[dict[str, Any]]:
    """All that a run's weights have learned from, oldest first."""
    return [*trained_on["earlier"], {**trained_on, "earlier": []}]


def learned_until(trained_on: Mapping[str, Any]) -> int:
    return max(int(own["test_from_ts"]) for own in lineage(trained_on))


def seen_events(trained_on: Mapping[str, Any], market: Market, until: str = "test_from_ts") -> slice:
    """The range of `market` that spans the training and validation parts of the run and of those it started from."""
    ranges = [own for data in lineage(trained_on) if (own := _seen_by_one(data, market, until)).start < own.stop]
    return slice(min(own.start for own in ranges), max(own.stop for own in ranges)) if ranges else slice(0, 0)


def leave_out_seen(trained_on: Mapping[str, Any], market: Market) -> slice:
    """`seen_events`, telling the user what is left out."""
    seen, until = seen_events(trained_on, market), learned_until(trained_on)
    skipped = seen.stop - seen.start
    if skipped == len(market):
        raise LeadlineError(
            f"The run learned from all of these events, so their scores would mean nothing. "
            f"Give data from {iso(until)} on."
        )
    if skipped:
        others = ", or its earlier runs did, or that lie between those" if trained_on["earlier"] else ""
        note(f"Leaving out {skipped:,} events that the run learned from{others}.")
    return seen


def past_notice(trained_on: Mapping[str, Any], market: Market, seen: slice) -> str | None:
    """A warning, if some of the unseen events are older than what the run learned from."""
    skipped, until = seen.stop - seen.start, learned_until(trained_on)
    # Its own file may have been given another date, so there its place counts and not its time.
    early = seen.start if skipped and not trained_on["earlier"] else np.searchsorted(market.ts, until) - skipped
    if early <= 0 or market.synthetic or trained_on["symbol"] == SYNTHETIC_SYMBOL:
        return None
    return (
        f"{early:,} of the scored events lie before {iso(until)}, up to which the run learned. Live use could "
        "not have had its weights then, so the scores may flatter it."
    )


def _seen_by_one(trained_on: Mapping[str, Any], market: Market, until: str) -> slice:
    bounds = np.array([trained_on["first_ts"], trained_on[until]])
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


def require_same_events(run: Path, trained_on: Mapping[str, Any], market: Market) -> None:
    if events_digest(market) != trained_on["events_sha256"]:
        raise LeadlineError(f"{run}: cannot resume, since the run began on other data. Give it the same files.")
