"""Databento's rules. Each holds for DBN and for both kinds of CSV export."""

import numpy as np
import pytest
from sample_data import (
    BAD_BOOK,
    LAST,
    SNAPSHOT,
    T0,
    TOB,
    assert_same_events,
    csv_text,
    dbn_bytes,
    read_in_small_blocks,
    record,
    ticking,
    write,
)

import leadline
from leadline import LeadlineError
from leadline.data.market import BID_SZ, DAY_NS, NANO

ENCODINGS = {
    "dbn": lambda records, schema: dbn_bytes(records, schema),
    "csv": lambda records, schema: csv_text(records, schema),
    "fixed-point csv": lambda records, schema: csv_text(records, schema, pretty=False),
}


@pytest.fixture(params=ENCODINGS)
def read(request, tmp_path):
    def read(*files, schema="mbp-10", **options):
        encode = ENCODINGS[request.param]
        return leadline.read(
            [write(tmp_path / f"{i}.zst", encode(records, schema)) for i, records in enumerate(files)], **options
        )

    return read


def bid(ts, size, **fields):
    return record(ts, bids=((100.0, size),), **fields)


def trade(ts, size, side="A", **fields):
    return record(ts, action="T", side=side, price=100.0, size=size, **fields)


def order(ts, action, side, price, size, order_id, **fields):
    return record(ts, action=action, side=side, price=price, size=size, order_id=order_id, **fields)


def best_bid_sizes(market):
    return market.values[:, BID_SZ, 0].tolist()


def test_levels_become_ticks_and_lots_at_the_receive_time(read):
    market = read([record(7, bids=((100.0, 5), (99.5, 2)), asks=((100.25, 7),))])
    assert (market.symbol, market.tick_size, market.lot_size) == ("ABC", 0.25, 1)
    assert market.ts.tolist() == [T0 + 7]
    assert market.values[0, :, :3].tolist() == [[400, 398, 0], [5, 2, 0], [401, 0, 0], [7, 0, 0]]
    assert market.mid.tolist() == [100.125]


def test_update_ends_at_last_or_when_time_moves_on(read):
    market = read([bid(0, 1, flags=0), bid(0, 2), bid(0, 3, flags=0), bid(1, 4, flags=0)])
    assert best_bid_sizes(market) == [2, 3, 4]


@pytest.mark.parametrize("fields", [{"flags": 0}, {"flags": LAST, "sequence": 2}])
def test_trade_and_the_change_it_causes_are_one_event(read, fields):
    market = read([bid(0, 5), trade(1, 2, **fields), bid(2, 3, action="C")])
    assert best_bid_sizes(market) == [5, 3]
    assert (market.tape.event.tolist(), market.tape.side.tolist()) == ([1], [-1])


def test_finished_trade_is_an_event_even_off_the_grid_and_with_no_side(read):
    market = read([bid(0, 5), record(1, action="T", price=100.1, size=2), bid(2, 3)])
    assert best_bid_sizes(market) == [5, 5, 3]
    assert market.tick_size == 0.25
    assert (market.tape.price_nanos.tolist(), market.tape.side.tolist()) == ([100_100_000_000], [0])


def test_dropped_updates_are_counted_by_reason(read):
    faulty = [record(2, bids=()), record(3, bids=((100.25, 1),)), record(4, bids=((99.0, 1), (99.5, 1)))]
    market = read([bid(0, 5), bid(1, 5), *faulty, bid(5, 6), trade(6, 1, flags=0)])
    assert best_bid_sizes(market) == [5, 6]
    assert market.dropped == dict.fromkeys(
        ["unchanged", "one_sided", "locked", "levels_out_of_order", "unfinished_update"], 1
    )


def test_trade_that_empties_a_side_goes_to_the_next_event(read):
    market = read([bid(0, 5), trade(1, 5, flags=0), record(1, bids=()), bid(2, 9)])
    assert (market.tape.event.tolist(), market.tape.size.tolist()) == ([1], [5])


def test_tbbo_trade_goes_with_the_first_book_after_it(read):
    market = read([trade(0, 1, flags=0), trade(0, 2, flags=0), trade(5, 3)], schema="tbbo")
    assert len(market) == 3
    assert (market.tape.event.tolist(), market.tape.size.tolist()) == ([1, 2], [1, 2])
    assert market.dropped == {"trade_without_book": 1}


