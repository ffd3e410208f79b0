"""Controllers of the update: warm-up, Adam's hyperparameters by group of weights, and clipping outliers."""

import re

import torch
from torch import Tensor, nn
from torch.nn import functional

from leadline.agents.components.base import Component, Context, Encoder, LearnerView, Lesson, ReplayTransform
from leadline.agents.experience.replay import Batch
from leadline.training.telemetry import SLOW_SMOOTHING, Gauge

_FAST_EMA_RATE, _SLOW_EMA_RATE = 0.1, 0.001
GROUPS = {  # of parameters, by a pattern of their names
    "trunk": r"trunk\.",
    "value": "$",
    "branches": r"head\.",
    "iqn": r"parts\.with_iqn\.",
    "iql_high": r"parts\.with_iql\.high",
    "iql_low": r"parts\.with_iql\.low",
    "attention": r"parts\.with_attention\.",
    "curiosity": r"parts\.with_curiosity\.",
    "others": "",
}
_HYPERPARAMETERS = "beta1", "beta2", "adam_epsilon", "weight_decay", "weight_bound", "moment_bound"  # by group
_MAX_DECAY, _DECAY_EMA_RATE = 1.0, 0.01
_PERCENTILE_SAMPLE_SIZE = 512  # of each group's matrices' entries
_CLIP_FACTOR, _WEIGHT_BOUND_FACTOR, _MOMENT_BOUND_FACTOR = 3, 20, 100
_MIN_BOUNDS = 100.0, 10.0  # on returns and on features. A rare loss must stay large enough to be avoided.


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
    return torch.stack([0.9 + 0.06 * cosine, 0.99 + 0.006 * cosine, (1e-5 * norm * size.rsqrt()).clamp(1e-12, 1e-6)])


def weight_decay(alignment: Tensor) -> Tensor:
    """`alignment` is Σw·g / Σw², with Adam's step as g. A decay of that size cancels a steady growth of the weights."""
    return alignment.abs().clamp(max=_MAX_DECAY)


def parameter_group(name: str) -> int:
    """Returns the index of a parameter's group. The head's rows for the values get theirs afterwards."""
    return next(index for index, pattern in enumerate(GROUPS.values()) if re.match(pattern, name))


def winsorize(norm: Tensor, mean_norm: Tensor) -> Tensor:
    return torch.where(mean_norm > 0, norm.minimum(_CLIP_FACTOR * mean_norm), norm)


class AdaptiveAdam(Component):
    """Replaces the optimiser's rule with Adam under tuned hyperparameters. Non-finite steps are still skipped."""

    gauges = (
        *(Gauge(name, "steps", (len(GROUPS),)) for name in _HYPERPARAMETERS),
        Gauge("gradient_clip", "steps"),
        # The cosine of successive gradients, the gradient's norm, and the 99th percentiles of weights and gradients.
        Gauge("group_sizes", "steps", (4, len(GROUPS)), smoothing=SLOW_SMOOTHING, logged=False),
        Gauge("alignment", "steps", (len(GROUPS),), logged=False),
        Gauge("usual_norm", "steps", smoothing=SLOW_SMOOTHING, logged=False),
        Gauge("beta_powers", "steps", (2, len(GROUPS)), initial=1, logged=False),
    )

    def attach(self, learner: LearnerView) -> None:
        optimizer = self._optimizer = learner.optimizer
        self._group, self._is_matrix = torch.zeros_like(optimizer.weights).long(), torch.zeros_like(optimizer.weights)
        is_learned = torch.zeros_like(optimizer.weights)  # unlike padding
        value_rows = torch.tensor([row == 0 for choices in self.context.branches for row in range(choices + 1)])
        for name, parameter in learner.network.named_parameters():
            group = optimizer.part(self._group, parameter).fill_(parameter_group(name))
            if name.startswith("head."):
                group[value_rows.repeat_interleave(len(group) // len(value_rows))] = list(GROUPS).index("value")
            optimizer.part(is_learned, parameter).fill_(1)
            optimizer.part(self._is_matrix, parameter).fill_(parameter.dim() > 1 and "spacing" not in name)
        self._members = (functional.one_hot(self._group, len(GROUPS)).T * is_learned).contiguous()
        self._group_sizes = self._members.sum(1).clamp(min=1)
        matrices = [entries.nonzero()[:, 0] for entries in self._members * self._is_matrix]
        spread = torch.linspace(0, 1, _PERCENTILE_SAMPLE_SIZE, device=optimizer.weights.device)
        self._sample = torch.stack(
            [at[(spread * (len(at) - 1)).long()] if len(at) else 0 * spread.long() for at in matrices]
        )
        self._last_gradient = learner.extra_state["last_gradient"] = torch.zeros_like(optimizer.weights)
        optimizer.rule = self._step

    def _tune(self, gradient: Tensor, finite: Tensor) -> Tensor:
        """Sets the hyperparameters from this gradient's statistics, and returns the factor that clips it."""
        telemetry, last, weights = self.telemetry, self._last_gradient, self._optimizer.weights
        squares, last_squares, products = (
            torch.stack([gradient.square(), last.square(), gradient * last]) @ self._members.T
        )
        percentiles = abs_percentile_99(torch.stack([weights, gradient])[:, self._sample])
        sizes = torch.stack([products / (squares.sqrt() * last_squares.sqrt() + 1e-30), squares.sqrt(), *percentiles])
        telemetry.observe("group_sizes", sizes, finite)
        torch.where(finite, gradient, last, out=last)
        norm = squares.sum().sqrt()
        telemetry.observe("usual_norm", winsorize(norm, telemetry["usual_norm"]), finite)

        cosine, norms, weight_p99, gradient_p99 = telemetry["group_sizes"]
        bounds = _WEIGHT_BOUND_FACTOR * weight_p99, (_MOMENT_BOUND_FACTOR * gradient_p99).maximum(norms / 3)
        tuned = *adam_hyperparameters(cosine, norms, self._group_sizes), weight_decay(telemetry["alignment"]), *bounds
        telemetry.span(_HYPERPARAMETERS).copy_(torch.cat(tuned))
        clip = telemetry["gradient_clip"].copy_(_CLIP_FACTOR * telemetry["usual_norm"] * telemetry["clip_share"])
        return torch.clamp(clip / (norm + 1e-30), max=1)

    def _step(self, gradient: Tensor, finite: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the next weights, first moments and second moments."""
        telemetry, optimizer, state = self.telemetry, self._optimizer, self._optimizer.state()
        gradient = gradient * self._tune(gradient, finite)
        by_group = telemetry.span(_HYPERPARAMETERS).view(-1, len(GROUPS))
        telemetry.put("beta_powers", telemetry["beta_powers"] * by_group[:2], finite)
        by_weight = torch.cat([by_group, 1 - telemetry["beta_powers"]]).index_select(1, self._group)
        beta1, beta2, epsilon, decay, weight_bound, moment_bound, bias_correction1, bias_correction2 = by_weight

        weights, matrices = state["weights"], state["weights"] * self._is_matrix
        mean = gradient.lerp(state["mean"], beta1).clamp_(-moment_bound, moment_bound)
        square = gradient.square().lerp_(state["square"], beta2).clamp_(max=moment_bound.square())
        direction = mean / bias_correction1 / ((square / bias_correction2).sqrt() + epsilon)
        products, squares = torch.stack([matrices * direction, matrices.square()]) @ self._members.T
        telemetry.put("alignment", telemetry["alignment"].lerp(products / (squares + 1e-30), _DECAY_EMA_RATE), finite)
        direction.addcmul_(decay, matrices)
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
