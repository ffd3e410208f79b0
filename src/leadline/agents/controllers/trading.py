"""Exploration, discounts and the threshold for entries, from how the agent would trade."""

import torch
from torch import Tensor

from leadline.agents.components.base import Component, Context, Lesson
from leadline.agents.controllers.measures import readiness_slots, watch_readiness
from leadline.agents.env.trading_env import HOLD
from leadline.training.telemetry import OPEN_LOOP, Gauge

_SIDES = -1.0, 0.0, 1.0, 0.0  # of short, hold, long and flat


def _strangeness(divergence: float) -> float:
    return min(max(divergence - 0.5, 0), 1)


def extra_epsilon(trade_rate: Tensor, divergence: float) -> Tensor:
    return 0.1 * (1 - trade_rate / 0.01).clamp(min=0) + 0.1 * _strangeness(divergence)


def holding_discount(usual: float, holding_time: Tensor) -> Tensor:
    """It looks about as far ahead as a position is held, and at most twice as far as usual."""
    return (1 - 1 / holding_time.clamp(min=1)).clamp(usual, (1 + usual) / 2 if usual else 0)


def entry_threshold(trade_rate: Tensor, ready: Tensor, divergence: float) -> Tensor:
    return 0.02 * (1 - ready) + 0.1 * (trade_rate - 0.7).clamp(min=0) + 0.05 * _strangeness(divergence)


def push_from_flat(held: Tensor, ready: Tensor) -> Tensor:
    return 0.1 * (1 - held / 0.05).clamp(min=0) * (2 - ready)


class Trading(Component):
    """The rates are those of the best actions, without exploration. The push acts only in training."""

    threshold: Tensor
    sides: Tensor

    @classmethod
    def applies(cls, context: Context) -> bool:
        return context.trades

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.register_buffer("threshold", torch.zeros(()))
        self.register_buffer("sides", torch.zeros_like(context.exists()), persistent=False)
        self.sides[0] = torch.tensor(_SIDES)
        self.gauges = [
            # The shares of decisions that change sides, that end in a position, that leave one, and that begin in one.
            Gauge("conduct", "trading", (4,), pace=OPEN_LOOP, logged=False),
            *(Gauge(name, "trading") for name in ("trade_rate", "holding_time", "entry_threshold", "push_from_flat")),
            Gauge("discount", "trading", (len(context.branches),), initial=context.config.agent.discount),
            Gauge("divergence", "trading", initial=context.divergence),
            *readiness_slots("readiness", "trading"),
        ]

    def steer(self) -> None:
        telemetry, context = self.telemetry, self.context
        (rate, held, left, begun), ready = telemetry["conduct"], telemetry["readiness"]
        holding_time, threshold = begun / left.clamp(min=1e-3), entry_threshold(rate, ready, context.divergence)
        found = torch.stack([rate, holding_time, threshold, push_from_flat(held, ready)])
        telemetry.span(("trade_rate", "holding_time", "entry_threshold", "push_from_flat")).copy_(found)
        telemetry["epsilon"].add_(extra_epsilon(rate, context.divergence)).clamp_(max=1)
        # An order's type and urgency stop mattering once it is filled, so only direction and size look further.
        telemetry["discount"][:2] = holding_discount(context.config.agent.discount, holding_time)
        self.threshold.copy_(threshold)

    def advise(self, scores: Tensor, features: Tensor, stacked: Tensor, *, exploring: bool) -> Tensor:
        enters = self.sides.abs() * (self.sides != self.context.column(stacked, "position").sign()[:, None, None])
        return torch.addcmul(
            scores, enters, self.telemetry["push_from_flat"] - self.threshold if exploring else -self.threshold
        )

    def watch(self, lesson: Lesson) -> None:
        side, direction = self.context.column(lesson.batch.later, "position").sign(), lesson.later_actions[:, 0]
        wanted = torch.where(direction == HOLD, side, self.sides[0, direction])
        changes, begins = wanted != side, side != 0
        conduct = torch.stack([changes, wanted != 0, changes & begins, begins]).float()
        if "has_goal" in self.context.names:  # a lane with a goal trades for that
            plain = 1 - self.context.column(lesson.batch.later, "has_goal")
            conduct = conduct * (plain / plain.mean().clamp(min=1e-9))
        self.telemetry.observe("conduct", conduct.mean(1), lesson.finite)
        watch_readiness(self.telemetry, "readiness", lesson.losses["Q"], lesson.finite)
