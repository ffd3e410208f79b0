"""Conservative Q-learning (Kumar and others, 2020): choices that the replay lacks are pushed down."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from leadline.agents.components.base import Context, ExtraLoss, Lesson
from leadline.training.telemetry import Gauge

if TYPE_CHECKING:
    from leadline.agents.algorithms.dqn import Dqn

_EASING = 0.01


class Conservative(ExtraLoss):
    """It is weak while scripts fill the replay, or the agent would copy them."""

    absent: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.register_buffer("absent", context.exists().log(), persistent=False)
        self.gauges = [Gauge("cql_weight", "cql"), Gauge("scripted_data", "cql")]

    def attach(self, learner: "Dqn") -> None:
        super().attach(learner)
        self._rounds, self._steps_held = learner.rounds, learner.replay.capacity // len(learner.env.observation)

    def steer(self) -> None:
        """The share of scripted data is a running mean over as many steps as the replay holds."""
        telemetry = self.telemetry
        telemetry["scripted_data"].lerp_(
            telemetry["scripted_share"], 1 / (self._rounds + 1).clamp(max=self._steps_held)
        )
        telemetry["cql_weight"].lerp_(self.context.config.components.cql * (1 - telemetry["scripted_data"]), _EASING)

    def loss(self, lesson: Lesson) -> Tensor:
        excess = torch.logsumexp(lesson.values + self.absent, -1) - lesson.taken_values
        return self.telemetry["cql_weight"].clone() * excess.mean()
