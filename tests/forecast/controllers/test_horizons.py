"""Each controller on worked numbers, and each at work in training on synthetic data."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from forecasting import make_step
from sample_data import TINY

from leadline.forecast.controllers import Balance, Batch, Smoothness, Uncertainty, jitter
from leadline.training.capture import capture
from leadline.training.telemetry import Gauge, Telemetry

CPU = torch.device("cpu")


def updated(controller, has_outcomes=None, telemetry=None, **readings):
    ((name, values),) = readings.items()
    telemetry = telemetry or Telemetry([Gauge(name, "test", (len(values),)), *controller.gauges], CPU)
    telemetry[name].copy_(torch.tensor(values))
    batch = Batch(None, None, (), torch.tensor(has_outcomes or [True] * len(values)))
    controller.update(telemetry, batch, torch.tensor(True))
    return telemetry


def test_uncertainty_weight_is_one_over_twice_the_loss():
    telemetry = updated(Uncertainty(3), [True, True, False], horizon_loss=[0.25, 0.625, 0.0])
    assert telemetry["loss_weight"].tolist() == pytest.approx([2, 0.8, 1])


def test_balance_lifts_the_horizons_above_the_mean_loss():
    # The mean is 0.6, and the furthest loss lies 0.3 from it.
    telemetry = updated(Balance(4), horizon_loss=[0.3, 0.6, 0.7, 0.8])
    assert telemetry["trunk_gain"].tolist() == pytest.approx([1, 1, 1 + 1 / 3, 1 + 2 / 3], abs=1e-5)


def test_balance_never_more_than_doubles():
    balance = Balance(4)
    telemetry = updated(balance, horizon_loss=[0.5, 0.5, 0.7, 0.7])
    telemetry["loss_spread.error_size"].fill_(100)  # so that the smoothed spread stays near 1
    updated(balance, telemetry=telemetry, horizon_loss=[0.5, 0.5, 0.5, 0.9])
    assert telemetry["trunk_gain"].tolist() == [1, 1, 1, 2]


def test_balance_skips_a_masked_horizon_and_needs_three():
    telemetry = updated(Balance(4), [True, True, False, True], horizon_loss=[0.4, 0.5, 9.0, 0.6])
    assert telemetry["trunk_gain"].tolist() == pytest.approx([1, 1, 1, 2], abs=1e-5)
    assert updated(Balance(3), [True, False, True], horizon_loss=[0.4, 0.5, 0.9])["trunk_gain"].tolist() == [1, 1, 1]


def test_smoothness_grows_with_jitter_over_its_target():
    # The targets are 0.01, 0.005, 0.001 and 0.0001.
    telemetry = updated(Smoothness([10, 20, 100, 1000], 0.1, CPU), jitter=[0.01, 0.004, 0.004, 0.01])
    assert telemetry["smoothness"].tolist() == pytest.approx([1e-4, 1e-4, 0.3, 1])


def test_jitter_leaves_out_pairs_that_are_not_chosen():
    values, pairs = torch.tensor([[0.1, 0.3, 0.9, 0.5]])[..., None], torch.tensor([[True, False, True]])[..., None]
    assert jitter(values, pairs)[0].tolist() == pytest.approx([(0.2**2 + 0.4**2) / 2])


def trained(data, device, steps, **controllers):
    settings = TINY | {f"controllers.{name}": value for name, value in controllers.items()}
    step, model = make_step(data, device, 16, settings=settings, steps=steps)
    run = capture(step, step.state().values())
    for _ in range(steps):
        run()
    return step, model


def second_gradient(data, device, **controllers):
    """Returns the gradients of the heads' biases and of the CfC's input weights. The first steps are the same."""
    first, second = (trained(data, device, 1, **controllers) for _ in range(2))
    second[0]()
    means = [step.optimizer.state()["mean"] for step, _ in (first, second)]
    (network,), part = second[1].predictor.networks, second[0].optimizer.part
    gradient = (means[1] - 0.9 * means[0]) * 10
    return (
        part(gradient, network.heads.skip.bias).view(3, -1),
        part(gradient, network.trunk.cfc.w.weight),
        first[0].telemetry,
    )


def test_uncertainty_weights_scale_each_horizons_gradient_in_training(three_horizons, device):
    plain, weighted = (second_gradient(three_horizons, device, uncertainty=on) for on in (False, True))
    weights = weighted[2]["loss_weight"]
    assert (weights < 0.9).all()
    torch.testing.assert_close(weighted[0], plain[0] * weights[:, None], rtol=1e-3, atol=1e-6)


def test_balance_changes_what_the_trunk_learns_and_not_the_heads_own_gradient(three_horizons, device):
    plain, balanced = (second_gradient(three_horizons, device, balance=on) for on in (False, True))
    assert balanced[2]["trunk_gain"].max() > 1.3
    torch.testing.assert_close(balanced[0], plain[0], rtol=1e-3, atol=1e-6)
    assert (balanced[1] - plain[1]).norm() > 0.02 * plain[1].norm()


def test_smoothness_calms_the_long_horizon_in_training_and_leaves_the_short_one(three_horizons, device):
    """Every label follows a feature that is white noise, so the best forecast jumps at every event."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=three_horizons.features.shape).astype(np.float32)
    labels = np.sign(features[:, :1] + rng.normal(size=(len(features), 3))).astype(np.int8)
    data = replace(three_horizons, features=features, labels=labels[: len(three_horizons.labels)])
    inputs = torch.tensor(features[None, :2000], device=device)

    def jitters(smoothness):
        _, model = trained(data, device, 300, smoothness=smoothness)
        logits = model(inputs, torch.zeros_like(inputs[..., 0]).bool(), model.predictor.initial_state(1))[0]
        return logits[0, :, :, 0].sigmoid().diff(dim=0).square().mean(0)

    shares = jitters(True) / jitters(False)
    assert shares[0] > 0.8 and shares[2] < 0.4
