"""The built-in extra losses: `iqn`, `ensemble`, `cql`, `iql`, `regime-gate` and `aux`."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from leadline.agents.components.base import Context, ExtraLoss, LearnerView, Lesson, Samples, gather_actions, small_mlp
from leadline.training.telemetry import Gauge

QUANTILE_LEVELS = 0.05, 0.25, 0.5, 0.75, 0.95
_LEVEL_EDGES = 0, 0.15, 0.375, 0.625, 0.85, 1  # half way between those
_NUM_COSINES, _NUM_SAMPLES, _GRID_SIZE = 32, 16, 64  # IQN's embedding, its levels in an update, and those for CVaR
_NUM_BOOTSTRAP_MASKS = 1021  # a prime, so that one env's rows do not all get the same mask
_CQL_EMA_RATE = 0.01
_MIN_BRANCH_WEIGHT = 0.25  # of the default weight, so that a branch can find out when it starts to matter
_REGIMES = "falling", "rising", "quiet", "ordinary", "choppy"
_MAX_ADVANTAGE = 0.5  # in spreads, so that poor actions are still learned well enough to be avoided
_MAX_MOVE = 5  # in units of volatility


def pinball_loss(quantiles: Tensor, levels: Tensor, targets: Tensor) -> Tensor:
    """Returns [batch, branches]. `quantiles` is [batch, branches, levels], and `targets` is [batch, samples]."""
    errors = targets[:, None, None] - quantiles[..., None]
    return (errors * (levels[..., None] - (errors < 0).float())).mean((2, 3))


def tail_weights(cvar_level: Tensor, edges: Tensor) -> Tensor:
    """Returns the weights of quantiles in their CVaR less their mean. Each stands for the levels between two edges."""
    return edges.minimum(cvar_level).diff() / cvar_level - edges.diff()


class ImplicitQuantiles(ExtraLoss):
    """`iqn` adds an implicit quantile head (Dabney and others, 2018), so that the agent can act on CVaR.

    It learns at random levels and at five of each branch's own. Where a controller moves those, it acts on them.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._shape = context.action_mask().shape
        self._acts_on_levels = context.has_controller("levels")
        self.embed = nn.Linear(_NUM_COSINES, context.width)
        self.head = nn.Linear(context.width, self._shape.numel())
        self.cvar_level = nn.Buffer(torch.tensor(context.config.components.cvar))
        self.levels = nn.Buffer(
            torch.tensor(QUANTILE_LEVELS).repeat(self._shape[0], 1), persistent=self._acts_on_levels
        )
        self.edges = nn.Buffer(torch.tensor(_LEVEL_EDGES), persistent=False)
        self.frequencies = nn.Buffer(math.pi * torch.arange(_NUM_COSINES), persistent=False)
        self.grid = nn.Buffer((torch.arange(_GRID_SIZE) + 0.5) / _GRID_SIZE, persistent=False)
        self.gauges = [Gauge("return_quantiles", "iqn", (len(QUANTILE_LEVELS),))]

    def _embed_levels(self, levels: Tensor) -> Tensor:
        return torch.relu(self.embed((levels[..., None] * self.frequencies).cos()))

    def _weights_at(self, embedded: Tensor) -> Tensor:
        """Folds embedded levels, [branches, levels, width], into the head: [branches, choices, levels, width]."""
        return self.head.weight.view(*self._shape, 1, -1) * embedded[:, None]

    def quantiles(self, features: Tensor, levels: Tensor) -> Tensor:
        """Returns the return's quantiles at [branches, levels], as [batch, branches, choices, levels]."""
        weights = self._weights_at(self._embed_levels(levels))
        return (features @ weights.flatten(0, 2).T).view(-1, *weights.shape[:3]) + self.head.bias.view(*self._shape, 1)

    def sample(self, features: Tensor) -> Tensor:
        """Returns a draw of each choice's return, as [batch, branches, choices]."""
        quantiles = self.quantiles(features, self.grid[2::4].expand(self._shape[0], -1))
        drawn = torch.randint_like(quantiles[..., :1], quantiles.shape[-1], dtype=torch.int64)
        return quantiles.gather(-1, drawn)[..., 0]

    def adjust_scores(self, scores: Tensor, features: Tensor, stacked_obs: Tensor, *, exploring: bool) -> Tensor:
        """Adds the CVaR less the mean. The head is linear, so a mean of quantiles needs only the mean embedding."""
        if self._acts_on_levels:
            embedded = (tail_weights(self.cvar_level, self.edges) @ self._embed_levels(self.levels))[:, None]
            return scores + (features @ self._weights_at(embedded).flatten(0, 2).T).view_as(scores)
        tail, whole = self._embed_levels(torch.stack([self.grid * self.cvar_level, self.grid])).mean(1)
        return scores + torch.mm(features * (tail - whole), self.head.weight.T).view_as(scores)

    def loss(self, lesson: Lesson) -> Tensor:
        batch = lesson.batch
        # Stratified sampling, so that no batch misses a tail.
        strata = self.grid[:: _GRID_SIZE // _NUM_SAMPLES] - self.grid[0]
        drawn = strata + self.grid.new_empty(2, 1, _NUM_SAMPLES).uniform_() / _NUM_SAMPLES
        levels, next_levels = drawn.expand(-1, self._shape[0], -1)
        levels = torch.cat([levels, self.levels], 1)
        with torch.no_grad():
            next_quantiles = lesson.target_copy(self).quantiles(lesson.next_features, next_levels)
            next_returns = gather_actions(next_quantiles, lesson.next_actions).mean(1)
            td_target = batch.returns[:, None] + batch.discounts[:, None] * next_returns
        quantiles = gather_actions(self.quantiles(lesson.features, levels), batch.actions)
        lesson.intermediates |= {"quantiles": quantiles[..., _NUM_SAMPLES:], "iqn_td_target": td_target}
        losses = pinball_loss(quantiles, levels, td_target) * lesson.importance_weights[:, None]
        return lesson.branch_losses.setdefault("iqn", losses.mean(0)).mean()

    def on_update(self, lesson: Lesson) -> None:
        self.telemetry["return_quantiles"].copy_(lesson.intermediates["quantiles"].mean((0, 1)))


class BootstrappedEnsemble(ExtraLoss):
    """`ensemble` adds bootstrapped heads with randomised priors (Osband and others, 2016 and 2018).

    Where the heads disagree, the agent explores in training, and trades small afterwards.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._config = context.config.components
        self._shape = *context.action_mask().shape, self._config.heads
        self.heads = nn.Linear(context.width, math.prod(self._shape))
        # A fixed random function, which a head can cancel only where it has data.
        self.prior = nn.Buffer(torch.randn(self.heads.out_features, context.inputs) * 0.3 / context.inputs**0.5)
        self.masks = nn.Buffer(2.0 * torch.randint(2, (_NUM_BOOTSTRAP_MASKS, 1, self._config.heads)))
        self.size_penalty = nn.Buffer(torch.zeros(self._shape[:2]), persistent=False)
        if context.targets_positions:
            self.size_penalty[1, :3] = torch.tensor([0, 0.5, 1])
        self.gauges = [Gauge("disagreement", "ensemble")]

    def q_values(self, features: Tensor, stacked_obs: Tensor) -> Tensor:
        """Returns [batch, branches, choices, heads]."""
        flat = self.heads(features) + functional.linear(self.context.latest_obs(stacked_obs), self.prior)
        return torch.unflatten(flat, 1, self._shape)

    def adjust_scores(self, scores: Tensor, features: Tensor, stacked_obs: Tensor, *, exploring: bool) -> Tensor:
        std = self.q_values(features, stacked_obs).std(-1)
        if exploring:
            return scores + self._config.optimism * std
        return torch.addcmul(scores, std[:, :1].mean(2, keepdim=True), self.size_penalty, value=-self._config.shrink)

    def loss(self, lesson: Lesson) -> Tensor:
        """Each head learns from a different half of the replay buffer, and bootstraps from its target head."""
        batch = lesson.batch
        with torch.no_grad():
            next_q = lesson.target_copy(self).q_values(lesson.next_features, batch.later)
            next_q = gather_actions(next_q, lesson.next_actions).mean(1, keepdim=True)
            td_target = batch.returns[:, None, None] + batch.discounts[:, None, None] * next_q
            weights = self.masks[batch.indices % _NUM_BOOTSTRAP_MASKS] * lesson.importance_weights[:, None, None]
        q = gather_actions(self.q_values(lesson.features, batch.observation), batch.actions)
        lesson.intermediates["ensemble_q"] = q
        return lesson.branch_losses.setdefault("ensemble", ((q - td_target).square() * weights).mean((0, 2))).mean()

    def on_update(self, lesson: Lesson) -> None:
        self.telemetry["disagreement"].copy_(lesson.intermediates["ensemble_q"].std(-1).mean())


class ConservativeQ(ExtraLoss):
    """`cql` pushes down the Q-values of choices that the replay buffer lacks (Kumar and others, 2020).

    It is weak while scripted strategies fill the buffer, or the agent would copy them.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.log_action_mask = nn.Buffer(context.action_mask().log(), persistent=False)
        self.gauges = [Gauge("cql_weight", "cql"), Gauge("scripted_data", "cql")]

    def on_round_start(self, learner: LearnerView) -> None:
        steps_in_replay = learner.replay.capacity // learner.replay.num_envs
        rate = 1 / (learner.rounds + 1).clamp(max=steps_in_replay)  # a mean over the steps that the buffer holds
        scripted_data = self.telemetry["scripted_data"].lerp_(self.telemetry["scripted_share"], rate)
        self.telemetry["cql_weight"].lerp_(self.context.config.components.cql * (1 - scripted_data), _CQL_EMA_RATE)

    def loss(self, lesson: Lesson) -> Tensor:
        penalty = torch.logsumexp(lesson.values + self.log_action_mask, -1) - lesson.taken_values
        return self.telemetry["cql_weight"].clone() * penalty.mean()


def expectile_losses(errors: Tensor, expectiles: Tensor) -> Tensor:
    return (expectiles - (errors < 0).float()).abs() * errors.square()


class ExpectileValues(ExtraLoss):
    """`iql` adds a high and a low expectile of the taken actions' Q-values (Kostrikov and others, 2021).

    A TD error then counts by its action's advantage over their middle, in units of their spread.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        config = context.config.components
        self.high, self.low = (small_mlp(context.width, config.hidden, 1) for _ in range(2))
        self.expectiles = nn.Buffer(torch.tensor([config.expectile, 1 - config.expectile]), persistent=False)
        self.gauges = [Gauge("value_spread", "iql")]

    def loss(self, lesson: Lesson) -> Tensor:
        values, q = torch.cat([self.high(lesson.features), self.low(lesson.features)], 1), lesson.taken_values.detach()
        with torch.no_grad():
            spread = lesson.intermediates["value_spread"] = values.diff().abs().mean() + 1e-6
            weights = ((q - values.mean(1, keepdim=True)) / spread).clamp(-_MAX_ADVANTAGE, _MAX_ADVANTAGE).exp()
            extra = (weights / weights.mean() - 1) * lesson.importance_weights[:, None]
        value_loss = expectile_losses(q[..., None] - values[:, None], self.expectiles).mean()
        return value_loss + (extra * lesson.td_errors).mean()

    def on_update(self, lesson: Lesson) -> None:
        self.telemetry["value_spread"].copy_(lesson.intermediates["value_spread"])


class RegimeGate(ExtraLoss):
    """`regime-gate` weights each branch's TD error by its importance, which it predicts from the market's regime.

    Importance is the range of a branch's Q-values. Trained on the weighted errors, a gate would favour the easiest.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.gate = nn.Linear(context.inputs, len(context.branches))
        nn.init.zeros_(self.gate.weight)
        nn.init.zeros_(self.gate.bias)
        self.regime_mask = nn.Buffer(context.regime_mask(), persistent=False)
        self.log_action_mask = nn.Buffer(context.action_mask().log(), persistent=False)
        self.gauges = [Gauge("branch_importance", "regime-gate", (len(context.branches),))]

    def loss(self, lesson: Lesson) -> Tensor:
        log_probs: Tensor = self.gate(self.context.latest_obs(lesson.batch.observation) * self.regime_mask)
        log_probs = log_probs.log_softmax(-1)
        q = lesson.values.detach()
        with torch.no_grad():
            q_range = (q + self.log_action_mask).amax(-1) - (q - self.log_action_mask).amin(-1) + 1e-9
            probs = lesson.intermediates["branch_importance"] = log_probs.exp()
            extra = (1 - _MIN_BRANCH_WEIGHT) * (probs * probs.shape[1] - 1) * lesson.importance_weights[:, None]
        return (extra * lesson.td_errors).mean() - (q_range / q_range.sum(1, keepdim=True) * log_probs).sum(1).mean()

    def on_update(self, lesson: Lesson) -> None:
        self.telemetry["branch_importance"].copy_(lesson.intermediates["branch_importance"].mean(0))


def regime_label(net_move: Tensor, mean_square_move: Tensor) -> Tensor:
    """Returns an index into `_REGIMES`. Both arguments are per step, in units of volatility."""
    sideways = 2 + (mean_square_move > 0.25).long() + (mean_square_move > 1).long()
    return torch.where(net_move.abs() > 1, (net_move > 0).long(), sideways)


class AuxiliaryHeads(ExtraLoss):
    """`aux` predicts the market's next move and regime. Its targets come with the rewards, and are never observed."""

    on_policy = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.head = small_mlp(context.width, context.config.components.hidden, 1 + len(_REGIMES))
        self._steps = context.config.dqn.n_step if context.config.agent.algo == "dqn" else 1
        self.gauges = [Gauge("aux_losses", "aux", (2,))]

    def loss(self, lesson: Samples) -> Tensor:
        config = self.context.config
        move_sum, square_sum = lesson.batch.moves.T
        net_move = (move_sum * self._steps**-0.5).clamp(-_MAX_MOVE, _MAX_MOVE)
        predicted_move, logits = torch.split(self.head(lesson.features), [1, len(_REGIMES)], 1)
        log_prob = logits.log_softmax(1).gather(1, regime_label(net_move, square_sum / self._steps)[:, None])
        losses = torch.cat([(predicted_move - net_move[:, None]).square(), -log_prob], 1).mean(0)
        lesson.intermediates["aux_losses"] = losses
        return config.components.aux * losses.sum()

    def on_update(self, lesson: Samples) -> None:
        self.telemetry["aux_losses"].copy_(lesson.intermediates["aux_losses"])
