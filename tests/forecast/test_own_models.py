"""LightGBM, a user's estimators and a user's torch modules."""

import json
import time

import lightgbm
import numpy as np
import pytest
import torch
from forecasting import fixed_factors
from own_features import hinted, random_walk
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier, StackingRegressor
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from streaming import assert_agree, predicted, streamed, updates
from torch import nn

import leadline
from leadline import LeadlineError
from leadline.data.synthetic import write_dbn
from leadline.forecast import kernels, trees
from leadline.runtime.plugins import REGISTERED

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")


@pytest.fixture(autouse=True)
def own_registry():
    yield
    REGISTERED["model"].clear()


@pytest.fixture(scope="module")
def market():
    return hinted()


def test_lightgbm_is_stored_as_its_own_text_and_runs_as_that_library_does(market, tmp_path, device):
    run = leadline.train(market, tmp_path, model="lightgbm", horizons=[10, 30], device="cpu")
    inputs, table = run.compute_features(market), leadline.load(tmp_path, device=device).predict(market)
    for name, text in json.loads((tmp_path / "lightgbm.json").read_text()).items():
        np.testing.assert_allclose(table[name], lightgbm.Booster(model_str=text).predict(inputs), atol=1e-6)
    trees, rows = run.run.model.trees, torch.from_numpy(inputs[:130])
    on_device = kernels.tree_logits(*(part.to(device) for part in (rows, trees.features, trees.values, trees.starts)))
    assert torch.equal(on_device.cpu(), trees(rows).flatten(1)) and run.run.model.streams_natively
    (tmp_path / "lightgbm.json").write_text("{}")
    with pytest.raises(LeadlineError, match=r"lightgbm\.json: missing or damaged"):
        leadline.load(tmp_path)


def test_model_that_lightgbm_beats_is_called_worse(tmp_path):
    market = random_walk(20_000)
    rises = np.nan_to_num(market.labels(5)["move_5"].to_numpy()) > 0
    market = market.with_features({"x": np.where(rises, 3, 1) * np.random.default_rng(0).choice([-1, 1], len(market))})
    leadline.train(market, tmp_path, model="logistic", horizons=[5], device="cpu")
    scores = leadline.load(tmp_path).evaluate(market)
    assert (scores["baselines"]["lightgbm"]["auc"]["5"] > 0.95, scores["comparison"]["5"]["result"]) == (True, "worse")


