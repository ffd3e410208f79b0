"""Controllers of the loss: how far learning has come, each branch's shares of it, and the penalty for ill health."""

import torch
from torch import Tensor, nn

from leadline.agents.components.base import Component, Context, ExtraLoss, LearnerView, Lesson
from leadline.training.telemetry import SLOW_SMOOTHING, Gauge

_SHARED_LOSSES = "Q", "iqn", "ensemble"
_MAX_BALANCE = 4.0
_HEALTH = "mean_q", "atom_use", "q_spread", "feature_size"
_MIN_RELATIVE_VARIANCE = 0.1
_FIRST_ATOM_USE, _HOMEOSTASIS_WEIGHT = 0.85, 0.01


def smoothing_rate(error: Tensor) -> Tensor:
    return (error.abs() / (error.abs() + 0.01)).clamp(0.01, 0.3)


def loss_readiness(first_loss: Tensor, loss: Tensor) -> Tensor:
    return ((first_loss - loss) / first_loss.clamp(min=1e-12)).clamp(0, 1)


class Readiness(Component):
    """Measures the share of the untrained network's loss that is gone: IQN's, or without it C51's.

    The targets spread out as values are bootstrapped, so the first update's loss is no yardstick for later ones. The
    untrained loss is taken on each batch anew: it is that of a return of 0 for IQN, and of equal atoms for C51.
    """

    gauges = Gauge("readiness", "readiness"), Gauge("readiness_losses", "readiness", (2,), logged=False)

    def on_round_start(self, learner: LearnerView) -> None:
        self.telemetry["readiness"].copy_(loss_readiness(*self.telemetry["readiness_losses"]))

    def on_update(self, lesson: Lesson) -> None:
        name = "iqn" if "iqn" in lesson.losses else "Q"
        if name == "iqn":
            untrained = lesson.intermediates["iqn_td_target"].abs().mean(1) / 2
        else:
            untrained = (lesson.td_target.xlogy(lesson.td_target).sum(2) + self.telemetry["atom_count"].log()).mean(1)
        smoothed = self.telemetry["readiness_losses"]
        error = torch.stack([(untrained * lesson.importance_weights).mean(), lesson.losses[name]]) - smoothed
        self.telemetry.put("readiness_losses", smoothed + smoothing_rate(error[1]) * error, lesson.is_finite)


def choice_variance(lesson: Lesson, uniform_policy: Tensor) -> Tensor:
    """Returns the variance of the Q-values among each branch's choices, as a mean over the batch."""
    advantages = lesson.values - (lesson.values * uniform_policy).sum(-1, keepdim=True)
    return (advantages.square() * uniform_policy).sum(-1).mean(0)


def uniform_policy(context: Context) -> Tensor:
    mask = context.action_mask()
    return nn.Buffer(mask / mask.sum(1, keepdim=True), persistent=False)


def flatness(q_variance: Tensor, noise_variance: Tensor) -> Tensor:
    return (q_variance / (noise_variance + 1e-12)).clamp(0, 1)


def loss_shares(flatness: Tensor) -> Tensor:
    """Returns [3, branches]: 1 once Q-values stand out of the noise. Until then, the ensemble counts more than IQN."""
    shares = torch.stack([torch.ones_like(flatness), (1 + flatness) / 2, 2 - flatness])
    return shares / shares.mean(0)


def _td_losses(lesson: Lesson) -> Tensor:
    return (lesson.td_errors * lesson.importance_weights[:, None]).mean(0)


class LossShares(ExtraLoss):
    """Reweights each branch's losses of C51, IQN and the ensemble, by adding them again with their share less 1."""

    run_order = 1

    @classmethod
    def is_applicable(cls, context: Context) -> bool:
        return context.has_controller("noise") and bool({*_SHARED_LOSSES} & {*context.config.enabled})

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.uniform_policy = uniform_policy(context)
        self.gauges = [
            Gauge("flatness", "shares", (len(context.branches),), smoothing=SLOW_SMOOTHING),
            Gauge("loss_shares", "shares", (len(_SHARED_LOSSES), len(context.branches)), initial=1),
        ]

    def loss(self, lesson: Lesson) -> Tensor:
        losses, extras = lesson.branch_losses | {"Q": _td_losses(lesson)}, self.telemetry["loss_shares"] - 1
        weighted = [extra * losses[name] for name, extra in zip(_SHARED_LOSSES, extras, strict=True) if name in losses]
        return torch.stack(weighted).sum(0).mean()

    def on_update(self, lesson: Lesson) -> None:
        telemetry = self.telemetry
        ratio = flatness(choice_variance(lesson, self.uniform_policy), telemetry["noise_scale"].square())
        telemetry.observe("flatness", ratio, lesson.is_finite)
        telemetry["loss_shares"].copy_(loss_shares(telemetry["flatness"]))


