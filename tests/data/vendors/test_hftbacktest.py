import numpy as np
import pytest
from sample_data import T0, assert_same_events, read_in_small_blocks

import leadline
from leadline import LeadlineError, LeadlineWarning
from leadline.data.market import ASK_PX, BID_PX, BID_SZ, DAY_NS

EXCH, LOCAL, BUY, SELL = 1 << 31, 1 << 30, 1 << 29, 1 << 28
DEPTH, TRADE, CLEAR, SNAPSHOT, BBO, ADD, CANCEL, MODIFY, FILL = 1, 2, 3, 4, 5, 10, 11, 12, 13
NAMES = "ev", "exch_ts", "local_ts", "px", "qty", "order_id", "ival", "fval"
DTYPE = np.dtype(list(zip(NAMES, ["u8", "i8", "i8", "f8", "f8", "u8", "i8", "f8"], strict=True)))


def event(ms, code, price, size, order_id=0, seen_by=EXCH | LOCAL):
    return code | seen_by, T0 + (ms - 1) * 10**6, T0 + ms * 10**6, price, size, order_id, 0, 0


BOOK = [event(0, SNAPSHOT | BUY, price, 1) for price in (100, 99, 98)] + [event(0, SNAPSHOT | SELL, 101, 1)]


@pytest.fixture(params=["whole", "in small blocks"])
def read(request, tmp_path, monkeypatch):
    if request.param != "whole":
        read_in_small_blocks(monkeypatch, 101)

    def read_events(events, **options):
        array = events if isinstance(events, np.ndarray) else np.array(events, DTYPE)
        np.savez_compressed(tmp_path / "abcusdt_20240301.npz", data=array)
        return leadline.read(tmp_path, **options)

    return read_events


def bids(market):
    return [[price for price in row if price] for row in market.values[:, BID_PX].tolist()]


def test_each_event_is_read_once_at_its_local_time(read):
    split = [event(5, TRADE | SELL, 100, 2, seen_by=side) for side in (EXCH, LOCAL)]
    others = [event(6, BBO | BUY, 50, 1), event(6, 102, 0.01, 0), event(7, DEPTH | BUY, 100, 0)]
    market = read([event(-1, DEPTH | BUY, 7, 1), *BOOK, split[0], event(3, DEPTH | BUY, 100, 2), split[1], *others])
    assert (market.symbol.lower(), ((market.ts - T0) // 10**6).tolist()) == ("abcusdt", [0, 3, 7])
    assert bids(market) == [[100, 99, 98], [100, 99, 98], [99, 98]]
    assert (market.tape.event.tolist(), market.tape.size.tolist(), market.tape.side.tolist()) == ([2], [2], [-1])
    assert market.dropped == {"awaiting_snapshot": 1, "other_record_type": 1}


def test_clear_reaches_its_price_and_a_bare_snapshot_replaces_the_book(read):
    partly = [event(1, CLEAR | BUY, 99, 0), event(1, SNAPSHOT | BUY, 99, 5)]
    wholly = [event(2, CLEAR | BUY, np.nan, 0), event(2, SNAPSHOT | BUY, 97, 5)]
    bare = [event(3, SNAPSHOT | BUY, 90, 1), event(3, SNAPSHOT | SELL, 91, 1)]
    emptied = [event(4, CLEAR, 0, 0), event(5, DEPTH | BUY, 80, 1), event(5, DEPTH | SELL, 81, 1)]
    market = read(BOOK + partly + wholly + bare + emptied)
    assert (bids(market), market.segment_starts.tolist()) == ([[100, 99, 98], [99, 98], [97], [90], [80]], [0, 4])


def test_best_quotes_alone_are_a_book_of_one_level(read):
    quotes = [event(0, BBO | BUY, 100, 1), event(0, BBO | SELL, 101, 1), event(1, BBO | BUY, 99, 1)]
    market = read([*quotes, event(2, BBO | SELL, 102, 1), event(3, BBO | BUY, 100, 1)])
    assert (bids(market), market.values[:, ASK_PX, 0].tolist()) == ([[100], [99], [99], [100]], [101, 101, 102, 102])


def test_orders_build_the_book(read):
    adds = [event(0, ADD | BUY, 100, 5, 1), event(0, ADD | BUY, 100, 3, 2), event(0, ADD | SELL, 101, 1, 3)]
    filled = [event(1, TRADE | SELL, 100, 2), event(1, FILL | BUY, 100, 2, 1), event(1, MODIFY | BUY, 100, 3, 1)]
    market = read([event(0, CLEAR, np.nan, 0), *adds, *filled, event(2, CANCEL | BUY, np.nan, 0, 2)])
    assert (market.values[:, BID_SZ, 0].tolist(), market.tape.event.tolist()) == ([8, 6, 3], [1])


def test_end_of_day_snapshot_starts_the_next_file(read, tmp_path):
    changes = [event(1, DEPTH | BUY, 100, 0)]
    with pytest.raises(LeadlineError, match="no snapshot"):
        read(changes)
    snapshot = np.array([(code, 0, 0, *rest) for code, _, _, *rest in BOOK], DTYPE)
    np.savez(tmp_path / "abcusdt.npz", data=snapshot)
    with pytest.raises(LeadlineError, match=r"data\.date"):
        read(changes)
    market = read(changes, settings={"data.date": "2024-02-29"})
    assert (bids(market), market.ts[0]) == ([[100, 99, 98], [99, 98]], T0 // DAY_NS * DAY_NS - 1)
    (tmp_path / "abcusdt.npz").rename(tmp_path / "abcusdt_20240229_eod.npz")
    assert_same_events(read(changes), market)


def test_first_versions_columns_read_the_same(read):
    events = [*BOOK, event(1, TRADE | SELL, 100, 1), event(2, DEPTH | BUY, 100, 0)]
    rows = [(row[0] & 255, row[1] // 1000, row[2] // 1000, 1 if row[0] & BUY else -1, *row[3:5]) for row in events]
    for_the_exchange = (TRADE, T0 // 1000, -1, -1, 100, 1)
    assert_same_events(read(np.array([*rows[:4], for_the_exchange, *rows[4:]], float)), read(events))


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([{}], object), "not of hftbacktest's events"),
        (np.zeros(1, [(name, object) for name in NAMES]), "not all plain numbers"),
        (np.full((3, 6), 5000.25), "row 1: not an hftbacktest event"),
        (np.array([*BOOK, event(1, DEPTH | BUY, np.nan, 1)], DTYPE), "row 5, column px"),
        (np.array([*BOOK, event(1, DEPTH | BUY, 100, -1)], DTYPE), "negative size"),
        (np.array([*BOOK, event(-(T0 // 10**6) + 9, DEPTH | BUY, 100, 1)], DTYPE), "row 5: local_ts"),
    ],
)
def test_other_arrays_are_refused(read, array, cause):
    with pytest.raises(LeadlineError, match=cause):
        read(array)


def test_cut_off_array_gives_its_whole_events(tmp_path):
    np.save(path := tmp_path / "abc.npy", np.array([*BOOK, event(1, DEPTH | BUY, 100, 2)], DTYPE))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.warns(LeadlineWarning, match="cut off"):
        assert len(leadline.read(path)) == 1
