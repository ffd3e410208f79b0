"""`train --init`, on synthetic data."""

import shutil
from dataclasses import replace

import pytest
import torch
from forecasting import assert_same_run, interrupt_at, read_telemetry
from sample_data import TINY, cut

import leadline
from leadline import LeadlineError, LeadlineWarning
from leadline.data.synthetic import synthetic_market, write_dbn


@pytest.fixture(scope="module")
def days():
    return synthetic_market(120_000, seed=4)


@pytest.fixture(scope="module")
def parent(days, tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("parent"), TINY | {"controllers.routing": True, "train.lanes": 64}
    leadline.train(cut(days, 0, 90_000), folder, horizons=[30, 100], steps=500, device="cpu", settings=settings)
    return folder


def test_refresh_starts_from_what_the_parent_learned_and_keeps_its_buckets(parent, tmp_path, device):
    longer = synthetic_market(200_000, seed=4)  # `days` leaves too few validation events to show the gain
    new, before = cut(longer, 90_000, 200_000), leadline.load(parent, device="cpu")
    like = TINY | {"train.lanes": 64}  # which also sets the order of the validation's sums
    afresh = leadline.train(new, horizons=[30, 100], steps=20, device=device, settings=like).metrics["training"]
    model = leadline.train(new, tmp_path, init=parent, steps=20, device=device)
    training, rows = model.metrics["training"], read_telemetry(tmp_path)
    assert training["validation_loss"] <= rows[0]["validation_loss"] < afresh["validation_loss"]
    assert training["logistic_validation_loss"] == afresh["logistic_validation_loss"]
    assert training["lifetime_updates"] == before.metrics["training"]["best_update"] + training["best_update"]
    assert (rows[0]["step"], rows[1]["routed"]) == (0, 1)
    assert model.metrics["routing"]["buckets"] == before.metrics["routing"]["buckets"]
    assert torch.equal(*(each.run.model.predictor.networks[0].scaler.centre.cpu() for each in (model, before)))


def test_parents_weights_are_kept_if_training_only_harms_them(days, parent, capsys):
    harm = {"train.learning_rate": 1.0}
    model = leadline.train(cut(days, 90_000, 120_000), init=parent, steps=20, device="cpu", settings=harm)
    networks = [
        each.run.model.predictor.networks[0].state_dict() for each in (model, leadline.load(parent, device="cpu"))
    ]
    torch.testing.assert_close(*networks, atol=0, rtol=0)
    assert "No update beat" in capsys.readouterr().err


def test_what_the_parent_learned_from_is_never_scored(days, parent, tmp_path):
    model = leadline.train(cut(days, 90_000, 120_000), tmp_path, init=parent, steps=5, device="cpu")
    assert leadline.load(tmp_path, device="cpu").evaluate(cut(days, 0, 90_000))["seen_events"] == 67_500
    assert model.evaluate(days)["events"] == 7500
    with pytest.raises(LeadlineError, match="scores would mean nothing"):
        leadline.train(cut(days, 0, 70_000), init=parent, steps=5, device="cpu")
    with pytest.raises(LeadlineError, match="scores would mean nothing"):
        leadline.train(cut(days, 0, 70_000), init=tmp_path, steps=5, device="cpu")


def test_validation_part_that_the_parent_trained_on_is_marked(days, parent, tmp_path, cli):
    split = {"split.test": 0.05, "split.validation": 0.3}
    with pytest.warns(LeadlineWarning, match="some of this validation part"):
        leadline.train(cut(days, 0, 72_000), tmp_path, init=parent, steps=5, device="cpu", settings=split)
    _, output, errors = cli("compare", parent, tmp_path, "-o", tmp_path / "both.html")
    assert output.count("(seen)") == 2 and "that score is too high" in errors


def test_weights_from_the_future_are_pointed_out(days, tmp_path):
    real = replace(days, instrument=replace(days.instrument, symbol="REAL"))
    first, later = cut(real, 0, 20_000), cut(real, 40_000, 60_000)
    leadline.train(first, tmp_path / "first", steps=2, device="cpu", settings=TINY)
    model = leadline.train(later, tmp_path / "later", init=tmp_path / "first", steps=2, device="cpu")
    with pytest.warns(LeadlineWarning, match="later than this test part"):
        leadline.train(first, init=tmp_path / "later", steps=2, device="cpu")
    with pytest.warns(LeadlineWarning, match="5,000 of the scored events lie before"):
        model.evaluate(first)


def test_refreshed_run_resumes_without_its_parent(days, parent, tmp_path, monkeypatch):
    new, start = cut(days, 90_000, 120_000), shutil.copytree(parent, tmp_path / "parent")
    leadline.train(new, tmp_path / "alone", init=start, steps=40, device="cpu")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 30)
        leadline.train(new, tmp_path / "stopped", init=start, steps=40, device="cpu")
    shutil.rmtree(start)
    leadline.train(new, tmp_path / "stopped", init=start, resume=True, device="cpu")
    assert_same_run(tmp_path / "stopped", tmp_path / "alone")


def test_what_cannot_be_refreshed_is_refused(days, parent, tmp_path, cli):
    write_dbn(cut(days, 90_000, 120_000), data := tmp_path / "data")
    assert cli("train", data, "-o", tmp_path / "logistic", "--model", "logistic")[0] == 0
    for flags, message in [
        ([parent, "--model", "gru"], "keeps the model and the horizons"),
        ([parent, "--horizons", "30"], "keeps the model and the horizons"),
        ([parent, "-o", parent, "--force"], "a folder of its own"),
        ([tmp_path / "logistic"], "no network of its own"),
        ([tmp_path], "no run here"),
    ]:
        status, _, errors = cli("train", data, "-o", tmp_path / "new", "--init", *flags)
        assert status == 2 and message in errors
    assert not (tmp_path / "new").exists()


def test_resume_with_no_checkpoint_takes_another_model_or_parent_whole(days, parent, tmp_path, monkeypatch):
    new = cut(days, 90_000, 120_000)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 1)
        leadline.train(new, tmp_path / "a", steps=3, device="cpu")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert leadline.train(new, tmp_path / "a", resume=True, model="tlob", device="cpu").run.config.model.width == 8
    assert leadline.train(new, tmp_path / "b", resume=True, init=parent, steps=2, device="cpu").metrics["routing"]