@pytest.mark.parametrize(
    ("between", "starts"),
    [
        ([], [0]),
        ([record(1, bids=(), asks=(), action="R")], [0, 1]),
        ([record(1, bids=(), asks=(), action="R", flags=SNAPSHOT), bid(1, 5, flags=SNAPSHOT | LAST)], [0]),
        ([bid(1, 2, flags=LAST | BAD_BOOK)], [0, 1]),
        ([bid(1, 2, sequence=90_000)], [0]),
    ],
    ids=["nothing", "clear", "clear and snapshot", "lost updates", "skipped sequence"],
)
def test_only_a_clear_or_lost_updates_break_a_segment(read, between, starts):
    assert read([bid(0, 5), *between, bid(9, 6)]).segment_starts.tolist() == starts


def test_long_gap_breaks_a_segment(read):
    records = [bid(0, 1), bid(1800 * NANO, 2), bid(3600 * NANO + 1, 3)]
    assert read(records).segment_starts.tolist() == [0, 2]
    assert read(records, settings={"data.max_gap": "2h"}).segment_starts.tolist() == [0]


def test_trade_stays_before_a_gap_of_the_chosen_length(read):
    market = read([bid(0, 5), trade(1, 2, flags=0), bid(60 * NANO, 3)], settings={"data.max_gap": "10s"})
    assert (market.segment_starts.tolist(), market.tape.event.tolist()) == ([0, 2], [1])


def test_time_never_falls(read):
    market = read([bid(50, 1), bid(40, 2), bid(60, 3)])
    assert (market.ts - T0).tolist() == [50, 50, 60]
    with pytest.raises(LeadlineError, match="time runs backwards"):
        read([bid(DAY_NS, 1), bid(0, 2)])


def test_mbo_orders_build_the_book(read):
    records = [
        order(0, "A", "B", 100.0, 5, 1),
        order(1, "A", "A", 100.25, 7, 2),
        order(2, "A", "B", 100.0, 3, 3),
        order(3, "T", "A", 100.0, 2, 0, flags=0),
        order(3, "F", "B", 100.0, 2, 1, flags=0),
        order(4, "C", "B", 100.0, 2, 1),
        order(5, "C", "B", 100.0, 1, 99),
        order(6, "M", "B", 99.75, 4, 3),
    ]
    market = read(records, schema="mbo")
    assert market.values[:, BID_SZ, :2].tolist() == [[5, 0], [8, 0], [6, 0], [3, 4]]
    assert market.tape.event.tolist() == [2]
    assert market.dropped["unknown_order"] == 1


def test_mbo_top_of_book_record_replaces_its_side(read):
    quotes = [("B", 100.0, 5), ("A", 100.5, 1), ("B", 99.75, 2)]
    market = read([order(i, "A", *quote, 0, flags=LAST | TOB) for i, quote in enumerate(quotes)], schema="mbo")
    assert market.values[:, BID_SZ, :2].tolist() == [[5, 0], [2, 0]]


def test_mbo_book_goes_on_into_the_next_file_unless_that_opens_with_a_snapshot(read):
    first = [order(0, "A", "B", 100.0, 5, 1), order(1, "A", "A", 100.25, 7, 2)]
    assert best_bid_sizes(read([order(2, "A", "B", 100.0, 1, 3)], first, schema="mbo")) == [5, 6]
    snapshot = [order(2, "A", "B", 100.0, 1, 3, flags=SNAPSHOT), order(2, "A", "A", 100.25, 7, 2, flags=SNAPSHOT)]
    assert best_bid_sizes(read(first, snapshot, schema="mbo")) == [5, 1]


def test_several_instruments_need_a_choice(read):
    records = [bid(0, 1), bid(1, 2, symbol="XYZ", instrument_id=2), bid(2, 3)]
    with pytest.raises(LeadlineError, match=r"ABC \(2 records\), XYZ \(1 record.*--symbol"):
        read(records)
    with pytest.raises(LeadlineError, match="QQQ does not name"):
        read(records, symbol="QQQ")
    for name in ("XYZ", "xyz", "2"):
        market = read(records, symbol=name)
        assert (market.symbol, best_bid_sizes(market), market.dropped) == ("XYZ", [2], {"other_instrument": 2})


def test_publishers_are_never_merged(read, capsys):
    records = [bid(0, 1, publisher_id=39), bid(1, 2, publisher_id=41), bid(2, 3, publisher_id=41)]
    assert best_bid_sizes(read(records)) == [2, 3]
    assert "busiest, 41" in capsys.readouterr().err
    assert best_bid_sizes(read(records, settings={"data.publisher": 39})) == [1]


