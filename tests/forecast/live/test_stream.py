import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from forecasting import ALL_CONTROLLERS, REAL_BOOKS
from sample_data import TINY, bars_text, cut, random_bars, write
from streaming import assert_agree, predicted, streamed, untrained, updates

import leadline
from leadline import LeadlineError, LeadlineWarning
from leadline.data.market import BOOK_GAP_NS
from leadline.data.synthetic import synthetic_market, write_dbn
from leadline.forecast.models import TRUNKS


@pytest.fixture(scope="module")
def model(market):
    return untrained(market, "ssm-cfc")


@pytest.fixture(scope="module")
def books(market):
    return list(updates(cut(market, 0, 300)))


def after(model, books):
    live = model.stream()
    for update in books:
        live.step(*update)
    return live


@pytest.mark.parametrize("names", [*TRUNKS, "logistic", "gru tft ssm-cfc deeplob"])
def test_every_model_streams_what_it_predicts_and_goes_on_from_a_warm_up_or_a_saved_state(market, names):
    model, short = untrained(market, *names.split()), cut(market, 0, 400)
    short = replace(short, ts=short.ts + (np.arange(400) >= 150) * 2 * BOOK_GAP_NS, segment_starts=np.array([0, 150]))
    want, live = predicted(model, short), model.stream()
    assert_agree(streamed(live, short), want)

    live.warm_up(replace(cut(short, 0, 300), segment_starts=np.array([0, 150])))
    assert_agree([*live.p_move, *live.expected_move], want[299, 2:])
    restored = model.stream()
    restored.restore_state(live.save_state())
    rest = streamed(live, cut(short, 300, 400))
    assert_agree(rest, want[300:])
    np.testing.assert_array_equal(streamed(restored, cut(short, 300, 400)), rest)


@pytest.mark.slow
def test_million_synthetic_events_stream_as_they_are_predicted():
    market = synthetic_market(1_000_000, seed=3)
    model = leadline.train(cut(market, 0, 50_000), steps=30, device="cpu")
    model.run.model.factors.fill_(1)
    assert_agree(streamed(model.stream(), market), predicted(model, market))


@pytest.mark.filterwarnings("ignore:.*no date in the name")
@pytest.mark.parametrize("name", [*REAL_BOOKS, "bars/btc-perp-20211231-20220201_1m.csv.gz"])
def test_real_files_stream_as_they_are_predicted(real, name):
    market = leadline.read(real(name))
    model = untrained(market, "ssm-cfc", sizes={})
    got, want = streamed(model.stream(), market, market.segment_starts), predicted(model, market)
    scales = np.abs(want).max(0).clip(1)  # expected moves may reach hundreds of ticks
    assert_agree(got / scales, want / scales)


def test_stream_follows_a_routed_run(market, tmp_path):
    leadline.train(market, tmp_path, steps=40, device="cpu", settings=TINY | ALL_CONTROLLERS)
    model, short = leadline.load(tmp_path, device="cpu"), cut(market, 0, 2000)
    model.run.model.factors.fill_(1)
    assert model.metrics["routing"]
    assert_agree(streamed(model.stream(), short), predicted(model, short))


def spoiled(update, index, value, level=0):
    parts = [part.copy() for part in update]
    if index in (1, 2, 3, 4):
        parts[index][level] = value
    else:
        parts[index] = value
    return parts


@pytest.mark.parametrize(
    ("status", "index", "value", "level"),
    [
        ("crossed", 1, 1e6, 0),
        ("one_sided", 4, 0, slice(None)),
        ("levels_out_of_order", 3, 1.0, 4),
        ("levels_out_of_order", 2, 0, 3),
        ("bad_number", 1, np.nan, 0),
        ("bad_number", 3, np.inf, 9),
        ("bad_number", 2, np.nan, 2),
        ("bad_number", 4, -1, 0),
        ("bad_number", 4, 1e300, 0),
        ("bad_number", 2, 1e-300, 0),
        ("bad_number", 5, np.nan, 0),
        ("bad_number", 7, -1, 0),
        ("bad_number", 0, -5, 0),
        ("time_backwards", 0, 5, 0),
    ],
)
def test_unusable_update_gives_nan_and_leaves_no_trace(model, books, status, index, value, level):
    clean, live = after(model, books[:100]), after(model, books[:100])
    assert np.isnan(live.step(*spoiled((*books[100][:5], *np.zeros(3)), index, value, level))).all()
    assert live.status == status and np.isnan(live.p_move).all()
    for update in books[100:110]:
        np.testing.assert_array_equal(live.step(*update), clean.step(*update))
    assert live.save_state() == clean.save_state()


