"""Triton kernels for the replay buffers. Each replaces a chain of small kernels, whose reference is in `replay.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from leadline.agents.env.vector import Transition


@triton.jit
def n_step_kernel(
    rows: tl.tensor, accumulating: tl.tensor, obs: tl.tensor, actions: tl.tensor, next_obs: tl.tensor,
    rewards: tl.tensor, terminals: tl.tensor, truncations: tl.tensor, moves: tl.tensor,
    rewards_stride: int, terminals_stride: int, truncations_stride: int, moves_stride: int,
    n_step: int, inputs: int, branches: int, gamma: float, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program shifts one env's rows by a step, oldest first. `c` is the column."""
    env, num_envs, c = tl.program_id(0).to(tl.int64), tl.num_programs(0), tl.arange(0, WIDTH)
    tail = 2 * inputs + branches  # where the return, the discount and the two sums of moves begin
    is_next_obs, width = (c >= inputs) & (c < 2 * inputs), tail + 4
    reward, move = tl.load(rewards + env * rewards_stride), tl.load(moves + env * moves_stride)
    nonterminal = 1 - tl.load(terminals + env * terminals_stride)
    truncated = tl.load(truncations + env * truncations_stride)
    observed = tl.load(next_obs + env * inputs + c - inputs, is_next_obs, 0.0)
    new_row = tl.load(obs + env * inputs + c, c < inputs, 0.0) + (c == tail + 1)
    new_row += tl.load(actions + env * branches + c - 2 * inputs, (c >= 2 * inputs) & (c < tail), 0)
    for step in range(n_step):
        source, is_old = (step + 1) * num_envs + env, step + 1 < n_step
        row = tl.where(is_old, tl.load(rows + source * width + c, is_old & (c < width), 0.0), new_row)
        active = tl.load(accumulating + source, is_old, 1.0)
        discount = tl.load(rows + source * width + tail + 1, is_old, 1.0)
        added = tl.where(
            c == tail, discount * reward, tl.where(c == tail + 2, move, tl.where(c == tail + 3, move * move, 0.0))
        )
        updated = tl.where(is_next_obs, observed, tl.where(c == tail + 1, row * (gamma * nonterminal), row + added))
        tl.debug_barrier()  # every thread has read the row that the next iteration overwrites
        tl.store(rows + (source - num_envs) * width + c, tl.where(active > 0, updated, row), c < width)
        tl.store(accumulating + source - num_envs, active * (nonterminal - truncated))


def add_n_step(
    rows: Tensor, accumulating: Tensor, obs: Tensor, actions: Tensor, transition: Transition, gamma: float
) -> None:
    """Computes `NStepBuffer.add`."""
    matrices = (matrix.contiguous() for matrix in (obs, actions, transition.next_obs))
    vectors = transition.reward, transition.terminated, transition.truncated, transition.move
    sizes = *(vector.stride(0) for vector in vectors), len(rows), obs.shape[1], actions.shape[1]
    width = triton.next_power_of_2(rows.shape[2])
    n_step_kernel[(len(actions),)](rows, accumulating, *matrices, *vectors, *sizes, float(gamma), width)


@triton.jit
def _inverse_cdf(weights: tl.tensor, side: int, uniform: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """Returns the index at which the cumulative sum passes `uniform` of the total. Its weight is never zero."""
    index = tl.arange(0, SIDE)
    weight = tl.load(weights + index, index < side, 0.0)
    passed = (weight > 0) & (tl.cumsum(weight, 0) > uniform * tl.sum(weight, 0))
    first_passed = tl.min(tl.where(passed, index, SIDE), 0)
    return tl.minimum(first_passed, tl.max(tl.where(weight > 0, index, 0), 0)).to(tl.int64)


@triton.jit
def sample_kernel(
    grid: tl.tensor, row_sums: tl.tensor, uniforms: tl.tensor, beta: tl.tensor, indices: tl.tensor,
    weights: tl.tensor, side: int, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    sample = tl.program_id(0)
    start = side * _inverse_cdf(row_sums, side, tl.load(uniforms + sample), SIDE)
    index = start + _inverse_cdf(grid + start, side, tl.load(uniforms + tl.num_programs(0) + sample), SIDE)
    tl.store(indices + sample, index)
    tl.store(weights + sample, tl.exp(-tl.load(beta) * tl.log(tl.load(grid + index))))


def sample_prioritized(grid: Tensor, uniforms: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Computes `ReplayBuffer._sample_indices`."""
    batch_size, side = uniforms.shape[1], len(grid)
    indices, weights = uniforms.new_empty(batch_size, dtype=torch.int64), uniforms.new_empty(batch_size)
    sizes = side, triton.next_power_of_2(side)
    sample_kernel[(batch_size,)](grid, grid.sum(1), uniforms, beta, indices, weights, *sizes)
    return indices, weights
