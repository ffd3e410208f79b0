"""Timescale routing: in training's second phase, each horizon owns a bucket of the CfC's channels.

Nothing here branches. Every rule is computed at every step, and a mask decides whether it takes effect.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leadline.features.labels import UNKNOWN
from leadline.forecast.controllers.dead_buckets import DeadBuckets, members
from leadline.forecast.controllers.horizons import jitter
from leadline.forecast.models import Network
from leadline.training.optimizer import AdamW
from leadline.training.telemetry import OPEN_LOOP, Gauge, Telemetry

_WATCHED_STEPS = 100  # after warm-up, to learn how fast the time constants usually move


class Routing:
    def __init__(self, network: Network, optimizer: AdamW, averaged: Tensor, route_at: int | None) -> None:
        """`averaged` is the running average of the weights, which must follow the buckets too."""
        assert network.trunk.cfc is not None
        self._optimizer, self._route_at = optimizer, route_at
        self._log_tau, self._skip = network.trunk.cfc.log_tau, network.heads.skip.weight
        horizons, channels, device = len(network.heads.main), len(self._log_tau), averaged.device
        self._taus = [optimizer.part(flat, self._log_tau) for flat in (optimizer.weights, averaged)]
        self._skips = [optimizer.part(flat, self._skip) for flat in (optimizer.weights, averaged)]
        self._skip_rates = optimizer.part(optimizer.rates, self._skip).view(horizons, -1)
        self._full_skip_rates = self._skip_rates.clone()
        self._tau_rates = optimizer.part(optimizer.rates, self._log_tau)

        bucket_of_rank = np.arange(channels) * horizons // channels
        self._bucket_of_rank = torch.tensor(bucket_of_rank, dtype=torch.float32, device=device)
        ranks = np.array([np.quantile(np.flatnonzero(bucket_of_rank == h), [0.25, 0.75]) for h in range(horizons)])
        self._quartile_ranks = [
            torch.tensor(own(ranks).T.astype(np.int64), device=device) for own in (np.floor, np.ceil)
        ]
        self._quartile_shares = torch.tensor(ranks.T % 1, dtype=torch.float32, device=device)
        self._dead = DeadBuckets(horizons)
        each = (horizons,)
        self.gauges = [
            Gauge("tau_drift", "routing", pace=OPEN_LOOP),
            Gauge("watched_drifts", "routing", (_WATCHED_STEPS,), logged=False),
            Gauge("drift_threshold", "routing"),
            Gauge("validation_stalled", "trainer", logged=False),
            Gauge("routed", "routing", resets="run"),
            Gauge("routed_at", "routing", logged=False),
            Gauge("bucket", "routing", (channels,), resets="run", logged=False),
            Gauge("log_tau_floor", "routing", each, resets="run"),
            Gauge("log_tau_ceiling", "routing", each, resets="run"),
            Gauge("label_jitter", "routing", each, pace=OPEN_LOOP),
            Gauge("label_variance", "routing", each, pace=OPEN_LOOP, logged=False),
            Gauge("damping", "routing", each, initial=1.0),
            *self._dead.gauges,
        ]

    def skip_mask(self, telemetry: Telemetry) -> Tensor:
        return members(telemetry) | (telemetry["routed"] == 0)

    def before_update(self, telemetry: Telemetry) -> tuple[Tensor, Tensor]:
        """Apply the damping. Returns the time constants and their rate, for `update` to measure their drift by."""
        torch.mul(self._full_skip_rates, telemetry["damping"][:, None], out=self._skip_rates)
        return self._taus[0].clone(), self._tau_rates * self._optimizer.schedule()

    def update(
        self,
        telemetry: Telemetry,
        before: tuple[Tensor, Tensor],
        h: Tensor,
        labels: Tensor,
        joined: Tensor,
        finite: Tensor,
    ) -> None:
        """`h` is the CfC's state, and `joined` marks neighbouring events of one segment."""
        self._watch_labels(telemetry, labels, joined)
        was_routed = telemetry["routed"] > 0
        copied = self._dead.update(telemetry, h.abs().mean(0), self._taus, was_routed & finite)
        self._optimizer.forget(self._log_tau, copied)
        self._route(telemetry, self._is_due(telemetry, *before) & ~was_routed & finite)

        routed, own = telemetry["routed"] > 0, telemetry["bucket"].long()
        excess = (telemetry["jitter"] / telemetry["label_jitter"].clamp(min=1e-12) - 1).clamp(min=0)
        telemetry.put("damping", 1 / (1 + excess), routed)
        for log_tau in self._taus:
            bounded = log_tau.clamp(telemetry["log_tau_floor"][own], telemetry["log_tau_ceiling"][own])
            torch.where(routed, bounded, log_tau, out=log_tau)
        outside = ~self.skip_mask(telemetry)[:, None].expand(-1, 2, -1).flatten(0, 1)
        for skip in self._skips:
            skip.masked_fill_(outside, 0)
        self._optimizer.forget(self._skip, outside)

    def _watch_labels(self, telemetry: Telemetry, labels: Tensor, joined: Tensor) -> None:
        # No move counts as a half. A rise hardly ever neighbours a fall, so without it there would be no jitter.
        known = labels != UNKNOWN
        values, count = (labels + 1) / 2 * known, known.sum(1).sum(0)
        telemetry.observe("label_jitter", *jitter(values, joined & known[:, 1:] & known[:, :-1]))
        mean, square = (own.sum(1).sum(0) / count.clamp(min=1) for own in (values, values.square()))
        telemetry.observe("label_variance", square - mean.square(), count > 0)

    def _is_due(self, telemetry: Telemetry, log_tau: Tensor, rate: Tensor) -> Tensor:
        updates, watched = self._optimizer.updates, telemetry["watched_drifts"]
        drift = ((self._taus[0] - log_tau) / rate.clamp(min=1e-30)).square().mean()
        telemetry.observe("tau_drift", drift)
        place = updates - self._optimizer.warm_up_steps - 1
        telemetry.put("watched_drifts", drift, torch.arange(len(watched), device=watched.device) == place)
        middle, known = _median(watched), place >= len(watched) - 1
        telemetry.put("drift_threshold", middle - _median((watched - middle).abs()), known)
        if self._route_at:
            return updates >= self._route_at
        settled = known & (telemetry["tau_drift"] < telemetry["drift_threshold"])
        return settled | (telemetry["validation_stalled"] > 0) | (2 * updates >= self._optimizer.steps)

    def _route(self, telemetry: Telemetry, now: Tensor) -> None:
        taus, order = self._taus[0].exp().sort(stable=True)
        telemetry.put("bucket", self._bucket_of_rank[order.argsort()], now)
        below, above = (taus[ranks] for ranks in self._quartile_ranks)
        first, third = below.lerp(above, self._quartile_shares).log()
        telemetry.put("log_tau_floor", first - (third - first) / 2, now)
        telemetry.put("log_tau_ceiling", third + (third - first) / 2, now)
        telemetry.put("routed_at", self._optimizer.updates.float(), now)
        telemetry["routed"].masked_fill_(now, 1)


def _median(values: Tensor) -> Tensor:
    return values.sort().values[(len(values) - 1) // 2 : len(values) // 2 + 1].mean()


def describe_routing(signals: Mapping[str, Tensor], keys: list[str]) -> dict[str, Any] | None:
    """What `metrics.json` says of the routing, from the bus as it stood with the kept weights."""
    if not signals.get("routed"):
        return None
    floors, ceilings = (signals[f"log_tau_{end}"].tolist() for end in ("floor", "ceiling"))
    return {
        "update": int(signals["routed_at"]),
        "buckets": {
            key: {
                "channels": (signals["bucket"] == h).nonzero().flatten().tolist(),
                "tau_bounds": [math.exp(floors[h]), math.exp(ceilings[h])],
                "remedies": int(signals["remedies"][h]),
            }
            for h, key in enumerate(keys)
        },
    }