def test_unchanged_book_gives_the_last_result_unless_it_traded(model, books):
    clean, live = after(model, books[:99]), after(model, books[:100])
    last, (ts, *book) = clean.step(*books[99]), books[99][:5]
    np.testing.assert_array_equal(live.step(ts + 1, *book), last)
    assert live.status == "unchanged"
    np.testing.assert_array_equal(live.step(*books[100]), clean.step(*books[100]))
    live.step(*books[100][:5], trade_count=1)
    assert live.status == "new"


def test_trades_of_an_unusable_book_go_to_the_next_usable_one(model, books):
    clean, live = after(model, books[:100]), after(model, books[:100])
    live.step(*spoiled(books[100][:5], 1, 1e6), 7, 2, 3)
    np.testing.assert_array_equal(live.step(*books[100][:5], 1, 0, 1), clean.step(*books[100][:5], 8, 2, 4))


def test_each_waiting_trade_expires_by_its_own_time(model, books):
    live, (ts, *book) = model.stream(), books[0][:5]
    for early, volume in (1.5, 9), (0.75, 4):
        live.step(ts - int(early * BOOK_GAP_NS), [], [], [], [], volume, 0, 1)
    np.testing.assert_array_equal(live.step(ts, *book), model.stream().step(ts, *book, 4, 0, 1))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda ts, bid, bids, ask, asks, *traded: (ts, 100 * bid, bids, 100 * ask, asks, *traded), "coarser grid"),
        (lambda ts, *rest: (ts, *(side[:1] for side in rest[:4]), 1, 0, 1), "another depth"),
        (lambda *update: update[:5], "no trade"),
        (lambda ts, *rest: (ts // 10**6, *rest), "counts nanoseconds"),
    ],
)
def test_feed_unlike_the_runs_data_is_pointed_out_once(model, market, mistake, message):
    live = model.stream()
    live.warm_up(market), live.reset()
    with pytest.warns(LeadlineWarning, match=message) as warnings:
        for update in updates(cut(market, 0, 5000)):
            live.step(*mistake(*update))
    assert len(warnings) == 1


def test_gap_and_reset_both_start_afresh(model, books):
    fresh, (last_ts, *_), (_, *update) = model.stream().step(*books[100]), books[99], books[100]
    assert not np.array_equal(after(model, books[:100]).step(last_ts + BOOK_GAP_NS, *update), fresh)
    live = after(model, books[:100])
    np.testing.assert_array_equal(live.step(last_ts + BOOK_GAP_NS + 1, *update), fresh)
    assert live.status == "first"
    live.reset()
    assert live.status == "waiting" and np.isnan(live.p_move).all()
    np.testing.assert_array_equal(live.step(0, *update), fresh)


def test_stream_keeps_the_gap_that_its_market_was_read_with(market, tmp_path):
    write_dbn(market, tmp_path / "data")
    broken = leadline.read(tmp_path / "data", settings={"data.max_gap": "100ms"})
    model = untrained(broken, "gru")
    assert len(broken.segment_starts) > 5
    assert_agree(streamed(model.stream(), broken), predicted(model, broken))


def test_any_number_type_layout_or_depth_of_a_book_is_taken(model, books):
    ts, *book = books[0][:5]
    want = model.stream().step(ts, *book)
    for change in (list, np.float32, lambda x: x.astype(">f8"), lambda x: x.repeat(2)[::2], lambda x: np.r_[x, x]):
        np.testing.assert_array_equal(model.stream().step(int(ts), *map(change, book)), want)
    for kind in np.int64, np.int32, np.uint32, np.uint64:
        np.testing.assert_array_equal(model.stream().step(ts, book[0], kind(book[1]), book[2], kind(book[3])), want)
    padded = [np.r_[side[:3], [np.nan] * 7] for side in book]
    np.testing.assert_array_equal(
        model.stream().step(ts, *padded), model.stream().step(ts, *(side[:3] for side in book))
    )


def test_result_is_fresh_unless_out_is_given(model, books):
    live, out = model.stream(), np.zeros(4)[::2]
    first, moves = live.step(*books[0]), live.p_move
    kept = first.copy(), moves.copy()
    assert live.step(*books[1], out=out) is out and out.all()
    np.testing.assert_array_equal((first, moves), kept)


