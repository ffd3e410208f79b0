"""The fused kernels against the plain modules: exactly in Triton's interpreter, and in bf16 on a GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from forecasting import make_step

import leadline
from leadline.features.sets import BOOK
from leadline.forecast import inference
from leadline.forecast.baselines import CLIP, Scaler
from leadline.forecast.config import ForecastConfig, ModelConfig
from leadline.forecast.dataset import prepare
from leadline.forecast.models import Network
from leadline.forecast.step import loss_sums
from leadline.nn import cfc
from leadline.nn.cfc import reference
from leadline.nn.heads import ForwardOptions
from leadline.runtime import transfers

kernels = pytest.importorskip("leadline.forecast.kernels")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
AWKWARD = {"width": 21, "state": 5, "cell": 19, "head": 23}


def errors(sizes, lanes, steps, operands, horizons=3, steered=True, gradients=True):
    """Of the logits, the states and every gradient, each as a share of the plain one's norm."""
    torch.manual_seed(0)
    network = Network(ModelConfig(**sizes), "book", {own: own for own in range(10, 10 + horizons)})
    with torch.no_grad():
        for own in network.parameters():
            own += torch.randn_like(own) * (0.3 if own.dim() == 1 else own.shape[-1] ** -0.5 / 2)
        state = network(torch.randn(lanes, 9, len(BOOK)), torch.zeros(lanes, 9).bool(), network.initial_state(lanes))[1]
    x, reset, pull = (
        torch.randn(lanes, steps, len(BOOK)),
        torch.rand(lanes, steps) < 0.02,
        torch.randn(lanes, steps, horizons, 2),
    )
    reset[0, 0] = reset[1, -1] = True
    options = [torch.rand(horizons), (torch.rand(horizons, network.trunk.width) < 0.5).float()][: 2 * steered]

    @torch.set_grad_enabled(gradients)
    def results(device, operands):
        given = ForwardOptions(*(own.to(device) for own in options), operands=operands)
        logits, after = network.to(device)(
            x.to(device), reset.to(device), tuple(own.to(device) for own in state), given
        )
        loss = (logits * pull.to(device)).sum() + (after[-1].square().sum() if network.trunk.cfc else 0)
        names, parameters = zip(*network.named_parameters(), strict=True)
        found = {
            "logits": logits,
            **dict(enumerate(after)),
            **dict(zip(names, torch.autograd.grad(loss, parameters), strict=True) if gradients else ()),
        }
        return {name: own.detach().cpu() for name, own in found.items()}

    plain, fused = results("cpu", None), results(DEVICE, operands)
    return {name: float((fused[name] - own).norm() / own.norm()) for name, own in plain.items()}


@pytest.mark.skipif(DEVICE == "cuda", reason="the interpreter multiplies float32 exactly, and a GPU does not")
@pytest.mark.parametrize(("name", "lanes", "steps"), [("ssm-cfc", 3, 75), ("ssm", 2, 3), ("cfc", 17, 2)])
def test_network_equals_the_plain_one_in_the_interpreter(name, lanes, steps):
    found = errors(AWKWARD | {"name": name}, lanes, steps, torch.float32, steered=name != "cfc")
    assert max(found.values()) < 1e-4, found


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "lanes", "steps", "horizons"),
    [({}, 200, 256, 5), (AWKWARD, 37, 75, 3), ({"name": "ssm"}, 5, 33, 16), ({"name": "cfc"}, 17, 1, 1)],
    ids=["default", "awkward", "many horizons", "one step"],
)
def test_network_in_bf16_is_near_the_plain_one(sizes, lanes, steps, horizons):
    """bf16 rounds by up to 0.4%, and a gradient passes some twenty roundings. The decay's is a difference of sums."""
    found = errors(sizes, lanes, steps, torch.bfloat16, horizons)
    assert found.pop("trunk.pool.decay_logit", 0) < 0.2
    assert max(found.values()) < 0.03, found


@pytest.mark.parametrize(
    ("sizes", "lanes", "steps", "horizons"),
    [
        (AWKWARD, 2, 70, 3),
        pytest.param({}, 70, 1040, 5, marks=pytest.mark.gpu),
        pytest.param({"name": "ssm"}, 5, 33, 16, marks=pytest.mark.gpu),
        pytest.param({"name": "cfc"}, 17, 1, 1, marks=pytest.mark.gpu),
    ],
    ids=["awkward", "default", "many horizons", "one step"],
)
def test_fused_forecast_has_the_accuracy_of_float32(sizes, lanes, steps, horizons):
    found = errors(sizes, lanes, steps, torch.float32, horizons, steered=False, gradients=False)
    assert max(found.values()) < 5e-6, found


