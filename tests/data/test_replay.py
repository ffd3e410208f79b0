"""Daily files are replayed side by side, and give the market and the counts that one worker finds."""

import threading
import time

import numpy as np
import pytest
from sample_data import BAD_BOOK, LAST, SNAPSHOT, assert_same_events, csv_text, dbn_bytes, record, ticking

from leadline.data import replay, writer
from leadline.data.market import DAY_NS

TRADE = {"action": "T", "side": "A", "price": 100.0, "size": 2}
ODD_RECORDS = [
    TRADE,
    TRADE | {"flags": 0},
    {"flags": 0},
    {"flags": LAST | SNAPSHOT},
    {"flags": LAST | BAD_BOOK},
    {"action": "R"},
    {"asks": ()},
    {"bids": ((99.875, 1),)},
]


@pytest.fixture
def parts(monkeypatch):
    """Lists the number of parts of each replay that went side by side."""
    counts, side_by_side = [], replay.Replay._side_by_side
    monkeypatch.setattr(replay, "_MIN_THREAD_RECORDS", 0)
    monkeypatch.setattr(
        replay.Replay,
        "_side_by_side",
        lambda self, cut, *rest: counts.append(len(cut)) or side_by_side(self, cut, *rest),
    )
    return counts


def day_of(day, rng, **fields):
    """Returns a day's records, which begin and end with odd ones."""
    odd = [ODD_RECORDS[index] for index in rng.integers(len(ODD_RECORDS), size=4)]
    kinds = [*odd[:2], *[{}] * 30, *odd[2:]]
    times = day * DAY_NS + np.cumsum(rng.choice([0, 1000], len(kinds), p=[0.3, 0.7]))
    return [
        record(int(ts), **{"bids": ((100.0, 1 + row // 2),), "sequence": row} | fields | kind)
        for row, (ts, kind) in enumerate(zip(times, kinds, strict=True))
    ]


def assert_same_whatever_the_workers(read, files, **options):
    one, many = (read(*files, settings={"data.workers": n, "cache.enabled": False}, **options) for n in (1, 3))
    assert_same_events(many, one)
    assert np.array_equal(many.outages.ts, one.outages.ts)
    assert (many.dropped, many.counts, many.rolls) == (one.dropped, one.counts, one.rolls)
    return many


@pytest.mark.parametrize("seed", range(6))
def test_whatever_a_day_begins_and_ends_with(read, parts, seed):
    rng = np.random.default_rng(seed)
    encode, schema = [(dbn_bytes, "mbp-10"), (csv_text, "mbp-10"), (dbn_bytes, "tbbo")][seed % 3]
    assert_same_whatever_the_workers(read, [encode(day_of(day, rng), schema) for day in range(25)])
    assert set(parts) == {25}


def test_no_cut_is_made_at_a_roll_or_where_the_market_goes_on(read, parts):
    rng = np.random.default_rng(0)
    days = [day_of(day, rng, symbol="ES.c.0", instrument_id=1 + day // 2) for day in range(4)]
    market = assert_same_whatever_the_workers(read, [*days[:3], days[3][:20], days[3][20:]])
    assert len(market.rolls) == 1 and parts == [3]


def test_orders_carry_on_from_day_to_day_so_their_files_are_replayed_in_turn(read, parts):
    def order(day, side, price):
        return record(day * DAY_NS, side=side, price=price, size=1, order_id=day + 1)

    files = [dbn_bytes([order(day, *quote)], "mbo") for day, quote in enumerate([("B", 99), ("A", 101), ("B", 100)])]
    assert assert_same_whatever_the_workers(read, files).mid.tolist() == [100, 100.5]
    assert not parts


@pytest.mark.parametrize("days_apart", [0, 1], ids=["in turn", "side by side"])
def test_interrupt_ends_a_thread_that_finds_no_events(read, parts, monkeypatch, days_apart):
    merged_rows, is_reading_on, chunks_read = replay.merged_rows, threading.Event(), []

    def with_endless_repeats(spans, *arguments):
        for rows in merged_rows(spans, *arguments):
            yield rows
        if spans and spans[-1].reader.inputs[0].name == "1":
            while len(chunks_read) < 2000:
                chunks_read.append(is_reading_on.set())
                time.sleep(0.005)
                yield {name: column[-1:].copy() for name, column in rows.items()}

    def interrupt(*_):
        assert is_reading_on.wait(30)
        raise KeyboardInterrupt

    monkeypatch.setattr(replay, "merged_rows", with_endless_repeats)
    monkeypatch.setattr(writer.MarketWriter, "add", interrupt)
    second = [record(days_apart * DAY_NS + 10**6, asks=())] * 2
    with pytest.raises(KeyboardInterrupt):
        read([*ticking(5), record(10**5, asks=())], second, settings={"data.workers": 2})
    assert 0 < len(chunks_read) < 2000 and len(parts) == days_apart
