"""A mistake in a strategy is an error that points to its line, on either device and in plain Python."""

import enum
import inspect
import math
import re
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from simulating import BUY, SELL, backtest, bar_market, bids_market

import leadline
from leadline import LeadlineError
from leadline.runtime.threads import interruptibly

MARKET, WEIGHTS = bids_market([100] * 40), np.ones(3)


def weight(index):
    return WEIGHTS[index]  # 9


def careless(ctx, params, state):
    state.events += 1
    fault = params.fault if state.events == 3 else 0
    ctx.limit(2 * (fault == 1), BUY, 99.0, 1)  # 1
    ctx.limit(0, BUY, ctx.bid_px[int(fault == 2)], 1)  # 2
    ctx.limit(0, BUY, 99.0, 1.5 if fault == 3 else 1.0)  # 3
    ctx.market(SELL, -(fault == 4))  # 4
    ctx.ioc(int(fault != 5), 99.0, 0)  # 5
    state.window[4 * (fault == 6)] = 1.0  # 6
    state.window[0] = ctx.mid / (fault - 7)  # 7
    state.window[1] = ctx.ask_sz[10 * (fault == 8)] + weight(3 * (fault == 9))  # 8
    state.window[2] = ctx.orders[2 * (fault == 10)].price  # 10
    if fault == 11:
        raise RuntimeError("my own words")  # 11
    if fault == 12:
        state.window[3] = ctx.expected_move[0]  # 12
    for _ in range(9 * (fault == 13)):
        ctx.market(BUY, 1)  # 13
    if fault != 14:
        price = 99.0
    ctx.limit(1, BUY, price, 1)  # 14
    state.window[0] = math.log(abs(fault - 15))  # 15
    state.window[0] = math.sqrt(1.0 - 2 * (fault == 16))  # 16
    state.events += 0 * int(ctx.entry_price if fault == 17 else 0.0)  # 17


CAUSES = {
    1: "no such slot",
    2: r"ctx.limit\(0, 1, nan, 1\), the price is NaN",
    3: "not a whole number of lots of 1",
    4: "negative",
    5: "a side is",
    6: "IndexError",
    7: "ZeroDivisionError",
    8: "IndexError",
    9: "IndexError",
    10: "no slot 2",
    11: "RuntimeError: my own words",
    12: "reads forecasts, and has none",
    13: "8 market and IOC orders at most",
    14: "UnboundLocalError",
    15: "ValueError",
    16: "ValueError",
    17: "NaN to integer",
}


def declared(compiles=True):
    state = {"events": 0, "window": np.zeros(4)}
    return leadline.strategy(params={"fault": 0}, state=state, slots=2, compile=compiles)(careless)


def pointing_to(fault):
    lines = enumerate(inspect.getsource(sys.modules[__name__]).splitlines(), 1)
    number = next(number for number, line in lines if line.endswith(f"  # {fault}"))
    return rf"^test_mistakes.py, line {number}, at `.*{CAUSES[fault]}.*That was at 2024-.*with fault={fault}\.$"


@pytest.mark.parametrize("compiles", [True, False])
@pytest.mark.parametrize("fault", CAUSES)
def test_mistake_at_an_event_names_the_line_the_cause_and_the_time(fault, compiles):
    with pytest.raises(LeadlineError, match=pointing_to(fault)):
        backtest(MARKET, strategy=declared(compiles).with_params(fault=fault))


@pytest.mark.parametrize("fault", CAUSES)
def test_mistake_in_one_account_of_a_sweep_names_that_setting(fault, device):
    with pytest.raises(LeadlineError, match=pointing_to(fault)):
        backtest(MARKET, strategy=declared(), sweep={"fault": [0, -1, fault, -2]}, device=device)
    assert backtest(MARKET, strategy=declared(), sweep={"fault": [0, -1]}, device=device).metrics["orders"]


def opens_a_file(ctx, params, state):
    open("log.txt")  # noqa: PTH123, SIM115


def misspells(ctx, params, state):
    ctx.limit(0, BUY, ctx.best_bid, 1)


def truncates(ctx, params, state):
    state.mean += 0.1 * (ctx.mid - state.mean)


def changes_a_parameter(ctx, params, state):
    params.skew = 2.0


def writes_to_the_book(ctx, params, state):
    ctx.bid_px[0] = math.pi


def forgets_the_side(ctx, params, state):
    ctx.market(1.0)


def misspells_a_field(ctx, params, state):
    ctx.market(BUY, ctx.orders[0].qty)


def truncates_an_element(ctx, params, state):
    state.counts[0] = ctx.mid


def changes_a_parameter_by_key(ctx, params, state):
    params["skew"] += 1


def gives_a_flag_a_side(ctx, params, state):
    state.flag = SELL


def changes_an_order(ctx, params, state):
    ctx.orders[0].price = ctx.mid


def changes_the_position(ctx, params, state):
    ctx.position = 1.0


def counts_to_a_fraction(ctx, params, state):
    for _ in range(params.skew):
        ctx.market(BUY, 1)


def replaces_an_array(ctx, params, state):
    state.mids = ctx.bid_px


def with_fields(function, compiles=True):
    state = {"mean": 0, "counts": np.zeros(2, int), "flag": False, "mids": np.zeros(3)}
    return leadline.strategy(params={"skew": 1.0}, state=state, compile=compiles)(function)


