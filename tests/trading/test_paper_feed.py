"""`leadline paper` follows a file or a pipe, prints what the account does, and goes on from its state."""

import json
import signal
import subprocess
import sys

import pytest
from simulating import at, backtest, paper_rows

import leadline
from leadline.data.synthetic import synthetic_market

FLAGS = "--strategy", "maker", "--tick-size", "1", "--lot-size", "1", "--maker-fee", "0", "--multiplier", "1"
BOOK = {"bid_px": [100, 99], "bid_sz": [5, 5], "ask_px": [101], "ask_sz": [5]}
UPDATES = [
    {"ts": at(0), **BOOK},
    {"ts": at(5), **BOOK, "trades": [[100, 3, "sell"]]},
    {"ts": at(5), **BOOK, "trades": [[100, 3, "sell"]]},
    {"ts": at(9), "funding_rate": 0.01},
    {"ts": at(9), "end_segment": True},
]
CSV = (
    "\ufeffts;Bid_Px_00;bid_sz_00;ask_px_00;ask_sz_00;trade_price;trade_size;trade_side;funding_rate;end_segment\r\n"
    "2024-03-18T00:00:00Z;100;5;101;5;;;;;\r\n\r\n"
    + "2024-03-18 00:00:00.005;100;5;101;5;100;3;SELL;;\r\n" * 2
    + f"{at(9) // 10**6};;;;;;;;0.01;\r\n{at(9)};;;;;;;;;true"
)


def lines(updates):
    return "".join(json.dumps(update) + "\n" for update in updates)


def paper(cli, path, text, *flags):
    path.write_text(text)
    status, out, err = cli("paper", path, "--to-end", *FLAGS, *flags)
    return status, list(map(json.loads, out.splitlines())), err


def test_json_lines_and_csv_give_the_same_orders_and_fills(cli, tmp_path):
    status, printed, err = paper(cli, tmp_path / "feed.jsonl", lines(UPDATES))
    fills = [(row["side"], row["price"], row["reason"]) for row in printed if row["event"] == "fill"]
    assert (status, fills) == (0, [("buy", 100, "strategy"), ("sell", 100, "segment_end")]) and "net P&L -1.00" in err
    assert paper(cli, tmp_path / "feed.csv", CSV) == (status, printed, err)


@pytest.mark.parametrize("cut", range(1, len(UPDATES)))
def test_restart_takes_each_line_once(cli, tmp_path, cut):
    file, state = tmp_path / "feed.jsonl", ("--state", tmp_path / "paper.state")
    whole = paper(cli, file, lines(UPDATES))
    first, second = paper(cli, file, lines(UPDATES[:cut]), *state), paper(cli, file, lines(UPDATES), *state)
    assert first[1] + second[1] == whole[1] and second[2].splitlines()[-1] == whole[2].splitlines()[-1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{broken", "line 2: Expecting property"),
        (json.dumps(BOOK), "line 2: an update needs `ts`"),
        (json.dumps({"ts": at(1), "b": "100"}), "line 2: it holds no book"),
        (json.dumps({"ts": at(1), **BOOK, "bid_px": [100.5, 99]}), "line 2: The price 100.5 is no multiple of 1"),
        (json.dumps({"ts": at(1), **BOOK, "symbol": "B"}), "line 2: this is B, and the account trades A"),
        (json.dumps({"ts": at(1), "bid_px": 100, "bid_sz": 1, "ask_px": 101}), "line 2: the book lacks `ask_sz`"),
        (json.dumps({"ts": "1,5", **BOOK}), "line 2: '1,5' is no time"),
        ("100,101", "line 2: this is neither"),
    ],
)
def test_bad_line_is_named_and_what_came_before_is_saved(cli, tmp_path, line, message):
    file, state, good = (
        tmp_path / "feed.jsonl",
        ("--state", tmp_path / "paper.state"),
        lines([UPDATES[0] | {"symbol": "A"}]),
    )
    status, printed, err = paper(cli, file, f"{good}{line}\n", *state)
    assert (status, len(printed)) == (2, 2) and message in err
    assert paper(cli, file, good, *state)[:2] == (0, [])


