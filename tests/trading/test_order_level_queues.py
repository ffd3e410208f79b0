"""With order-level data a resting order has its exact place. Worked examples, and a plain replay of real files."""

import numpy as np
import pyarrow as pa
import pytest
from sample_data import LAST, T0, dbn_bytes, read_in_small_blocks, record, write
from simulating import MS, backtest

import leadline
from leadline.data.config import ReadConfig
from leadline.data.market import NANO
from leadline.data.sources import open_readers

SNAPSHOT = 32


def mbo(ms, action, order_id=0, size=0, side="B", price=100.0, flags=LAST, **more):
    fields = {"action": action, "side": side, "price": price, "size": size, "order_id": order_id}
    return record(ms * MS, flags=flags, sequence=ms, **fields, **more)


def sale(ms, *fills, hidden=0, price=100.0):
    """A sale that fills these (order, size) pairs, as CME reports it."""
    records = [mbo(ms, "T", 0, sum(size for _, size in fills) + hidden, "A", price, 0)]
    records += [mbo(ms, action, order, size, "B", price, 0) for action in "FC" for order, size in fills]
    return [*records, mbo(ms, "N", side="N")]


# Our bid is sent at 100 ms, behind orders 1 and 2, and order 3 joins behind it.
OPENING = [mbo(0, "A", 9, 50, "A", 100.25), mbo(1, "A", 1, 4), mbo(2, "A", 2, 6), mbo(3, "A", 8, 1, price=99.75)]
BEHIND = mbo(200, "A", 3, 20)


@pytest.fixture(params=["whole", "in small blocks"])
def filled(request, tmp_path, monkeypatch):
    if request.param != "whole":
        read_in_small_blocks(monkeypatch, 101)

    def filled(*records, qty=5, price=100.0, opening=OPENING, **options):
        last = mbo(900, "A", 99, 1, "A", 100.25)
        market = leadline.read(write(tmp_path / "es.dbn", dbn_bytes([*opening, *records, last], "mbo")))
        return fills_of(market, T0 + 100 * MS, qty, price, **options)

    return filled


