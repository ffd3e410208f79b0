"""A predictor that is not built in gets the same splits, scores, streams and trading as those that are."""

import numpy as np
import pytest
import torch
from sample_data import cut
from sklearn.metrics import roc_auc_score
from streaming import assert_agree, predicted, streamed, updates

import leadline
from leadline.features.labels import DOWN, UP
from leadline.features.sets import BOOK
from leadline.forecast import builtin_predictors, job
from leadline.forecast.predictor import FitResult, Predictor

FEES = {"costs.maker_fee": 0.01, "costs.taker_fee": 0.01}
FLOW = BOOK.names.index("order_flow_mean_30")  # which predicts the synthetic market


class LeastSquares(Predictor):
    """Regresses each horizon's direction on the order flow. It gives every move even odds."""

    feature_set, is_residual = BOOK, False

    def __init__(self, horizons):
        self.slopes = torch.zeros(horizons, 2)

    def fit(self, data, baselines, folder):
        assert len(data.labels) == len(data.features) == data.split.test.start
        x, labels = data.features[data.split.train, FLOW], data.labels[data.split.train]
        self.slopes[:, 0] = torch.from_numpy(2 * x @ (1.0 * (labels == UP) - (labels == DOWN)) / (x @ x))
        return FitResult("least-squares", len(self.slopes))

    def predict(self, features, resets, state, *, bulk=False):
        return features[..., FLOW, None, None] * self.slopes, state

    def save(self):
        return {"slopes": self.slopes}


def test_other_predictor_is_trained_scored_stored_streamed_and_traded(market, run, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "new_predictor", lambda config, data, *_: LeastSquares(len(data.spans)))
    built_in = leadline.load(run, device="cpu").metrics
    monkeypatch.setattr(builtin_predictors, "NetworkSum", lambda configs, kind, spans, extra: LeastSquares(len(spans)))
    slope = float(leadline.train(market, tmp_path, device="cpu").run.model.predictor.slopes[0, 0])
    model = leadline.load(tmp_path, device="cpu")

    metrics = model.metrics
    assert (metrics["model"], metrics["parameters"], metrics.keys()) == ("least-squares", 2, built_in.keys())
    assert (metrics["parts"], metrics["baselines"]) == (built_in["parts"], built_in["baselines"])
    feature, change = BOOK.compute(market)[:, FLOW], market.mid[15_030:] - market.mid[15_000:-30]
    auc = roc_auc_score(change[change != 0] > 0, feature[15_000:-30][change != 0])
    assert metrics["auc"]["30"] == model.evaluate(market)["auc"]["30"] == pytest.approx(auc, abs=1e-4)

    assert slope > 0
    assert_agree(model.predict(market)["p_up_30"], 1 / (1 + np.exp(-slope * feature)))
    short = cut(market, 0, 200)
    assert_agree(streamed(model.stream(), short), predicted(model, short))
    ts, *book = next(updates(short))[:5]
    assert_agree(model.stream_batch(1).step(ts, *(side[None] for side in book))[0], model.stream().step(ts, *book))

    settings = FEES | {"strategy.horizon": "30", "strategy.threshold": -3.0}
    traded = leadline.backtest(market, model, strategy="taker", device="cpu", settings=settings).metrics
    assert traded["events"] == 5000 and traded["fills"] > 0
    walked = leadline.validate(market, strategy="maker", folds=2, seeds=1, device="cpu", settings=FEES)
    assert all(fold["auc"]["30"] != fold["logistic_auc"]["30"] for fold in walked["folds"])
