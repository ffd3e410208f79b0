"""Several instruments trade with an account each, and the portfolio is their sum."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from planted import planted_bars
from simulating import as_inverse, backtest, bids_market

import leadline
from leadline.data.market import UNKNOWN_MULTIPLIER

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
RULE = {"strategy": "momentum", "taker_fee": 0.01, "settings": {"strategy.lookback": 2, "strategy.band": 0}}


def named(market, symbol):
    return replace(market, instrument=replace(market.instrument, symbol=symbol))


@pytest.fixture(scope="module")
def markets():
    return [named(planted_bars(1500, 4, 0), "A"), named(planted_bars(1200, 0, 1), "<B>")]


def test_each_part_equals_its_own_backtest_and_the_portfolio_their_sum(markets, tmp_path):
    result, alone = backtest(markets, out=tmp_path, **RULE), [backtest(market, **RULE) for market in markets]
    metrics = result.metrics
    assert metrics["instruments"] == {"A": alone[0].metrics, "<B>": alone[1].metrics}
    for name in "net_pnl", "fees", "fills", "round_trips", "equity":
        assert metrics[name] == pytest.approx(sum(part.metrics[name] for part in alone))
    assert result.equity["equity"][-1].as_py() == pytest.approx(metrics["equity"] + metrics["net_pnl"])
    assert metrics["samples"] == 1500 and result.fills["symbol"].to_pylist().count("A") == len(alone[0].fills)
    page = (tmp_path / "report.html").read_text()
    assert "<h2>&lt;B&gt;</h2>" in page and backtest(markets, out=tmp_path, force=True, **RULE).metrics == metrics


def test_notice_is_told_once_for_all_the_instruments_that_have_it(markets):
    told = [text for text in backtest(markets, **RULE).metrics["notices"] if "multiplier" in text]
    assert len(told) == 1 and told[0].startswith("The instrument has no known multiplier")


def test_drawdown_is_over_every_event_and_opposite_moves_offset():
    held = {"strategy": "random", "settings": {"strategy.seed": 1, "backtest.sample": "1h"}}
    up, down = named(bids_market([100, 100, 130, 100, 100]), "UP"), named(bids_market([100, 100, 80, 100, 100]), "DOWN")
    metrics = backtest([up, down], **held).metrics
    assert [part["max_drawdown"] for part in metrics["instruments"].values()] == [30.5, 20.5]
    assert (metrics["samples"], metrics["max_drawdown"]) == (1, 11)


def test_validation_judges_the_sum_and_counts_the_instruments_against_each_part(markets, tmp_path):
    metrics = leadline.validate(markets, tmp_path, folds=2, **RULE)
    alone = [leadline.validate(market, folds=2, **RULE) for market in markets]
    assert [part["folds"] for part in metrics["instruments"].values()] == [part["folds"] for part in alone]
    assert metrics["net_pnl"] == pytest.approx(sum(part["net_pnl"] for part in alone))
    assert (metrics["trials"], metrics["instruments"]["A"]["trials"], metrics["samples"]) == (1, 2, 1500)
    assert leadline.validate(markets, tmp_path, folds=2, resume=True, **RULE) == metrics
    with pytest.raises(leadline.LeadlineError, match="other instruments"):
        leadline.validate(markets[0], tmp_path, folds=2, resume=True, **RULE)
    assert leadline.validate(markets, tmp_path, folds=2, force=True, sweep={"band": [0, 1, 2]}, **RULE)["trials"] == 5


def test_markets_that_cannot_be_added_up_are_refused(markets):
    first, second = markets
    future = replace(second.instrument, origins={"multiplier": UNKNOWN_MULTIPLIER})
    for given, named_arguments, message in (
        ([], RULE, "empty"),
        ([first, first], RULE, "2 of the markets are A"),
        ([first, bids_market([1, 2])], RULE, "books or bars"),
        ([first, as_inverse(second)], RULE | {"multiplier": 1}, "own coin"),
        ([first, replace(second, instrument=future)], {"strategy": "momentum"}, "cannot be added to the others'"),
        (markets, {"positions": np.zeros(1500)}, "one instrument"),
    ):
        with pytest.raises(leadline.LeadlineError, match=message):
            backtest(given, **named_arguments)


def test_commands_take_symbols_and_draw_their_reports_again(markets, cli, tmp_path):
    tables = [
        leadline.Market.of(market).to_pandas().drop(columns=["segment", "mid"]).assign(symbol=name)
        for market, name in zip(markets, "XY", strict=True)
    ]
    pd.concat(tables).to_csv(file := tmp_path / "bars.csv", index=False)
    for command, symbols in ("backtest", "all"), ("validate", "X, Y"):
        out = tmp_path / command
        status, text, _ = cli(
            command, file, "-o", out, "--symbols", symbols, "--strategy", "momentum", "--taker-fee", "0"
        )
        assert status == 0 and list(json.loads((out / "metrics.json").read_text())["instruments"]) == ["X", "Y"]
        assert "verdict" in text and cli("report", out, "-o", again := tmp_path / f"{command}.html")[0] == 0
        assert again.read_text() == (out / "report.html").read_text()
