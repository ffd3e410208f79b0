"""AdamW over one flat buffer, with its schedule and its guard against non-finite steps on the device.

`torch.optim` keeps its schedule on the host and has no public way to skip a step without a host branch.
Neither fits in a captured graph.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

_BETA1, _BETA2, _EPSILON = 0.9, 0.99, 1e-8


@dataclass(frozen=True)
class ParamGroup:
    parameters: Sequence[nn.Parameter]
    learning_rate: float
    weight_decay: float = 0.0  # on matrices alone: never on biases, norms or time constants


class AdamW:
    """It takes over the parameters' storage, so move the model to its device first."""

    def __init__(
        self, groups: Sequence[ParamGroup], *, steps: int, warm_up_steps: int, clip_norm: float = math.inf
    ) -> None:
        """Plans a schedule of `steps` updates. `clip_norm` bounds the gradient of the first group alone."""
        self.steps, self.warm_up_steps = steps, max(warm_up_steps, 1)
        self._parameters = [parameter for group in groups for parameter in group.parameters]
        # Each parameter starts on a 16-byte boundary, which the fast matmul kernels need.
        self._padding = [p.new_zeros(-p.numel() % 4) for p in self._parameters]
        self.weights = self._flatten([parameter.detach() for parameter in self._parameters])
        self._slices: dict[int, slice] = {}
        self.rates, self.decays = torch.zeros_like(self.weights), torch.zeros_like(self.weights)

        start = 0
        for group in groups:
            for parameter in group.parameters:
                span = self._slices[id(parameter)] = slice(start, start + parameter.numel())
                parameter.data = self.weights[span].view_as(parameter)
                self.rates[span] = group.learning_rate
                self.decays[span] = group.weight_decay if parameter.dim() > 1 else 0.0
                start = span.stop + -span.stop % 4
            if group is groups[0]:
                self._clip_size, self._clip_norm = start, float(clip_norm)

        self._mean, self._square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self.updates, self.skipped, self._streak, self.longest_streak = (
            torch.zeros((), dtype=torch.int64, device=self.weights.device) for _ in range(4)
        )
        self.gradient_norm = self.weights.new_zeros(())
        # If set, it replaces `_adamw`. It also gets whether the gradient is finite.
        self.rule: Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]] | None = None

    def state(self) -> dict[str, Tensor]:
        return {
            "weights": self.weights,
            "mean": self._mean,
            "square": self._square,
            "updates": self.updates,
            "skipped": self.skipped,
            "streak": self._streak,
            "longest_streak": self.longest_streak,
            "gradient_norm": self.gradient_norm,
        }

    def part(self, flat: Tensor, parameter: Tensor) -> Tensor:
        """Returns one parameter's view of the weights, the rates, or any other tensor that is laid out like them."""
        return flat[self._slices[id(parameter)]].view_as(parameter)

    def forget(self, parameter: Tensor, where: Tensor) -> None:
        """Zeroes a parameter's moments where a mask is true."""
        for moment in self._mean, self._square:
            self.part(moment, parameter).masked_fill_(where, 0)

    def schedule(self) -> Tensor:
        """Returns the next update's multiplier of the learning rates: linear warm-up, then cosine decay."""
        warm_up = ((self.updates + 1) / self.warm_up_steps).clamp(max=1)
        progress = (self.updates - self.warm_up_steps) / max(self.steps - self.warm_up_steps, 1)
        return warm_up * (1 + torch.cos(math.pi * progress.clamp(0, 1))) / 2

    def minimize(self, loss: Tensor) -> Tensor:
        """Takes one step and returns whether it was finite. If it was not, only the counters change."""
        gradient = self._flatten(torch.autograd.grad(loss, self._parameters, materialize_grads=True))
        if gradient.is_cuda and not self.rule:
            return self.fused_step(gradient, loss.detach())
        with torch.no_grad():
            norm = gradient.norm()
            finite: Tensor = loss.isfinite() & norm.isfinite()
            weights, mean, square = self.rule(gradient, finite) if self.rule else self._adamw(gradient)
            changes = ((self.weights, weights), (self._mean, mean), (self._square, square), (self.gradient_norm, norm))
            for old, new in changes:
                torch.where(finite, new, old, out=old)
            self.updates += finite
            self.skipped += ~finite
            self._streak.add_(1).mul_(~finite)
            self.longest_streak.clamp_(min=self._streak)
        return finite

    def fused_step(self, gradient: Tensor, loss: Tensor) -> Tensor:
        """Does the rest of `minimize` in Triton, from the flat gradient."""
        from leadline.training.fused_adamw import BLOCK, scalars_kernel, square_sums_kernel, update_kernel

        sizes = len(gradient), self._clip_size
        blocks = math.ceil(len(gradient) / BLOCK.value)
        partials, factors = gradient.new_empty(blocks, 2), gradient.new_empty(4)
        finite = loss.new_empty((), dtype=torch.bool)
        square_sums_kernel[(blocks,)](gradient, partials, *sizes)
        counters = self.updates, self.skipped, self._streak, self.longest_streak, self.gradient_norm
        settings = float(self.steps), float(self.warm_up_steps), self._clip_norm, _BETA1, _BETA2
        scalars_kernel[(1,)](partials, loss, *counters, finite, factors, blocks, *settings, num_warps=1)
        vectors = gradient, self.weights, self._mean, self._square, self.rates, self.decays
        update_kernel[(blocks,)](*vectors, finite, factors, *sizes, _BETA1, _BETA2, _EPSILON)
        return finite

    def _adamw(self, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the next weights, first moment and second moment."""
        gradient[: self._clip_size] *= (self._clip_norm / gradient[: self._clip_size].norm()).clamp(max=1)
        count = self.updates + 1
        mean = self._mean.lerp(gradient, 1 - _BETA1)
        square = self._square.lerp(gradient.square(), 1 - _BETA2)
        direction = mean / (1 - _BETA1**count) / ((square / (1 - _BETA2**count)).sqrt() + _EPSILON)
        return self.weights - self.schedule() * self.rates * (direction + self.decays * self.weights), mean, square

    def _flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        pairs = zip(tensors, self._padding, strict=True)
        return torch.cat([part for tensor, padding in pairs for part in (tensor.flatten(), padding)])
