"""Runs that were stored in each format still open, and give what they gave."""

import json
import shutil
from pathlib import Path

import pytest
from researching import read_metrics
from stored import BARS, BOOK, outputs

import leadline
from leadline.runs import versions
from leadline.runs.tensors import load_tensors
from leadline.trading.simulator.structs import ACCOUNT

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")


@pytest.fixture(params=sorted((Path(__file__).parent / "fixtures").glob("format-*")), ids=lambda path: path.name)
def folder(request, tmp_path):
    return Path(shutil.copytree(request.param, tmp_path / "stored"))


def test_models_and_a_paper_account_give_their_recorded_outputs(folder):
    found = outputs(folder)
    for name, recorded in json.loads((folder / "outputs.json").read_text()).items():
        assert found[name] == pytest.approx(recorded, abs=1e-5), name


def test_report_of_each_kind_is_drawn_again(cli, folder):
    for name in "forecaster", "blend", "agent", "backtest", "study", "validation":
        status, out, _ = cli("report", folder / name)
        assert (status, out.splitlines()[0]) == (0, read_metrics(folder / name)["summary"])


def test_stored_settings_give_the_stored_results(cli, folder):
    again = {
        "backtest": [
            "backtest",
            folder / BOOK,
            "--run",
            folder / "forecaster",
            "--config",
            folder / "backtest/config.toml",
        ],
        "agent": ["backtest", folder / BARS, "--run", folder / "agent"],
        "validation": ["validate", folder / BARS, "--folds", 2, "--config", folder / "study/best.toml"],
    }
    for name, command in again.items():
        assert cli(*command, "-o", folder / f"{name}-again")[0] == 0
        assert read_metrics(folder / f"{name}-again")["net_pnl"] == read_metrics(folder / name)["net_pnl"]


def test_checkpoint_resumes_and_a_study_grows(cli, folder):
    status, _, notes = cli("train", folder / BOOK, "-o", folder / "unfinished", "--resume", "--device", "cpu")
    assert (status, "Resuming from update 20" in notes) == (0, True)
    losses = (read_metrics(folder / name)["training"]["validation_loss"] for name in ("unfinished", "forecaster"))
    assert next(losses) == pytest.approx(next(losses), abs=1e-4)

    before = read_metrics(folder / "study")["history"]
    assert leadline.tune(leadline.read(folder / BARS), folder / "study", resume=True, trials=5)["history"][:4] == before


def test_adaptive_agent_on_a_forecaster_resumes_and_repeats_its_result(cli, folder):
    if not (run := folder / "adaptive").exists():
        pytest.skip("this format's fixtures have no such agent")
    before = read_metrics(run)
    (run / "metrics.json").unlink()
    status, _, notes = cli("agent", "train", folder / BOOK, "-o", run, "--resume", "--device", "cpu")
    assert (status, "Resuming" in notes) == (0, True)
    assert [read_metrics(run)[key] for key in ("net_pnl", "orders")] == [before["net_pnl"], before["orders"]]


def test_agents_checkpoint_resumes_with_its_accounts(cli, folder):
    words = load_tensors(folder / "agent/checkpoint.safetensors", versions.CHECKPOINT).tensors["env.accounts"]
    accounts = words.numpy().view(ACCOUNT)[:, 0]
    assert accounts["exchange"]["fills"].any() and not accounts["exchange"]["funding"].any()
    assert (accounts["local"]["cash"] == accounts["exchange"]["cash"]).all()
    assert (accounts["counts"]["orders"] >= accounts["exchange"]["fills"]).all()
    before = read_metrics(folder / "agent")
    (folder / "agent/metrics.json").unlink()
    status, _, notes = cli("agent", "train", folder / BARS, "-o", folder / "agent", "--resume", "--device", "cpu")
    assert (status, "Resuming" in notes, read_metrics(folder / "agent")["net_pnl"]) == (0, True, before["net_pnl"])
