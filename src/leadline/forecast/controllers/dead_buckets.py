"""Noticing a bucket whose channels have gone quiet, and three remedies, each stronger than the last."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from leadline.training.telemetry import Bus, Slot

WIDEN, BORROW, COPY = 1, 2, 3  # after the last, the horizon counts as degraded
_PATIENCE = 50  # steps; twice as many for a bucket that had not halved by then


def members(bus: Bus) -> Tensor:
    """[horizons, channels]: whose bucket each channel is in."""
    return bus["bucket"] == torch.arange(len(bus["remedies"]), device=bus.values.device)[:, None]


class DeadBuckets:
    """Treats one bucket a step. A bucket is picked out by a mask over the horizons, which is empty if none is."""

    def __init__(self, horizons: int) -> None:
        each = (horizons,)
        self.slots = [
            Slot("activity", "dead buckets", each, resets="run", pace=(0.4, 0.4)),
            Slot("first_activity", "dead buckets", each, resets="run", logged=False),
            Slot("routed_steps", "dead buckets", resets="run", logged=False),
            Slot("quiet_steps", "dead buckets", each, logged=False),
            Slot("quiet_limit", "dead buckets", each, resets="run", initial=_PATIENCE, logged=False),
            Slot("remedies", "dead buckets", each, resets="run"),
            Slot("bucket_size", "dead buckets", each, resets="run"),
        ]

    def update(self, bus: Bus, activity: Tensor, log_taus: Sequence[Tensor], on: Tensor) -> Tensor:
        """`activity` is each channel's mean |h|. Returns the channels whose time constants were replaced."""
        own = members(bus)
        dead = self._find(bus, (own * activity).sum(1) / own.sum(1), on)
        bus["remedies"].add_(dead)
        bus["quiet_steps"].masked_fill_(dead, 0)
        places = torch.arange(len(dead), device=dead.device)
        neighbours = (dead[:, None] & ((places[:, None] - places).abs() == 1)).any(0)
        widen, borrow, copy = (dead & (bus["remedies"] == remedy) for remedy in (WIDEN, BORROW, COPY))

        bus["log_tau_floor"].sub_(widen * math.log(2))
        bus["log_tau_ceiling"].add_(widen * math.log(2))
        self._borrow(bus, own, activity, borrow, neighbours)
        bus.put("bucket_size", members(bus).sum(1).float(), on)
        return self._copy(bus, own, log_taus, copy, neighbours)

    def _find(self, bus: Bus, activity: Tensor, on: Tensor) -> Tensor:
        bus.observe("activity", activity, on)
        now, first, steps = bus["activity"], bus["first_activity"], bus["routed_steps"].add_(on)
        bus.put("first_activity", now, on & (steps == 1))
        bus["quiet_limit"].masked_fill_(on & (steps == _PATIENCE) & (now > first / 2), 2 * _PATIENCE)
        bus["quiet_steps"].add_(1).mul_(on & (now < first / math.e))
        dead = (bus["quiet_steps"] >= bus["quiet_limit"]) & (bus["remedies"] < COPY)
        return dead & (dead.cumsum(0) == 1)

    def _borrow(self, bus: Bus, own: Tensor, activity: Tensor, dead: Tensor, neighbours: Tensor) -> None:
        """Take over the most active channels of the more active neighbour that can spare any."""
        sizes = own.sum(1)
        lender = _best(bus["activity"], neighbours & (sizes > 1) & dead.any())
        lost = 1 - bus["activity"] / bus["first_activity"].clamp(min=1e-30)
        count = torch.minimum(_of(dead, (lost * sizes).ceil()), _of(lender, sizes) - 1)
        offered = (own & lender[:, None]).any(0)
        taken = offered & (_ranks(-activity, offered) < count)
        bus.put("bucket", _of(dead, torch.arange(len(dead), device=dead.device)).float(), taken)

    def _copy(self, bus: Bus, own: Tensor, log_taus: Sequence[Tensor], dead: Tensor, neighbours: Tensor) -> Tensor:
        """Take the time constants, spread by rank, and the bounds of the neighbour whose labels are more alike."""
        variance, sizes = bus["label_variance"], own.sum(1)
        model = _best(-(variance - _of(dead, variance)).abs(), neighbours & dead.any())
        dead = dead & model.any()
        sources, targets = ((own & which[:, None]).any(0) for which in (model, dead))
        ranks = (2 * _ranks(log_taus[0], targets) + 1) * _of(model, sizes) // (2 * _of(dead, sizes)).clamp(min=1)
        copied = torch.where(sources, log_taus[0], math.inf).sort().values[ranks * targets]
        for log_tau in log_taus:
            torch.where(targets, copied, log_tau, out=log_tau)
        for name in "log_tau_floor", "log_tau_ceiling":
            bus.put(name, _of(model, bus[name]), dead)
        return targets


def _of(picked: Tensor, values: Tensor) -> Tensor:
    """The value of the one that is picked, or 0."""
    return torch.where(picked, values, 0).sum()


def _best(scores: Tensor, allowed: Tensor) -> Tensor:
    return allowed & (_ranks(-scores, allowed) == 0)


def _ranks(values: Tensor, among: Tensor) -> Tensor:
    """From 0 for the least. Those left out come last."""
    return torch.where(among, values, math.inf).argsort(stable=True).argsort()
