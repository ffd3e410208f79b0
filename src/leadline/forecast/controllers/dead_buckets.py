"""Noticing a routed bucket whose channels have gone quiet, and three remedies, each stronger than the last."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from leadline.forecast.controllers.base import Snapshot
from leadline.training.telemetry import Gauge, Telemetry

WIDEN, BORROW, COPY = 1, 2, 3  # after the last, the horizon counts as degraded
_PATIENCE_STEPS = 50  # twice as many for a bucket whose activity had not halved by then


def bucket_masks(gauges: Telemetry | Snapshot) -> Tensor:
    """Returns [horizons, channels]: whether each channel is in each horizon's bucket."""
    return gauges["bucket"] == torch.arange(len(gauges["remedies"]), device=gauges["bucket"].device)[:, None]


class DeadBuckets:
    """Treats one bucket a step. A bucket is picked by a one-hot mask over the horizons, which is empty if none is."""

    def __init__(self, horizons: int) -> None:
        shape = (horizons,)
        self.gauges = [
            Gauge("activity", "dead buckets", shape, resets="run", pace=(0.4, 0.4)),
            Gauge("first_activity", "dead buckets", shape, resets="run", logged=False),
            Gauge("routed_steps", "dead buckets", resets="run", logged=False),
            Gauge("quiet_steps", "dead buckets", shape, logged=False),
            Gauge("quiet_limit", "dead buckets", shape, resets="run", initial=_PATIENCE_STEPS, logged=False),
            Gauge("remedies", "dead buckets", shape, resets="run"),
            Gauge("bucket_size", "dead buckets", shape, resets="run"),
        ]

    def update(self, telemetry: Telemetry, activity: Tensor, log_taus: Sequence[Tensor], enabled: Tensor) -> Tensor:
        """Returns the channels whose time constants were replaced. `activity` is each channel's mean |h|."""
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
