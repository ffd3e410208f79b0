from dataclasses import replace

import numpy as np
import pytest
import torch
from forecasting import make_step
from sample_data import TINY

from leadline.features.labels import Labeller
from leadline.features.sets import BOOK
from leadline.forecast.training.auxiliary import auxiliary_labels, auxiliary_lags


def test_labels_from_a_windows_features_equal_those_from_its_prices(market, device):
    window = replace(market.window(0, 256), segment_starts=np.array([0, 100]))
    changes = torch.tensor(BOOK.compute(window)[None, :, BOOK.names.index("mid_change")], device=device)
    labels = auxiliary_labels(changes, torch.tensor(window.resets()[None], device=device), (6, 12))
    np.testing.assert_array_equal(labels[0].cpu(), Labeller(window).labels(range(256), [6, 12]))


@pytest.mark.parametrize(
    ("span", "window", "lags"), [(5, 64, (1, 2)), (30, 64, (6, 12)), (300, 64, (8, 16)), (3, 1, (1, 2))]
)
def test_horizons_are_shorter_than_the_runs_and_fit_the_window(span, window, lags):
    assert auxiliary_lags(span, window) == lags


@pytest.mark.parametrize("window", [1, 32])
def test_they_learn_with_the_rest_and_change_no_forecast(three_horizons, window):
    step, model = make_step(three_horizons, "cpu", window=window, settings=TINY)
    for _ in range(3):
        step()
    assert not step.optimizer.skipped and bool(step.network.auxiliary.skip.weight.any()) == (window > 1)
    inputs = *step.sampler.next()[:2], model.predictor.initial_state(8)
    before = model(*inputs)[0]
    step.network.auxiliary.skip.weight.data += 1
    assert torch.equal(model(*inputs)[0], before)
