"""Scoring a table of forecasts beside baselines that learn from the events before it."""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import logit

from leadline.data.joining import Floats
from leadline.data.market import UNDECLARED, ExtraFeature, Market, iso
from leadline.features.extra import FORECAST_PREFIX, fit_columns
from leadline.features.leaks import likely_leaks
from leadline.features.splits import split_by_time
from leadline.forecast.builtin_predictors import NetworkSum
from leadline.forecast.config import ForecastConfig
from leadline.forecast.dataset import prepare
from leadline.forecast.inference import predict_logits
from leadline.forecast.models import input_set
from leadline.forecast.predictor import ForecastModel
from leadline.forecast.scoring.scores import add_leaks, score
from leadline.forecast.tables import read_forecasts
from leadline.forecast.trees import BASELINE, fit_trees
from leadline.runs.schemas import Evaluation
from leadline.runs.settings import override
from leadline.runtime.device import default_precision
from leadline.runtime.messages import LeadlineError, note

_MIN_HISTORY = 0.2  # the share of the events that baselines need, to be worth beating


@default_precision()
def evaluate_table(market: Market, source: object, config: ForecastConfig, device: torch.device) -> Evaluation:
    table = read_forecasts(source, market)
    market, first = market.window(0, table.usable.stop), table.usable.start
    if config.split.test_from or "test" in config.split.model_fields_set:
        first = max(first, split_by_time(market.ts, config.split).test.start)
    elif first < _MIN_HISTORY * len(market):
        first = split_by_time(market.ts, config.split).test.start
        note(f"The baselines need events to learn from, so the forecasts are scored from {iso(market.ts[first])} on.")
    config = override(config, {"split.test_from": iso(market.ts[first]), "train.horizons": list(table.by_horizon)})
    extra = fit_columns(market, split_by_time(market.ts, config.split).train)
    try:
        data = prepare(market, config, input_set(market.kind, extra=extra))
    except LeadlineError as error:
        raise LeadlineError(f"The baselines cannot be fitted on the events before the forecasts. {error}") from None
    model = ForecastModel(NetworkSum([], market.kind, data.spans, extra), data.spans)
    model.baselines.fit(data)
    model.trees = fit_trees(data.without_test(), BASELINE, config.train.seed)

    given = [table.by_horizon[horizon] for horizon in data.horizons]
    own = np.stack([_as_logits(columns, slice(first, len(market))) for columns in given])
    logits = predict_logits(model.to(device), data.features, data.resets, first)
    scores = score(replace(logits, table=logits.outputs.new_tensor(own)), market, first, slice(0, 0), config)
    for key, columns in zip(map(str, data.horizons), given, strict=True):
        if "p_up" not in columns:
            scores["log_loss"][key], scores["calibration_error"][key], scores["calibration"][key] = None, None, []
        if "p_move" not in columns:
            scores["move_auc"][key] = scores["move_auc_interval"][key] = scores["move_log_loss"][key] = None
            scores["move_calibration_error"][key], scores["move_calibration"][key] = None, []
    tested = market.window(first, len(market))
    ranked = {
        f"{FORECAST_PREFIX}{horizon}": ExtraFeature(own[h, 0], UNDECLARED) for h, horizon in enumerate(data.horizons)
    }
    add_leaks(scores, likely_leaks(tested.with_extra(ranked), slice(0, len(tested)), data.horizons, list(ranked)))
    scores["summary"] = " ".join([scores["summary"], *table.notices])
    return {**scores, "seen_events": table.seen_events}


def _as_logits(columns: dict[str, Floats], rows: slice) -> Floats:
    """Returns what ranks a rise, what ranks a move, and what ranks its size. An empty cell holds no view."""
    given = {
        kind: np.nan_to_num(values[rows], nan=0 if kind == "expected_move" else 0.5) for kind, values in columns.items()
    }
    p_up, p_move = (
        given.get(kind, np.full(rows.stop - rows.start, 0.5)).astype(np.float64) for kind in ("p_up", "p_move")
    )
    signal = given.get("expected_move", p_up * 0)
    signal = signal if np.ptp(signal) else p_move * (2 * p_up - 1)
    up, move = logit(np.clip([p_up, p_move], 1e-7, 1 - 1e-7))
    return np.stack([up if "p_up" in given else signal, move, signal])
