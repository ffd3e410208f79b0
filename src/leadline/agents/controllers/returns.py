"""Controllers of how returns are represented: the reward scale, the target network's rate and C51's support."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from leadline.agents.components.base import Component, Context, LearnerView, Lesson, ReplayTransform
from leadline.agents.experience.replay import Batch
from leadline.agents.networks.value_heads import CategoricalHead, project
from leadline.training.telemetry import SLOW_SMOOTHING, Gauge

_REWARD_EMA_RATE = 0.002  # slow, since every Q-value that was learned is in units of the reward scale
_Q_EMA_RATE = 0.01
_MAX_ATOMS = 64
_TARGET_CLIP_RATE, _HEADROOM_GAIN = 0.01, 0.01
_INITIAL_HEADROOM, _HEADROOM_RANGE = 4.0, (2.0, 30.0)  # in standard deviations of the TD targets
_MIN_HALF_WIDTH = 0.01
_FARTHEST_DECAY = 0.999


class RewardNormalization(ReplayTransform):
    """Divides the returns by their running root mean square, which starts at the first return that is not 0."""

    run_order = -1
    gauges = (
        Gauge("reward_scale", "scale", resets="run", initial=1),
        *(Gauge(name, "scale", resets="run", logged=False) for name in ("reward_square", "reward_count")),
    )

    def on_round_start(self, learner: LearnerView) -> None:
        telemetry = self.telemetry
        mean_square = learner.n_step_buffer.completed_returns.square().mean()
        valid = mean_square.isfinite() & (mean_square + telemetry["reward_square"] > 0)
        rate = (1 / telemetry["reward_count"].add_(valid)).clamp(min=_REWARD_EMA_RATE)
        telemetry.put("reward_square", telemetry["reward_square"].lerp(mean_square, rate), valid)
        telemetry.put("reward_scale", telemetry["reward_square"].sqrt().clamp(min=1e-12), valid)

    def transform(self, batch: Batch) -> Batch:
        return batch._replace(returns=batch.returns / self.telemetry["reward_scale"])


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


def atom_count(half_width: Tensor) -> Tensor:
    return 64 - 32 * (half_width >= 0.1) - 16 * (half_width >= 1)


class AdaptiveSupport(Component, CategoricalHead):
    """A C51 head whose support follows each branch's TD targets, in its centre, its width and its number of atoms.

    With fewer atoms, every second or fourth stays active, so each keeps about its value. The masked ones coincide with
    those. The target network's support trails as its weights do, and its distribution is projected onto the current
    one. Since the branches' supports differ, each branch bootstraps from itself alone.
    """

    num_atoms = _MAX_ATOMS
    required_settings: ClassVar = {
        "dqn.head": ("c51", "it steers the atoms"),
        "dqn.atoms": (_MAX_ATOMS, "it uses up to that many, and chooses their number and range itself"),
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        branches = len(context.branches)
        support = torch.linspace(-_INITIAL_HEADROOM, _INITIAL_HEADROOM, _MAX_ATOMS).repeat(branches, 1)
        self.support = nn.Buffer(support)
        self.trailing = nn.Buffer(support.clone())  # the target network's support
        self.active = nn.Buffer(torch.ones_like(support))
        self.gap = nn.Buffer(support[:, 1:2] - support[:, :1])  # between active atoms
        self.patience = nn.Buffer(torch.ones(branches, 1))  # each branch raises the discounts to this power
        self.atom_indices = nn.Buffer(torch.arange(_MAX_ATOMS), persistent=False)
        self.gauges = [
            Gauge("target_moments", "support", (2, branches), "run", smoothing=SLOW_SMOOTHING, logged=False),
            Gauge("headroom", "support", (branches,), "run", _INITIAL_HEADROOM),
            Gauge("atom_half_width", "support", (branches,), "run", _INITIAL_HEADROOM),
            Gauge("farthest_target", "support", (branches,), "run", logged=False),
            Gauge("atom_centre", "support", (branches,), "run"),
            *(Gauge(name, "support", (branches,)) for name in ("atom_count", "clip_rate")),
        ]

    def mask_atoms(self, outputs: Tensor) -> Tensor:
        return outputs + (1e4 * (self.active - 1))[:, None]

    def td_target(self, next_outputs: Tensor, returns: Tensor, discounts: Tensor) -> Tensor:
        target_atoms = torch.addcmul(returns[:, None, None], discounts[:, None, None] ** self.patience, self.trailing)
        self._unprojected = next_outputs.softmax(-1), target_atoms
        return project(*self._unprojected, self.support, self.gap) * self.active

    def on_round_start(self, learner: LearnerView) -> None:
        telemetry, config = self.telemetry, self.context.config
        count = telemetry["atom_count"].copy_(atom_count(telemetry["atom_half_width"]))[:, None]
        centre, half_width = telemetry["atom_centre"][:, None], telemetry["atom_half_width"][:, None]
        stride = _MAX_ATOMS // count
        self.gap.copy_(2 * half_width / (count - 1))
        self.support.copy_(torch.addcmul(centre - half_width, self.atom_indices // stride, self.gap))
        self.active.copy_(self.atom_indices % stride == 0)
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
