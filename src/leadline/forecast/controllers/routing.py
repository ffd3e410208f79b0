"""Timescale routing: in training's second phase, each horizon owns a bucket of the CfC's channels.

A bucket whose channels go quiet gets up to three remedies, each stronger than the last.
Nothing in the step branches. Every rule is computed at every step, and a mask decides whether it takes effect.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from leadline.features.labels import UNKNOWN
from leadline.forecast.controllers import Batch, Controller, Snapshot, jitter
from leadline.forecast.models import Network
from leadline.nn.layers import ForwardOptions
from leadline.runs.schemas import FitDetails, RoutingBucket
from leadline.training.optimizer import AdamW
from leadline.training.telemetry import SLOW_SMOOTHING, Gauge, Telemetry

_DRIFT_SAMPLE_STEPS = 100  # after warm-up, to learn how fast the time constants typically move
WIDEN, BORROW, COPY = 1, 2, 3  # the remedies; after the last, the horizon counts as degraded
_PATIENCE_STEPS = 50  # twice as many for a bucket whose activity had not halved by then


class Routing(Controller):
    reads_jitter = True
    has_second_phase = True

    def __init__(self, network: Network, optimizer: AdamW, averaged_weights: Tensor, route_at: int | None) -> None:
        """The running average of the weights must keep to the buckets too."""
        assert network.trunk.cfc is not None
        self._optimizer, self._route_at, self._outputs = optimizer, route_at, network.outputs
        self._log_tau, self._skip = network.trunk.cfc.log_tau, network.heads.skip.weight
        horizons, channels, device = len(network.heads.main), len(self._log_tau), averaged_weights.device
        self._log_taus = [optimizer.part(flat, self._log_tau) for flat in (optimizer.weights, averaged_weights)]
        self._skips = [optimizer.part(flat, self._skip) for flat in (optimizer.weights, averaged_weights)]
        self._skip_rates = optimizer.part(optimizer.rates, self._skip).view(horizons, -1)
        self._full_skip_rates = self._skip_rates.clone()
        self._tau_rates = optimizer.part(optimizer.rates, self._log_tau)
        # As they were before the optimiser's step, to measure the drift by.
        self._last_log_tau, self._last_tau_rates = self._log_taus[0].clone(), self._tau_rates.clone()

        bucket_of_rank = np.arange(channels) * horizons // channels
        self._bucket_of_rank = torch.tensor(bucket_of_rank, dtype=torch.float32, device=device)
        ranks = np.array([np.quantile(np.flatnonzero(bucket_of_rank == h), [0.25, 0.75]) for h in range(horizons)]).T
        self._quartile_ranks = [torch.tensor(f(ranks).astype(np.int64), device=device) for f in (np.floor, np.ceil)]
        self._quartile_fractions = torch.tensor(ranks % 1, dtype=torch.float32, device=device)
        self.gauges = [
            Gauge("tau_drift", "routing", smoothing=SLOW_SMOOTHING),
            Gauge("watched_drifts", "routing", (_DRIFT_SAMPLE_STEPS,), logged=False),
            Gauge("drift_threshold", "routing"),
            Gauge("validation_stalled", "routing", logged=False),
            Gauge("routed", "routing", resets="run"),
            Gauge("routed_at", "routing", logged=False),
            Gauge("bucket", "routing", (channels,), resets="run", logged=False),
            Gauge("log_tau_floor", "routing", (horizons,), resets="run"),
            Gauge("log_tau_ceiling", "routing", (horizons,), resets="run"),
            Gauge("label_jitter", "routing", (horizons,), smoothing=SLOW_SMOOTHING),
            Gauge("label_variance", "routing", (horizons,), smoothing=SLOW_SMOOTHING, logged=False),
            Gauge("damping", "routing", (horizons,), initial=1.0),
            *dead_bucket_gauges(horizons),
        ]

    def adjust_forward(self, options: ForwardOptions, gauges: Snapshot) -> ForwardOptions:
        return options._replace(skip_mask=self._skip_mask(gauges))

    def before_optimizer_step(self, telemetry: Telemetry) -> None:
        torch.mul(self._full_skip_rates, telemetry["damping"][:, None], out=self._skip_rates)
        torch.mul(self._tau_rates, self._optimizer.schedule(), out=self._last_tau_rates)
        self._last_log_tau.copy_(self._log_taus[0])

    def update(self, telemetry: Telemetry, batch: Batch, finite: Tensor) -> None:
        self._measure_labels(telemetry, batch)
        was_routed = telemetry["routed"] > 0
        activity = batch.state[-1].abs().mean(0)  # the last part is the CfC's
        replaced = treat_dead_bucket(telemetry, activity, self._log_taus, was_routed & finite)
        self._optimizer.forget(self._log_tau, replaced)
        self._assign_buckets(telemetry, self._is_due(telemetry) & ~was_routed & finite)

        routed, bucket = telemetry["routed"] > 0, telemetry["bucket"].long()
        excess = (telemetry["jitter"] / telemetry["label_jitter"].clamp(min=1e-12) - 1).clamp(min=0)
        telemetry.put("damping", 1 / (1 + excess), routed)
        for log_tau in self._log_taus:
            bounded = log_tau.clamp(telemetry["log_tau_floor"][bucket], telemetry["log_tau_ceiling"][bucket])
            torch.where(routed, bounded, log_tau, out=log_tau)
        outside = ~self._skip_mask(telemetry)[:, None].expand(-1, self._outputs, -1).flatten(0, 1)
        for skip in self._skips:
            skip.masked_fill_(outside, 0)
        self._optimizer.forget(self._skip, outside)

    def in_second_phase(self, telemetry: Telemetry) -> bool:
        return bool(telemetry["routed"])

    def on_plateau(self, telemetry: Telemetry) -> None:
        telemetry["validation_stalled"].fill_(1)

    def describe(self, gauges: Snapshot, horizons: Sequence[str]) -> FitDetails:
        if not gauges["routed"]:
            return FitDetails()
        buckets = {
            key: RoutingBucket(
                channels=(gauges["bucket"] == h).nonzero().flatten().tolist(),
                tau_bounds=[math.exp(gauges["log_tau_floor"][h]), math.exp(gauges["log_tau_ceiling"][h])],
                remedies=int(gauges["remedies"][h]),
            )
            for h, key in enumerate(horizons)
        }
        degraded = [key for key, bucket in buckets.items() if bucket["remedies"] == COPY]
        return FitDetails(routing={"update": int(gauges["routed_at"]), "buckets": buckets}, degraded=degraded)

    def _skip_mask(self, gauges: Telemetry | Snapshot) -> Tensor:
        """Returns [horizons, inputs]: what each head's skip weights may read. All share the inputs after the cell's."""
        masks = bucket_masks(gauges) | (gauges["routed"] == 0)
        return torch.cat([masks, masks.new_ones(len(masks), self._skip.shape[1] - masks.shape[1])], 1)

    def _measure_labels(self, telemetry: Telemetry, batch: Batch) -> None:
        # No move counts as a half. A rise hardly ever neighbours a fall, so without it there would be no jitter.
        known = batch.labels != UNKNOWN
        values, count = (batch.labels + 1) / 2 * known, known.sum(1).sum(0)
        telemetry.observe("label_jitter", *jitter(values, batch.neighbours & known[:, 1:] & known[:, :-1]))
        mean, square = (power.sum(1).sum(0) / count.clamp(min=1) for power in (values, values.square()))
        telemetry.observe("label_variance", square - mean.square(), count > 0)

    def _is_due(self, telemetry: Telemetry) -> Tensor:
        """Measures the time constants' drift. Returns whether they have settled, or routing should wait no longer."""
        updates, sample = self._optimizer.updates, telemetry["watched_drifts"]
        drift = ((self._log_taus[0] - self._last_log_tau) / self._last_tau_rates.clamp(min=1e-30)).square().mean()
        telemetry.observe("tau_drift", drift)
        index = updates - self._optimizer.warm_up_steps - 1
        telemetry.put("watched_drifts", drift, torch.arange(len(sample), device=sample.device) == index)
        median, sampled = _median(sample), index >= len(sample) - 1
        telemetry.put("drift_threshold", median - _median((sample - median).abs()), sampled)
        if self._route_at:
            return updates >= self._route_at
        settled = sampled & (telemetry["tau_drift"] < telemetry["drift_threshold"])
        return settled | (telemetry["validation_stalled"] > 0) | (2 * updates >= self._optimizer.steps)

    def _assign_buckets(self, telemetry: Telemetry, due: Tensor) -> None:
        """Shares out the channels by the rank of their time constants, and bounds each bucket by its quartiles."""
        taus, order = self._log_taus[0].exp().sort(stable=True)
        telemetry.put("bucket", self._bucket_of_rank[order.argsort()], due)
        below, above = (taus[ranks] for ranks in self._quartile_ranks)
        first, third = below.lerp(above, self._quartile_fractions).log()
        telemetry.put("log_tau_floor", first - (third - first) / 2, due)
        telemetry.put("log_tau_ceiling", third + (third - first) / 2, due)
        telemetry.put("routed_at", self._optimizer.updates.float(), due)
        telemetry["routed"].masked_fill_(due, 1)


