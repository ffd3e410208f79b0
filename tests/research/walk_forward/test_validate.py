import json
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from researching import AGENT, FEES, MOMENTUM, NETWORK, count_jobs, flags, read_metrics

import leadline
from leadline.agents.trainer import AgentTrainer
from leadline.data.market import iso
from leadline.data.synthetic import synthetic_market
from leadline.forecast.training import trainer

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")


def test_command_writes_folds_equity_fills_and_a_verdict_that_agree(cli, bars, bars_file, tmp_path):
    settings = FEES | {"model.name": "logistic", "train.horizons": 3}
    status, out, _ = cli("validate", bars_file, "-o", tmp_path, "--folds", 3, "--json", *flags(settings))
    metrics = json.loads(out)
    assert (status, metrics) == (0, read_metrics(tmp_path))
    assert (metrics["verdict"], len(metrics["folds"]), metrics["trials"]) == ("edge", 3, 1)
    assert metrics["samples"] == metrics["events"] == pytest.approx(len(bars) / 2, rel=0.1)
    assert metrics["net_pnl"] == pytest.approx(sum(fold["net_pnl"] for fold in metrics["folds"]))
    assert metrics["baselines"].keys() == {"flat", "buy_and_hold", "random"}

    equity, fills = (pq.read_table(tmp_path / f"{name}.parquet").to_pandas() for name in ("equity", "fills"))
    assert equity["equity"].iloc[-1] - 1e9 == pytest.approx(metrics["net_pnl"])
    cash = np.where(fills["side"] == "buy", -1, 1) * fills["price"] * fills["qty"] - fills["fee"]
    assert cash.groupby(fills["fold"]).sum().tolist() == pytest.approx([fold["net_pnl"] for fold in metrics["folds"]])
    for fold in metrics["folds"]:
        assert fold["learning"]["end"] < fold["embargo"]["start"] < fold["test"]["start"]
        assert iso(fills["ts"][fills["fold"] == fold["fold"]].min()) >= fold["test"]["start"]

    page = (tmp_path / "report.html").read_text()
    assert all(
        text in page for text in (metrics["summary"], "By regime", "deflated Sharpe", "probability of overfitting")
    )
    assert cli("report", tmp_path, "-o", tmp_path / "again.html")[0] == 0
    assert (tmp_path / "again.html").read_text() == page
    assert not (tmp_path / "jobs").exists()


@pytest.mark.parametrize("settings", [NETWORK, AGENT], ids=["forecaster", "agent"])
@pytest.mark.parametrize("warm", [False, True])
def test_fold_is_the_same_whatever_comes_after_it(bars, settings, warm, device):
    values = bars.values.copy()
    values[4500:, :4] = 2 * values[4499, 3] - values[4500:, [0, 2, 1, 3]]
    options = {"folds": 2, "seeds": 1, "device": device, "settings": settings | {"walk.warm": warm}}
    first, second = (leadline.validate(market, **options)["folds"] for market in (bars, replace(bars, values=values)))
    assert first[0] == second[0]
    assert first[1] != second[1]


def test_headline_is_the_mean_of_seeds_that_differ(bars):
    metrics = leadline.validate(
        bars, strategy="random", seed=7, settings=FEES | {"walk.tried": 9, "risk.trailing_stop": 0}
    )
    nets = [seed["net_pnl"] for seed in metrics["seeds"]]
    assert [seed["seed"] for seed in metrics["seeds"]] == [7, 8, 9]
    assert len(set(nets)) == 3
    assert metrics["net_pnl"] == pytest.approx(np.mean(nets))
    assert metrics["t_statistic"] == pytest.approx(np.mean([seed["t_statistic"] for seed in metrics["seeds"]]))
    assert (metrics["trials"], metrics["overfitting_among"], metrics["verdict"]) == (10, "seeds", "no edge")
    assert 0 <= metrics["overfitting"] <= 1


def test_settings_that_a_validation_never_reads_are_named(bars):
    with pytest.warns(leadline.LeadlineWarning, match=r"no effect on a validation .*: walk.embargo, tune.trials"):
        leadline.validate(bars, settings=MOMENTUM | {"walk.embargo": 5, "tune.trials": 3})


@pytest.mark.parametrize("algo", ["dqn", "ppo", "iql", "transformer"])
def test_warm_agent_starts_from_the_weights_and_scaling_of_the_fold_before(bars, algo, monkeypatch):
    starts, begin = [], AgentTrainer.__init__

    def recording(self, factory, learner, folder):
        scaling = {f"observer.{name}": tensor for name, tensor in factory.observer.state_dict().items()}
        starts.append({name: tensor.clone() for name, tensor in (learner.policy_tensors() | scaling).items()})
        begin(self, factory, learner, folder)

    monkeypatch.setattr(AgentTrainer, "__init__", recording)
    seen = count_jobs(monkeypatch)
    learning = {"agent.algo": algo, "walk.warm": True, "offline.decisions": 200, "offline.batch": 16, "ppo.rollout": 4}
    leadline.validate(bars, folds=2, seeds=1, device="cpu", settings=AGENT | learning)
    inherited = {name: torch.tensor(array) for name, array in seen[1][1].warm_start.tensors.items()}
    assert all(torch.equal(tensor, inherited[name]) for name, tensor in starts[1].items())
    assert not torch.equal(starts[0]["optimizer.weights"], starts[1]["optimizer.weights"])


