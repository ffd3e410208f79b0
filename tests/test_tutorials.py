"""The tutorials run on real files, and the manual shows every example."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from simulating import backtest, paper_rows

from leadline.data.synthetic import synthetic_market

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
ROOT = Path(__file__).parents[1]


def tutorial(name):
    path = ROOT / "examples" / name
    assert len(path.read_text().splitlines()) < 40
    return runpy.run_path(str(path))["main"]


def test_second_market_and_own_feature_go_from_files_to_a_verdict(real, tmp_path):
    alone, both, result = tutorial("binance_basis.py")(real("binance/spot"), real("binance/cm"), tmp_path)
    assert {"basis_gap", "perp.basis", "perp.imbalance_1"} <= set(both["importance"]) - set(alone["importance"])
    assert (both["ic_interval"]["1s"][0] > 0, both["leaks"], result["verdict"]) == (True, [], "no edge")


def test_own_lightgbm_is_scored_and_walked_forward(real, tmp_path):
    scores, result = tutorial("own_lightgbm.py")(real("ashare/SYM2.parquet"), tmp_path)
    best_baseline = max(baseline["ic"]["20"] for baseline in scores["baselines"].values())
    assert scores["ic"]["20"] == pytest.approx(best_baseline, abs=0.02)
    assert (scores["events"], len(result["folds"])) == (result["events"], 5) and result["round_trips"] > 30


def test_own_maker_goes_from_the_function_to_a_sweep_a_verdict_and_a_paper_account(real, tmp_path):
    swept, walked, fills = tutorial("own_maker.py")(real("databento-csv/SOUN_2025-05-02.mbp-10.csv.gz"), tmp_path)
    assert (swept.metrics["sweep"]["tried"], walked["trials"], walked["verdict"]) == (54, 54, "no edge")
    traded = [row for row in paper_rows(swept.fills) if row["reason"] == "strategy"]
    assert len(fills) > 30 and [fill._asdict() for fill in fills] == traded


@pytest.mark.parametrize(
    "name", ["avellaneda_stoikov:maker", "grid:grid", "imbalance_maker:maker", "taker_with_stop:taker"]
)
def test_classic_strategy_trades_within_its_limit(name):
    file, function = name.split(":")
    strategy, market = runpy.run_path(str(ROOT / "examples" / f"{file}.py"))[function], synthetic_market(20_000)
    forecasts = {"expected_move_1": np.random.default_rng(0).normal(0, 0.3, len(market))}
    fills = backtest(market, strategy=strategy, forecasts=forecasts).fills
    positions = np.cumsum(np.where(np.array(fills["side"]) == "buy", 1, -1) * fills["qty"].to_numpy())
    assert len(fills) > 3 and np.abs(positions).max() <= strategy.defaults.get("max_lots", 1)


def test_manual_includes_every_example():
    page = (ROOT / "docs/examples.md").read_text()
    assert all(f'--8<-- "examples/{path.name}"' in page for path in (ROOT / "examples").glob("*.py"))
