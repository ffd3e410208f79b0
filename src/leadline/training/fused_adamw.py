"""`AdamW.minimize` after the gradient, as three Triton kernels where PyTorch launches about fifty."""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

if TYPE_CHECKING:
    from leadline.training.optimizer import AdamW

_BLOCK = tl.constexpr(1024)


@triton.jit
def squares_kernel(gradient: tl.tensor, partial: tl.tensor, size: int, clipped: int) -> None:
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    own = tl.load(gradient + at, at < size, 0.0)
    tl.store(partial + 2 * tl.program_id(0), tl.sum(own * own, 0))
    tl.store(partial + 2 * tl.program_id(0) + 1, tl.sum(tl.where(at < clipped, own * own, 0.0), 0))


@triton.jit
def settle_kernel(
    partial: tl.tensor, loss: tl.tensor, updates: tl.tensor, skipped: tl.tensor, streak: tl.tensor, longest: tl.tensor,
    gradient_norm: tl.tensor, finite: tl.tensor, factors: tl.tensor, blocks: int, steps: float, warm_up: float,
    limit: float, BETA1: tl.constexpr, BETA2: tl.constexpr,
) -> None:  # fmt: skip
    """One warp: the counters, and the four numbers that all weights share."""
    whole, clipped = tl.zeros([_BLOCK], tl.float32), tl.zeros([_BLOCK], tl.float32)
    for first in range(0, blocks, _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        whole += tl.load(partial + 2 * at, at < blocks, 0.0)
        clipped += tl.load(partial + 2 * at + 1, at < blocks, 0.0)
    norm, done, bad_before, worst = tl.sqrt(tl.sum(whole, 0)), tl.load(updates), tl.load(streak), tl.load(longest)
    sound, all_skipped = (norm < float("inf")) & (tl.abs(tl.load(loss)) < float("inf")), tl.load(skipped)
    count, bad = (done + 1).to(tl.float32), tl.where(sound, 0, bad_before + 1)
    past = tl.minimum(tl.maximum((count - 1 - warm_up) / tl.maximum(steps - warm_up, 1.0), 0.0), 1.0)
    tl.debug_barrier()  # every thread has read the counters
    tl.store(factors, tl.minimum(limit / tl.sqrt(tl.sum(clipped, 0)), 1.0))
    tl.store(factors + 1, tl.minimum(count / warm_up, 1.0) * (1 + tl.cos(3.141592653589793 * past)) / 2)
    tl.store(factors + 2, 1 / (1 - tl.exp(count * tl.log(BETA1))))
    tl.store(factors + 3, 1 / (1 - tl.exp(count * tl.log(BETA2))))
    tl.store(finite, sound)
    tl.store(gradient_norm, norm, sound)
    tl.store(updates, done + 1, sound)
    tl.store(skipped, all_skipped + 1, ~sound)
    tl.store(streak, bad)
    tl.store(longest, tl.maximum(worst, bad))


@triton.jit
def update_kernel(
    gradient: tl.tensor, weights: tl.tensor, means: tl.tensor, squares: tl.tensor, rates: tl.tensor, decays: tl.tensor,
    finite: tl.tensor, factors: tl.tensor, size: int, clipped: int,
    BETA1: tl.constexpr, BETA2: tl.constexpr, EPSILON: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    inside = (at < size) & (tl.load(finite) != 0)
    own = tl.load(gradient + at, inside, 0.0) * tl.where(at < clipped, tl.load(factors), 1.0)
    weight, mean, square = (
        tl.load(weights + at, inside),
        tl.load(means + at, inside),
        tl.load(squares + at, inside, 0.0),
    )
    mean += (1 - BETA1) * (own - mean)
    square += (1 - BETA2) * (own * own - square)
    direction = mean * tl.load(factors + 2) / (tl.sqrt(square * tl.load(factors + 3)) + EPSILON)
    change = tl.load(factors + 1) * tl.load(rates + at, inside) * (direction + tl.load(decays + at, inside) * weight)
    tl.store(weights + at, weight - change, inside)
    tl.store(means + at, mean, inside)
    tl.store(squares + at, square, inside)


def step(optimizer: "AdamW", gradient: Tensor, loss: Tensor, constants: tuple[float, float, float]) -> Tensor:
    """Returns whether it was finite."""
    state, size, (clipped, limit) = optimizer.state(), len(gradient), optimizer.clipping
    blocks = triton.cdiv(size, _BLOCK.value)
    partial, factors, finite = (
        gradient.new_empty(blocks, 2),
        gradient.new_empty(4),
        loss.new_empty((), dtype=torch.bool),
    )
    counters = (state[name] for name in ("updates", "skipped", "streak", "longest_streak", "gradient_norm"))
    schedule = float(optimizer.steps), float(optimizer.warm_up_steps)
    squares_kernel[(blocks,)](gradient, partial, size, clipped)
    settle_kernel[(1,)](
        partial, loss, *counters, finite, factors, blocks, *schedule, limit, *constants[:2], num_warps=1
    )
    vectors = gradient, state["weights"], state["mean"], state["square"], optimizer.rates, optimizer.decays
    update_kernel[(blocks,)](*vectors, finite, factors, size, clipped, *constants)
    return finite
