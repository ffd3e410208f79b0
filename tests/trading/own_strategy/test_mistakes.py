"""A mistake in a strategy is an error that points to its line, on either device and in plain Python."""

import inspect
import math
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from simulating import BUY, SELL, backtest, bar_market, bids_market

import leadline
from leadline import LeadlineError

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


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (opens_a_file, "'open'"),
        (misspells, "ctx has no 'best_bid'. It has: ts, mid"),
        (truncates, 'Declare it as "mean": 0.0'),
        (changes_a_parameter, "`params` cannot change"),
        (writes_to_the_book, "read.?only"),
        (forgets_the_side, "market"),
    ],
)
def test_code_that_does_not_compile_names_the_line_and_offers_plain_python(function, cause):
    def declare(compiles):
        return leadline.strategy(params={"skew": 1.0}, state={"mean": 0}, compile=compiles)(function)

    place = f"^test_mistakes.py, line {function.__code__.co_firstlineno + 1}, at `.*`: "
    with pytest.raises(LeadlineError, match=f"{place}.*{cause}.*compile=False") as caught:
        backtest(MARKET, strategy=declare(True))
    assert len(str(caught.value)) < 600
    with pytest.raises(LeadlineError, match=place + (f".*{cause}" if function is not opens_a_file else "")):
        backtest(MARKET, strategy=declare(False))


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
        (lambda: declared().with_params(fault=0.5), "strategy.fault = 0.5"),
        (lambda: backtest(MARKET, strategy=declared(), settings={"strategy.skew": 1}), "Unknown setting"),
        (lambda: backtest(MARKET, strategy=leadline.strategy(features="x")(careless)), "lacks here: x"),
    ):
        with pytest.raises(LeadlineError, match=re.escape(message)):
            call()


ENDLESS = """
import leadline
from leadline.data.synthetic import synthetic_market

@leadline.strategy(state={"turns": 0.0})
def endless(ctx, params, state):
    print("turning")
    while state.turns >= 0:
        state.turns += 1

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