@pytest.mark.gpu
def test_long_prediction_equals_the_cpus_and_ignores_the_future(run, market, monkeypatch):
    monkeypatch.setattr(inference, "_MIN_FUSED_EVENTS", 0)
    monkeypatch.setattr(inference, "_chunk_events", lambda device: 3000)
    monkeypatch.setattr(transfers, "_STAGED_BYTES", 1000)
    broken = replace(market, segment_starts=np.array([0, 1, 777, 5000, 9001]))
    changed = replace(broken, values=np.concatenate([market.values[:7003], market.values[:-7003]]))
    there, other, here = (
        np.stack(leadline.load(run, device=device).predict(own).columns[2:], 1)
        for device, own in (("cuda", broken), ("cuda", changed), ("cpu", broken))
    )
    np.testing.assert_allclose(there, here, atol=1e-5)
    assert np.array_equal(there[:7003], other[:7003]) and not np.array_equal(there[7003], other[7003])
    assert np.array_equal(transfers.to_device(market.values, torch.device("cuda")).cpu(), market.values)


@pytest.mark.parametrize("sizes", [{"width": 129}, {"cell": 129}, {"state": 17}, {"name": "gru"}])
def test_network_beyond_the_kernels_takes_the_plain_layers(sizes):
    assert Network(ModelConfig(), "book", {30: 30}).fuses
    assert not Network(ModelConfig(**sizes), "book", {30: 30}).fuses


def test_batch_scaling_and_loss_equal_the_plain_ones(market):
    data = prepare(market, ForecastConfig(train={"horizons": (5, 30, 100)}), BOOK)
    lanes = make_step(data, "cpu", lanes=5, window=31)[0].lanes
    lanes.starts[:2] = data.split.train.stop - 20 + torch.tensor([0, data.split.train.stop])  # where labels are unknown
    positions = (lanes.starts[:, None] + torch.arange(31)) % (2 * data.split.train.stop)
    given = positions % data.split.train.stop, positions >= data.split.train.stop, torch.from_numpy(BOOK.signs)
    features, _, labels = batch = lanes.next()
    found = kernels.gathered([own.to(DEVICE) for own in lanes.held], *(own.to(DEVICE) for own in given))
    assert all(map(torch.equal, batch, (own.cpu() for own in found)))

    scaler, features[0, 0, 9] = Scaler(slice(7, 30)), torch.nan
    scaler.centre.normal_(), scaler.inverse_scale.uniform_(0, 30)
    scaled = kernels.scaled(features.to(DEVICE), 7, scaler.centre.to(DEVICE), scaler.inverse_scale.to(DEVICE), CLIP)
    torch.testing.assert_close(scaled.cpu(), scaler(features), rtol=0, atol=0, equal_nan=True)

    logits, pull = (10 * torch.randn(*labels.shape, 2)).requires_grad_(), torch.randn(3, 2)
    pairs = loss_sums(logits, labels), kernels.loss_sums(logits.to(DEVICE), labels.to(DEVICE))
    plain, fused = ([*own, *torch.autograd.grad((own[0].cpu() * pull).sum(), logits)] for own in pairs)
    torch.testing.assert_close(fused, plain, check_device=False, rtol=1e-5, atol=1e-5)


def test_norm_equals_pytorchs():
    from leadline.nn.fused.norm import normed

    layer, x = torch.nn.LayerNorm(21).requires_grad_(False), 5 + torch.randn(3, 11, 21)
    layer.weight.normal_(), layer.bias.normal_()
    torch.testing.assert_close(layer(x), normed(layer.to(DEVICE), x.to(DEVICE)).cpu())


@pytest.mark.gpu
@pytest.mark.parametrize(("lanes", "steps", "width"), [(1, 1, 1), (5, 8, 37), (200, 301, 128)])
@torch.no_grad()
def test_cell_for_forecasts_equals_the_reference_and_each_lane_alone(lanes, steps, width):
    drive, initial, reset = torch.randn(lanes, steps, width), torch.randn(lanes, width), torch.rand(lanes, steps) < 0.1
    given = drive, torch.randn(width, width) / width**0.5, torch.rand(width), reset, initial
    drive, recurrent, rate, reset, initial = there = [own.cuda() for own in given]
    states = cfc.cfc_scan(*there)
    torch.testing.assert_close(states.cpu(), reference.cfc_scan(*given))
    assert torch.equal(states[-1:], cfc.cfc_scan(drive[-1:], recurrent, rate, reset[-1:], initial[-1:]))
