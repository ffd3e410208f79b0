"""Controllers of how actions are chosen: exploration noise, trading activity, IQN's CVaR and the risk rules."""

import torch
from torch import Tensor, nn

from leadline.agents.components.base import Component, Context, LearnerView, Lesson
from leadline.agents.components.extra_losses import QUANTILE_LEVELS, ImplicitQuantiles
from leadline.agents.components.replay_transforms import HAS_GOAL
from leadline.agents.env.actions import HOLD
from leadline.agents.env.trading_env import TradingEnv
from leadline.agents.networks.policy import NoisyLinear
from leadline.training.telemetry import SLOW_SMOOTHING, Gauge

_TARGET_ENTROPY = 0.7  # of the maximum, at the start
_NOISE_GAIN, _NOISE_LEVEL_RANGE, _FIRST_NOISE_LEVEL = 0.005, (1e-3, 1.0), 0.05
_ENTROPY_SAMPLE_SIZE = 128  # actions; with fewer envs than this, it spans several steps
_FULL_READINESS = 1 - 0.5**0.5  # what a normal return's true quantiles save, since the rest of the loss is its noise
_DIRECTION_SIGNS = -1.0, 0.0, 1.0, 0.0  # of short, hold, long and flat
_ACTIVITY_GAUGES = "trade_rate", "holding_time", "entry_threshold"
_TRADE_EMA_RATE = 0.01  # per closed trade


def next_noise_level(level: Tensor, entropy: Tensor, num_choices: Tensor, progress: Tensor) -> Tensor:
    target = _TARGET_ENTROPY * (1 - progress) * num_choices.log()
    return (level + _NOISE_GAIN * (target - entropy)).clamp(*_NOISE_LEVEL_RANGE)


