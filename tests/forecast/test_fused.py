"""The fused kernels against the plain modules: exactly in Triton's interpreter, and in bf16 on a GPU."""

import copy
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from forecasting import make_step
from streaming import predicted

import leadline
from leadline.features.sets import BOOK
from leadline.forecast import chunking
from leadline.forecast.baselines import Scaler
from leadline.forecast.config import ForecastConfig, ModelConfig
from leadline.forecast.dataset import prepare
from leadline.forecast.models import Network
from leadline.forecast.outputs import CLIP
from leadline.forecast.training.trainer import loss_sums
from leadline.nn import cfc, layers
from leadline.nn.cfc import reference
from leadline.nn.layers import ForwardOptions
from leadline.nn.scan.reference import gated_scan
from leadline.runtime import transfers

kernels = pytest.importorskip("leadline.forecast.kernels")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
AWKWARD = {"width": 21, "state": 5, "cell": 19, "head": 23, "embedding": 27, "pool": True}
WIDE = {"width": 128, "cell": 128, "embedding": 0, "pool": True}
POOL_DECAY = "trunk.pool.decay_logit"


def errors(sizes, batch_size, steps, fused_dtype, horizons=3, steered=True, gradients=True, float64=False):
    """Returns the errors of the fused logits, states and gradients, each as a share of the plain one's norm."""
    torch.manual_seed(0)
    network = Network(ModelConfig(**sizes), "book", {span: span for span in range(10, 10 + horizons)})
    with torch.no_grad():
        for weight in network.parameters():
            weight += torch.randn_like(weight) * (0.3 if weight.dim() == 1 else weight.shape[-1] ** -0.5 / 2)
        earlier = torch.randn(batch_size, 9, len(BOOK)), torch.zeros(batch_size, 9).bool()
        _, state = network(*earlier, network.initial_state(batch_size))
    x = torch.randn(batch_size, steps, len(BOOK))
    reset = torch.rand(batch_size, steps) < 0.02
    d_logits = torch.randn(batch_size, steps, horizons + 2, 3)
    reset[0, 0] = reset[1, -1] = True
    steering = [torch.rand(horizons), (torch.rand(horizons, network.trunk.width) < 0.5).float()] if steered else []

    @torch.set_grad_enabled(gradients)
    def results(device, fused_dtype, dtype=torch.float32):
        model = copy.deepcopy(network).to(device, dtype)
        options = ForwardOptions(
            *(tensor.to(device, dtype) for tensor in steering), fused_dtype=fused_dtype, with_auxiliary=True
        )
        start = tuple(part.to(device, dtype) for part in state)
        logits, end = model(x.to(device, dtype), reset.to(device), start, options)
        values = {"logits": logits, **dict(enumerate(end))}
        if gradients:
            ((logits * d_logits.to(device)).sum() + (end[-1].square().sum() if model.trunk.cfc else 0)).backward()
            values |= {name: weight.grad for name, weight in model.named_parameters()}
        return {name: value.detach().cpu() for name, value in values.items()}

    scan_logits = []

    def recording_scan(z, *arguments):
        z.retain_grad()
        scan_logits.append(z)
        return gated_scan(z, *arguments)

    if float64:
        with mock.patch.multiple(layers, gated_scan=recording_scan, cfc_scan=reference.cfc_scan):
            plain = results("cpu", None, torch.float64)
    else:
        plain = results("cpu", None)
    fused = results(DEVICE, fused_dtype)
    distances = {name: (fused[name] - value).norm() for name, value in plain.items()}
    if scan_logits and network.trunk.pool:
        # The pool divides one scan by another of the same decay, so the decay's gradient is the difference of their
        # two, such as 1.678 - 1.674. Float32 holds each only to its epsilon, and that much is not the kernel's error.
        distances[POOL_DECAY] -= torch.finfo(torch.float32).eps * sum(z.grad.sum().abs() for z in scan_logits[-2:])
    return {name: float(distances[name] / value.norm()) for name, value in plain.items()}


@pytest.mark.skipif(DEVICE == "cuda", reason="the interpreter multiplies float32 exactly, and a GPU does not")
@pytest.mark.parametrize(("name", "batch_size", "steps"), [("ssm-cfc", 3, 75), ("ssm", 2, 3), ("cfc", 17, 2)])
def test_network_equals_the_plain_one_in_the_interpreter(name, batch_size, steps):
    relative = errors(AWKWARD | {"name": name}, batch_size, steps, torch.float32, steered=name != "cfc", float64=True)
    assert max(relative.values()) < 1e-4, relative


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "batch_size", "steps", "horizons"),
    [
        ({}, 200, 256, 5),
        (AWKWARD, 37, 75, 3),
        ({"name": "ssm"}, 5, 33, 16),
        ({"name": "cfc"}, 17, 1, 1),
        (WIDE, 20, 40, 2),
    ],
    ids=["default", "awkward", "many horizons", "one step", "wide"],
)
def test_network_in_bf16_is_near_the_plain_one(sizes, batch_size, steps, horizons):
    """bf16 rounds by up to 0.4%, and a gradient passes some twenty roundings. The decay's is a difference of sums."""
    relative = errors(sizes, batch_size, steps, torch.bfloat16, horizons)
    assert relative.pop(POOL_DECAY, 0) < 0.2
    assert max(relative.values()) < 0.03, relative


