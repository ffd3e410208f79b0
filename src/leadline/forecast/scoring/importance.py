"""How much a model's forecasts rest on each feature, measured in the same way for every kind of model."""

import numpy as np
import torch

from leadline.features.extra import columns_by_feature
from leadline.forecast.baselines import signed_probability_of
from leadline.forecast.dataset import Dataset
from leadline.forecast.predictor import ForecastModel
from leadline.runtime.device import matmul_precision

_WINDOWS, _WINDOW_EVENTS = 8, 64
_LEVELS = "the ten levels"


@torch.no_grad()
def feature_importance(model: ForecastModel, data: Dataset) -> dict[str, float]:
    """Returns each feature's share of how far the forecasts move when it alone comes from another time.

    The windows are spread over the validation part. A changed one keeps its features' own order in time.
    """
    part = data.split.validation
    length = min(_WINDOW_EVENTS, part.stop - part.start)
    starts = np.linspace(part.start, part.stop - length, _WINDOWS).astype(np.int64)
    inputs = model.factors.new_tensor(data.features[starts[:, None] + np.arange(length)])
    resets = (torch.arange(length, device=model.device) == 0).expand(_WINDOWS, -1)
    donors = inputs.roll(_WINDOWS // 2 - 1, 0)

    def forecasts(features: torch.Tensor) -> torch.Tensor:
        logits, _ = model.forward(features, resets, model.predictor.initial_state(_WINDOWS))
        return signed_probability_of(logits.sigmoid())

    width = model.baselines.weight.shape[-1]
    groups = {name: columns for name, columns in columns_by_feature(data.feature_set).items() if columns[0] < width}
    if width < len(data.feature_set):
        groups[_LEVELS] = list(range(width, len(data.feature_set)))
    changes = {}
    with matmul_precision(tf32=False):
        usual = forecasts(inputs)
        for name, columns in groups.items():
            changed = inputs.clone()
            changed[..., columns] = donors[..., columns]
            changes[name] = float((forecasts(changed) - usual).square().mean().sqrt())
    total = sum(changes.values()) or 1
    return {name: round(changes[name] / total, 4) for name in sorted(changes, key=lambda name: -changes[name])}