class ExplorationNoise(Component):
    """Makes the head a noisy layer, and sets its sigma to hold each branch's action entropy at a target.

    The target falls to 0 over the run: a branch learns the value of its choices under what the others choose, so they
    must end by choosing as the trained agent will.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.num_choices = nn.Buffer(torch.tensor(context.branches).float(), persistent=False)
        self.choices = nn.Buffer(torch.arange(max(context.branches)), persistent=False)
        streams = torch.tensor(context.branches) + 1  # a branch has a value, and an advantage for each choice
        self.branch_of_row = nn.Buffer(torch.repeat_interleave(streams * context.config.dqn.atoms), persistent=False)
        self.gauges = [
            Gauge("action_shares", "noise", context.action_mask().shape, logged=False),
            Gauge("noise_level", "noise", self.num_choices.shape, initial=_FIRST_NOISE_LEVEL),
            Gauge("noise_scale", "noise", self.num_choices.shape),
        ]

    def attach(self, learner: LearnerView) -> None:
        head = learner.network.head
        assert isinstance(head, NoisyLinear)
        self._sigma = head.spread

    def on_round_start(self, learner: LearnerView) -> None:
        telemetry, actions = self.telemetry, learner.n_step_buffer.latest_actions
        frequencies = (actions[..., None] == self.choices).float().mean(0)
        smoothed = telemetry["action_shares"].lerp_(frequencies, min(len(actions) / _ENTROPY_SAMPLE_SIZE, 1))
        probs = smoothed / smoothed.sum(1, keepdim=True)
        entropy = -probs.xlogy(probs).sum(1)
        level = telemetry["noise_level"].copy_(
            next_noise_level(telemetry["noise_level"], entropy, self.num_choices, telemetry["progress"])
        )
        sigma = telemetry["noise_scale"].copy_(level * telemetry["atom_half_width"].clamp(min=1))
        self._sigma.copy_(sigma[self.branch_of_row, None])


def extra_epsilon(trade_rate: Tensor) -> Tensor:
    return 0.1 * (1 - trade_rate / 0.01).clamp(min=0)


def holding_discount(discount: float, holding_time: Tensor) -> Tensor:
    """Returns a discount whose horizon is about the holding time, and from one to two times that of `discount`."""
    return (1 - 1 / holding_time.clamp(min=1)).clamp(discount, (1 + discount) / 2 if discount else 0)


def competence(readiness: Tensor) -> Tensor:
    """Returns the readiness as a share of what a noisy market allows, from 0 to 1."""
    return (readiness / _FULL_READINESS).clamp(max=1)


def entry_threshold(trade_rate: Tensor, readiness: Tensor) -> Tensor:
    return 0.02 * (1 - competence(readiness)) + 0.1 * (trade_rate - 0.7).clamp(min=0)


class TradingActivity(Component):
    """Sets epsilon, the discounts and a threshold for entries, from the greedy actions."""

    @classmethod
    def is_applicable(cls, context: Context) -> bool:
        return context.targets_positions

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.threshold = nn.Buffer(torch.zeros(()))
        self.signs = nn.Buffer(torch.zeros_like(context.action_mask()), persistent=False)
        self.signs[0] = torch.tensor(_DIRECTION_SIGNS)
        self.gauges = [
            # The fractions of decisions that change sides, end in a position, exit one, and begin in one.
            Gauge("conduct", "trading", (4,), smoothing=SLOW_SMOOTHING, logged=False),
            *(Gauge(name, "trading") for name in _ACTIVITY_GAUGES),
            Gauge("discount", "trading", (len(context.branches),), initial=context.config.agent.discount),
        ]

    def on_round_start(self, learner: LearnerView) -> None:
        telemetry, context = self.telemetry, self.context
        trade_rate, _, exit_rate, begins_in_position = telemetry["conduct"]
        holding_time = begins_in_position / exit_rate.clamp(min=1e-3)
        threshold = entry_threshold(trade_rate, telemetry["readiness"])
        telemetry.span(_ACTIVITY_GAUGES).copy_(torch.stack([trade_rate, holding_time, threshold]))
        telemetry["epsilon"].add_(extra_epsilon(trade_rate)).clamp_(max=1)
        # An order's type and urgency stop mattering once it is filled, so only direction and size look further.
        telemetry["discount"][:2] = holding_discount(context.config.agent.discount, holding_time)
        self.threshold.copy_(threshold)

    def adjust_scores(self, scores: Tensor, features: Tensor, stacked_obs: Tensor, *, exploring: bool) -> Tensor:
        side = self.context.latest_input(stacked_obs, "position").sign()
        is_entry = self.signs.abs() * (self.signs != side[:, None, None])
        return torch.addcmul(scores, is_entry, self.threshold, value=-1)

    def on_update(self, lesson: Lesson) -> None:
        side = self.context.latest_input(lesson.batch.later, "position").sign()
        direction = lesson.next_actions[:, 0]
        next_side = torch.where(direction == HOLD, side, self.signs[0, direction])
        trades, in_position = next_side != side, side != 0
        activity = torch.stack([trades, next_side != 0, trades & in_position, in_position]).float()
        if HAS_GOAL in self.context.names:  # an env with a goal trades for the goal, so it is left out
            no_goal = 1 - self.context.latest_input(lesson.batch.later, HAS_GOAL)
            activity = activity * (no_goal / no_goal.mean().clamp(min=1e-9))
        self.telemetry.observe("conduct", activity.mean(1), lesson.is_finite)


def skewed_levels(levels: Tensor, skew: Tensor) -> Tensor:
    return (levels + 0.05 * skew.clamp(-3, 3)).clamp(0.01, 0.99)


def cvar_level(final_level: float, readiness: Tensor) -> Tensor:
    """Starts at the plain mean, since an untrained tail is noise."""
    return 1 + (final_level - 1) * competence(readiness)


class QuantileLevels(Component):
    """Sets the five levels that each branch of IQN learns and acts on, and the level of its CVaR."""

    @classmethod
    def is_applicable(cls, context: Context) -> bool:
        return "iqn" in context.config.enabled

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.default_levels = nn.Buffer(torch.tensor(QUANTILE_LEVELS), persistent=False)
        self.gauges = [
            Gauge("skew", "levels", (len(context.branches),), smoothing=SLOW_SMOOTHING),
            Gauge("cvar_level", "levels"),
        ]

    def on_round_start(self, learner: LearnerView) -> None:
        telemetry, final_level = self.telemetry, self.context.config.components.cvar
        iqn = learner.components["iqn"]
        assert isinstance(iqn, ImplicitQuantiles)
        iqn.levels.copy_(skewed_levels(self.default_levels, telemetry["skew"][:, None]))
        iqn.cvar_level.copy_(telemetry["cvar_level"].copy_(cvar_level(final_level, telemetry["readiness"])))

    def on_update(self, lesson: Lesson) -> None:
        centred = lesson.taken_values - lesson.taken_values.mean(0)
        skew = centred.pow(3).mean(0) / (centred.square().mean(0) + 1e-12) ** 1.5
        self.telemetry.observe("skew", skew, lesson.is_finite)


def pool_trades(per_trade: Tensor, num_pooled: Tensor, closed: Tensor) -> Tensor:
    """Updates the means per trade of wins, losses, amount won and amount lost, given their sums over new trades."""
    count = closed[0] + closed[1]
    rate = (1 - (1 - _TRADE_EMA_RATE) ** count).maximum(count / (num_pooled + count).clamp(min=1))
    return per_trade.lerp(closed / count.clamp(min=1), rate)


def kelly_fraction(per_trade: Tensor) -> Tensor:
    """Returns p - (1 - p) / b, where p is the win rate and b is the mean win over the mean loss."""
    win_rate, _, won, lost = per_trade.unbind()
    return (win_rate - win_rate * lost / won.clamp(min=1e-9)).clamp(min=0)


class PooledRiskStatistics(Component):
    """Pools the Kelly cap's statistics and the trailing stop's ATR over the envs, and starts new accounts from them.

    A training episode is too short to measure either. Validation and backtests are left alone.
    """

    gauges = (
        Gauge("trade_statistics", "risk", (4,), "never", logged=False),
        Gauge("trades_closed", "risk", resets="never", logged=False),
        *(Gauge(name, "risk") for name in ("kelly", "stop_distance")),
    )

    @classmethod
    def is_applicable(cls, context: Context) -> bool:
        return context.is_trading and "cap" in context.names

    def attach(self, learner: LearnerView) -> None:
        env = learner.unwrapped_env
        assert isinstance(env, TradingEnv)
        self._trades, self._kelly = env.account_fields("local", "wins", 4), env.account_fields("local", "kelly")
        self._atr, self._atr_periods = env.account_fields("atr", "mean"), env.account_fields("atr", "periods")
        self._decisions = env.env_field("decisions")[:, None]
        self._counted = learner.extra_state["counted_trades"] = self._trades.clone()

    def on_round_start(self, learner: LearnerView) -> None:
        telemetry, is_new = self.telemetry, self._decisions == 0
        per_trade, num_pooled = telemetry["trade_statistics"], telemetry["trades_closed"]
        closed = ((self._trades - self._counted) * ~is_new).sum(0).float()
        per_trade.copy_(pool_trades(per_trade, num_pooled, closed))
        effective_count = num_pooled.add_(closed[:2].sum()).clamp(max=1 / _TRADE_EMA_RATE)
        self._counted.copy_(self._trades.copy_(torch.where(is_new, per_trade * effective_count, self._trades)))
        self._kelly.copy_(torch.where(is_new, telemetry["kelly"].copy_(kelly_fraction(per_trade)), self._kelly))

        has_atr = self._atr_periods > 0
        atr = (self._atr * has_atr).sum() / has_atr.sum().clamp(min=1)
        telemetry["stop_distance"].copy_(atr * (self.context.config.risk.trailing_stop / 2))  # the ATR is in half ticks
        needs_atr = is_new & ~has_atr & (atr > 0)
        self._atr.copy_(torch.where(needs_atr, atr, self._atr))
        self._atr_periods.add_(needs_atr)
