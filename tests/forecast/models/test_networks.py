"""The model's contract, with random weights so that every layer shows in the output."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from sample_data import cut, with_noisy_weights

from leadline.forecast import chunking, inference
from leadline.forecast.builtin_predictors import NetworkSum
from leadline.forecast.config import ModelConfig
from leadline.forecast.models import tlob
from leadline.forecast.predictor import ForecastModel
from leadline.nn import layers
from leadline.nn.cfc.reference import cfc_scan
from leadline.nn.scan.reference import gated_scan

AWKWARD = {"width": 6, "state": 3, "cell": 150, "head": 5, "context": 11, "embedding": 9}
SIZES = {
    "default": ModelConfig(),
    "awkward": ModelConfig(width=21, state=3, cell=150, head=5, embedding=0, pool=True, skip=False, mirror=False),
    **{name: ModelConfig(name=name, **AWKWARD) for name in ("ssm", "cfc", "gru", "tft", "deeplob", "tlob")},
    "long context": ModelConfig(name="tft", width=8, context=100),
    # Not narrower: a layer norm over two values magnifies one rounding of the input to 0.004 in the output.
    "no context": ModelConfig(name="tlob", width=6, context=1),
}


@pytest.fixture(params=SIZES)
def model(request, device):
    torch.manual_seed(0)
    spans = {30: 30, 100: 100, "1s": 300}
    return with_noisy_weights(ForecastModel(NetworkSum([SIZES[request.param]], "book", spans), spans)).to(device)


@pytest.fixture
def inputs(device):
    torch.manual_seed(1)
    return torch.randn(5, 150, 86).to(device), (torch.rand(5, 150) < 0.01).to(device)


def test_default_network_has_about_64_000_parameters():
    model = NetworkSum([ModelConfig()], "book", {h: h for h in (30, 100, 300, 1000, 6000)})
    assert 63_000 < sum(parameter.numel() for parameter in model.parameters()) < 65_000


def test_later_events_never_change_an_earlier_forecast_and_earlier_ones_change_a_later(model, inputs):
    features, reset = inputs[0], torch.zeros_like(inputs[1])
    before = model(features, reset, model.predictor.initial_state(5))[0]
    for event in (1, 63, 64, 100):
        changed = features.clone()
        changed[:, event] += 3 * torch.randn_like(changed[:, event])
        after = model(changed, reset, model.predictor.initial_state(5))[0]
        assert torch.equal(before[:, :event], after[:, :event])
        assert not torch.equal(before[:, event + 2], after[:, event + 2])


@pytest.mark.parametrize("cuts", [[1] * 150, [7, 1, 100, 42]], ids=["single events", "uneven"])
def test_chunked_equals_whole(model, inputs, cuts):
    whole, last = model(*inputs, model.predictor.initial_state(5))
    state, chunks = model.predictor.initial_state(5), []
    for features, reset in zip(*(x.split(cuts, 1) for x in inputs), strict=True):
        logits, state = model(features, reset, state)
        chunks.append(logits)
    assert whole.std() > 0.04
    torch.testing.assert_close((torch.cat(chunks, 1), state), (whole, last), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("model", ["default", "gru", "tlob"], indirect=True)
def test_mirror_image_gets_the_opposite_direction_and_size_and_the_same_chance_of_a_move(model, inputs):
    predictor, (features, reset) = model.predictor, inputs
    features, signs = features[..., : len(predictor.feature_set)], features.new_tensor(predictor.feature_set.signs)
    plain, mirrored = (predictor.predict(x, reset, predictor.initial_state(5))[0] for x in (features, features * signs))
    torch.testing.assert_close(mirrored, plain * plain.new_tensor([-1, 1, -1]), atol=1e-5, rtol=1e-4)


def test_sequence_in_a_batch_equals_that_sequence_alone(model, inputs):
    alone = model(*(x[3:4] for x in inputs), model.predictor.initial_state(1))[0]
    torch.testing.assert_close(model(*inputs, model.predictor.initial_state(5))[0][3:4], alone, atol=2e-5, rtol=1e-4)


def test_outputs_and_gradients_match_plain_pytorch(model, inputs, monkeypatch):
    def run():
        logits = model(*inputs, model.predictor.initial_state(5))[0]
        return logits, *torch.autograd.grad(
            logits.square().mean(), [weight for name, weight in model.named_parameters() if "auxiliary" not in name]
        )

    fast = run()
    monkeypatch.setattr(layers, "gated_scan", gated_scan)
    monkeypatch.setattr(tlob, "gated_scan", gated_scan)
    monkeypatch.setattr(layers, "cfc_scan", cfc_scan)
    for got, want in zip(fast, run(), strict=True):
        assert want.norm() > 0 or model.predictor.networks[0].config.context == 1  # which leaves attention no choice
        assert (got - want).norm() <= 1e-3 * want.norm()


def test_each_segment_is_forecast_as_if_it_stood_alone(model, market, monkeypatch):
    monkeypatch.setattr(chunking, "_CHUNK_EVENTS", {"cpu": 100, "cuda": 100})
    monkeypatch.setattr(chunking, "_MAX_BATCH_SIZE", {"cpu": 3, "cuda": 3})
    bounds = [0, 1, 130, 700, 760, 1000]
    broken = replace(cut(market, 0, 1000), segment_starts=np.array(bounds[:-1]))

    def residuals(part, first=0):
        features = model.predictor.feature_set.compute(part)
        return inference.predict_logits(model, features, part.resets(), first).outputs.cpu().permute(2, 0, 1)

    alone = np.concatenate([residuals(cut(market, start, stop)) for start, stop in pairwise(bounds)])
    np.testing.assert_allclose(residuals(broken), alone, atol=1e-4)
    np.testing.assert_allclose(residuals(broken, 400), alone[400:], atol=1e-4)


def test_long_segment_is_cut_and_forecast_as_if_whole_whatever_follows(model, market, monkeypatch):
    part = cut(market, 0, 700)
    features = model.predictor.feature_set.compute(part)
    other_end = np.concatenate([features[:450], features[:250]])

    def residuals(inputs):
        return inference.predict_logits(model, inputs, part.resets(), 30).outputs.cpu()

    whole = residuals(features)
    monkeypatch.setattr(chunking, "_chunk_events", lambda device: 200)
    monkeypatch.setattr(chunking, "_MAX_BATCH_SIZE", {"cpu": 10, "cuda": 10})
    monkeypatch.setattr(chunking, "_MIN_CUT_EVENTS", 1)
    np.testing.assert_allclose(residuals(features), whole, atol=1e-4)
    np.testing.assert_allclose(residuals(other_end)[..., :420], whole[..., :420], atol=1e-4)


@pytest.mark.parametrize(("free", "fraction", "chunks"), [(78, 1, 16), (3, 1, 4), (78, 0.25, 5), (0, 0.04, 1)])
def test_chunks_grow_with_the_card_unless_others_have_taken_it(monkeypatch, free, fraction, chunks):
    answers = {"mem_get_info": (free << 30, 80 << 30), "memory_reserved": 2 << 30, "memory_allocated": 1 << 30}
    for name, value in (answers | {"get_per_process_memory_fraction": fraction}).items():
        monkeypatch.setattr(torch.cuda, name, lambda device, value=value: value)
    assert chunking._chunk_events(torch.device("cuda", 0)) == chunks * 65_536
