"""Controllers of the update: warm-up, Adam's hyperparameters, the clipping of outliers and the losses' weights."""

import torch
from torch import Tensor, nn

from leadline.agents.components.base import Component, Context, Encoder, ExtraLoss, LearnerView, Lesson, ReplayTransform
from leadline.agents.experience.replay import Batch
from leadline.training.telemetry import SLOW_SMOOTHING, Gauge

_FAST_EMA_RATE, _SLOW_EMA_RATE = 0.1, 0.001
_GROUPS = "parts", "trunk", "head"  # of parameters, by the network's attribute that holds them
_HYPERPARAMETERS = "beta1", "beta2", "adam_epsilon", "weight_decay", "l1"  # each has a value per group
_LIMITS = "gradient_clip", "weight_bound", "moment_bound"
_PERCENTILE_SAMPLE_SIZE = 1024  # of the matrices' entries
_CLIP_FACTOR, _WEIGHT_BOUND_FACTOR, _MOMENT_BOUND_FACTOR = 3, 20, 100
_MIN_BOUNDS = 100.0, 10.0  # on returns and on features. A rare loss must stay large enough to be avoided.
_WEIGHTED_LOSSES = "Q", "iqn", "ensemble"


def warm_up_factors(fast_norm: Tensor, slow_norm: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the factors on the learning rate and on the gradient's clip."""
    ratio = (fast_norm / slow_norm.clamp(min=1e-30)).clamp(0, 1)
    return ratio.clamp(min=0.05), 0.1 + 0.9 * ratio


class WarmUp(Component):
    """Starts gently on each fold's data. A new fold zeroes the gradient norm's fast EMA, and keeps the slow one."""

    gauges = (
        *(Gauge(name, "warm-up") for name in ("rate_share", "clip_share")),
        Gauge("fast_norm", "warm-up", logged=False),
        *(Gauge(name, "warm-up", resets="run", logged=False) for name in ("slow_norm", "norm_count")),
    )

    def on_round_start(self, learner: LearnerView) -> None:
        telemetry, norm = self.telemetry, learner.optimizer.gradient_norm
        measured = norm > 0
        # The slow EMA starts as a plain mean, or the first gradient would dominate it for a thousand rounds.
        count = telemetry["norm_count"].add_(measured).clamp(1, 1 / _SLOW_EMA_RATE)
        slow_norm = telemetry["slow_norm"].lerp_(norm, measured / count)
        rate_factor, clip_factor = warm_up_factors(telemetry["fast_norm"].lerp_(norm, _FAST_EMA_RATE), slow_norm)
        telemetry["rate_share"].copy_(rate_factor)
        telemetry["clip_share"].copy_(clip_factor)


def abs_percentile_99(values: Tensor) -> Tensor:
    return values.abs().topk(values.shape[-1] // 100 + 1).values[..., -1]


def adam_hyperparameters(cosine: Tensor, norm: Tensor, size: Tensor) -> Tensor:
    """Returns β1, β2 and ε. Successive gradients that agree get longer averages, and those that oscillate shorter."""
    agreement, oscillation = (cosine - 0.2).clamp(0, 0.5), (-cosine - 0.2).clamp(0, 0.5)
    epsilon = (1e-5 * norm * size.rsqrt()).clamp(1e-12, 1e-6)
    return torch.stack([0.9 + 0.1 * agreement - 0.2 * oscillation, 0.99 - 0.04 * oscillation, epsilon])


def decay_and_l1(alignment: Tensor) -> Tensor:
    """Returns the weight decay and the L1 penalty, which are 0 until the steps keep pushing the weights outward."""
    decay = (alignment - 0.05).clamp(0, 0.1)
    return torch.stack([decay, 0.1 * decay])


def winsorize(norm: Tensor, mean_norm: Tensor) -> Tensor:
    return torch.where(mean_norm > 0, norm.minimum(_CLIP_FACTOR * mean_norm), norm)


class AdaptiveAdam(Component):
    """Replaces the optimiser's rule with Adam under tuned hyperparameters. Non-finite steps are still skipped."""

    gauges = (
        *(Gauge(name, "steps", (len(_GROUPS),)) for name in _HYPERPARAMETERS),
        *(Gauge(name, "steps") for name in _LIMITS),
        # The cosine of successive gradients, that of the step and the weights, and the gradient's norm.
        Gauge("group_signals", "steps", (3, len(_GROUPS)), smoothing=SLOW_SMOOTHING, logged=False),
        # The winsorised norm, and the 99th percentiles of weights and gradients.
        Gauge("usual_sizes", "steps", (3,), smoothing=SLOW_SMOOTHING, logged=False),
        Gauge("beta_products", "steps", (2, len(_GROUPS)), initial=1, logged=False),
    )

    def attach(self, learner: LearnerView) -> None:
        super().attach(learner)
        optimizer = self._optimizer = learner.optimizer
        group, self._is_matrix = torch.zeros_like(optimizer.weights), torch.zeros_like(optimizer.weights)
        for name, parameter in learner.network.named_parameters():
            optimizer.part(group, parameter).fill_(_GROUPS.index(name.split(".")[0]))
            optimizer.part(self._is_matrix, parameter).fill_(parameter.dim() > 1)
        self._group = group.cummax(0).values.long()  # padding joins the parameter before it
        sizes = self._group.bincount(minlength=len(_GROUPS))
        self._group_sizes, self._split_sizes = sizes.clamp(min=1).float(), sizes.tolist()
        entries = self._is_matrix.nonzero()[:, 0]
        self._sample = entries[:: max(len(entries) // _PERCENTILE_SAMPLE_SIZE, 1) | 1]
        self._last_gradient = learner.extra_state["last_gradient"] = torch.zeros_like(optimizer.weights)
        optimizer.rule = self._step

    def _tune(self, gradient: Tensor, finite: Tensor) -> Tensor:
        """Sets the hyperparameters from this gradient's statistics, and returns the factor that clips it."""
        telemetry = self.telemetry
        vectors = torch.stack([gradient, self._last_gradient, self._optimizer.weights])
        products = torch.cat([vectors.square(), vectors[1:] * gradient])
        sums = torch.stack([group.sum(1) for group in torch.split(products, self._split_sizes, 1)], 1)
        norms, total_norm = sums[:3].sqrt(), sums[0].sum().sqrt()
        cosine_with_last, cosine_with_weights = sums[3:] / (norms[0] * norms[1:] + 1e-30)
        telemetry.observe("group_signals", torch.stack([cosine_with_last, -cosine_with_weights, norms[0]]), finite)
        torch.where(finite, gradient, self._last_gradient, out=self._last_gradient)

        gradient_p99, weight_p99 = abs_percentile_99(vectors[::2, self._sample])
        winsorized_norm = winsorize(total_norm, telemetry["usual_sizes"][0])
        telemetry.observe("usual_sizes", torch.stack([winsorized_norm, weight_p99, gradient_p99]), finite)
        mean_norm, weight_p99, gradient_p99 = telemetry["usual_sizes"]
        clip = _CLIP_FACTOR * mean_norm * telemetry["clip_share"]
        weight_bound = _WEIGHT_BOUND_FACTOR * weight_p99
        moment_bound = (_MOMENT_BOUND_FACTOR * gradient_p99).maximum(mean_norm / 3)
        telemetry.span(_LIMITS).copy_(torch.stack([clip, weight_bound, moment_bound]))
        cosine, alignment, norms = telemetry["group_signals"]
        hyperparameters = torch.cat([adam_hyperparameters(cosine, norms, self._group_sizes), decay_and_l1(alignment)])
        telemetry.span(_HYPERPARAMETERS).copy_(hyperparameters.flatten())
        return (telemetry["gradient_clip"] / (total_norm + 1e-30)).clamp(max=1)

    def _step(self, gradient: Tensor, finite: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the next weights, first moments and second moments."""
        telemetry, optimizer, state = self.telemetry, self._optimizer, self._optimizer.state()
        gradient = gradient * self._tune(gradient, finite)
        by_group = telemetry.span(_HYPERPARAMETERS).view(-1, len(_GROUPS))
        telemetry.put("beta_products", telemetry["beta_products"] * by_group[:2], finite)
        by_weight = torch.cat([by_group, 1 - telemetry["beta_products"]])[:, self._group]
        beta1, beta2, epsilon, decay, l1, bias_correction1, bias_correction2 = by_weight

        moment_bound, weight_bound, weights = telemetry["moment_bound"], telemetry["weight_bound"], state["weights"]
        mean = gradient.lerp(state["mean"], beta1).clamp_(-moment_bound, moment_bound)
        square = gradient.square().lerp_(state["square"], beta2).clamp_(max=moment_bound.square())
        direction = mean / bias_correction1 / ((square / bias_correction2).sqrt() + epsilon)
        direction.addcmul_(self._is_matrix, decay * weights + l1 * weights.sign())
        weights = weights - (optimizer.schedule() * telemetry["rate_share"]) * optimizer.rates * direction
        return weights.lerp(weights.clamp(-weight_bound, weight_bound), self._is_matrix), mean, square


def outlier_bound(percentile: Tensor, min_bound: float) -> Tensor:
    return (10 * percentile).clamp(min=min_bound)


class OutlierClipping(Encoder, ReplayTransform):
    """Clips the returns and the trunk's features, far outside their typical sizes."""

    run_order = 1

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.most = nn.Buffer(torch.tensor(_MIN_BOUNDS[1]))  # the bound on features, which the trained agent keeps
        self.gauges = [
            Gauge("percentiles", "bounds", (2,), "run", smoothing=SLOW_SMOOTHING, logged=False),
            *(Gauge(name, "bounds") for name in ("return_bound", "feature_bound")),
        ]

    def on_round_start(self, learner: LearnerView) -> None:
        return_bound, feature_bound = map(outlier_bound, self.telemetry["percentiles"], _MIN_BOUNDS)
        self.telemetry["return_bound"].copy_(return_bound)
        self.most.copy_(self.telemetry["feature_bound"].copy_(feature_bound))

    def encode(self, features: Tensor, window: Tensor) -> Tensor:
        return features.clamp(-self.most, self.most)

    def transform(self, batch: Batch) -> Batch:
        bound = self.telemetry["return_bound"]
        return batch._replace(returns=batch.returns.clamp(-bound, bound))

    def on_update(self, lesson: Lesson) -> None:
        sizes = torch.stack([lesson.batch.returns, lesson.features.abs().amax(1)])
        self.telemetry.observe("percentiles", abs_percentile_99(sizes), lesson.is_finite)


def variance_ratio(q_variance: Tensor, noise_scale: Tensor) -> Tensor:
    return (q_variance / noise_scale.square().clamp(min=1e-12)).clamp(0, 1)


def loss_weights(ratio: Tensor) -> Tensor:
    """Returns all 1 once the Q-values stand out of the noise. Until then, the ensemble counts for more than IQN."""
    weights = torch.stack([torch.ones_like(ratio), (1 + ratio) / 2, 2 - ratio])
    return weights / weights.mean()


class LossWeighting(ExtraLoss):
    """Reweights the losses of C51, IQN and the ensemble, by adding each again with its weight less 1."""

    run_order = 1

    @classmethod
    def is_applicable(cls, context: Context) -> bool:
        return bool(set(_WEIGHTED_LOSSES) & set(context.config.agent.components))

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        mask = context.action_mask()
        self.uniform_policy = nn.Buffer(mask / mask.sum(1, keepdim=True), persistent=False)
        self.gauges = [
            Gauge("flatness", "shares", smoothing=SLOW_SMOOTHING),
            Gauge("loss_shares", "shares", (3,), initial=1),
        ]

    def loss(self, lesson: Lesson) -> Tensor:
        extras = zip(_WEIGHTED_LOSSES, self.telemetry["loss_shares"] - 1, strict=True)
        return torch.stack([extra * lesson.losses[name] for name, extra in extras if name in lesson.losses]).sum()

    def on_update(self, lesson: Lesson) -> None:
        telemetry = self.telemetry
        advantages = lesson.values - (lesson.values * self.uniform_policy).sum(-1, keepdim=True)
        q_variance = (advantages.square() * self.uniform_policy).sum(-1).mean(0)
        telemetry.observe("flatness", variance_ratio(q_variance, telemetry["noise_scale"]).mean(), lesson.is_finite)
        telemetry["loss_shares"].copy_(loss_weights(telemetry["flatness"]))
