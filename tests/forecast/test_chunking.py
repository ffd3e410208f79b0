"""Sequences that start within a segment, with a predictor whose exact outputs are known."""

import numpy as np
import pytest
import torch

from leadline.forecast import chunking
from leadline.forecast.predictor import Predictor

EVENTS = 3000


class DecayingSum(Predictor):
    def __init__(self, decay):
        self.decay, self.events_run = decay, 0

    def initial_state(self, batch_size):
        return (torch.zeros(batch_size, dtype=torch.float64),)

    def predict(self, features, resets, state, *, bulk=False):
        (total,), outputs = state, []
        for step in range(resets.shape[1]):
            outputs.append(total := self.decay * total * ~resets[:, step] + features[:, step, 0])
        self.events_run += resets.numel()
        return torch.stack(outputs, 1), (total,)


@pytest.fixture(autouse=True)
def short_sequences(monkeypatch):
    monkeypatch.setattr(chunking, "_CHUNK_EVENTS", {"cpu": 160})
    monkeypatch.setattr(chunking, "_MAX_BATCH_SIZE", {"cpu": 16})
    monkeypatch.setattr(chunking, "_MIN_CUT_EVENTS", 1)


def side_by_side(predictor, features, resets):
    out = np.full(EVENTS, np.nan)
    for sequences, _, outputs in chunking.predict_chunks(predictor, torch.device("cpu"), features, resets, 0):
        for events, row in zip(sequences, outputs, strict=True):
            out[events] = row[: len(events)]
    return out


def inputs(starts):
    return np.random.default_rng(0).normal(size=(EVENTS, 1)).astype(np.float32), np.isin(np.arange(EVENTS), starts)


@pytest.mark.parametrize("starts", [[0], [0, 5, 384, 400, 2900]])
@pytest.mark.parametrize(("decay", "most_passes"), [(0.5, 1.3), (0.9, 1.6), (0.99, 3.2), (1, 3.2)])
def test_outputs_are_those_of_one_run_however_slowly_the_model_forgets(starts, decay, most_passes):
    features, resets = inputs(starts)
    exact, _ = DecayingSum(decay).predict(torch.tensor(features[None]), torch.tensor(resets[None]), (torch.zeros(1),))
    np.testing.assert_allclose(side_by_side(predictor := DecayingSum(decay), features, resets), exact[0], atol=3e-4)
    assert EVENTS < predictor.events_run <= most_passes * EVENTS


def test_later_events_change_no_bit_of_an_earlier_output():
    features, resets = inputs([0])
    changed = np.concatenate([features[:1700], 1e6 * features[1700:]])
    first, second = (side_by_side(DecayingSum(0.9), own, resets) for own in (features, changed))
    assert np.array_equal(first[:1700], second[:1700]) and first[1700] != second[1700]
