import math

import numpy as np
import pytest
import torch
from forecasting import ALL_CONTROLLERS, assert_same_run, interrupt_at, make_step, read_telemetry
from sample_data import TINY

import leadline
from leadline import LeadlineError
from leadline.features.sets import BOOK
from leadline.forecast.controllers.routing import bucket_masks, dead_bucket_gauges, treat_dead_bucket
from leadline.training import loop
from leadline.training.capture import capture
from leadline.training.telemetry import Gauge, Telemetry

ROUTING = TINY | {"controllers.routing": True}


def routed_step(data, device, route_at=1, steps=1000, **settings):
    step, model = make_step(data, device, settings=ROUTING | {"controllers.route_at": route_at} | settings, steps=steps)
    return step, capture(step, step.state().values()), model.predictor.networks[0]


def test_buckets_and_bounds_on_worked_numbers(three_horizons, device):
    step, run, network = routed_step(three_horizons, device, **{"model.cell": 9})
    taus = torch.tensor([100.0, 1, 30, 3, 500, 7, 10, 50, 300])
    step.optimizer.rates.zero_()
    network.trunk.cfc.log_tau.data.copy_(taus.log())
    run()
    assert step.telemetry["bucket"].tolist() == [2, 0, 1, 0, 2, 0, 1, 1, 2]
    # The quartiles are 2 and 5, 20 and 40, and 200 and 400.
    first, third = np.array([2, 20, 200]), np.array([5, 40, 400])
    reach = np.sqrt(third / first)
    assert step.telemetry["log_tau_floor"].exp().tolist() == pytest.approx(first / reach, rel=1e-5)
    assert step.telemetry["log_tau_ceiling"].exp().tolist() == pytest.approx(third * reach, rel=1e-5)
    bounded = [200 / 2**0.5, 2 / 2.5**0.5, 30, 3, 500, 7, 20 / 2**0.5, 50, 300]
    assert network.trunk.cfc.log_tau.exp().tolist() == pytest.approx(bounded, rel=1e-5)


def test_weights_keep_learning_after_routing_and_only_within_their_buckets(three_horizons, device):
    step, run, network = routed_step(three_horizons, device, route_at=20)
    for _ in range(19):
        run()
    assert not step.telemetry["routed"] and network.heads.skip.weight.ne(0).all()
    run()
    before = [parameter.clone() for parameter in network.parameters()]
    for _ in range(60):
        run()
    assert all(not torch.equal(*pair) for pair in zip(before, network.parameters(), strict=True))
    inside, optimizer = bucket_masks(step.telemetry).repeat_interleave(3, 0), step.optimizer
    inside = torch.cat([inside, torch.ones_like(inside)], 1)  # all heads read the cell's input
    for flat in optimizer.weights, step.averaged_weights, optimizer.state()["mean"], optimizer.state()["square"]:
        assert torch.equal(optimizer.part(flat, network.heads.skip.weight) != 0, inside)
    bucket, log_tau = step.telemetry["bucket"].long(), network.trunk.cfc.log_tau
    assert (step.telemetry["log_tau_floor"][bucket] <= log_tau).all() and (
        log_tau <= step.telemetry["log_tau_ceiling"][bucket]
    ).all()


def test_damping_scales_the_update_of_the_skip_weights_alone(three_horizons, device):
    def next_update(damping):
        step, run, network = routed_step(three_horizons, device)
        run(), run()
        step.telemetry["damping"].copy_(torch.tensor(damping))
        before = step.optimizer.weights.clone()
        run()
        update = step.optimizer.weights - before
        return [step.optimizer.part(update, weight) for weight in (network.heads.skip.weight, network.heads.w1.weight)]

    full, damped = next_update([1, 1, 1]), next_update([1, 0.5, 0.25])
    shares = full[0].new_tensor([1, 0.5, 0.25]).repeat_interleave(3)[:, None]
    torch.testing.assert_close(damped, [full[0] * shares, full[1]], rtol=1e-3, atol=1e-9)
    assert full[0].abs().max() > 1e-5


