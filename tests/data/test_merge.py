"""Files join into one market in any order, whether they overlap or not."""

import threading
from itertools import pairwise

import numpy as np
import pytest
from sample_data import (
    LAST,
    assert_same_events,
    bars_text,
    csv_text,
    dbn_bytes,
    random_bars,
    read_in_small_blocks,
    record,
    ticking,
    write,
)

import leadline
from leadline import LeadlineError, LeadlineWarning
from leadline.data.market import DAY_NS, NANO
from leadline.data.merge import read_ahead


@pytest.mark.parametrize("seed", range(12))
def test_any_cover_of_a_file_reads_as_that_file(read, seed):
    rng = np.random.default_rng(seed)
    fields = [{}, {"flags": 0}, {"action": "T", "side": "A", "price": 100.0, "size": 1, "flags": 0}, {"flags": LAST}]
    records = [record(i // 4, bids=((100.0, 1 + i),), sequence=i, **fields[rng.integers(4)]) for i in range(120)]
    cuts = [0, *np.sort(rng.choice(np.arange(8, 120, 9), 4, replace=False)), 120]
    parts = [records[max(start - rng.integers(2) * rng.integers(8), 0) : stop] for start, stop in pairwise(cuts)]
    parts += [records[50:70], parts[0]]
    files = [rng.choice([dbn_bytes, csv_text])(parts[i]) for i in rng.permutation(len(parts))]
    joined = read(*files, settings={"data.workers": 1 + seed % 3})
    assert_same_events(joined, read(records))
    assert joined.dropped["overlap"] == sum(map(len, parts)) - 120


def test_file_may_fill_a_gap_in_another(read):
    days = [ticking(3, day * DAY_NS) for day in range(3)]
    assert_same_events(read(days[0] + days[2], days[1]), read(days[0] + days[1] + days[2]))


@pytest.mark.parametrize("seed", range(20))
def test_files_fill_each_others_holes_even_within_an_instant(read, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    records = [record(i // 3, bids=((100.0, 1 + i),), sequence=i) for i in range(300)]
    (a, b), (c, d), (e, f) = 20 + 90 * np.arange(3)[:, None] + [0, 30] + rng.integers(20, size=(3, 2))
    margin = seed % 4 * 4
    main = records[:a] + records[b:c] + records[d:e] + records[f:]
    patches = [records[a - margin : b + margin] + records[e - margin : f + margin], records[c - margin : d]]
    if seed % 2:
        read_in_small_blocks(monkeypatch)
    joined = read(*patches, main)
    assert_same_events(joined, read(records))
    assert joined.dropped.get("overlap", 0) == 5 * margin


def test_scattered_missing_bars_are_filled_from_a_patch(read):
    bars = random_bars(40)
    files = bars_text([bar for bar in bars if bar not in bars[3::4]]), bars_text(bars[3::4])
    with pytest.raises(LeadlineError, match=r"data\.bar_interval"):
        read(*files)
    assert_same_events(read(*files, settings={"data.bar_interval": "1min"}), read(bars_text(bars)))


def test_overlap_that_is_not_a_repeat_is_flagged_and_left_out(read):
    for first, second, records in (ticking(5), ticking(9, start=500), 10), (ticking(9), ticking(5, 2000), 9):
        with pytest.warns(LeadlineWarning, match="their records differ"):
            assert read(first, second).counts["records"] == records


def test_second_recorder_fills_only_the_first_ones_outage(read):
    def recorded(seconds, delay_ns):
        return [record(second * NANO + delay_ns, bids=((100.0, 1 + second),)) for second in seconds]

    with pytest.warns(LeadlineWarning, match="their records differ"):
        market = read(recorded([*range(30), *range(70, 100)], 0), recorded(range(99), 5000))
    assert market.values[:, 1, 0].tolist() == list(range(1, 101))


def test_files_with_no_symbol_column_go_by_their_names(tmp_path):
    def bars(name, price, minutes):
        return write(tmp_path / name, bars_text([(minute, *[price] * 4, 1) for minute in minutes]))

    early, late = bars("AAPL_2024-03-01.csv", 100, range(9)), bars("AAPL_2024-03-02.csv", 100, range(5, 12))
    other = bars("MSFT.csv", 400, range(12))
    assert (leadline.read([late, early]).symbol, len(leadline.read([late, early]))) == ("AAPL", 12)
    assert leadline.read(tmp_path, symbol="MSFT").mid.tolist() == [400] * 12
    assert leadline.read(other, default_symbol="Mine").symbol == "Mine"
    with pytest.raises(LeadlineError, match="their records differ"):
        leadline.read(tmp_path, default_symbol="Mine")


def test_records_that_build_on_each_other_are_refused_newest_first(read):
    with pytest.raises(LeadlineError, match="oldest first"):
        read(ticking(20)[::-1])


def test_different_kinds_are_refused(read):
    with pytest.raises(LeadlineError, match="differ in kind"):
        read(ticking(3), dbn_bytes(ticking(3, DAY_NS), "mbp-1"))


def test_later_files_are_decoded_while_the_first_is_in_use(tmp_path):
    done = threading.Event()

    def second():
        yield from ({"ts": np.array([i])} for i in (1, 2))
        done.set()

    streams = read_ahead([iter([{"ts": np.array([0])}]), second()], 2, tmp_path)
    first = next(streams)
    assert done.wait(30)
    assert [rows["ts"][0] for chunks in (first, next(streams)) for rows in chunks] == [0, 1, 2]


def test_bar_that_was_saved_again_once_finished_wins(tmp_path):
    rows = [(0, 5, 5, 5, 5, 9), (1, 5, 5, 5, 5, 1), (1, 5, 6, 5, 6, 9), (1, "", "", "", "", ""), (2, 6, 6, 6, 6, 9)]
    assert leadline.read(write(tmp_path / "A.csv", bars_text(rows))).mid.tolist() == [5, 6, 6]


@pytest.mark.parametrize("holes", [(10, 20), (10, 17, 28), (10, 11, 12)])
@pytest.mark.parametrize("are_blank", [False, True])
def test_few_bars_patch_the_holes_of_another_file(tmp_path, holes, are_blank):
    rows = random_bars(40)
    holed = [(row[0], *[""] * 5) if row[0] in holes else row for row in rows if are_blank or row[0] not in holes]
    write(tmp_path / "A_1.csv", bars_text(holed))
    write(tmp_path / "A_2.csv", bars_text([rows[minute] for minute in holes]))
    assert leadline.read(tmp_path).mid.tolist() == [row[4] for row in rows]
