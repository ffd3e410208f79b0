import pytest
import torch

from leadline.training.telemetry import FAST_SMOOTHING, SLOW_SMOOTHING, Gauge, Telemetry, TelemetryBuffer


def smoothed(observations, smoothing=SLOW_SMOOTHING):
    telemetry, values = Telemetry([Gauge("x", "test", smoothing=smoothing)], torch.device("cpu")), []
    for observation in observations:
        telemetry.observe("x", torch.tensor(float(observation)))
        values.append(float(telemetry["x"]))
    return values


def test_smoothing_on_worked_numbers():
    # The second error is the only one so far, so it is followed in full. The third is -1, after which the mean
    # error is 0.0192 and its mean size 0.0592.
    assert smoothed([10, 12, 11]) == pytest.approx([10, 12, 12 - 0.0192 / 0.0592])
    assert smoothed([10, 12, 11], FAST_SMOOTHING) == pytest.approx([10, 12, 11.6])


def test_smoothing_ignores_noise_and_follows_a_trend():
    noise = torch.randn(2000, generator=torch.Generator().manual_seed(0))
    assert torch.tensor(smoothed(noise)[500:]).std() < 0.35
    assert smoothed(range(300))[-1] == pytest.approx(299, abs=0.1)


def test_masked_item_is_not_observed():
    telemetry = Telemetry([Gauge("x", "test", (2,), smoothing=SLOW_SMOOTHING)], torch.device("cpu"))
    telemetry.observe("x", torch.tensor([3, torch.nan]), torch.tensor([True, False]))
    telemetry.observe("x", torch.tensor([torch.nan, 5]), torch.tensor([False, True]))
    assert telemetry["x"].tolist() == [3, 5] and telemetry.values.isfinite().all()


@pytest.mark.parametrize(("boundary", "kept"), [("fold", [1, 7, 7]), ("run", [1, 1, 7])])
def test_gauges_reset_when_they_say(boundary, kept):
    gauges = [Gauge(name, "test", resets=name, initial=1) for name in ("fold", "run", "never")]
    telemetry = Telemetry(gauges, torch.device("cpu"))
    telemetry.inherit(telemetry.named(torch.full((3,), 7.0)), boundary)
    assert telemetry.values.tolist() == kept


def test_gauge_has_one_producer():
    with pytest.raises(ValueError, match="a and b both produce x"):
        Telemetry([Gauge("x", "a"), Gauge("x", "b")], torch.device("cpu"))


def test_buffer_gives_every_update_once_and_in_order_whether_or_not_it_waits(device):
    telemetry = Telemetry([Gauge("hidden", "test", logged=False), Gauge("pair", "test", (2,))], torch.device(device))
    updates = torch.zeros((), dtype=torch.int64, device=device)
    telemetry_buffer, rows, latest = TelemetryBuffer(telemetry, updates), [], []
    for wait in [False, False, False, True, False, True, True]:
        for _ in range(50):
            telemetry["pair"].copy_(updates.add_(1) * torch.arange(1, 3, device=device))
            telemetry_buffer.record()
        rows += (telemetry_buffer.drain(wait=wait) or [[]])[0]
        latest.append(telemetry_buffer.drained)
    assert latest == [0, 50, 100, 200, 200, 300, 350]
    assert rows == [{"step": step, "pair": [step, 2 * step]} for step in range(1, 351)]