@pytest.mark.parametrize(
    "estimator",
    [
        Ridge(),
        RidgeClassifier(),
        RandomForestClassifier(10, min_samples_leaf=50),
        HistGradientBoostingRegressor(max_iter=10),
        lightgbm.LGBMRegressor(n_estimators=10, verbose=-1),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_estimator_is_scored_stored_and_streamed(estimator, market, tmp_path, device):
    trained = leadline.train(market, tmp_path, model=estimator, horizons=[30], device=device)
    run, start = leadline.load(tmp_path, device=device), market[:60]
    assert run.metrics["model"] == type(estimator).__name__ and not hasattr(estimator, "n_features_in_")
    assert run.evaluate(market)["auc"] == trained.metrics["auc"] and trained.metrics["auc"]["30"] > 0.65
    assert_agree(streamed(run.stream(), start), predicted(run, start))


def test_estimator_sees_no_label_from_beyond_the_training_part(market):
    class Spy(Ridge):
        def fit(self, x, y):
            seen.append(y)
            return super().fit(x, y)

    seen = []
    run = leadline.train(market, model=Spy(), horizons=[30], device="cpu")
    moves = market[: run.metrics["parts"]["training"]["events"]].labels(30)["move_30"].drop_null()
    np.testing.assert_array_equal(seen[0], moves)


def test_estimator_with_code_of_its_own_is_refused_a_folder_before_it_trains(market, tmp_path):
    estimator = make_pipeline(FunctionTransformer(lambda x: x), Ridge())
    with pytest.raises(LeadlineError, match="Pipeline cannot be stored"):
        leadline.train(market, tmp_path / "run", model=estimator, horizons=[30])
    assert not (tmp_path / "run").exists()


def test_estimator_walks_forward_in_workers_as_here(market, tmp_path):
    options = {"folds": 2, "taker_fee": 0, "device": "cpu", "settings": {"train.horizons": [30]}}
    here = leadline.validate(market, model=Ridge(), **options)
    assert leadline.validate(market, tmp_path, model=Ridge(), workers=1, **options) == here
    with pytest.raises(LeadlineError, match="other parameters"):
        leadline.validate(market, tmp_path, model=Ridge(alpha=2), resume=True, **options)


class Decay(nn.Module):
    """Its first state is learned, and so is not zeros."""

    def __init__(self, inputs, fault=""):
        super().__init__()
        self.layer, self.first, self.fault = nn.Linear(inputs, 6), nn.Parameter(torch.ones(6)), fault
        self.dropout = nn.Dropout(0.2)

    def forward(self, x, state):
        x, hidden = self.dropout(self.layer(x)), []
        x = x + {"ahead": x.roll(-1, 1), "batch": x.mean(0)}.get(self.fault, 0)
        level = self.first.expand(len(x), -1) if state is None or self.fault == "forgets" else state["level"]
        for step in x.unbind(1):
            hidden.append(level := 0.8 * level + step)
        return torch.stack(hidden, 1), {"level": level}


@pytest.mark.parametrize("factory", [Decay, lambda inputs: nn.LSTM(inputs, 5, 2, batch_first=True)])
def test_module_starts_each_segment_afresh_in_predict_and_streams(factory, market, tmp_path, device):
    leadline.register_model("mine", factory)
    with fixed_factors(1.0):
        leadline.train(market, tmp_path, model="mine", horizons=[30], steps=20, device=device)
    run, table = leadline.load(tmp_path, device=device), market[:90].to_pandas()
    parts = leadline.read(table.assign(segment=table.index // 30)).with_features(
        market[:90].features(), columns=run.extra_features
    )
    assert_agree(streamed(run.stream(), parts, parts.segment_starts), predicted(run, parts))
    batch, features = run.stream_batch(2), np.column_stack([values for values, _ in parts.extra.values()])
    for event, update in enumerate(list(updates(parts))[:9]):
        p_up = batch.step(*([part] * 2 for part in update), active=[True, event >= 8], features=[features[event]] * 2)
    assert_agree(p_up.cpu()[:, 0], [predicted(run, parts)[8, 0], predicted(run, parts[8:9])[0, 0]])
    REGISTERED["model"].clear()
    with pytest.raises(LeadlineError, match=r"needs the model 'mine'.*--plugin test_own_models\.py"):
        leadline.load(tmp_path)


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (lambda inputs: Decay(inputs, "ahead"), "looks ahead"),
        (lambda inputs: nn.GRU(inputs, 4, batch_first=True, bidirectional=True), "looks ahead"),
        (lambda inputs: Decay(inputs, "forgets"), "in chunks differs"),
        (lambda inputs: Decay(inputs, "batch"), "others in the batch"),
        (lambda inputs: nn.GRU(inputs, 4), "axis for the batch"),
        (lambda inputs: nn.Linear(inputs, 4), r"take \(inputs, state\)"),
    ],
)
def test_faulty_module_is_refused_before_it_trains(factory, cause, market, tmp_path):
    leadline.register_model("mine", factory)
    with pytest.raises(LeadlineError, match=cause):
        leadline.train(market, tmp_path / "run", model="mine", horizons=[30], device="cpu")
    assert not (tmp_path / "run").exists()


PLUGIN = """
import torch, leadline
class Tiny(torch.nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.layer = torch.nn.Linear(inputs, 4)
    def forward(self, x, state):
        return self.layer(x), None
leadline.register_model("tiny", Tiny)
"""


def test_plugin_gives_commands_and_their_workers_a_model(tmp_path, cli):
    write_dbn(random_walk(), data := tmp_path / "a.dbn.zst")
    (plugin := tmp_path / "mine.py").write_text(PLUGIN)
    model = "--model", "tiny", "--horizons", "30", "--steps", "2", "--plugin", plugin
    assert cli("train", data, "-o", tmp_path / "run", *model)[0] == 0
    assert (
        cli("validate", data, "-o", tmp_path / "walk", "--folds", "1", "--seeds", "1", "--workers", "1", *model)[0] == 0
    )
    REGISTERED["model"].clear()
    assert "--plugin mine.py" in cli("evaluate", tmp_path / "run", data)[2]


def test_estimator_is_never_fitted_beside_the_lightgbm_baseline(monkeypatch):
    """LightGBM crashes if two threads give it different thread counts."""
    order, fit_trees = [], trees.fit_trees

    def fit_baseline(*arguments):
        time.sleep(0.5)
        fitted = fit_trees(*arguments)
        order.append("baseline")
        return fitted

    class Recorded(Ridge):
        def fit(self, x, y):
            order.append("estimator")
            return super().fit(x, y)

    monkeypatch.setattr(trees, "fit_trees", fit_baseline)
    leadline.train(hinted(), model=Recorded(), horizons=[30], device="cpu")
    assert order == ["baseline", "estimator"]


@pytest.mark.parametrize(
    "estimator",
    [
        StackingRegressor([("ridge", Ridge())], cv=2),
        GridSearchCV(Ridge(), {"alpha": [1, 10]}, scoring="neg_mean_squared_error", cv=2),
    ],
)
def test_stacks_and_searches_are_stored(estimator, tmp_path):
    market = random_walk(3000)
    run = leadline.train(market, tmp_path, model=estimator, horizons=[10], device="cpu")
    assert leadline.load(tmp_path, device="cpu").predict(market).equals(run.predict(market))


def test_estimator_that_cannot_be_fitted_is_told_what_it_gets():
    with pytest.raises(LeadlineError, match=r"LGBMRegressor could not be fitted: .*fit\(X, y\)"):
        leadline.train(random_walk(3000), model=lightgbm.LGBMRegressor(early_stopping_round=5), horizons=[10])
