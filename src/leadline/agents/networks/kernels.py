"""Triton kernels for sampling actions, C51 and linear layers. The function that calls each holds its reference."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from leadline.nn.tiles import rounded

_ROWS = 4  # of atoms per program: a warp each


@triton.jit
def gumbel_argmax_kernel(
    logits: tl.tensor, exponentials: tl.tensor, samples: tl.tensor, rows: int, columns: int,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    offsets, mask = row[:, None] * columns + column, (row[:, None] < rows) & (column < columns)
    scores = tl.load(logits + offsets, mask, -float("inf"))
    scores -= tl.log(tl.maximum(tl.load(exponentials + offsets, mask, 1.0), 1e-20))
    scores = tl.where(scores == scores, scores, -float("inf"))  # with a NaN, threads would disagree on the maximum
    tl.store(samples + row, tl.argmax(scores, 1), row < rows)


def gumbel_argmax(logits: Tensor, exponentials: Tensor) -> Tensor:
    """Computes `sample_categorical` from its exponential random numbers."""
    samples, columns = logits.new_empty(logits.shape[:-1], dtype=torch.int64), logits.shape[-1]
    tensors = logits.contiguous(), exponentials.contiguous(), samples
    sizes = samples.numel(), columns, triton.next_power_of_2(columns), 64
    gumbel_argmax_kernel[(triton.cdiv(samples.numel(), 64),)](*tensors, *sizes)
    return samples


@triton.jit
def epsilon_greedy_kernel(
    greedy: tl.tensor, uniforms: tl.tensor, num_choices: tl.tensor, epsilon: tl.tensor, scripted: tl.tensor,
    ranks: tl.tensor, scripted_share: tl.tensor, actions: tl.tensor, size: int, branches: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask, count = i < size, tl.load(num_choices + i % branches)
    random = tl.minimum((tl.load(uniforms + size + i, mask, 0.0) * count).to(tl.int64), count - 1)
    action = tl.where(tl.load(uniforms + i, mask, 1.0) < tl.load(epsilon), random, tl.load(greedy + i, mask, 0))
    script = tl.load(scripted + i, mask, -1)
    is_scripted = (tl.load(ranks + i // branches, mask, 1.0) < tl.load(scripted_share)) & (script >= 0)
    tl.store(actions + i, tl.where(is_scripted, script, action), mask)


def epsilon_greedy(
    greedy: Tensor, num_choices: Tensor, epsilon: Tensor, scripted: Tensor, ranks: Tensor, scripted_share: Tensor
) -> Tensor:
    """Computes the end of `DQN._select_actions`, with other random numbers. `num_choices` is by branch."""
    actions, uniforms = greedy.new_empty(greedy.shape), torch.rand(2, *greedy.shape, device=greedy.device)
    tensors = greedy.contiguous(), uniforms, num_choices, epsilon, scripted.contiguous(), ranks, scripted_share, actions
    epsilon_greedy_kernel[(triton.cdiv(greedy.numel(), 256),)](*tensors, greedy.numel(), len(num_choices), 256)
    return actions


@triton.jit
def _log_softmax(logits: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads a tile and normalises each row. Masked entries get a probability of 0."""
    x = tl.load(logits, mask, -1e30)
    x -= tl.max(x, 1, keep_dims=True)
    return x - tl.log(tl.sum(tl.exp(x), 1, keep_dims=True))


