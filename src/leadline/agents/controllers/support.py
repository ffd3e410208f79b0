"""Atoms that follow each branch's values: their centre, their width and their number."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from leadline.agents.components.base import Component, Context, Lesson
from leadline.agents.networks.value_heads import Atoms, project
from leadline.training.telemetry import OPEN_LOOP, Slot

_ATOMS = 64
_CLIP_RATE, _GAIN = 0.01, 0.01
_FIRST_HEADROOM, _HEADROOM = 4.0, (2.0, 30.0)
_LEAST_HALF_WIDTH = 0.01
_FORGETTING = 0.999


def steered_headroom(headroom: Tensor, clip_rate: Tensor) -> Tensor:
    return (headroom * (1 + _GAIN * (clip_rate / _CLIP_RATE - 1).clamp(max=1))).clamp(*_HEADROOM)


def half_width(headroom: Tensor, variance: Tensor, farthest: Tensor) -> Tensor:
    """A loss that is rarer than the clip rate would be cut off, and a losing gamble would look good."""
    return (headroom * variance.sqrt()).maximum(farthest).clamp(min=_LEAST_HALF_WIDTH)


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
        self.slots = [
            Slot("target_moments", "support", (2, branches), "run", pace=OPEN_LOOP, logged=False),
            Slot("headroom", "support", (branches,), "run", _FIRST_HEADROOM),
            Slot("atom_half_width", "support", (branches,), "run", _FIRST_HEADROOM),
            Slot("farthest_target", "support", (branches,), "run", logged=False),
            Slot("atom_centre", "support", (branches,), "run"),
            *(Slot(name, "support", (branches,)) for name in ("atom_count", "clip_rate")),
        ]

    def masked(self, outputs: Tensor) -> Tensor:
        return outputs + (1e4 * (self.active - 1))[:, None]

    def goal(self, later: Tensor, returns: Tensor, discounts: Tensor) -> Tensor:
        places = torch.addcmul(returns[:, None, None], discounts[:, None, None] ** self.patience, self.trailing)
        self._unclipped = later.softmax(-1), places
        return project(*self._unclipped, self.support, self.gap) * self.active

    def steer(self) -> None:
        bus = self.bus
        count = bus["atom_count"].copy_(atom_count(bus["atom_half_width"]))[:, None]
        centre, half, stride = bus["atom_centre"][:, None], bus["atom_half_width"][:, None], _ATOMS // count
        self.gap.copy_(2 * half / (count - 1))
        self.support.copy_(torch.addcmul(centre - half, self.numbers // stride, self.gap))
        self.active.copy_(self.numbers % stride == 0)
        self.trailing.lerp_(self.support, 1 - (1 - bus["tau"]) ** self.context.config.dqn.updates_per_step)
        if "discount" in bus and (usual := self.context.config.agent.discount):
            self.patience.copy_(bus["discount"][:, None].log() / math.log(usual))

    def watch(self, lesson: Lesson) -> None:
        bus, (mass, places) = self.bus, self._unclipped
        outside = (places < self.support[:, :1]) | (places > self.support[:, -1:])
        bus.put("clip_rate", (mass * outside).sum(-1).mean(0), lesson.finite)
        bus["headroom"].copy_(steered_headroom(bus["headroom"], bus["clip_rate"]))
        targets = (mass * places).sum(-1)
        distances = (targets - bus["atom_centre"]).abs()
        bus.observe("target_moments", torch.stack([targets, distances.square()]).mean(1), lesson.finite)
        bus.put("farthest_target", distances.amax(0).maximum(_FORGETTING * bus["farthest_target"]), lesson.finite)
        centre, variance = bus["target_moments"]
        bus["atom_centre"].copy_(centre)
        bus["atom_half_width"].copy_(half_width(bus["headroom"], variance, bus["farthest_target"]))