def balance_factors(norms: Tensor) -> Tensor:
    """Returns the factors that give each branch's gradient the geometric mean of their norms."""
    logs = norms.clamp(min=1e-12).log()
    return (logs.mean() - logs).exp().clamp(1 / _MAX_BALANCE, _MAX_BALANCE)


class GradientBalance(ExtraLoss):
    """Scales each branch's TD loss, so that all send an equally large gradient into the head."""

    run_order = 1

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.choices = nn.Buffer(torch.arange(max(context.branches)), persistent=False)
        self.gauges = [
            Gauge("branch_balance", "balance", (len(context.branches),), initial=1),
            Gauge("branch_norms", "balance", (len(context.branches),), smoothing=SLOW_SMOOTHING, logged=False),
        ]

    def loss(self, lesson: Lesson) -> Tensor:
        return ((self.telemetry["branch_balance"] - 1) * _td_losses(lesson)).mean()

    def on_update(self, lesson: Lesson) -> None:
        errors = (lesson.taken_outputs.softmax(-1) - lesson.td_target) * lesson.importance_weights[:, None, None]
        by_choice = torch.einsum("nbc,nba->bca", (lesson.batch.actions[..., None] == self.choices).float(), errors)
        self.telemetry.observe("branch_norms", by_choice.flatten(1).norm(dim=1), lesson.is_finite)
        self.telemetry["branch_balance"].copy_(balance_factors(self.telemetry["branch_norms"]))


def target_rate(readiness: Tensor) -> Tensor:
    return 0.3 * (1 - readiness) + 0.01 * readiness


def even_mean(probs: Tensor, support: Tensor) -> Tensor:
    """Returns the mean Q-value, with a gradient that moves every Q-value equally far.

    A push on the logits moves a Q-value in proportion to its return's variance, which would act as risk aversion.
    """
    q = (probs * support).sum(-1)
    variance = ((probs * support.square()).sum(-1) - q.square()).detach()
    weights = 1 / variance.clamp(min=_MIN_RELATIVE_VARIANCE * variance.mean() + 1e-12)
    return q.detach().mean() + ((q - q.detach()) * weights).sum() / weights.sum()


class Homeostasis(ExtraLoss):
    """Penalises four measures of health for leaving their targets. Mean Q's is 0, and the others follow their measure.

    So it resists sudden change, and the more so as the agent becomes ready.
    """

    run_order = 1

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.uniform_policy = uniform_policy(context)
        self.follows = nn.Buffer(torch.tensor([name != "mean_q" for name in _HEALTH]).float(), persistent=False)
        self.gauges = [
            Gauge("homeostasis_penalty", "homeostasis"),
            *(
                Gauge(f"{name}_target", "homeostasis", initial=_FIRST_ATOM_USE * (name == "atom_use"))
                for name in _HEALTH
            ),
        ]
        self._targets = [gauge.name for gauge in self.gauges[1:]]

    def attach(self, learner: LearnerView) -> None:
        self._support = learner.network.get_buffer("parts.with_adaptive_support.support")

    def loss(self, lesson: Lesson) -> Tensor:
        probs = lesson.taken_outputs.softmax(-1)
        mass = probs.mean(0)
        atom_use = (-(mass * (mass + 1e-9).log()).sum(1) / self.telemetry["atom_count"].log()).mean()
        q_spread = (choice_variance(lesson, self.uniform_policy).mean() + 1e-9).sqrt()
        feature_size = (lesson.features.square().mean() + 1e-9).sqrt()
        measures = torch.stack([even_mean(probs, self._support), atom_use, q_spread, feature_size])
        lesson.intermediates["health"] = measures
        return _HOMEOSTASIS_WEIGHT * (measures - self.telemetry.span(self._targets)).square().sum()

    def on_update(self, lesson: Lesson) -> None:
        targets, rate = self.telemetry.span(self._targets), self.follows * target_rate(self.telemetry["readiness"])
        targets.copy_(torch.where(lesson.is_finite, targets.lerp(lesson.intermediates["health"], rate), targets))
        self.telemetry.put("homeostasis_penalty", lesson.losses["adaptive_homeostasis"], lesson.is_finite)