@pytest.mark.parametrize(
    ("sizes", "batch_size", "steps", "horizons"),
    [
        (AWKWARD, 2, 70, 3),
        pytest.param({}, 70, 1040, 5, marks=pytest.mark.gpu),
        pytest.param({"name": "ssm"}, 5, 33, 16, marks=pytest.mark.gpu),
        pytest.param({"name": "cfc"}, 17, 1, 1, marks=pytest.mark.gpu),
    ],
    ids=["awkward", "default", "many horizons", "one step"],
)
def test_fused_forecast_has_the_accuracy_of_float32(sizes, batch_size, steps, horizons):
    relative = errors(sizes, batch_size, steps, torch.float32, horizons, steered=False, gradients=False)
    assert max(relative.values()) < 5e-6, relative


@pytest.mark.gpu
@pytest.mark.parametrize("min_cut", [10**6, 1000], ids=["whole segments", "cut segments"])
def test_long_prediction_equals_the_cpus_and_ignores_the_future(run, market, monkeypatch, min_cut):
    monkeypatch.setattr(chunking, "_MIN_CUT_EVENTS", min_cut)
    monkeypatch.setattr(chunking, "_MIN_BULK_EVENTS", 0)
    monkeypatch.setattr(chunking, "_chunk_events", lambda device: 3000)
    monkeypatch.setattr(transfers, "_STAGED_BYTES", 1000)
    broken = replace(market, segment_starts=np.array([0, 1, 777, 5000, 9001]))
    changed = replace(broken, values=np.concatenate([market.values[:7003], market.values[:-7003]]))
    on_gpu, on_cpu = leadline.load(run, device="cuda"), leadline.load(run, device="cpu")
    for model in on_gpu, on_cpu:
        model.run.model.factors.fill_(1)  # or a network that validation switched off would pass unseen
    there, other, here = predicted(on_gpu, broken), predicted(on_gpu, changed), predicted(on_cpu, broken)
    np.testing.assert_allclose(there, here, atol=1e-5 if min_cut > len(market) else 1e-4)
    assert np.array_equal(there[:7003], other[:7003]) and not np.array_equal(there[7003], other[7003])
    assert np.array_equal(transfers.to_device(market.values, torch.device("cuda")).cpu(), market.values)


@pytest.mark.parametrize("sizes", [{"width": 129}, {"cell": 129}, {"state": 17}, {"embedding": 129}, {"name": "gru"}])
def test_network_beyond_the_kernels_takes_the_plain_layers(sizes):
    assert Network(ModelConfig(), "book", {30: 30}).supports_fused
    assert not Network(ModelConfig(**sizes), "book", {30: 30}).supports_fused


def test_batch_scaling_and_loss_equal_the_plain_ones(market):
    data = prepare(market, ForecastConfig(train={"horizons": (5, 30, 100)}), BOOK)
    sampler = make_step(data, "cpu", batch_size=5, window=31)[0].sampler
    sampler.starts[:2] = (
        data.split.train.stop - 20 + torch.tensor([0, data.split.train.stop])
    )  # where labels are unknown
    positions = (sampler.starts[:, None] + torch.arange(31)) % (2 * data.split.train.stop)
    arguments = positions % data.split.train.stop, positions >= data.split.train.stop, torch.from_numpy(BOOK.signs)
    features, _, labels = batch = sampler.next()[:3]
    gathered = kernels.gathered(
        [tensor.to(DEVICE) for tensor in sampler.resident[:3]], *(tensor.to(DEVICE) for tensor in arguments)
    )
    assert all(map(torch.equal, batch, (tensor.cpu() for tensor in gathered)))

    scaler, features[0, 0, 9] = Scaler(slice(7, 30)), torch.nan
    scaler.centre.normal_(), scaler.inverse_scale.uniform_(0, 30)
    scaled = kernels.scaled(features.to(DEVICE), 7, scaler.centre.to(DEVICE), scaler.inverse_scale.to(DEVICE), CLIP)
    torch.testing.assert_close(scaled.cpu(), scaler(features), rtol=0, atol=0, equal_nan=True)

    logits, d_sums = (10 * torch.randn(*labels.shape, 2)).requires_grad_(), torch.randn(3, 2)
    pairs = loss_sums(logits, labels), kernels.loss_sums(logits.to(DEVICE), labels.to(DEVICE))
    plain, fused = ([*pair, *torch.autograd.grad((pair[0].cpu() * d_sums).sum(), logits)] for pair in pairs)
    torch.testing.assert_close(fused, plain, check_device=False, rtol=1e-5, atol=1e-5)


def test_norm_equals_pytorchs():
    from leadline.nn.layer_norm import layer_norm

    layer, x = torch.nn.LayerNorm(21).requires_grad_(False), 5 + torch.randn(3, 11, 21)
    layer.weight.normal_(), layer.bias.normal_()
    torch.testing.assert_close(layer(x), layer_norm(layer.to(DEVICE), x.to(DEVICE)).cpu())


@pytest.mark.gpu
@pytest.mark.parametrize(("batch_size", "steps", "width"), [(1, 1, 1), (5, 8, 37), (200, 301, 128)])
@torch.no_grad()
def test_cell_for_forecasts_equals_the_reference_and_each_sequence_alone(batch_size, steps, width):
    drive, initial = torch.randn(batch_size, steps, width), torch.randn(batch_size, width)
    reset = torch.rand(batch_size, steps) < 0.1
    arguments = drive, torch.randn(width, width) / width**0.5, torch.rand(width), reset, initial
    drive, recurrent, rate, reset, initial = there = [tensor.cuda() for tensor in arguments]
    states = cfc.cfc_scan(*there)
    torch.testing.assert_close(states.cpu(), reference.cfc_scan(*arguments))
    assert torch.equal(states[-1:], cfc.cfc_scan(drive[-1:], recurrent, rate, reset[-1:], initial[-1:]))
