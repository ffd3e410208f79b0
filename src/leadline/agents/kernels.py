"""Parts of a learner's round in Triton. Each replaces a chain of small kernels, whose plain form its caller has."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from leadline.agents.env.vector import Transition
from leadline.nn.fused.tiles import rounded

_ROWS = 4  # of atoms, to a program: a warp each


@triton.jit
def _drawn(weights: tl.tensor, side: int, share: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """The place at which the running sum passes this share of the total. Rounding never lands it on a zero."""
    at = tl.arange(0, SIDE)
    own = tl.load(weights + at, at < side, 0.0)
    passed = (own > 0) & (tl.cumsum(own, 0) > share * tl.sum(own, 0))
    return tl.minimum(tl.min(tl.where(passed, at, SIDE), 0), tl.max(tl.where(own > 0, at, 0), 0)).to(tl.int64)


@triton.jit
def draw_kernel(
    square: tl.tensor, totals: tl.tensor, draws: tl.tensor, importance: tl.tensor, places: tl.tensor,
    weights: tl.tensor, side: int, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0)
    start = side * _drawn(totals, side, tl.load(draws + index), SIDE)
    place = start + _drawn(square + start, side, tl.load(draws + tl.num_programs(0) + index), SIDE)
    tl.store(places + index, place)
    tl.store(weights + index, tl.exp(-tl.load(importance) * tl.log(tl.load(square + place))))


def drawn(square: Tensor, draws: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """As `Replay._drawn`."""
    places, weights = draws.new_empty(count := draws.shape[1], dtype=torch.int64), draws.new_empty(count)
    tensors = square, square.sum(1), draws, importance, places, weights
    draw_kernel[(count,)](*tensors, len(square), triton.next_power_of_2(len(square)))
    return places, weights


@triton.jit
def choice_kernel(
    log_weights: tl.tensor, waits: tl.tensor, choices: tl.tensor, rows: int, count: int,
    COUNT: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, choice = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, COUNT)[None, :]
    at, inside = row[:, None] * count + choice, (row[:, None] < rows) & (choice < count)
    scores = tl.load(log_weights + at, inside, -float("inf")) - tl.log(
        tl.maximum(tl.load(waits + at, inside, 1.0), 1e-20)
    )
    scores = tl.where(scores == scores, scores, -float("inf"))  # with a NaN, threads would disagree on the greatest
    tl.store(choices + row, tl.argmax(scores, 1), row < rows)


def choice(log_weights: Tensor, waits: Tensor) -> Tensor:
    """As `draw`, given its exponential numbers."""
    choices, count = waits.new_empty(waits.shape[:-1], dtype=torch.int64), waits.shape[-1]
    sizes = choices.numel(), count, triton.next_power_of_2(count), 64
    choice_kernel[(triton.cdiv(choices.numel(), 64),)](log_weights.contiguous(), waits.contiguous(), choices, *sizes)
    return choices


@triton.jit
def explore_kernel(
    best: tl.tensor, draws: tl.tensor, counts: tl.tensor, epsilon: tl.tensor, scripted: tl.tensor, ranks: tl.tensor,
    share: tl.tensor, actions: tl.tensor, size: int, branches: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, count = at < size, tl.load(counts + at % branches)
    anything = tl.minimum((tl.load(draws + size + at, inside, 0.0) * count).to(tl.int64), count - 1)
    own = tl.where(tl.load(draws + at, inside, 1.0) < tl.load(epsilon), anything, tl.load(best + at, inside, 0))
    script = tl.load(scripted + at, inside, -1)
    follows = (tl.load(ranks + at // branches, inside, 1.0) < tl.load(share)) & (script >= 0)
    tl.store(actions + at, tl.where(follows, script, own), inside)


def explored(best: Tensor, counts: Tensor, epsilon: Tensor, scripted: Tensor, ranks: Tensor, share: Tensor) -> Tensor:
    """As the end of `Dqn._choose`, with other random numbers. `counts` holds each branch's number of choices."""
    actions, draws = best.new_empty(best.shape), torch.rand(2, *best.shape, device=best.device)
    tensors = best.contiguous(), draws, counts, epsilon, scripted.contiguous(), ranks, share, actions
    explore_kernel[(triton.cdiv(best.numel(), 256),)](*tensors, best.numel(), len(counts), 256)
    return actions


