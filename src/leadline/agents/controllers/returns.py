"""Controllers of how returns are represented: the target network's rate, and C51's atoms."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from leadline.agents.components.base import Component, Context, ExtraLoss, LearnerView, Lesson
from leadline.agents.networks.value_heads import CategoricalHead, project
from leadline.training.telemetry import SLOW_SMOOTHING, Gauge

_Q_EMA_RATE = _ATOMS_EMA_RATE = 0.01
_MAX_LOG_GAP, _SPACING_WEIGHT = 1.0, 0.01
_MAX_ATOMS = 64
_TARGET_CLIP_RATE, _HEADROOM_GAIN = 0.01, 0.01
_INITIAL_HEADROOM, _HEADROOM_RANGE = 4.0, (2.0, 30.0)  # in standard deviations of the TD targets
_MIN_HALF_WIDTH = 0.01
_FARTHEST_DECAY = 0.999


def relative_drift(value: Tensor, running_mean: Tensor) -> Tensor:
    return (value - running_mean).abs() / running_mean.abs().clamp(min=1)


def damped_tau(tau: Tensor, drift: Tensor) -> Tensor:
    return tau / (1 + drift.clamp(0, 4))


class AdaptiveTau(Component):
    """Slows the target network's Polyak averaging while the Q-values drift."""

    gauges = Gauge("usual_q", "polyak", resets="run", logged=False), Gauge("relative_q_drift", "polyak")

    def on_round_start(self, learner: LearnerView) -> None:
        self.telemetry["tau"].copy_(damped_tau(self.telemetry["tau"], self.telemetry["relative_q_drift"]))

    def on_update(self, lesson: Lesson) -> None:
        running_q = self.telemetry["usual_q"]
        q = torch.where(lesson.is_finite, lesson.taken_values.mean(), running_q)
        self.telemetry["relative_q_drift"].copy_(relative_drift(q, running_q))
        running_q.lerp_(q, _Q_EMA_RATE)


def next_headroom(headroom: Tensor, clip_rate: Tensor) -> Tensor:
    return (headroom * (1 + _HEADROOM_GAIN * (clip_rate / _TARGET_CLIP_RATE - 1).clamp(max=1))).clamp(*_HEADROOM_RANGE)


def support_half_width(headroom: Tensor, variance: Tensor, farthest: Tensor) -> Tensor:
    """Covers the farthest target too: if a rare loss were clipped, a losing gamble would look good."""
    return (headroom * variance.sqrt()).maximum(farthest).clamp(min=_MIN_HALF_WIDTH)


def wanted_atoms(q_range: Tensor) -> Tensor:
    """The closer a branch's Q-values lie, in units of the reward scale, the finer its atoms must be."""
    return 64.0 - 32 * (q_range >= 0.5) - 16 * (q_range >= 5)


def rounded_atoms(smoothed: Tensor) -> Tensor:
    return smoothed.log2().round().exp2()


class AtomSpacing(ExtraLoss):
    """Learns each branch's gaps between atoms, as a softmax, so that noise in the logits moves the Q-values least."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.logits = nn.Parameter(torch.zeros(len(context.branches), _MAX_ATOMS // 2))  # from the centre outward
        self.gauges = [Gauge("gap_ratio", "spacing", (len(context.branches),))]

    def places(self) -> Tensor:
        """Returns where each atom lies, from 0 to 1. They are symmetric, or moving them would move the Q-values."""
        logits = torch.cat([self.logits[:, 1:].flip(1), self.logits], 1)
        return functional.pad((_MAX_LOG_GAP * logits.tanh()).softmax(1).cumsum(1), (1, 0))

    def attach(self, learner: LearnerView) -> None:
        self._atoms = [learner.components["adaptive_support"]]  # in a list, or it would become a submodule

    def loss(self, lesson: Lesson) -> Tensor:
        """A logit moves Q by its atom's mass times its distance from the centre. A gap takes in mass as it widens."""
        head = self._atoms[0]
        assert isinstance(head, AdaptiveSupport)
        places, mass = self.places(), lesson.td_target.mean(0)
        gaps, distances = places.diff(), (places[:, 1:] + places[:, :-1] - 1).detach()
        mass = (mass.gather(1, head.first_of_group) + mass.gather(1, head.next_active))[:, :-1]
        lesson.intermediates["gap_ratio"] = gaps.amax(1) / gaps.amin(1)
        return _SPACING_WEIGHT * ((mass * distances * gaps / gaps.detach()).square().sum(1) + 1e-12).log().mean()

    def on_update(self, lesson: Lesson) -> None:
        self.telemetry["gap_ratio"].copy_(lesson.intermediates["gap_ratio"])