@pytest.mark.parametrize(
    ("function", "cause", "cause_in_python"),
    [
        (opens_a_file, "'open'.*compile=False", "FileNotFoundError"),
        (misspells, "ctx has no 'best_bid'. It has: ts, mid", None),
        (misspells_a_field, "'qty'.*leaves_qty, filled_qty, queue_ahead\\.", None),
        (truncates, 'Declare it as "mean": 0.0', None),
        (truncates_an_element, "holds whole numbers", None),
        (gives_a_flag_a_side, "holds True or False", None),
        (changes_a_parameter, "`params` cannot change", None),
        (changes_a_parameter_by_key, "`params` cannot change", None),
        (writes_to_the_book, "read.?only", None),
        (changes_an_order, "only to be read", None),
        (changes_the_position, "only to be read", None),
        (forgets_the_side, r"ctx.market wrongly. That takes \(side: int, qty: float\)", "missing 1 required"),
        (counts_to_a_fraction, "`range` takes whole numbers", "TypeError"),
        (replaces_an_array, r"assign to state.mids\[:\]", "could not broadcast"),
    ],
)
def test_code_that_does_not_compile_names_the_line_and_the_cause(function, cause, cause_in_python):
    place = f"^test_mistakes.py, line {function.__code__.co_firstlineno + 1}, at `.*`: "
    with pytest.raises(LeadlineError, match=f"{place}.*{cause}") as caught:
        backtest(MARKET, strategy=with_fields(function))
    assert len(str(caught.value)) < 600
    with pytest.raises(LeadlineError, match=f"{place}.*{cause_in_python or cause}"):
        backtest(MARKET, strategy=with_fields(function, compiles=False))


class Side(enum.IntEnum):
    BID = 1


def ordinary(ctx, params, state):
    state.mids *= 0.5
    state.mids[:] += ctx.bid_sz[:3][::-1]
    state["mean"] += 1
    for level in range(2):
        last = level
    deep = [size > 0 for size in ctx.bid_sz]
    ctx.limit(0, Side.BID, 90 - int(state.mids[2]), (ctx.bid_sz[0] > 0) + (ctx.ask_sz[0] > 0) + last + deep[0])


def test_ordinary_python_passes_the_checks_and_means_the_same_when_compiled():
    compiled, plain = (backtest(MARKET, strategy=with_fields(ordinary, c)).orders for c in (True, False))
    assert compiled.equals(plain) and set(compiled["qty"].to_pylist()) == {4}


@pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
def test_strategy_that_remembers_outside_its_state_gets_no_second_passes(tmp_path):
    mids = []

    @leadline.strategy(compile=False)
    def buys_once_ever(ctx, params, state):
        ctx.market(BUY, not mids)
        mids.append(ctx.mid)

    metrics = backtest(MARKET, strategy=buys_once_ever, out=tmp_path / "out").metrics
    assert metrics["by_latency"] == metrics["by_fees"] == [] and "ran again" in metrics["notices"][-1]
    assert backtest(MARKET, strategy=declared()).metrics["by_latency"]


def test_bars_have_no_book():
    with pytest.raises(LeadlineError, match=r"On bars, ctx has no 'bid_px'.*close"):
        backtest(bar_market(*[(1, 1, 1, 1)] * 3), strategy=declared(compiles=False))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"params": {"skew": "high"}}, "finite number"),
        ({"params": {"name": 1}}, "cannot be called"),
        ({"params": {"half spread": 1}}, "Python name"),
        ({"params": [1, 2]}, "maps names"),
        ({"state": {"mids": []}}, "fixed size"),
        ({"state": {"mids": np.zeros(10**6)}}, "megabyte"),
        ({"slots": 0}, "from 1 to 256"),
        ({"features": [1]}, "list of names"),
    ],
)
def test_bad_declaration_is_refused(arguments, message):
    with pytest.raises(LeadlineError, match=message):
        leadline.strategy(**arguments)(careless)


def test_what_is_no_strategy_or_no_parameter_is_refused():
    for call, message in (
        (lambda: leadline.strategy(weight), "(ctx, params, state)"),
        (lambda: backtest(MARKET, strategy=careless), "under @leadline.strategy"),
        (lambda: backtest(MARKET, strategy="other.py:maker"), "is not known here"),
        (lambda: declared().with_params(falt=1), "Its parameters are: fault"),
        (lambda: declared().with_params(fault=0.5), "fault = 0.5: its default makes it a whole number"),
        (lambda: backtest(MARKET, declared()), "as strategy="),
        (lambda: backtest(MARKET, strategy=declared(), settings={"strategy.skew": 1}), "Unknown setting"),
        (lambda: backtest(MARKET, strategy=leadline.strategy(features="x")(careless)), "lacks here: x"),
    ):
        with pytest.raises(LeadlineError, match=re.escape(message)):
            call()


ENDLESS = """
import signal
import leadline
from leadline.data.synthetic import synthetic_market

@leadline.strategy(state={"turns": 0.0})
def endless(ctx, params, state):
    print("turning")
    while state.turns >= 0:
        state.turns += 1

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
try:
    leadline.backtest(synthetic_market(100), strategy=endless, device="cpu")
except KeyboardInterrupt:
    print("interrupted")
"""


def test_ctrl_c_ends_an_endless_loop():
    with subprocess.Popen([sys.executable, "-u", "-c", ENDLESS], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "turning\n"
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=60)[0], process.returncode) == ("interrupted\n", 0)
        finally:
            process.kill()


def test_interrupted_sweep_is_told_to_stop_before_it_is_waited_for():
    stopped, seen = threading.Event(), []

    def work():
        time.sleep(0.2)  # until the main thread waits
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        seen.append(stopped.wait(60))

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            interruptibly(work, stopped.set)
    finally:
        signal.signal(signal.SIGINT, before)
    assert seen == [True]