@triton.jit
def _log_softmax(logits: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Of each row of a tile. Beyond a row's end the chances are 0."""
    own = tl.load(logits, inside, -1e30)
    own -= tl.max(own, 1, keep_dims=True)
    return own - tl.log(tl.sum(tl.exp(own), 1, keep_dims=True))


@triton.jit
def mean_kernel(
    outputs: tl.tensor, support: tl.tensor, means: tl.tensor, rows: int, choices: int, supports: int, atoms: int,
    ATOMS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, atom = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, ATOMS)[None, :]
    inside = (row < rows) & (atom < atoms)
    values = tl.load(support + row.to(tl.int32) // choices % supports * atoms + atom, inside, 0.0)
    probabilities = tl.exp(_log_softmax(outputs + row * atoms + atom, inside))
    tl.store(means + row, tl.sum(rounded(probabilities * values), 1, keep_dims=True), row < rows)


def mean(outputs: Tensor, support: Tensor) -> Tensor:
    """As `Atoms.mean`, with no gradient."""
    means, atoms = outputs.new_empty(outputs.shape[:-1]), outputs.shape[-1]
    sizes = means.numel(), means.shape[-1], len(support), atoms, triton.next_power_of_2(atoms)
    mean_kernel[(triton.cdiv(means.numel(), _ROWS),)](outputs.contiguous(), support.contiguous(), means, *sizes, _ROWS)
    return means


@triton.jit
def goal_kernel(
    later: tl.tensor, returns: tl.tensor, discounts: tl.tensor, support: tl.tensor, goals: tl.tensor,
    returns_stride: int, discounts_stride: int, gap: float, branches: int, atoms: int,
    BRANCHES: tl.constexpr, ATOMS: tl.constexpr,
) -> None:  # fmt: skip
    row, branch, atom = tl.program_id(0).to(tl.int64), tl.arange(0, BRANCHES)[:, None], tl.arange(0, ATOMS)
    at, inside = (row * branches + branch) * atoms + atom[None, :], (branch < branches) & (atom[None, :] < atoms)
    mass, values = (
        tl.sum(tl.where(inside, tl.exp(_log_softmax(later + at, inside)), 0.0), 0) / branches,
        tl.load(support + atom, atom < atoms, 0.0),
    )
    places = tl.load(returns + row * returns_stride) + tl.load(discounts + row * discounts_stride) * values
    low, high = tl.load(support), tl.load(support + atoms - 1)
    places = tl.where(places < low, low, tl.where(places > high, high, places))  # NaN stays
    distances = tl.abs(places[None, :] / gap - values[:, None] / gap)
    tl.store(
        goals + row * atoms + atom,
        tl.sum(rounded(mass[None, :] * tl.where(distances > 1, 0.0, 1 - distances)), 1),
        atom < atoms,
    )


def goal(later: Tensor, returns: Tensor, discounts: Tensor, support: Tensor, gap: float) -> Tensor:
    """As `FixedAtoms.goal`."""
    goals, sizes = later.new_empty(len(later), 1, later.shape[2]), later.shape[1:]
    tensors, strides = (
        (later.contiguous(), returns, discounts, support, goals),
        (*returns.stride(), *discounts.stride()),
    )
    goal_kernel[(len(later),)](*tensors, *strides, gap, *sizes, *map(triton.next_power_of_2, sizes))
    return goals


@triton.jit
def errors_kernel(
    chosen: tl.tensor, goals: tl.tensor, errors: tl.tensor, slopes: tl.tensor, rows: int, sharing: int, atoms: int,
    ATOMS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, atom = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, ATOMS)[None, :]
    inside = (row < rows) & (atom < atoms)
    own, goal = (
        _log_softmax(chosen + row * atoms + atom, inside),
        tl.load(goals + row.to(tl.int32) // sharing * atoms + atom, inside, 0.0),
    )
    terms = goal * (tl.log(tl.where(goal == 0, 1.0, goal)) - own)
    tl.store(errors + row, tl.sum(rounded(terms), 1, keep_dims=True), row < rows)
    tl.store(slopes + row * atoms + atom, tl.exp(own) * tl.sum(goal, 1, keep_dims=True) - goal, inside)


class _Errors(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chosen: Tensor, goal: Tensor) -> Tensor:
        errors, slopes, atoms = chosen.new_empty(chosen.shape[:-1]), torch.empty_like(chosen), chosen.shape[-1]
        sizes = errors.numel(), chosen.numel() // goal.numel(), atoms, triton.next_power_of_2(atoms)
        errors_kernel[(triton.cdiv(errors.numel(), _ROWS),)](chosen, goal, errors, slopes, *sizes, _ROWS)
        ctx.save_for_backward(slopes)
        return errors

    @staticmethod
    def backward(ctx: Any, d_errors: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * d_errors[..., None], None


def errors(chosen: Tensor, goal: Tensor) -> Tensor:
    """As `Atoms.errors`."""
    found: Tensor = _Errors.apply(chosen.contiguous(), goal.contiguous())
    return found


@triton.jit
def window_kernel(
    rows: tl.tensor, growing: tl.tensor, observation: tl.tensor, actions: tl.tensor, later: tl.tensor,
    rewards: tl.tensor, terminal: tl.tensor, truncated: tl.tensor, moves: tl.tensor,
    rewards_stride: int, terminal_stride: int, truncated_stride: int, moves_stride: int,
    steps: int, inputs: int, branches: int, discount: float, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program moves one lane's rows on by a place, oldest first."""
    lane, lanes, c = tl.program_id(0).to(tl.int64), tl.num_programs(0), tl.arange(0, WIDTH)
    sums = 2 * inputs + branches  # where the return, the discount and the moves begin
    is_later, width = (c >= inputs) & (c < 2 * inputs), sums + 4
    reward, move = tl.load(rewards + lane * rewards_stride), tl.load(moves + lane * moves_stride)
    goes_on, cut = 1 - tl.load(terminal + lane * terminal_stride), tl.load(truncated + lane * truncated_stride)
    seen = tl.load(later + lane * inputs + c - inputs, is_later, 0.0)
    newest = tl.load(observation + lane * inputs + c, c < inputs, 0.0) + (c == sums + 1)
    newest += tl.load(actions + lane * branches + c - 2 * inputs, (c >= 2 * inputs) & (c < sums), 0)
    for step in range(steps):
        source, is_old = (step + 1) * lanes + lane, step + 1 < steps
        row = tl.where(is_old, tl.load(rows + source * width + c, is_old & (c < width), 0.0), newest)
        grows, weight = tl.load(growing + source, is_old, 1.0), tl.load(rows + source * width + sums + 1, is_old, 1.0)
        added = tl.where(
            c == sums, weight * reward, tl.where(c == sums + 2, move, tl.where(c == sums + 3, move * move, 0.0))
        )
        grown = tl.where(is_later, seen, tl.where(c == sums + 1, row * (discount * goes_on), row + added))
        tl.debug_barrier()  # every thread has read the place that the next turn writes
        tl.store(rows + (source - lanes) * width + c, tl.where(grows > 0, grown, row), c < width)
        tl.store(growing + source - lanes, grows * (goes_on - cut))


def add_to_window(
    rows: Tensor, growing: Tensor, observation: Tensor, actions: Tensor, step: Transition, discount: float
) -> None:
    """As `NStep.add`."""
    matrices = (own.contiguous() for own in (observation, actions, step.observation))
    vectors = step.reward, step.terminal, step.truncated, step.move
    sizes = *(own.stride(0) for own in vectors), len(rows), observation.shape[1], actions.shape[1]
    width = triton.next_power_of_2(rows.shape[2])
    window_kernel[(len(actions),)](rows, growing, *matrices, *vectors, *sizes, float(discount), width)


@triton.jit
def sums_kernel(
    matrix: tl.tensor, sums: tl.tensor, rows: int, columns: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    part, c = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    r = part * ROWS + tl.arange(0, ROWS)[:, None]
    tile = tl.load(matrix + r * columns + c[None, :], (r < rows) & (c[None, :] < columns), 0.0)
    tl.store(sums + part * columns + c, tl.sum(tile, 0), c < columns)


def column_sums(matrix: Tensor) -> Tensor:
    """`matrix.sum(0)`, for which PyTorch takes 10 to 20 µs at these sizes on an H100."""
    sums = matrix.new_empty(triton.cdiv(len(matrix), 512), columns := matrix.shape[1])
    sums_kernel[len(sums), triton.cdiv(columns, 8)](matrix, sums, len(matrix), columns, 512, 8)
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
