"""Every built-in model through the whole job, and runs blended or compared. On synthetic data."""

import copy
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from forecasting import fixed_factors, make_step
from sample_data import TINY, bars_text, cut, random_bars, with_other_future, write
from scipy.special import expit, logit
from streaming import assert_agree, predicted, streamed

import leadline
from leadline import LeadlineError
from leadline.data.synthetic import synthetic_market, write_dbn
from leadline.features.sets import book_and_levels
from leadline.forecast.blend import simplex_weights
from leadline.forecast.models import TRUNKS
from leadline.training.capture import capture

SMALL = TINY | {"model.width": 4, "model.context": 8}


@pytest.fixture(scope="module")
def runs(market, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    with fixed_factors(0.5):
        for name in "ssm-cfc", "gru", "deeplob", "logistic":
            leadline.train(market, folder / name, model=name, steps=60, device="cpu", settings=SMALL)
    return folder


@pytest.mark.parametrize("name", [*TRUNKS, "logistic"])
def test_model_trains_on_the_same_split_and_baselines_loads_again_and_is_causal(market, run, tmp_path, device, name):
    with fixed_factors(0.5):
        trained = leadline.train(market, tmp_path, model=name, steps=20, device=device, settings=SMALL)
    default, model, short = (
        json.loads((run / "metrics.json").read_text()),
        leadline.load(tmp_path),
        cut(market, 0, 3000),
    )
    assert trained.metrics.keys() == default.keys() and trained.metrics["parts"] == default["parts"]
    assert trained.metrics["baselines"]["logistic"]["auc"] == pytest.approx(
        default["baselines"]["logistic"]["auc"], abs=1e-5
    )
    assert trained.metrics["model"] == name
    assert_agree(predicted(model, short), predicted(copy.deepcopy(trained), short))

    model.run.model.factors.fill_(1)
    before = predicted(model, short)
    for first in 1, 777, 2048:
        after = predicted(model, with_other_future(short, synthetic_market(3000, seed=9), first))
        assert np.array_equal(before[:first], after[:first]) and not np.array_equal(before[first:], after[first:])


@pytest.mark.parametrize("name", TRUNKS)
def test_network_learns_a_signal_in_the_previous_event(three_horizons, device, name):
    features = np.random.default_rng(0).normal(size=(len(three_horizons.features), 86)).astype(np.float32)
    features[:, 47] = features[:, 0]  # both among the features and among the levels
    labels = np.sign(np.roll(features[:, :1], 1, axis=0)).repeat(3, axis=1).astype(np.int8)
    data = replace(three_horizons, feature_set=book_and_levels(), features=features, labels=labels)
    step, model = make_step(
        data,
        device,
        settings={
            "model.name": name,
            "model.cell": 32,
            "model.head": 8,
            "model.size_head": False,
            "model.auxiliary": False,
        },
        steps=300,
    )
    model.baselines.bias[:, 1] = 10  # every label is a move
    run = capture(step, step.state().values())
    for _ in range(300):
        run()
    assert step.telemetry["train_loss"] < 0.15  # knowing nothing of the rise scores 0.347


def test_logistic_model_is_the_logistic_baseline(runs):
    metrics = leadline.load(runs / "logistic", device="cpu").metrics
    assert metrics["auc"] == metrics["baselines"]["logistic"]["auc"] and metrics["training"] is None


def test_unknown_model_and_levels_of_bars_are_refused(market, tmp_path):
    with pytest.raises(LeadlineError, match="deeplob, tlob, logistic"):
        leadline.train(market, model="lstm")
    with pytest.raises(LeadlineError, match="no controllers"):
        leadline.train(market, model="logistic", settings={"controllers.balance": True})
    bars = leadline.read(write(tmp_path / "bars.csv", bars_text(random_bars(8000))))
    with pytest.raises(LeadlineError, match="bars have none"):
        leadline.train(bars, model="deeplob", device="cpu")
    assert leadline.train(bars, model="tft", steps=3, device="cpu", settings=SMALL).metrics["kind"] == "bars"


def test_weights_find_the_mix_that_made_the_outcomes():
    rng = np.random.default_rng(0)
    residuals = rng.normal(size=(100_000, 3)).astype(np.float32)
    happened = rng.random(len(residuals)) < expit(0.3 + residuals @ [0.7, 0.3, -0.5])
    assert simplex_weights(np.full(len(residuals), 0.3), residuals, happened) == pytest.approx([0.7, 0.3, 0], abs=0.02)


def test_blend_is_the_weighted_mean_of_its_runs_logits_and_outlives_them(runs, market, tmp_path, device):
    shutil.copytree(runs, tmp_path / "runs")
    members, short = sorted((tmp_path / "runs").iterdir()), cut(market, 0, 500)
    metrics = leadline.blend(market, members, tmp_path / "blend", device=device).metrics
    weights = np.array(
        [[*member["weights"]["up"].values(), *member["weights"]["move"].values()] for member in metrics["members"]]
    )
    assert weights.min() >= 0 and weights.sum(axis=0) == pytest.approx([1] * 4, abs=0.002)
    alone = [leadline.load(member, device="cpu") for member in members]
    for key, loss in metrics["validation"]["log_loss"].items():
        assert loss <= min(member.metrics["validation"]["log_loss"][key] for member in alone) + 1e-6

    shutil.rmtree(tmp_path / "runs")
    blend = leadline.load(tmp_path / "blend", device=device)
    mean = (np.array([logit(predicted(member, short)[:, :4]) for member in alone]) * weights[:, None]).sum(axis=0)
    np.testing.assert_allclose(predicted(blend, short)[:, :4], expit(mean), atol=1e-3)
    assert_agree(streamed(blend.stream(), short), predicted(blend, short))
    assert blend.evaluate(market)["auc"] == pytest.approx(metrics["auc"], abs=1e-4)


def test_test_part_has_no_say_in_a_blend(market, tmp_path):
    changed, weights = with_other_future(market, synthetic_market(len(market), seed=9), 15_000), []
    for name, data in ("a", market), ("b", changed):
        with fixed_factors(1.0):
            for seed in 0, 1:
                leadline.train(data, tmp_path / f"{name}{seed}", steps=20, seed=seed, device="cpu", settings=TINY)
        blend = leadline.blend(data, [tmp_path / f"{name}{seed}" for seed in (0, 1)], device="cpu")
        weights.append(blend.run.model.predictor.shares.tolist())
    assert weights[0] == weights[1]


def test_degraded_horizon_gets_no_weight(runs, market, tmp_path):
    for name, degraded in ("gru", ["30", "100"]), ("ssm-cfc", ["100"]):
        path = shutil.copytree(runs / name, tmp_path / name) / "metrics.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"degraded": degraded}))
    metrics = leadline.blend(market, [tmp_path / "gru", tmp_path / "ssm-cfc"], device="cpu").metrics
    assert [member["weights"]["up"] for member in metrics["members"]] == [{"30": 0, "100": 0}, {"30": 1, "100": 0}]
    assert metrics["parameters"] == leadline.load(tmp_path / "ssm-cfc").metrics["parameters"]
    assert metrics["degraded"] == ["100"] and metrics["auc"]["100"] == metrics["baselines"]["logistic"]["auc"]["100"]


def test_runs_that_do_not_belong_together_are_not_blended(runs, market, tmp_path):
    leadline.train(market, tmp_path / "split", model="logistic", settings={"split.test": 0.3})
    leadline.train(market, tmp_path / "horizons", model="logistic", horizons=[30])
    leadline.train(cut(market, 0, 19_000), tmp_path / "data", model="logistic")
    for other in "split", "horizons", "data":
        with pytest.raises(LeadlineError, match=f"differ in their {other}"):
            leadline.blend(market, [runs / "gru", tmp_path / other])
    pair = [runs / "gru", runs / "logistic"]
    for arguments, message in [
        ((market, pair[:1]), "two runs or more"),
        ((market, pair * 2), "named once"),
        ((market, pair[0]), "a list"),
        ((cut(market, 0, 19_000), pair), "not the events"),
        ((market, pair, pair[0]), "a folder of its own"),
        ((market, pair, tmp_path / "data"), "already holds a run"),
    ]:
        with pytest.raises(LeadlineError, match=message):
            leadline.blend(*arguments)


def test_commands_blend_and_compare(cli, market, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dbn(market, tmp_path / "data")
    for name in "gru", "logistic":
        assert cli("train", "data", "-o", name, "--model", name, "--steps", 5, "--max-events", 15_000)[0] == 0
    assert "give the files" in cli("blend", "gru", "logistic", "-o", "both")[2]
    assert "no such run or file" in cli("blend", "gru", "logistc", "data", "-o", "both")[2]
    status, output, _ = cli("blend", "gru", "logistic", "data", "-o", "both")
    assert status == 0 and "weight in p_up" in output
    assert cli("evaluate", "both", "data")[0] == cli("report", "both")[0] == 0

    status, output, errors = cli("compare", "gru", "logistic", "both")
    assert (status, errors) == (0, "") and "synthetic data" in output and output.count("imbalance") == 2
    assert "Validation loss" in (tmp_path / "compare.html").read_text()
    shown = json.loads(cli("compare", "gru", "both", "--json")[1])
    assert shown["runs"]["both"]["auc"] == json.loads((tmp_path / "both/metrics.json").read_text())["auc"]

    cli("train", "data", "-o", "other", "--model", "logistic", "--horizons", "1s,30")
    status, output, errors = cli("compare", "gru", "other")
    assert status == 0 and "differ in their data" in errors and output.count("imbalance") == 4
    assert cli("compare", "gru", "nothing")[0] == cli("compare", "gru", "-o", "data")[0] == 2


def test_run_trained_from_python_remembers_how_its_market_was_read(cli, market, tmp_path):
    write_dbn(market, data := tmp_path / "data")
    read = leadline.read(data, max_events=15_000, settings={"data.max_gap": "150ms"})
    models = [leadline.train(read, tmp_path / name, model="logistic") for name in "ab"]
    scores = json.loads(cli("evaluate", tmp_path / "a", data, "--json", "--max-events", 15_000)[1])
    assert len(read.segment_starts) > 1 and scores["auc"] == models[0].metrics["auc"]
    assert cli("blend", tmp_path / "a", tmp_path / "b", data, "-o", tmp_path / "both")[0] == 0
