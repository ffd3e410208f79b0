"""The three Triton kernels of `AdamW.fused_step`, where PyTorch launches about fifty."""

import triton
import triton.language as tl

BLOCK = tl.constexpr(1024)


@triton.jit
def square_sums_kernel(grad_ptr: tl.tensor, partials_ptr: tl.tensor, size: int, clip_size: int) -> None:
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    grad = tl.load(grad_ptr + offs, offs < size, 0.0)
    tl.store(partials_ptr + 2 * tl.program_id(0), tl.sum(grad * grad, 0))
    tl.store(partials_ptr + 2 * tl.program_id(0) + 1, tl.sum(tl.where(offs < clip_size, grad * grad, 0.0), 0))


@triton.jit
def scalars_kernel(
    partials_ptr: tl.tensor, loss_ptr: tl.tensor, updates_ptr: tl.tensor, skipped_ptr: tl.tensor, streak_ptr: tl.tensor,
    longest_ptr: tl.tensor, norm_ptr: tl.tensor, finite_ptr: tl.tensor, factors_ptr: tl.tensor, blocks: int,
    steps: float, warm_up: float, clip_norm: float, BETA1: tl.constexpr, BETA2: tl.constexpr,
) -> None:  # fmt: skip
    """Updates the counters, and computes the four factors that all weights share. It runs as one warp."""
    squares, clip_squares = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, blocks, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        squares += tl.load(partials_ptr + 2 * offs, offs < blocks, 0.0)
        clip_squares += tl.load(partials_ptr + 2 * offs + 1, offs < blocks, 0.0)
    norm = tl.sqrt(tl.sum(squares, 0))
    updates, streak, longest = tl.load(updates_ptr), tl.load(streak_ptr), tl.load(longest_ptr)
    finite = (norm < float("inf")) & (tl.abs(tl.load(loss_ptr)) < float("inf"))
    skipped = tl.load(skipped_ptr)
    count = (updates + 1).to(tl.float32)
    streak = tl.where(finite, 0, streak + 1)
    progress = tl.minimum(tl.maximum((count - 1 - warm_up) / tl.maximum(steps - warm_up, 1.0), 0.0), 1.0)
    tl.debug_barrier()  # every thread has read the counters
    tl.store(factors_ptr, tl.minimum(clip_norm / tl.sqrt(tl.sum(clip_squares, 0)), 1.0))
    tl.store(factors_ptr + 1, tl.minimum(count / warm_up, 1.0) * (1 + tl.cos(3.141592653589793 * progress)) / 2)
    tl.store(factors_ptr + 2, 1 / (1 - tl.exp(count * tl.log(BETA1))))
    tl.store(factors_ptr + 3, 1 / (1 - tl.exp(count * tl.log(BETA2))))
    tl.store(finite_ptr, finite)
    tl.store(norm_ptr, norm, finite)
    tl.store(updates_ptr, updates + 1, finite)
    tl.store(skipped_ptr, skipped + 1, ~finite)
    tl.store(streak_ptr, streak)
    tl.store(longest_ptr, tl.maximum(longest, streak))


@triton.jit
def update_kernel(
    grad_ptr: tl.tensor, weight_ptr: tl.tensor, m_ptr: tl.tensor, v_ptr: tl.tensor, lr_ptr: tl.tensor,
    decay_ptr: tl.tensor, finite_ptr: tl.tensor, factors_ptr: tl.tensor, size: int, clip_size: int,
    BETA1: tl.constexpr, BETA2: tl.constexpr, EPSILON: tl.constexpr,
) -> None:  # fmt: skip
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = (offs < size) & (tl.load(finite_ptr) != 0)
    grad = tl.load(grad_ptr + offs, mask, 0.0) * tl.where(offs < clip_size, tl.load(factors_ptr), 1.0)
    weight, m, v = tl.load(weight_ptr + offs, mask), tl.load(m_ptr + offs, mask), tl.load(v_ptr + offs, mask, 0.0)
    m += (1 - BETA1) * (grad - m)
    v += (1 - BETA2) * (grad * grad - v)
    direction = m * tl.load(factors_ptr + 2) / (tl.sqrt(v * tl.load(factors_ptr + 3)) + EPSILON)
    lr = tl.load(factors_ptr + 1) * tl.load(lr_ptr + offs, mask)
    change = lr * (direction + tl.load(decay_ptr + offs, mask) * weight)
    tl.store(weight_ptr + offs, weight - change, mask)
    tl.store(m_ptr + offs, m, mask)
    tl.store(v_ptr + offs, v, mask)