@pytest.mark.parametrize("warm", [False, True])
def test_forecaster_inherits_only_in_a_warm_walk(bars, warm, monkeypatch):
    inherited, inherit = [], trainer.ForecastTrainer.warm_start
    monkeypatch.setattr(
        trainer.ForecastTrainer, "warm_start", lambda self, state: inherited.append(state) or inherit(self, state)
    )
    leadline.validate(bars, folds=3, seeds=1, device="cpu", settings=NETWORK | {"walk.warm": warm})
    assert [int(state["lifetime_updates"]) > 0 for state in inherited] == ([True, True] if warm else [])


def test_book_walks_forward_and_a_short_one_is_too_little_data():
    settings = {"model.name": "logistic", "train.horizons": 10, "strategy.name": "maker", "walk.window": "rolling"}
    metrics = leadline.validate(synthetic_market(12_000), folds=2, device="cpu", settings=settings)
    assert (metrics["verdict"], metrics["samples"] < 100, metrics["fills"] > 0) == ("too little data", True, True)
    assert all(fold["auc"]["10"] > 0.6 for fold in metrics["folds"])
    assert sum("No fee was given" in notice for notice in metrics["notices"]) == 1


def test_stopped_validation_resumes_without_repeating_a_job(bars, tmp_path, monkeypatch):
    options = {"folds": 3, "seeds": 2, "device": "cpu", "settings": AGENT | {"walk.warm": True}}
    whole = leadline.validate(bars, tmp_path / "whole", **options)
    count_jobs(monkeypatch, stop_after=3)
    with pytest.raises(KeyboardInterrupt):
        leadline.validate(bars, out := tmp_path / "stopped", **options)
    assert not (out / "metrics.json").exists()
    for changes, message in ({"seed": 1}, "agent.seed = 1"), ({"resume": False}, "continue it with --resume"):
        with pytest.raises(leadline.LeadlineError, match=message):
            leadline.validate(bars, out, **{"resume": True, **options, **changes})
    with pytest.raises(leadline.LeadlineError, match="other data"):
        leadline.validate(bars.window(0, 5000), out, resume=True)

    next((out / "jobs").iterdir()).write_bytes(b"damaged")
    seen = count_jobs(monkeypatch)
    assert leadline.validate(bars, out, resume=True, device="cpu") == whole
    assert len(seen) == 3 + 1
    assert (out / "fills.parquet").read_bytes() == (tmp_path / "whole" / "fills.parquet").read_bytes()


def test_force_keeps_a_finished_validation_until_a_job_is_done(bars, tmp_path):
    first = leadline.validate(bars, tmp_path, settings=MOMENTUM)
    with pytest.raises(leadline.LeadlineError, match=r"Fold 1: .*too few events"):
        leadline.validate(bars, tmp_path, model="logistic", force=True, settings=FEES | {"train.horizons": 5000})
    assert read_metrics(tmp_path) == first
    assert leadline.validate(bars, tmp_path, folds=2, force=True, settings=MOMENTUM) == read_metrics(tmp_path) != first


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--strategy momentum --steps 5", "learns nothing"),
        ("--strategy momentum --seeds 2", "Nothing is random"),
        ("--strategy momentum --warm", "has none"),
        ("--strategy momentum --model gru", "no setting of a scripted strategy"),
        ("--strategy momentum --device cuda", "runs on the CPU"),
        ("--strategy momentum --folds 0", "walk.folds"),
        ("--strategy momentum --max-events 9", "too few for 5 folds"),
        ("--strategy momentum --workers 0", "count of processes"),
        ("--strategy momentum --workers 2 --ray 127.0.0.1:1", "Give only one"),
        ("--strategy momentum --ray auto", "HOST:PORT"),
        ("--strategy moment", "strategy.name"),
        ("--algo dqn --horizons 5", "no setting of an agent"),
        ("--algo ppo --with iqn", "works on the DQN's loss"),
        ("--embargo soon", "a count of events, or a duration"),
        ("--embargo 30d", "no event is left to learn from"),
        ("--set train.init=other", "may have seen the test folds"),
        ("--set backtest.include_seen=true", "only unseen events"),
    ],
)
def test_mistake_exits_with_2_and_writes_nothing(cli, bars_file, tmp_path, arguments, message):
    status, _, error = cli("validate", bars_file, "-o", tmp_path, *arguments.split())
    assert (status, message in error) == (2, True), error
    assert {file.name for file in tmp_path.iterdir()} <= {".lock"}


def test_edge_needs_the_fee_of_the_fills_that_made_it(bars):
    settings = {name: value for name, value in FEES.items() if "taker" not in name} | {"costs.maker_fee": 1}
    metrics = leadline.validate(bars, model="logistic", folds=3, settings=settings | {"train.horizons": 3})
    assert metrics["verdict"] == "costs not given" and "--taker-fee" in metrics["summary"]