@triton.jit
def expected_value_kernel(
    logits: tl.tensor, support: tl.tensor, q: tl.tensor, rows: int, choices: int, supports: int, atoms: int,
    ATOMS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, atom = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, ATOMS)[None, :]
    mask = (row < rows) & (atom < atoms)
    z = tl.load(support + row.to(tl.int32) // choices % supports * atoms + atom, mask, 0.0)
    probs = tl.exp(_log_softmax(logits + row * atoms + atom, mask))
    tl.store(q + row, tl.sum(rounded(probs * z), 1, keep_dims=True), row < rows)


def expected_value(logits: Tensor, support: Tensor) -> Tensor:
    """Computes `CategoricalHead.expected_value`, with no gradient."""
    q, atoms = logits.new_empty(logits.shape[:-1]), logits.shape[-1]
    sizes = q.numel(), q.shape[-1], len(support), atoms, triton.next_power_of_2(atoms), _ROWS
    expected_value_kernel[(triton.cdiv(q.numel(), _ROWS),)](logits.contiguous(), support.contiguous(), q, *sizes)
    return q


@triton.jit
def td_target_kernel(
    next_logits: tl.tensor, returns: tl.tensor, discounts: tl.tensor, support: tl.tensor, targets: tl.tensor,
    returns_stride: int, discounts_stride: int, delta_z: float, branches: int, atoms: int,
    BRANCHES: tl.constexpr, ATOMS: tl.constexpr,
) -> None:  # fmt: skip
    row, branch, atom = tl.program_id(0).to(tl.int64), tl.arange(0, BRANCHES)[:, None], tl.arange(0, ATOMS)
    offsets, mask = (row * branches + branch) * atoms + atom[None, :], (branch < branches) & (atom[None, :] < atoms)
    probs = tl.sum(tl.where(mask, tl.exp(_log_softmax(next_logits + offsets, mask)), 0.0), 0) / branches
    z = tl.load(support + atom, atom < atoms, 0.0)
    target_z = tl.load(returns + row * returns_stride) + tl.load(discounts + row * discounts_stride) * z
    low, high = tl.load(support), tl.load(support + atoms - 1)
    target_z = tl.where(target_z < low, low, tl.where(target_z > high, high, target_z))  # NaN stays
    distances = tl.abs(target_z[None, :] / delta_z - z[:, None] / delta_z)
    projected = tl.sum(rounded(probs[None, :] * tl.where(distances > 1, 0.0, 1 - distances)), 1)
    tl.store(targets + row * atoms + atom, projected, atom < atoms)


def td_target(next_logits: Tensor, returns: Tensor, discounts: Tensor, support: Tensor, delta_z: float) -> Tensor:
    """Computes `C51Head.td_target`."""
    batch_size, branches, atoms = next_logits.shape
    targets = next_logits.new_empty(batch_size, 1, atoms)
    tensors = next_logits.contiguous(), returns, discounts, support, targets
    sizes = branches, atoms, triton.next_power_of_2(branches), triton.next_power_of_2(atoms)
    td_target_kernel[(batch_size,)](*tensors, *returns.stride(), *discounts.stride(), delta_z, *sizes)
    return targets


@triton.jit
def kl_divergence_kernel(
    logits: tl.tensor, targets: tl.tensor, kl: tl.tensor, d_logits: tl.tensor, rows: int, rows_per_target: int,
    atoms: int, ATOMS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, atom = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, ATOMS)[None, :]
    mask = (row < rows) & (atom < atoms)
    log_probs = _log_softmax(logits + row * atoms + atom, mask)
    target = tl.load(targets + row.to(tl.int32) // rows_per_target * atoms + atom, mask, 0.0)
    terms = target * (tl.log(tl.where(target == 0, 1.0, target)) - log_probs)
    tl.store(kl + row, tl.sum(rounded(terms), 1, keep_dims=True), row < rows)
    tl.store(d_logits + row * atoms + atom, tl.exp(log_probs) * tl.sum(target, 1, keep_dims=True) - target, mask)


class _KLDivergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        kl, d_logits, atoms = logits.new_empty(logits.shape[:-1]), torch.empty_like(logits), logits.shape[-1]
        sizes = kl.numel(), logits.numel() // targets.numel(), atoms, triton.next_power_of_2(atoms), _ROWS
        kl_divergence_kernel[(triton.cdiv(kl.numel(), _ROWS),)](logits, targets, kl, d_logits, *sizes)
        ctx.save_for_backward(d_logits)
        return kl

    @staticmethod
    def backward(ctx: Any, d_kl: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * d_kl[..., None], None


def kl_divergence(logits: Tensor, targets: Tensor) -> Tensor:
    """Computes `CategoricalHead.td_errors`."""
    kl: Tensor = _KLDivergence.apply(logits.contiguous(), targets.contiguous())
    return kl


@triton.jit
def column_sums_kernel(
    matrix: tl.tensor, sums: tl.tensor, rows: int, columns: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    block, c = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    r = block * ROWS + tl.arange(0, ROWS)[:, None]
    tile = tl.load(matrix + r * columns + c[None, :], (r < rows) & (c[None, :] < columns), 0.0)
    tl.store(sums + block * columns + c, tl.sum(tile, 0), c < columns)


def column_sums(matrix: Tensor) -> Tensor:
    """Computes `matrix.sum(0)`, for which PyTorch takes 10 to 20 µs at these sizes on an H100."""
    rows, columns = matrix.shape
    sums = matrix.new_empty(triton.cdiv(rows, 512), columns)
    column_sums_kernel[len(sums), triton.cdiv(columns, 8)](matrix, sums, rows, columns, 512, 8)
    return sums[0] if len(sums) == 1 else column_sums(sums)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.addmm(bias, x, weight.T)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), d_out = ctx.saved_tensors, d_out.contiguous()
        return d_out @ weight if ctx.needs_input_grad[0] else None, d_out.T @ x, column_sums(d_out)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out: Tensor = _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias)
    return out.view(*x.shape[:-1], -1)