@pytest.mark.parametrize(("name", "starts"), [("AAA", [0]), ("ES.c.0", [0, 1])])
def test_ids_are_resolved_day_by_day_and_a_new_one_is_a_roll_under_a_continuous_symbol(tmp_path, name, starts):
    records = [bid(0, 1, instrument_id=1), bid(DAY_NS, 2, instrument_id=1), bid(DAY_NS + 1, 3, instrument_id=2)]
    path = write(tmp_path / "a.dbn", dbn_bytes(records, mappings=[(name, 1, 0, 1), ("BBB", 1, 1, 1), (name, 2, 1, 1)]))
    market = leadline.read(path, symbol=name, settings={"data.max_gap": "48h"})
    assert (best_bid_sizes(market), market.segment_starts.tolist()) == ([1, 3], starts)


def test_given_tick_and_lot_win_and_are_checked(read):
    market = read([bid(0, 5)], tick_size=0.05, lot_size=0.5)
    assert market.values[0, :, 0].tolist() == [2000, 10, 2005, 14]
    assert market.summary()["origins"]["tick_size"] == "given"
    with pytest.raises(LeadlineError, match=r"100\.25 .* tick size 0\.1"):
        read([bid(0, 5)], tick_size=0.1)
    with pytest.raises(LeadlineError, match="lot size 5"):
        read([bid(0, 5)], lot_size=5)


def test_max_events_keeps_the_first(read):
    market = read([bid(0, 1), bid(1, 1), bid(2, 2), trade(3, 1)], max_events=2)
    assert (best_bid_sizes(market), len(market.tape.event)) == ([1, 2], 0)


def test_block_size_changes_nothing(read, monkeypatch):
    rng = np.random.default_rng(0)
    kinds = [lambda i: bid(i // 3, 1 + i % 3, flags=int(rng.choice([0, LAST]))), lambda i: trade(i // 3, 1, flags=0)]
    kinds += [lambda i: record(i // 3, bids=()), lambda i: record(i // 3, bids=(), asks=(), action="R")]
    records = [kinds[kind](i) for i, kind in enumerate(rng.choice(4, 600, p=[0.6, 0.25, 0.1, 0.05]))]
    whole = read(records)

    read_in_small_blocks(monkeypatch)
    chunked = read(records)
    assert_same_events(whole, chunked)
    assert (whole.dropped, whole.counts) == (chunked.dropped, chunked.counts)


def test_csv_needs_only_a_time_and_levels(tmp_path):
    rows = [
        "ts_event,bid_px_00,ask_px_00,bid_sz_00,ask_sz_00",
        *(f"{T0 + t},10,11,{size},2" for t, size in [(1, 1), (1, 0.5), (2, 3)]),
    ]
    market = leadline.read(write(tmp_path / "XY.csv", "\n".join(rows)))
    assert (market.symbol, market.tick_size, market.lot_size, best_bid_sizes(market)) == ("XY", 1, 0.1, [5, 30])


def test_other_record_types_in_dbn_are_counted_and_skipped(tmp_path):
    import databento_dbn

    data = dbn_bytes(ticking(3))
    heartbeat = bytes(databento_dbn.SystemMsg(T0, "Heartbeat"))
    market = leadline.read(write(tmp_path / "live.dbn", data[:-368] + heartbeat + data[-368:]))
    assert (len(market), market.dropped) == (3, {"other_record_type": 1})


def test_update_may_run_on_into_the_next_file(read):
    records = [
        order(0, "A", "B", 100.0, 5, 1),
        order(1, "A", "A", 100.25, 7, 2),
        order(2, "C", "B", 100.0, 1, 1, flags=0),
    ]
    records += [
        order(2, "T", "A", 100.0, 2, 0, flags=0),
        order(2, "F", "B", 100.0, 2, 1, flags=0),
        order(2, "C", "B", 100.0, 2, 1),
    ]
    assert_same_events(read(records[:4], records[4:], schema="mbo"), read(records, schema="mbo"))


def test_unfinished_trade_never_crosses_a_gap(read):
    market = read([bid(0, 5), trade(1, 2, flags=0), bid(7200 * NANO, 3)])
    assert market.tape.event.max() < market.segment_starts[1]