def bucket_masks(gauges: Telemetry | Snapshot) -> Tensor:
    """Returns [horizons, channels]: whether each channel is in each horizon's bucket."""
    return gauges["bucket"] == torch.arange(len(gauges["remedies"]), device=gauges["bucket"].device)[:, None]


def _median(values: Tensor) -> Tensor:
    return values.sort().values[(len(values) - 1) // 2 : len(values) // 2 + 1].mean()


def dead_bucket_gauges(horizons: int) -> list[Gauge]:
    shape = (horizons,)
    return [
        Gauge("activity", "dead buckets", shape, resets="run", smoothing=(0.4, 0.4)),
        Gauge("first_activity", "dead buckets", shape, resets="run", logged=False),
        Gauge("routed_steps", "dead buckets", resets="run", logged=False),
        Gauge("quiet_steps", "dead buckets", shape, logged=False),
        Gauge("quiet_limit", "dead buckets", shape, resets="run", initial=_PATIENCE_STEPS, logged=False),
        Gauge("remedies", "dead buckets", shape, resets="run"),
        Gauge("bucket_size", "dead buckets", shape, resets="run"),
    ]


def treat_dead_bucket(telemetry: Telemetry, activity: Tensor, log_taus: Sequence[Tensor], enabled: Tensor) -> Tensor:
    """Gives one quiet bucket its next remedy, and returns the channels whose time constants were replaced.

    `activity` is each channel's mean |h|. A one-hot mask over the horizons picks a bucket, and is empty if none is.
    """
    masks = bucket_masks(telemetry)
    dead = _find_dead(telemetry, (masks * activity).sum(1) / masks.sum(1), enabled)
    telemetry["remedies"].add_(dead)
    telemetry["quiet_steps"].masked_fill_(dead, 0)
    index = torch.arange(len(dead), device=dead.device)
    neighbours = (dead[:, None] & ((index[:, None] - index).abs() == 1)).any(0)
    widen, borrow, copy = (dead & (telemetry["remedies"] == remedy) for remedy in (WIDEN, BORROW, COPY))

    telemetry["log_tau_floor"].sub_(widen * math.log(2))
    telemetry["log_tau_ceiling"].add_(widen * math.log(2))
    _borrow(telemetry, masks, activity, borrow, neighbours)
    telemetry.put("bucket_size", bucket_masks(telemetry).sum(1).float(), enabled)
    return _copy(telemetry, masks, log_taus, copy, neighbours)


def _find_dead(telemetry: Telemetry, activity: Tensor, enabled: Tensor) -> Tensor:
    """Picks the first bucket whose activity has long stayed under 1 / e of what it was when routed."""
    telemetry.observe("activity", activity, enabled)
    now, first = telemetry["activity"], telemetry["first_activity"]
    steps = telemetry["routed_steps"].add_(enabled)
    telemetry.put("first_activity", now, enabled & (steps == 1))
    telemetry["quiet_limit"].masked_fill_(enabled & (steps == _PATIENCE_STEPS) & (now > first / 2), 2 * _PATIENCE_STEPS)
    telemetry["quiet_steps"].add_(1).mul_(enabled & (now < first / math.e))
    dead = (telemetry["quiet_steps"] >= telemetry["quiet_limit"]) & (telemetry["remedies"] < COPY)
    return dead & (dead.cumsum(0) == 1)


def _borrow(telemetry: Telemetry, masks: Tensor, activity: Tensor, dead: Tensor, neighbours: Tensor) -> None:
    """Takes over the most active channels of the more active neighbour that can spare any."""
    sizes = masks.sum(1)
    lender = _pick_highest(telemetry["activity"], neighbours & (sizes > 1) & dead.any())
    lost = 1 - telemetry["activity"] / telemetry["first_activity"].clamp(min=1e-30)
    count = torch.minimum(_value_at(dead, (lost * sizes).ceil()), _value_at(lender, sizes) - 1)
    offered = (masks & lender[:, None]).any(0)
    taken = offered & (_ranks(-activity, offered) < count)
    telemetry.put("bucket", _value_at(dead, torch.arange(len(dead), device=dead.device)).float(), taken)


def _copy(telemetry: Telemetry, masks: Tensor, log_taus: Sequence[Tensor], dead: Tensor, neighbours: Tensor) -> Tensor:
    """Takes the time constants, spread by rank, and the bounds of the neighbour whose labels are more alike."""
    variance, sizes = telemetry["label_variance"], masks.sum(1)
    donor = _pick_highest(-(variance - _value_at(dead, variance)).abs(), neighbours & dead.any())
    dead = dead & donor.any()
    sources, targets = ((masks & picked[:, None]).any(0) for picked in (donor, dead))
    donor_size, dead_size = _value_at(donor, sizes), _value_at(dead, sizes)
    ranks = (2 * _ranks(log_taus[0], targets) + 1) * donor_size // (2 * dead_size).clamp(min=1)
    copied = torch.where(sources, log_taus[0], math.inf).sort().values[ranks * targets]
    for log_tau in log_taus:
        torch.where(targets, copied, log_tau, out=log_tau)
    for name in "log_tau_floor", "log_tau_ceiling":
        telemetry.put(name, _value_at(donor, telemetry[name]), dead)
    return targets


def _value_at(picked: Tensor, values: Tensor) -> Tensor:
    """Returns the value that a one-hot mask picks, or 0 if it is empty."""
    return torch.where(picked, values, 0).sum()


def _pick_highest(scores: Tensor, allowed: Tensor) -> Tensor:
    return allowed & (_ranks(-scores, allowed) == 0)


def _ranks(values: Tensor, among: Tensor) -> Tensor:
    """Returns each value's rank, from 0 for the lowest. Those outside `among` come last."""
    return torch.where(among, values, math.inf).argsort(stable=True).argsort()