@pytest.mark.parametrize("line_end", ["\r\n", "\r", "\n,,,,\n"])
def test_line_ends_and_empty_rows_change_nothing(cli, tmp_path, line_end):
    rows = ["ts,bid_px,bid_sz,ask_px,ask_sz", f"{at(0)},100,5,101,5", f"{at(9)},102,5,103,5", ""]
    clean = paper(cli, tmp_path / "feed.csv", "\n".join(rows))
    assert clean[1] and paper(cli, tmp_path / "feed.csv", line_end.join(rows))[:2] == clean[:2]


def test_input_with_no_usable_book_is_told(cli, tmp_path):
    _, printed, err = paper(cli, tmp_path / "feed.csv", f"ts,bid_px,bid_sz,ask_px,ask_sz\n{at(0)},102,5,101,5\n")
    assert not printed and "was usable" in err


def test_account_goes_on_after_its_strategy_is_mended_only_when_asked_to(cli, tmp_path):
    def run(level, *flags, slots=8):
        (tmp_path / "my.py").write_text(
            f"import leadline\n@leadline.strategy(compile=False, slots={slots})\ndef bid(ctx, params, state):\n"
            f"    ctx.limit(0, 1, ctx.bid_px[0] + 0 * ctx.bid_px[{level}], 1)\n"
        )
        strategy = "--strategy", f"{tmp_path}/my.py:bid", "--state", tmp_path / "state"
        return paper(cli, tmp_path / "feed.jsonl", lines([*UPDATES[:3], thin]), *strategy, *flags)

    thin = {"ts": at(9), **BOOK, "bid_px": [100], "bid_sz": [5]}
    assert "the price is NaN" in run(1)[2] and "--edited" in run(0)[2]
    assert "`slots` was declared otherwise" in run(0, "--edited", slots=2)[2]
    status, _, err = run(0, "--edited")
    assert status == 0 and "Position 1" in err and run(0)[0] == 0


def test_long_feed_with_no_trades_is_told(cli, tmp_path):
    books = [{"ts": at(ms), **BOOK} for ms in range(2000)]
    assert "has no trades" in paper(cli, tmp_path / "feed.jsonl", lines(books))[2]
    assert "has no trades" not in paper(cli, tmp_path / "feed.jsonl", lines([*UPDATES[:2], *books[6:], *books]))[2]


def test_file_that_is_no_state_is_left_as_it_is(cli, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    status, _, err = paper(cli, tmp_path / "feed.jsonl", lines(UPDATES), "--state", notes)
    assert (status, notes.read_text()) == (2, "mine") and "notes.txt" in err


def test_table_of_a_market_gives_the_fills_of_its_backtest(cli, tmp_path):
    market = synthetic_market(3000)
    result = backtest(market, strategy="momentum", taker_fee=0)
    leadline.Market.of(market).to_pandas().to_csv(file := tmp_path / "table.csv", index=False)
    out = cli("paper", file, "--to-end", "--strategy", "momentum", "--tick-size", market.tick_size, "--lot-size", 1)[1]
    fills = [row for row in map(json.loads, out.splitlines()) if row.pop("event") == "fill"]
    assert len(fills) > 5 and fills == [row for row in paper_rows(result.fills) if row["reason"] == "strategy"]


def test_growing_file_is_followed_until_a_signal_and_a_pipe_goes_on_from_there(tmp_path):
    file, text = tmp_path / "feed.jsonl", lines(UPDATES)
    command = [sys.executable, "-m", "leadline", "paper", *FLAGS, "--state", tmp_path / "paper.state"]
    cut = len(lines(UPDATES[:1])) + 10  # within a line
    file.write_text(text[:cut])
    with subprocess.Popen([*command, file], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert [json.loads(process.stdout.readline())["side"] for _ in range(2)] == ["buy", "sell"]
            with file.open("a") as growing:
                growing.write(text[cut : len(lines(UPDATES[:3]))])
            assert json.loads(process.stdout.readline())["event"] == "fill"
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()
    piped = subprocess.run(command, input=lines(UPDATES[3:]), capture_output=True, text=True, check=True)
    assert "position of 1" in piped.stderr and '"segment_end"' in piped.stdout