def test_forecast_that_jumps_more_than_its_labels_is_damped(three_horizons):
    step, run, _ = routed_step(three_horizons, "cpu")
    step.baselines.weight[2, :, BOOK.names.index("signed_volume")] = 300  # which jumps with every trade
    for _ in range(12):
        run()
    jitter, target = step.telemetry["jitter"], step.telemetry["label_jitter"]
    assert jitter[2] > 2 * target[2] and jitter[0] < target[0]
    assert step.telemetry["damping"].tolist() == pytest.approx(
        [1, 1, 1 / (1 + float((jitter[2] - target[2]) / target[2]))]
    )


def test_routes_once_the_time_constants_move_less_than_at_first(three_horizons):
    step, run, network = routed_step(three_horizons, "cpu", route_at=None, steps=2000)
    drifts = []
    while not step.telemetry["routed"]:
        before, rate = network.trunk.cfc.log_tau.clone(), 3e-4 * step.optimizer.schedule()
        assert len(drifts) < 200 or step.telemetry["tau_drift"] >= step.telemetry["drift_threshold"]
        run()
        drifts.append(float(((network.trunk.cfc.log_tau - before) / rate).square().mean().detach()))
    watched = np.array(drifts[100:200])
    threshold = np.median(watched) - np.median(np.abs(watched - np.median(watched)))
    assert 200 < len(drifts) < 1000
    assert step.telemetry["tau_drift"] < step.telemetry["drift_threshold"] == pytest.approx(threshold, rel=1e-3)


def test_routes_at_half_the_steps_or_the_first_stall_and_early_stopping_starts_again(market, tmp_path):
    assert leadline.train(market, steps=60, device="cpu", settings=ROUTING).metrics["routing"]["update"] == 30
    eager = {"train.min_steps": 0, "train.patience": 1, "train.validate_every": 5, "train.learning_rate": 0.3}
    metrics = leadline.train(market, tmp_path, steps=2000, device="cpu", settings=ROUTING | eager).metrics
    losses = [row["validation_loss"] for row in read_telemetry(tmp_path) if "validation_loss" in row]
    stall = 5 * next(i + 1 for i in range(1, len(losses)) if losses[i] >= min(losses[:i]))
    assert metrics["routing"]["update"] == stall + 1
    assert stall < metrics["training"]["best_update"] == metrics["training"]["updates"] - 5