class AdaptiveSupport(Component, CategoricalHead):
    """A C51 head whose support follows each branch's TD targets, and whose number of atoms follows its Q-values.

    With fewer atoms, every second or fourth stays active, so each keeps about its value. The masked ones coincide with
    those. The target network's support trails as its weights do, and its distribution is projected onto the current
    one. Since the branches' supports differ, each bootstraps from its own distribution, moved to their mean value.
    """

    num_atoms = _MAX_ATOMS
    required_settings: ClassVar = {
        "dqn.head": ("c51", "it steers the atoms"),
        "dqn.atoms": (_MAX_ATOMS, "it uses up to that many, and chooses their number and range itself"),
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        branches, indices = len(context.branches), torch.arange(_MAX_ATOMS)
        support = torch.linspace(-_INITIAL_HEADROOM, _INITIAL_HEADROOM, _MAX_ATOMS).repeat(branches, 1)
        self.support = nn.Buffer(support)
        self.trailing = nn.Buffer(support.clone())  # the target network's support
        self.active = nn.Buffer(torch.ones_like(support))
        self.patience = nn.Buffer(torch.ones(branches, 1))  # each branch raises the discounts to this power
        self.atom_indices = nn.Buffer(indices, persistent=False)
        self.first_of_group = nn.Buffer(indices.repeat(branches, 1), persistent=False)
        self.next_active = nn.Buffer((self.first_of_group + 1).clamp(max=_MAX_ATOMS - 1), persistent=False)
        self.log_action_mask = nn.Buffer(context.action_mask().log(), persistent=False)
        self.gauges = [
            Gauge("target_moments", "support", (2, branches), "run", smoothing=SLOW_SMOOTHING, logged=False),
            Gauge("headroom", "support", (branches,), "run", _INITIAL_HEADROOM),
            Gauge("atom_half_width", "support", (branches,), "run", _INITIAL_HEADROOM),
            Gauge("farthest_target", "support", (branches,), "run", logged=False),
            Gauge("atom_centre", "support", (branches,), "run"),
            Gauge("smoothed_atoms", "support", (branches,), "run", _MAX_ATOMS, logged=False),
            *(Gauge(name, "support", (branches,)) for name in ("atom_count", "q_range", "clip_rate")),
        ]

    def mask_atoms(self, outputs: Tensor) -> Tensor:
        return outputs + (1e4 * (self.active - 1))[:, None]

    def td_target(self, next_outputs: Tensor, returns: Tensor, discounts: Tensor) -> Tensor:
        probs = next_outputs.softmax(-1)
        values = (probs * self.trailing).sum(-1, keepdim=True)
        next_returns = self.trailing + (values.mean(1, keepdim=True) - values)
        target_atoms = torch.addcmul(returns[:, None, None], discounts[:, None, None] ** self.patience, next_returns)
        self._unprojected = probs, target_atoms
        return project(*self._unprojected, self.support, self.support.gather(1, self.next_active)) * self.active

    def on_round_start(self, learner: LearnerView) -> None:
        telemetry, config = self.telemetry, self.context.config
        count = telemetry["atom_count"].copy_(rounded_atoms(telemetry["smoothed_atoms"]))
        stride = (_MAX_ATOMS / count).round().long()[:, None]
        self.first_of_group.copy_(self.atom_indices // stride * stride)
        self.next_active.copy_((self.first_of_group + stride).minimum(_MAX_ATOMS - stride))
        self.active.copy_(self.atom_indices == self.first_of_group)
        spacing = learner.components.get("adaptive_spacing")
        places = (
            spacing.places().gather(1, self.first_of_group) if isinstance(spacing, AtomSpacing) else self.first_of_group
        )
        centre, half_width = telemetry["atom_centre"][:, None], telemetry["atom_half_width"][:, None]
        self.support.copy_(torch.addcmul(centre, half_width, 2 * places / places[:, -1:] - 1))
        self.trailing.lerp_(self.support, 1 - (1 - telemetry["tau"]) ** config.dqn.updates_per_step)
        if "discount" in telemetry and config.agent.discount:
            self.patience.copy_(telemetry["discount"][:, None].log() / math.log(config.agent.discount))

    def on_update(self, lesson: Lesson) -> None:
        telemetry, farthest = self.telemetry, self.telemetry["farthest_target"]
        probs, target_atoms = self._unprojected
        clipped = (target_atoms < self.support[:, :1]) | (target_atoms > self.support[:, -1:])
        telemetry.put("clip_rate", (probs * clipped).sum(-1).mean(0), lesson.is_finite)
        telemetry["headroom"].copy_(next_headroom(telemetry["headroom"], telemetry["clip_rate"]))
        targets = (probs * target_atoms).sum(-1)
        distances = (targets - telemetry["atom_centre"]).abs()
        telemetry.observe("target_moments", torch.stack([targets, distances.square()]).mean(1), lesson.is_finite)
        telemetry.put("farthest_target", distances.amax(0).maximum(_FARTHEST_DECAY * farthest), lesson.is_finite)
        centre, variance = telemetry["target_moments"]
        telemetry["atom_centre"].copy_(centre)
        telemetry["atom_half_width"].copy_(support_half_width(telemetry["headroom"], variance, farthest))

        q, mask = lesson.values, self.log_action_mask
        telemetry.put("q_range", ((q + mask).amax(-1) - (q - mask).amin(-1)).mean(0), lesson.is_finite)
        telemetry["smoothed_atoms"].lerp_(wanted_atoms(telemetry["q_range"]), _ATOMS_EMA_RATE)
