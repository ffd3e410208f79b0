"""The two tutorials run on real files, and the manual shows every example."""

import runpy
from pathlib import Path

import pytest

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
    assert scores["ic"]["20"] == pytest.approx(scores["baselines"]["lightgbm"]["ic"]["20"], abs=0.02)
    assert (scores["events"], len(result["folds"])) == (result["events"], 5) and result["round_trips"] > 30


def test_manual_includes_every_example():
    page = (ROOT / "docs/examples.md").read_text()
    assert all(f'--8<-- "examples/{path.name}"' in page for path in (ROOT / "examples").glob("*.py"))