class Buckets:
    """Three buckets of four channels, with the time constants 1 to 12."""

    def __init__(self):
        others = [Gauge(name, "test", (3,)) for name in ("log_tau_floor", "log_tau_ceiling", "label_variance")]
        self.telemetry = Telemetry(
            [*dead_bucket_gauges(3), *others, Gauge("bucket", "test", (12,))], torch.device("cpu")
        )
        self.telemetry["bucket"].copy_(torch.arange(12) // 4)
        self.telemetry["log_tau_floor"].copy_(torch.tensor([1.0, 5, 9]).log())
        self.telemetry["log_tau_ceiling"].copy_(torch.tensor([4.0, 8, 12]).log())
        self.telemetry["label_variance"].copy_(torch.tensor([0.25, 0.24, 0.1]))
        self.log_tau = torch.arange(1.0, 13).log()
        self.run(1, 0.5)

    def run(self, steps, middle):
        """The middle bucket's channels have the activity `middle`, whichever they are."""
        lively = torch.tensor([0.3, 0.3, 0.3, 0.3, 0, 0, 0, 0, 0.6, 0.9, 0.7, 0.8])
        for _ in range(steps):
            activity = torch.where(self.telemetry["bucket"] == 1, middle, lively)
            treat_dead_bucket(self.telemetry, activity, [self.log_tau], torch.tensor(True))
        return self.telemetry["remedies"].tolist()

    def bounds(self):
        return [math.exp(self.telemetry[f"log_tau_{end}"][1]) for end in ("floor", "ceiling")]


def test_three_remedies_on_worked_numbers():
    buckets = Buckets()
    # From 0.5 towards 0.15 at 0.4 a step, the fifth step is the first under 0.5 / e.
    assert buckets.run(53, 0.15) == [0, 0, 0] and buckets.run(1, 0.15) == [0, 1, 0]
    assert buckets.bounds() == pytest.approx([2.5, 16])
    # ceil(0.7 * 4) channels come from the more active neighbour, which keeps its quietest.
    assert buckets.run(49, 0.15) == [0, 1, 0] and buckets.run(1, 0.15) == [0, 2, 0]
    assert buckets.telemetry["bucket"].tolist() == [0, 0, 0, 0, 1, 1, 1, 1, 2, 1, 1, 1]
    # The first bucket's labels are the more alike, so its four time constants are spread over these seven channels.
    assert buckets.run(50, 0.15) == [0, 3, 0]
    assert buckets.log_tau.exp().tolist() == pytest.approx([1, 2, 3, 4, 1, 1, 2, 3, 9, 3, 4, 4])
    assert buckets.bounds() == pytest.approx([1, 4])
    assert buckets.run(200, 0.15) == [0, 3, 0]


def test_neighbour_is_left_one_channel():
    buckets = Buckets()
    buckets.run(110, 0.0)
    assert buckets.telemetry["bucket_size"].tolist() == [4, 7, 1]


def test_bucket_that_was_well_at_first_gets_twice_as_long_and_one_that_recovers_starts_again():
    buckets = Buckets()
    buckets.run(60, 0.5), buckets.run(90, 0.0), buckets.run(5, 0.5)
    assert buckets.run(100, 0.0) == [0, 0, 0] and buckets.run(1, 0.0) == [0, 1, 0]


def test_killed_bucket_walks_through_all_three_remedies_in_the_captured_step(three_horizons, device):
    step, run, network = routed_step(three_horizons, device, route_at=30)
    cell, telemetry, stages = network.trunk.cfc, step.telemetry, {}
    for update in range(200):
        if update > 32:
            for parameter in cell.w.weight, cell.w.bias, cell.r:
                parameter.data[telemetry["bucket"] == 0] = 0
        run()
        stages[int(telemetry["remedies"][0])] = telemetry.named(telemetry.values.clone())
    assert list(stages) == [0, 1, 2, 3] and telemetry["remedies"].tolist() == [3, 0, 0]
    assert float(stages[1]["log_tau_ceiling"][0] - stages[0]["log_tau_ceiling"][0]) == pytest.approx(math.log(2))
    assert (stages[1]["bucket_size"].tolist(), stages[2]["bucket_size"].tolist()) == ([6, 5, 5], [10, 1, 5])
    assert not network.heads.skip.weight[::3, :16][~bucket_masks(telemetry)].any()
    taus = cell.log_tau.detach()
    torch.testing.assert_close(
        taus[telemetry["bucket"] == 0], taus[telemetry["bucket"] == 1].expand(10), atol=0.01, rtol=0
    )


@pytest.mark.parametrize("stop", [25, 45], ids=["before routing", "after routing"])
def test_controllers_and_routing_survive_a_checkpoint(market, tmp_path, monkeypatch, device, stop):
    arguments = {"horizons": [5, 30, 100], "steps": 60, "device": device, "settings": TINY | ALL_CONTROLLERS}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_STEPS_PER_SYNC", {device: 1})
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        interrupt_at(patch, stop)
        leadline.train(market, tmp_path / "stopped", **arguments)
    leadline.train(market, tmp_path / "stopped", resume=True, device=device)
    routing = leadline.train(market, tmp_path / "alone", **arguments).metrics["routing"]
    assert_same_run(tmp_path / "stopped", tmp_path / "alone")
    skip = leadline.load(tmp_path / "stopped", device="cpu").run.model.predictor.networks[0].heads.skip.weight
    assert [row.nonzero().flatten().tolist() for row in skip[::3, :16]] == [
        bucket["channels"] for bucket in routing["buckets"].values()
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.name": "gru"}, "has no CfC"),
        ({"model.cell": 1}, "a channel for each horizon"),
        ({"controllers.route_at": 10}, "before the last"),
        ({"controllers.route_at": 5, "controllers.routing": False}, "no effect"),
    ],
)
def test_routing_that_cannot_work_is_refused(market, settings, message):
    with pytest.raises(LeadlineError, match=message):
        leadline.train(market, steps=10, device="cpu", settings=ROUTING | settings)
