"""The running size of the returns, in whose units all else is measured."""

from typing import TYPE_CHECKING

from leadline.agents.components.base import Context, ReplayTransform
from leadline.agents.replay import Batch
from leadline.training.telemetry import Gauge

if TYPE_CHECKING:
    from leadline.agents.algorithms.dqn import Dqn

_PACE = 0.002  # slow, since every value that was learned is in these units


class RewardScale(ReplayTransform):
    rank = -1

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.gauges = [
            Gauge("reward_scale", "scale", resets="run", initial=1),
            *(Gauge(name, "scale", resets="run", logged=False) for name in ("reward_square", "reward_count")),
        ]

    def attach(self, learner: "Dqn") -> None:
        super().attach(learner)
        self._window = learner.window

    def steer(self) -> None:
        """A root mean square, from the first return that is not 0 on."""
        telemetry, square = self.telemetry, self._window.latest()[1].square().mean()
        counts = square.isfinite() & (square + telemetry["reward_square"] > 0)
        pace = (1 / telemetry["reward_count"].add_(counts)).clamp(min=_PACE)
        telemetry.put("reward_square", telemetry["reward_square"].lerp(square, pace), counts)
        telemetry.put("reward_scale", telemetry["reward_square"].sqrt().clamp(min=1e-12), counts)

    def transform(self, batch: Batch) -> Batch:
        return batch._replace(returns=batch.returns / self.telemetry["reward_scale"])