def fills_of(market, ts, qty, price, **options):
    orders = pa.table({"ts": [ts], "side": ["buy"], "qty": [qty], "type": ["limit"], "price": [price]})
    fills = backtest(market, orders=orders, **options).fills.to_pylist()
    return [((fill["ts"] - ts) // MS + 100, fill["qty"]) for fill in fills]


def test_cancel_ahead_moves_an_order_up_and_one_behind_does_not(filled):
    ahead, trade = mbo(300, "C", 2, 6), sale(400, (1, 4), (3, 3))
    assert filled(BEHIND, ahead, *trade) == [(400, 3)]
    assert filled(BEHIND, ahead, *trade, queue="conservative") == []
    assert filled(BEHIND, mbo(300, "C", 3, 6), *sale(400, (1, 4), (2, 3))) == []


@pytest.mark.parametrize("side", "AN")
def test_print_that_leaves_the_orders_ahead_resting_shows_nothing_of_the_queue(filled, side):
    cancel = mbo(300, "C", 2, 6)  # which leaves 4 ahead, where the levels alone show 10
    assert filled(BEHIND, cancel, mbo(400, "T", 0, 7, side)) == []


@pytest.mark.parametrize(
    ("modify", "fills", "expected"),
    [
        (mbo(300, "M", 2, 2), [(1, 4), (2, 2), (3, 1)], 1),  # smaller, so it keeps its place
        (mbo(300, "M", 2, 7), [(1, 4), (3, 3)], 3),
        (mbo(300, "M", 2, 6, price=99.75), [(1, 4), (3, 3)], 3),
    ],
)
def test_modify_keeps_its_place_only_if_it_takes_size_away(filled, modify, fills, expected):
    assert filled(BEHIND, modify, *sale(400, *fills)) == [(400, expected)]


def test_next_tranche_of_an_iceberg_goes_behind(filled):
    refill = [mbo(300, "T", 0, 4, "A", flags=0), mbo(300, "F", 1, 4, flags=0), mbo(300, "M", 1, 3)]
    assert filled(*refill, *sale(400, (2, 6), (1, 2))) == [(400, 2)]


def test_later_orders_fill_counts_only_if_none_is_left_ahead(filled):
    *passed_over, end = sale(400, (3, 2))
    assert filled(BEHIND, *passed_over, mbo(400, "C", 1, 4, flags=0), mbo(400, "C", 2, 6, flags=0), end) == [(400, 2)]
    assert filled(BEHIND, *sale(400, (1, 1), (2, 1), (3, 4))) == []  # pro rata


def test_trades_of_one_update_go_down_the_queue_in_turn(filled):
    trades = [mbo(400, "T", 0, size, "A", flags=0) for size in (3, 3)]
    assert filled(BEHIND, mbo(300, "C", 2, 6), *trades, mbo(400, "C", 1, 4, flags=0), mbo(400, "C", 3, 2)) == [(400, 2)]


def test_order_beyond_the_tenth_level_keeps_its_place(filled):
    wall = [mbo(10 + i, "A", 20 + i, 1, price=99.5 - i / 4) for i in range(10)]
    deep, joins = mbo(30, "A", 40, 2, price=90), mbo(200, "A", 41, 9, price=90)
    leaves = [mbo(300, "C", order.order_id, 9, price=order.price) for order in [*OPENING[1:], *wall]]
    trade = sale(400, (40, 2), (41, 1), price=90)
    assert filled(joins, *leaves, *trade, price=90, opening=[*OPENING, *wall, deep]) == [(400, 1)]


def test_snapshot_puts_no_order_behind(filled):
    again = [mbo(300, "A", r.order_id, r.size, r.side, r.price, SNAPSHOT) for r in [*OPENING, BEHIND]]
    assert filled(BEHIND, *again, *sale(400, (1, 4)), mbo(450, "C", 2, 6), *sale(500, (3, 2))) == [(500, 2)]


def test_fill_of_an_order_from_before_the_file_is_taken_to_be_ahead(filled):
    cancels = mbo(300, "C", 1, 4), mbo(301, "C", 2, 6)
    assert filled(BEHIND, *cancels, *sale(400, (77, 3))) == []


def test_lobster_queue_follows_the_ids(tmp_path):
    messages = [(1, 1, 11, 4, 4), (1.01, 1, 12, 6, 10), (1.2, 1, 13, 20, 30), (1.3, 3, 12, 6, 24)]
    messages += [(1.4, 4, 11, 4, 20), (1.5, 4, 13, 3, 17)]
    name = "ABC_2024-03-01_0_1_{}_1.csv"
    write(tmp_path / name.format("message"), "".join(f"{t},{k},{i},{n},1000000,1\n" for t, k, i, n, _ in messages))
    write(tmp_path / name.format("orderbook"), "".join(f"1000100,9,1000000,{row[-1]}\n" for row in messages))
    market = leadline.read(tmp_path)
    assert fills_of(market, int(market.ts[0]) + 100 * MS, 5, 100.0) == [(500, 3)]
    assert fills_of(market, int(market.ts[0]) + 100 * MS, 5, 100.0, queue="conservative") == []


@pytest.mark.parametrize(("symbol", "warned"), [("ZCK4", True), ("SR3M4", True), ("ESH4", False)])
def test_maker_on_a_pro_rata_product_is_told_so(tmp_path, symbol, warned):
    records = [*OPENING, mbo(50, "A", 5, 1), *sale(400, (1, 4), (2, 6), (5, 1), hidden=3)]
    records = [type(r)(**vars(r) | {"symbol": symbol}) for r in records]
    market = leadline.read(write(tmp_path / "a.dbn", dbn_bytes(records, "mbo")))
    metrics = backtest(market, strategy="maker").metrics
    assert (metrics["costs"]["queue"], "pro rata" in " ".join(metrics["notices"])) == ("order-level", warned)


def first_fill_by_the_exchanges_reports(rows, start, side, price, until_ts):
    """When an order that joined before the record `start` fills: once a later one at its price does, or a worse one."""
    later = set()
    for ts, action, its_side, its_price, size, order_id, known_size in rows[start:]:
        if ts > until_ts:
            break
        is_ours = its_side == side
        reaches = its_price >= price if its_side == "B" else its_price <= price
        if action == "F" and is_ours and (order_id in later if its_price == price else not reaches):
            return ts
        if action in "AM" and not is_ours and reaches:
            return ts
        if action == "A" or (action == "M" and size > known_size):
            later.add(order_id)
    return None


def test_real_fills_come_when_the_exchange_fills_a_later_order(real):
    path = real("databento-dbn/esh4-glbx-mdp3-20231225.mbo.dbn.zst")
    market, (reader,) = leadline.read(path), open_readers(path, ReadConfig())
    rows, resting = [], {}
    for chunk in reader.decode(lambda rows: rows["ts"] > 0, 0):
        for ts, action, side, price, size, order_id in zip(
            *(chunk[name].tolist() for name in ("ts", "action", "side", "price", "size", "order_id")), strict=True
        ):
            old_price, left = resting.get(order_id, (0, 0))
            rows.append((ts, chr(action), chr(side), price, size, order_id, left * (old_price == price)))
            if chr(action) in "AMF":
                resting[order_id] = (old_price, left - size) if chr(action) == "F" else (price, size)
    times, outcomes = np.array([row[0] for row in rows]), []
    for event in np.random.default_rng(0).integers(len(market) // 4, len(market) - 2000, 60):
        ts, price = int(market.ts[event]) + 1, int(market.values[event, 0, 0]) * market.instrument.tick_nanos
        order = {"ts": [ts], "side": ["buy"], "qty": [1], "type": ["post_only"], "price": [price / NANO]}
        orders = pa.table(order | {"cancel_ts": [ts + 60 * NANO]})
        exact, by_level = (
            next(iter(backtest(market, orders=orders, latency="0ms", queue=queue).fills["ts"].to_pylist()), None)
            for queue in ("order-level", "conservative")
        )
        reported = first_fill_by_the_exchanges_reports(
            rows, np.searchsorted(times, ts, "right"), "B", price, ts + 60 * NANO
        )
        outcomes.append([time or 2**62 for time in (exact, reported, by_level)])
    exact, reported, by_level = np.array(outcomes).T
    earliest = np.minimum(reported, by_level)  # levels also show trades with hidden size
    assert (exact == earliest).all()
    assert (exact < by_level).sum() > 5
