"""Timescale routing: in training's second phase, each horizon owns a bucket of the CfC's channels.

Nothing in the step branches. Every rule is computed at every step, and a mask decides whether it takes effect.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from leadline.features.labels import UNKNOWN
from leadline.forecast.controllers.base import Batch, Controller, Snapshot, jitter
from leadline.forecast.controllers.dead_buckets import COPY, DeadBuckets, bucket_masks
from leadline.forecast.models import Network
from leadline.nn.heads import ForwardOptions
from leadline.runs.metrics import FitDetails, RoutingBucket
from leadline.training.optimizer import AdamW
from leadline.training.telemetry import OPEN_LOOP, Gauge, Telemetry

_DRIFT_SAMPLE_STEPS = 100  # after warm-up, to learn how fast the time constants typically move


class Routing(Controller):
    reads_jitter = True
    has_second_phase = True

    def __init__(self, network: Network, optimizer: AdamW, averaged_weights: Tensor, route_at: int | None) -> None:
        """The running average of the weights must keep to the buckets too."""
        assert network.trunk.cfc is not None
        self._optimizer, self._route_at = optimizer, route_at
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
        self._dead_buckets = DeadBuckets(horizons)
        self.gauges = [
            Gauge("tau_drift", "routing", pace=OPEN_LOOP),
            Gauge("watched_drifts", "routing", (_DRIFT_SAMPLE_STEPS,), logged=False),
            Gauge("drift_threshold", "routing"),
            Gauge("validation_stalled", "routing", logged=False),
            Gauge("routed", "routing", resets="run"),
            Gauge("routed_at", "routing", logged=False),
            Gauge("bucket", "routing", (channels,), resets="run", logged=False),
            Gauge("log_tau_floor", "routing", (horizons,), resets="run"),
            Gauge("log_tau_ceiling", "routing", (horizons,), resets="run"),
            Gauge("label_jitter", "routing", (horizons,), pace=OPEN_LOOP),
            Gauge("label_variance", "routing", (horizons,), pace=OPEN_LOOP, logged=False),
            Gauge("damping", "routing", (horizons,), initial=1.0),
            *self._dead_buckets.gauges,
        ]

    def adjust_forward(self, options: ForwardOptions, gauges: Snapshot) -> ForwardOptions:
        return options._replace(skip_mask=_skip_mask(gauges))

    def before_optimizer_step(self, telemetry: Telemetry) -> None:
        torch.mul(self._full_skip_rates, telemetry["damping"][:, None], out=self._skip_rates)
        torch.mul(self._tau_rates, self._optimizer.schedule(), out=self._last_tau_rates)
        self._last_log_tau.copy_(self._log_taus[0])

    def update(self, telemetry: Telemetry, batch: Batch, finite: Tensor) -> None:
        self._measure_labels(telemetry, batch)
        was_routed = telemetry["routed"] > 0
        activity = batch.state[-1].abs().mean(0)  # the last part is the CfC's
        replaced = self._dead_buckets.update(telemetry, activity, self._log_taus, was_routed & finite)
        self._optimizer.forget(self._log_tau, replaced)
        self._assign_buckets(telemetry, self._is_due(telemetry) & ~was_routed & finite)

        routed, bucket = telemetry["routed"] > 0, telemetry["bucket"].long()
        excess = (telemetry["jitter"] / telemetry["label_jitter"].clamp(min=1e-12) - 1).clamp(min=0)
        telemetry.put("damping", 1 / (1 + excess), routed)
        for log_tau in self._log_taus:
            bounded = log_tau.clamp(telemetry["log_tau_floor"][bucket], telemetry["log_tau_ceiling"][bucket])
            torch.where(routed, bounded, log_tau, out=log_tau)
        outside = ~_skip_mask(telemetry)[:, None].expand(-1, 2, -1).flatten(0, 1)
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


def _skip_mask(gauges: Telemetry | Snapshot) -> Tensor:
    """Returns [horizons, channels]: the channels that each head's skip weights may read."""
    return bucket_masks(gauges) | (gauges["routed"] == 0)


def _median(values: Tensor) -> Tensor:
    return values.sort().values[(len(values) - 1) // 2 : len(values) // 2 + 1].mean()
