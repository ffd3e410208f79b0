"""Adam's constants, the gradient's clip, the decay of weights, and bounds on weights and moments."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from leadline.agents.components.base import Component, Context
from leadline.agents.controllers.measures import percentile_99
from leadline.training.telemetry import OPEN_LOOP, Gauge

if TYPE_CHECKING:
    from leadline.agents.algorithms.dqn import Dqn

GROUPS = "parts", "trunk", "head"
_SAMPLE = 1024  # of the matrices' entries, for percentiles
_CLIP, _WEIGHT_BOUND, _MOMENT_BOUND = 3, 20, 100


def adam_constants(cosine: Tensor, norm: Tensor, size: Tensor) -> Tensor:
    """β1, β2 and ε. Gradients that agree earn a longer memory, and ones that swing back and forth a shorter one."""
    agree, swing = (cosine - 0.2).clamp(0, 0.5), (-cosine - 0.2).clamp(0, 0.5)
    epsilon = (1e-5 * norm * size.rsqrt()).clamp(1e-12, 1e-6)
    return torch.stack([0.9 + 0.1 * agree - 0.2 * swing, 0.99 - 0.04 * swing, epsilon])


def decay_and_l1(alignment: Tensor) -> Tensor:
    """Both are 0 until the steps keep pushing the weights outward."""
    decay = (alignment - 0.05).clamp(0, 0.1)
    return torch.stack([decay, 0.1 * decay])


def winsorised(norm: Tensor, usual: Tensor) -> Tensor:
    return torch.where(usual > 0, norm.minimum(_CLIP * usual), norm)


class Steps(Component):
    """It takes the place of the optimiser's arithmetic. The optimiser still skips a step that is not finite."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        count = len(GROUPS)
        self.gauges = [
            *(Gauge(name, "steps", (count,)) for name in ("beta1", "beta2", "adam_epsilon", "weight_decay", "l1")),
            *(Gauge(name, "steps") for name in ("gradient_clip", "weight_bound", "moment_bound")),
            # The cosine of successive gradients, that of the step and the weights, and the norm.
            Gauge("group_signals", "steps", (3, count), pace=OPEN_LOOP, logged=False),
            # The winsorised norm, and the 99th percentiles of weights and gradients.
            Gauge("usual_sizes", "steps", (3,), pace=OPEN_LOOP, logged=False),
            Gauge("beta_products", "steps", (2, count), initial=1, logged=False),
        ]

    def attach(self, learner: "Dqn") -> None:
        super().attach(learner)
        optimizer = self._optimizer = learner.optimizer
        group, self._is_matrix = torch.zeros_like(optimizer.weights), torch.zeros_like(optimizer.weights)
        for name, parameter in learner.network.named_parameters():
            optimizer.part(group, parameter).fill_(GROUPS.index(name.split(".")[0]))
            optimizer.part(self._is_matrix, parameter).fill_(parameter.dim() > 1)
        self._group = group.cummax(0).values.long()  # padding joins the parameter before it
        self._sizes = self._group.bincount(minlength=len(GROUPS)).clamp(min=1).float()
        self._spans = self._group.bincount(minlength=len(GROUPS)).tolist()
        entries = self._is_matrix.nonzero()[:, 0]
        self._sample = entries[:: max(len(entries) // _SAMPLE, 1) | 1]
        self._last = learner.extra_state["last_gradient"] = torch.zeros_like(optimizer.weights)
        optimizer.rule = self._step

    def _measure(self, gradient: Tensor, finite: Tensor) -> Tensor:
        """Returns the factor that clips the gradient."""
        telemetry, vectors = self.telemetry, torch.stack([gradient, self._last, self._optimizer.weights])
        products = torch.cat([vectors.square(), vectors[1:] * gradient])
        sums = torch.stack([own.sum(1) for own in torch.split(products, self._spans, 1)], 1)
        norms, norm = sums[:3].sqrt(), sums[0].sum().sqrt()
        turning, inward = sums[3:] / (norms[0] * norms[1:] + 1e-30)
        telemetry.observe("group_signals", torch.stack([turning, -inward, norms[0]]), finite)
        torch.where(finite, gradient, self._last, out=self._last)

        gradients, weights = percentile_99(vectors[::2, self._sample])
        telemetry.observe(
            "usual_sizes", torch.stack([winsorised(norm, telemetry["usual_sizes"][0]), weights, gradients]), finite
        )
        usual, weights, gradients = telemetry["usual_sizes"]
        limits = (
            _CLIP * usual * telemetry["clip_share"],
            _WEIGHT_BOUND * weights,
            (_MOMENT_BOUND * gradients).maximum(usual / 3),
        )
        telemetry.span(("gradient_clip", "weight_bound", "moment_bound")).copy_(torch.stack(limits))
        cosine, alignment, norms = telemetry["group_signals"]
        constants = torch.cat([adam_constants(cosine, norms, self._sizes), decay_and_l1(alignment)])
        telemetry.span(("beta1", "beta2", "adam_epsilon", "weight_decay", "l1")).copy_(constants.flatten())
        return (telemetry["gradient_clip"] / (norm + 1e-30)).clamp(max=1)

    def _step(self, gradient: Tensor, finite: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        telemetry, optimizer, state = self.telemetry, self._optimizer, self._optimizer.state()
        gradient = gradient * self._measure(gradient, finite)
        constants = telemetry.span(("beta1", "beta2", "adam_epsilon", "weight_decay", "l1")).view(-1, len(GROUPS))
        telemetry.put("beta_products", telemetry["beta_products"] * constants[:2], finite)
        beta1, beta2, epsilon, decay, l1, *corrections = torch.cat([constants, 1 - telemetry["beta_products"]])[
            :, self._group
        ]

        most, weights = telemetry["moment_bound"], state["weights"]
        mean = gradient.lerp(state["mean"], beta1).clamp_(-most, most)
        square = gradient.square().lerp_(state["square"], beta2).clamp_(max=most.square())
        direction = mean / corrections[0] / ((square / corrections[1]).sqrt() + epsilon)
        direction.addcmul_(self._is_matrix, decay * weights + l1 * weights.sign())
        weights = weights - (optimizer.schedule() * telemetry["rate_share"]) * optimizer.rates * direction
        return (
            weights.lerp(weights.clamp(-telemetry["weight_bound"], telemetry["weight_bound"]), self._is_matrix),
            mean,
            square,
        )
