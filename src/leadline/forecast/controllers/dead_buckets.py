"""Noticing a bucket whose channels have gone quiet, and three remedies, each stronger than the last."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from leadline.training.telemetry import Gauge, Telemetry

WIDEN, BORROW, COPY = 1, 2, 3  # after the last, the horizon counts as degraded
_PATIENCE = 50  # steps; twice as many for a bucket that had not halved by then


def members(telemetry: Telemetry) -> Tensor:
    """[horizons, channels]: whose bucket each channel is in."""
    return telemetry["bucket"] == torch.arange(len(telemetry["remedies"]), device=telemetry.values.device)[:, None]


class DeadBuckets:
    """Treats one bucket a step. A bucket is picked out by a mask over the horizons, which is empty if none is."""

    def __init__(self, horizons: int) -> None:
        each = (horizons,)
        self.gauges = [
            Gauge("activity", "dead buckets", each, resets="run", pace=(0.4, 0.4)),
            Gauge("first_activity", "dead buckets", each, resets="run", logged=False),
            Gauge("routed_steps", "dead buckets", resets="run", logged=False),
            Gauge("quiet_steps", "dead buckets", each, logged=False),
            Gauge("quiet_limit", "dead buckets", each, resets="run", initial=_PATIENCE, logged=False),
            Gauge("remedies", "dead buckets", each, resets="run"),
            Gauge("bucket_size", "dead buckets", each, resets="run"),
        ]

    def update(self, telemetry: Telemetry, activity: Tensor, log_taus: Sequence[Tensor], on: Tensor) -> Tensor:
        """`activity` is each channel's mean |h|. Returns the channels whose time constants were replaced."""
        own = members(telemetry)
        dead = self._find(telemetry, (own * activity).sum(1) / own.sum(1), on)
        telemetry["remedies"].add_(dead)
        telemetry["quiet_steps"].masked_fill_(dead, 0)
        places = torch.arange(len(dead), device=dead.device)
        neighbours = (dead[:, None] & ((places[:, None] - places).abs() == 1)).any(0)
        widen, borrow, copy = (dead & (telemetry["remedies"] == remedy) for remedy in (WIDEN, BORROW, COPY))

        telemetry["log_tau_floor"].sub_(widen * math.log(2))
        telemetry["log_tau_ceiling"].add_(widen * math.log(2))
        self._borrow(telemetry, own, activity, borrow, neighbours)
        telemetry.put("bucket_size", members(telemetry).sum(1).float(), on)
        return self._copy(telemetry, own, log_taus, copy, neighbours)

    def _find(self, telemetry: Telemetry, activity: Tensor, on: Tensor) -> Tensor:
        telemetry.observe("activity", activity, on)
        now, first, steps = telemetry["activity"], telemetry["first_activity"], telemetry["routed_steps"].add_(on)
        telemetry.put("first_activity", now, on & (steps == 1))
        telemetry["quiet_limit"].masked_fill_(on & (steps == _PATIENCE) & (now > first / 2), 2 * _PATIENCE)
        telemetry["quiet_steps"].add_(1).mul_(on & (now < first / math.e))
        dead = (telemetry["quiet_steps"] >= telemetry["quiet_limit"]) & (telemetry["remedies"] < COPY)
        return dead & (dead.cumsum(0) == 1)

    def _borrow(self, telemetry: Telemetry, own: Tensor, activity: Tensor, dead: Tensor, neighbours: Tensor) -> None:
        """Take over the most active channels of the more active neighbour that can spare any."""
        sizes = own.sum(1)
        lender = _best(telemetry["activity"], neighbours & (sizes > 1) & dead.any())
        lost = 1 - telemetry["activity"] / telemetry["first_activity"].clamp(min=1e-30)
        count = torch.minimum(_of(dead, (lost * sizes).ceil()), _of(lender, sizes) - 1)
        offered = (own & lender[:, None]).any(0)
        taken = offered & (_ranks(-activity, offered) < count)
        telemetry.put("bucket", _of(dead, torch.arange(len(dead), device=dead.device)).float(), taken)

    def _copy(
        self, telemetry: Telemetry, own: Tensor, log_taus: Sequence[Tensor], dead: Tensor, neighbours: Tensor
    ) -> Tensor:
        """Take the time constants, spread by rank, and the bounds of the neighbour whose labels are more alike."""
        variance, sizes = telemetry["label_variance"], own.sum(1)
        model = _best(-(variance - _of(dead, variance)).abs(), neighbours & dead.any())
        dead = dead & model.any()
        sources, targets = ((own & which[:, None]).any(0) for which in (model, dead))
        ranks = (2 * _ranks(log_taus[0], targets) + 1) * _of(model, sizes) // (2 * _of(dead, sizes)).clamp(min=1)
        copied = torch.where(sources, log_taus[0], math.inf).sort().values[ranks * targets]
        for log_tau in log_taus:
            torch.where(targets, copied, log_tau, out=log_tau)
        for name in "log_tau_floor", "log_tau_ceiling":
            telemetry.put(name, _of(model, telemetry[name]), dead)
        return targets


def _of(picked: Tensor, values: Tensor) -> Tensor:
    """The value of the one that is picked, or 0."""
    return torch.where(picked, values, 0).sum()


def _best(scores: Tensor, allowed: Tensor) -> Tensor:
    return allowed & (_ranks(-scores, allowed) == 0)


def _ranks(values: Tensor, among: Tensor) -> Tensor:
    """From 0 for the least. Those left out come last."""
    return torch.where(among, values, math.inf).argsort(stable=True).argsort()
