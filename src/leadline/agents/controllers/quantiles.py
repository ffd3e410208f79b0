"""The quantiles that IQN reports, and the level of its CVaR."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from leadline.agents.components.base import Component, Context, Lesson
from leadline.agents.components.iqn import REPORTED, Quantiles
from leadline.agents.controllers.measures import readiness_slots, watch_readiness
from leadline.training.telemetry import OPEN_LOOP, Gauge

if TYPE_CHECKING:
    from leadline.agents.algorithms.dqn import Dqn


def shifted(levels: Tensor, skew: Tensor) -> Tensor:
    return (levels + 0.05 * skew).clamp(0.01, 0.99)


def cvar_level(wanted: float, ready: Tensor) -> Tensor:
    """An untrained tail is noise, so at first the level is twice as wide."""
    return wanted + (min(2 * wanted, 1) - wanted) * (1 - ready)


class Levels(Component):
    usual: Tensor

    @classmethod
    def applies(cls, context: Context) -> bool:
        return "iqn" in context.config.agent.components

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.register_buffer("usual", torch.tensor(REPORTED), persistent=False)
        self.gauges = [
            Gauge("skew", "levels", pace=OPEN_LOOP),
            Gauge("quantile_levels", "levels", self.usual.shape),
            Gauge("cvar_level", "levels"),
            *readiness_slots("iqn_readiness", "levels"),
        ]

    def attach(self, learner: "Dqn") -> None:
        super().attach(learner)
        head = learner.parts["iqn"]
        assert isinstance(head, Quantiles)
        self._reported, self._level = head.reported, head.cvar_level

    def steer(self) -> None:
        telemetry, wanted = self.telemetry, self.context.config.components.cvar
        self._reported.copy_(telemetry["quantile_levels"].copy_(shifted(self.usual, telemetry["skew"])))
        self._level.copy_(telemetry["cvar_level"].copy_(cvar_level(wanted, telemetry["iqn_readiness"])))

    def watch(self, lesson: Lesson) -> None:
        spread, mean = torch.std_mean(outcomes := lesson.notes["outcomes"])
        self.telemetry.observe("skew", ((outcomes - mean) / (spread + 1e-9)).pow(3).mean(), lesson.finite)
        watch_readiness(self.telemetry, "iqn_readiness", lesson.losses["iqn"], lesson.finite)
