"""Atoms that follow each branch's values: their centre, their width and their number."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from leadline.agents.components.base import Component, Context, Lesson
from leadline.agents.networks.value_heads import Atoms, project
from leadline.training.telemetry import OPEN_LOOP, Gauge

_ATOMS = 64
_CLIP_RATE, _GAIN = 0.01, 0.01
_FIRST_HEADROOM, _HEADROOM = 4.0, (2.0, 30.0)
_MIN_HALF_WIDTH = 0.01
_FORGETTING = 0.999


def steered_headroom(headroom: Tensor, clip_rate: Tensor) -> Tensor:
    return (headroom * (1 + _GAIN * (clip_rate / _CLIP_RATE - 1).clamp(max=1))).clamp(*_HEADROOM)


def half_width(headroom: Tensor, variance: Tensor, farthest: Tensor) -> Tensor:
    """A loss that is rarer than the clip rate would be cut off, and a losing gamble would look good."""
    return (headroom * variance.sqrt()).maximum(farthest).clamp(min=_MIN_HALF_WIDTH)


def atom_count(half_width: Tensor) -> Tensor:
    return 64 - 32 * (half_width >= 0.1) - 16 * (half_width >= 1)


class MovingAtoms(Component, Atoms):
    """With fewer atoms, every second or fourth stays, so each keeps about its place. The others lie on top of those.

    The target network's atoms trail as its weights do, and its distribution is projected from them onto the current
    ones. Since the branches' atoms differ, each branch learns from its own later values.
    """

    atoms = _ATOMS
    needs: ClassVar = {
        "dqn.head": ("c51", "it steers the atoms"),
        "dqn.atoms": (_ATOMS, "it uses up to that many, and chooses their number and range itself"),
    }
    trailing: Tensor
    active: Tensor
    gap: Tensor
    patience: Tensor
    numbers: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        branches = len(context.branches)
        first = torch.linspace(-_FIRST_HEADROOM, _FIRST_HEADROOM, _ATOMS).repeat(branches, 1)
        self.register_buffer("support", first)
        self.register_buffer("trailing", first.clone())
        self.register_buffer("active", torch.ones_like(first))
        self.register_buffer("gap", first[:, 1:2] - first[:, :1])
        self.register_buffer("patience", torch.ones(branches, 1))  # the power that turns the discount into a branch's
        self.register_buffer("numbers", torch.arange(_ATOMS), persistent=False)
        self.gauges = [
            Gauge("target_moments", "support", (2, branches), "run", pace=OPEN_LOOP, logged=False),
            Gauge("headroom", "support", (branches,), "run", _FIRST_HEADROOM),
            Gauge("atom_half_width", "support", (branches,), "run", _FIRST_HEADROOM),
            Gauge("farthest_target", "support", (branches,), "run", logged=False),
            Gauge("atom_centre", "support", (branches,), "run"),
            *(Gauge(name, "support", (branches,)) for name in ("atom_count", "clip_rate")),
        ]

    def masked(self, outputs: Tensor) -> Tensor:
        return outputs + (1e4 * (self.active - 1))[:, None]

    def goal(self, later: Tensor, returns: Tensor, discounts: Tensor) -> Tensor:
        places = torch.addcmul(returns[:, None, None], discounts[:, None, None] ** self.patience, self.trailing)
        self._unclipped = later.softmax(-1), places
        return project(*self._unclipped, self.support, self.gap) * self.active

    def steer(self) -> None:
        telemetry = self.telemetry
        count = telemetry["atom_count"].copy_(atom_count(telemetry["atom_half_width"]))[:, None]
        centre, half, stride = telemetry["atom_centre"][:, None], telemetry["atom_half_width"][:, None], _ATOMS // count
        self.gap.copy_(2 * half / (count - 1))
        self.support.copy_(torch.addcmul(centre - half, self.numbers // stride, self.gap))
        self.active.copy_(self.numbers % stride == 0)
        self.trailing.lerp_(self.support, 1 - (1 - telemetry["tau"]) ** self.context.config.dqn.updates_per_step)
        if "discount" in telemetry and (usual := self.context.config.agent.discount):
            self.patience.copy_(telemetry["discount"][:, None].log() / math.log(usual))

    def watch(self, lesson: Lesson) -> None:
        telemetry, (mass, places) = self.telemetry, self._unclipped
        outside = (places < self.support[:, :1]) | (places > self.support[:, -1:])
        telemetry.put("clip_rate", (mass * outside).sum(-1).mean(0), lesson.finite)
        telemetry["headroom"].copy_(steered_headroom(telemetry["headroom"], telemetry["clip_rate"]))
        targets = (mass * places).sum(-1)
        distances = (targets - telemetry["atom_centre"]).abs()
        telemetry.observe("target_moments", torch.stack([targets, distances.square()]).mean(1), lesson.finite)
        telemetry.put(
            "farthest_target", distances.amax(0).maximum(_FORGETTING * telemetry["farthest_target"]), lesson.finite
        )
        centre, variance = telemetry["target_moments"]
        telemetry["atom_centre"].copy_(centre)
        telemetry["atom_half_width"].copy_(half_width(telemetry["headroom"], variance, telemetry["farthest_target"]))
