"""Controllers of the rewards that the DQN learns from. Results are always plain P&L."""

import torch
from torch import Tensor

from leadline.agents.components.base import Context, LearnerView, Lesson, ReplayTransform
from leadline.agents.env.actions import POSITIONS
from leadline.agents.experience.replay import Batch
from leadline.training.telemetry import Gauge

_REWARD_EMA_RATE = 0.002  # slow, since every Q-value that was learned is in units of the reward scale
_STATE_EMA_RATE, _MIN_VARIANCE = 0.02, 0.01
_OPPORTUNITY_COST, _ENTRY_BONUS = 0.05, 0.1  # at a divergence of 1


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


def state_divergence(first: Tensor, second: Tensor) -> Tensor:
    """Returns the mean of k / (1 + k) over the inputs, so that no single one saturates it.

    k is the symmetric KL divergence between two normals. Each argument holds their means and mean squares.
    """
    variance, other = ((moments[1] - moments[0].square()).clamp(min=0) + _MIN_VARIANCE for moments in (first, second))
    gap = (first[0] - second[0]).square()
    kl = ((variance + gap) / other + (other + gap) / variance) / 2 - 1
    return (kl / (1 + kl)).mean()


class DivergenceRewards(ReplayTransform):
    """Charges for staying flat and pays for entering, by how unlike the validation's states those of training are.

    An agent that has stopped trading sees an empty account throughout a validation, which raises the divergence.
    Both rewards fade, or holding a position would be worth something in a market with no edge.
    """

    biased_until = 0.3

    @classmethod
    def is_applicable(cls, context: Context) -> bool:
        return context.is_trading

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._inputs = context.names.index("position") + len(POSITIONS.account_inputs)  # any goals come after them
        shape = 2, self._inputs
        self.gauges = [
            *(Gauge(name, "divergence") for name in ("divergence", "opportunity_cost", "entry_bonus")),
            *(Gauge(f"{part}_states", "divergence", shape, logged=False) for part in ("training", "validation")),
            Gauge("is_validated", "divergence", logged=False),
        ]

    def on_validation(self, moments: Tensor) -> None:
        self.telemetry["validation_states"].copy_(moments)
        self.telemetry["is_validated"].fill_(1)

    def on_round_start(self, learner: LearnerView) -> None:
        telemetry = self.telemetry
        divergence = state_divergence(telemetry["training_states"], telemetry["validation_states"])
        telemetry["divergence"].copy_(divergence * telemetry["is_validated"])
        scale = telemetry["divergence"] * (1 - telemetry["progress"] / self.biased_until).clamp(min=0)
        telemetry["opportunity_cost"].copy_(_OPPORTUNITY_COST * scale)
        telemetry["entry_bonus"].copy_(_ENTRY_BONUS * scale)

    def transform(self, batch: Batch) -> Batch:
        was_flat, is_flat = (
            self.context.latest_input(obs, "position") == 0 for obs in (batch.observation, batch.later)
        )
        extra = torch.where(is_flat, -self.telemetry["opportunity_cost"], was_flat * self.telemetry["entry_bonus"])
        return batch._replace(returns=batch.returns + extra)

    def on_update(self, lesson: Lesson) -> None:
        obs = self.context.latest_obs(lesson.batch.observation)[:, : self._inputs]
        states = self.telemetry["training_states"]
        moments = torch.stack([obs, obs.square()]).mean(1)
        self.telemetry.put("training_states", states.lerp(moments, _STATE_EMA_RATE), lesson.is_finite)