def test_step_given_out_allocates_no_python_memory(model, books):
    live, out, rest = after(model, books[:5]), np.zeros(2, np.float32), iter(books[5:])

    def peak(step):
        ts, bid_px, bid_sz, ask_px, ask_sz, bought, sold, count = next(rest)
        tracemalloc.start()
        step(ts, bid_px, bid_sz, ask_px, ask_sz, bought, sold, count, out=out)
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    assert peak(live.step)[0] == 0 < peak(lambda *update, out: live.step(*update))[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ts": 1.5e18}, "`ts` must be a whole number"),
        ({"ts": 2**70}, "`ts` must be"),
        ({"bid_px": None}, "`bid_px` must be a vector"),
        ({"ask_sz": np.ones((2, 5))}, "`ask_sz` must be a vector"),
        ({"ask_px": ["a"] * 10}, "`ask_px` must be a vector"),
        ({"bid_sz": np.ones(9)}, "differ in length"),
        ({"buy_volume": "3"}, "`buy_volume` must be a number"),
        ({"out": np.zeros(3)}, "an element for each horizon"),
        ({"out": np.zeros(2, int)}, "float32 or float64"),
        ({"out": np.broadcast_to(0.0, 2)}, "writable"),
        ({"out": [0, 0]}, "NumPy vector"),
    ],
)
def test_wrong_argument_is_an_error_that_changes_nothing(model, books, change, message):
    live = after(model, books[:10])
    before, names = live.save_state(), ("ts", "bid_px", "bid_sz", "ask_px", "ask_sz")
    with pytest.raises(LeadlineError, match=message):
        live.step(**dict(zip(names, books[10][:5], strict=True)) | change)
    assert live.save_state() == before


def test_interrupt_within_a_pytorch_network_resets_the_stream(market, books):
    model = untrained(market, "tft")
    live = after(model, books[:5])
    with (
        live._python._stages[0].predict.__self__.trunk.register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        live.step(*books[5])
    np.testing.assert_array_equal(live.step(*books[5]), model.stream().step(*books[5]))


def test_state_that_does_not_belong_is_refused_and_changes_nothing(model, market, books):
    live = after(model, books[:50])
    state = live.save_state()
    for wrong, message in [
        (state[:-1], "damaged"),
        (state[:200] + bytes([state[200] ^ 1]) + state[201:], "damaged"),
        (state[:8] + b"\x02" + state[9:], "Upgrade"),
        (untrained(market, "gru").stream().save_state(), "another run"),
        (model.stream(tick_size=0.5).save_state(), "another run, tick size"),
        ("state.bin", "not a stream's state"),
    ]:
        with pytest.raises(LeadlineError, match=message):
            live.restore_state(wrong)
    assert live.save_state() == state
    with pytest.raises(TypeError, match="save_state"):
        pickle.dumps(live)


def test_another_instrument_needs_its_tick(model, market):
    other = cut(market, 0, 300)
    other = replace(other, instrument=replace(other.instrument, symbol="OTHER", tick_nanos=10**7, lot_nanos=10**5))
    assert_agree(streamed(model.stream(tick_size=0.01, lot_size=1e-4), other), predicted(model, other))
    with pytest.warns(LeadlineWarning, match="between its ticks") as warnings:
        assert np.isfinite(streamed(model.stream(), other)).all()
    assert len(warnings) == 1
    with pytest.raises(LeadlineError, match="Give tick_size"):
        model.stream().warm_up(other)
    with pytest.raises(LeadlineError, match="positive number"):
        model.stream(tick_size=0)


def test_bars_stream_and_unusable_ones_leave_no_trace(tmp_path, model):
    market = leadline.read(write(tmp_path / "bars.csv", bars_text(random_bars(3000))))
    bar_model, (ts, *bar) = untrained(market, "ssm-cfc"), list(updates(market))[2000]
    live = bar_model.stream()
    live.warm_up(cut(market, 0, 2000))
    for status, update in [
        ("time_backwards", (market.ts[1999], *bar)),
        ("inconsistent_bar", (ts, 5, 4, 3, 4)),
        ("bad_number", (ts, np.nan, *bar[1:])),
    ]:
        assert np.isnan(live.step_bar(*update)).all() and live.status == status
    restored = bar_model.stream()
    restored.restore_state(live.save_state())
    assert_agree(streamed(restored, cut(market, 2000, 3000)), predicted(bar_model, market)[2000:])
    cheap = replace(market, instrument=replace(market.instrument, tick_nanos=market.instrument.tick_nanos // 10**5))
    assert_agree(streamed(bar_model.stream(), cheap)[:, :4], predicted(bar_model, market)[:, :4])
    with pytest.raises(LeadlineError, match="Call step_bar"):
        live.step(ts, [1], [1], [2], [1])
    with pytest.raises(LeadlineError, match=r"Call step\."):
        model.stream().step_bar(ts, *bar)
