"""Replaying parts of a market to accounts, a stretch at a time, so that memory never grows with the events."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from leadline.data.market import Ints, Market
from leadline.runtime.console import progress
from leadline.trading.simulator.accounts import Accounts, Array, Chunk, CpuEngine, Engine, SimOptions
from leadline.trading.simulator.params import require_no_overflow
from leadline.trading.simulator.structs import JOURNAL_ROW, NEVER, STRATEGIES, Records

_LONGEST_STRETCH = 1 << 18
_CACHED_STRETCH = 4096  # on a CPU, many accounts take turns on events that stay in its cache
_LAUNCH_WORK = 1 << 31  # account-events: a fraction of a second, which a display's GPU can spare
_BATCH_BYTES = 512 << 20
_QUIET_WORK = 10**8  # account-events that need no progress bar on a CPU


@dataclass(frozen=True)
class ReplayInputs:
    """A market, with what the strategies are told at each event."""

    market: Market
    moves: Array | None = None  # [events from `moves_from` on, columns]: expected moves in ticks, as float32
    moves_from: int = 0
    targets: Ints = field(default_factory=lambda: np.zeros(0, np.int64))

    def pieces(self, parts: Sequence[slice]) -> list[range]:
        """The parts, cut at each segment's start. Each piece is traded as a segment."""
        starts = self.market.segment_starts
        edges = [[own.start, *starts[(starts > own.start) & (starts < own.stop)].tolist(), own.stop] for own in parts]
        return [range(start, stop) for own in edges for start, stop in pairwise(own) if start < stop]

    def stretches(self, pieces: Sequence[range], length: int) -> Iterator[Chunk]:
        market = self.market
        for piece, next_ts in zip(pieces, [*(int(market.ts[own.start]) for own in pieces[1:]), NEVER], strict=True):
            for start in piece[::length]:
                first, stop = int(start > piece.start), min(start + length, piece.stop)
                rows, trades = slice(start - first, stop), slice(*np.searchsorted(market.trades.event, [start, stop]))
                count = stop - rows.start
                moves = self.moves[rows.start - self.moves_from :][:count] if self.moves is not None else None
                yield Chunk(
                    market.ts[rows],
                    market.values[rows].reshape(count, -1),
                    market.trades.event[trades],
                    market.trades.price_nanos[trades],
                    market.trades.size[trades],
                    market.trades.side[trades],
                    np.zeros((count, 0), np.float32) if moves is None else moves,
                    self.targets[rows],
                    self._outage_ts(rows),
                    first,
                    rows.start,
                    market.instrument.tick_nanos,
                    next_ts if stop == piece.stop else -1,
                )

    def _outage_ts(self, rows: slice) -> Ints:
        outages = self.market.outages
        own = slice(*np.searchsorted(outages.event, [rows.start, rows.stop]))
        times = np.full((rows.stop - rows.start) * (own.start < own.stop), NEVER)
        times[outages.event[own] - rows.start] = outages.ts[own]
        return times


@dataclass(frozen=True)
class ReplayResult:
    accounts: Records
    journals: list[Records]  # one an account, if the team keeps them
    actions: Ints | None = None  # an agent's, at each event


def batch_size(team: SimOptions) -> int:
    """How many accounts to run at once."""
    return max(_BATCH_BYTES // team.account_bytes, 1)


def replay(
    engine: Engine, tape: ReplayInputs, pieces: Sequence[range], terms: Records, team: SimOptions
) -> ReplayResult:
    if team.player:
        played: ReplayResult = team.player(engine, tape, pieces, terms, replace(team, player=None))
        return played
    team = replace(team, orders_may_wait=bool(len(tape.market.outages.ts)))
    events = sum(map(len, pieces))
    quiet = events * len(terms) * (1 + team.members) < _QUIET_WORK * (1 if isinstance(engine, CpuEngine) else 1000)
    with progress("Simulating", max(events, 1), quiet=quiet) as show:
        if len(terms) == 1 and min(engine.threads, len(pieces)) > 1 and _forgets_between_segments(terms[0]):
            outcome = _side_by_side(engine.threads, tape, pieces, terms, team)
        else:
            outcome = _in_order(engine, tape, pieces, terms, team, lambda done: show(done, ""))
    require_no_overflow(outcome.accounts)
    return outcome


def _in_order(
    engine: Engine,
    tape: ReplayInputs,
    pieces: Sequence[range],
    terms: Records,
    team: SimOptions,
    show: Callable[[int], None],
) -> ReplayResult:
    shared = isinstance(engine, CpuEngine) and len(terms) > engine.threads
    length = _CACHED_STRETCH if shared else min(_LONGEST_STRETCH, max(_LAUNCH_WORK // len(terms), 1))
    accounts, done = Accounts(engine, terms, team), 0
    journals = [[np.zeros(0, JOURNAL_ROW)] for _ in range(len(terms) * team.journal)]
    for stretch in tape.stretches(pieces, length):
        for journal, rows in zip(journals, accounts.advance(stretch), strict=True):
            journal.append(rows)
        show(done := done + len(stretch.ts) - stretch.first)
    return ReplayResult(accounts.read(), [np.concatenate(journal) for journal in journals])


def _forgets_between_segments(terms: np.void) -> bool:
    remembers = terms["margin"] or terms["breaker"] or (terms["kelly"] and terms["position_limit"])
    return bool(terms["flat_at_end"] and not remembers and STRATEGIES[terms["strategy"]] != "ensemble")


def _side_by_side(
    threads: int, tape: ReplayInputs, pieces: Sequence[range], terms: Records, team: SimOptions
) -> ReplayResult:
    """One account's segments on several threads. Only its ledger, its counts and its journal are put together."""
    sizes = np.array(list(map(len, pieces)))
    thread_of = (np.cumsum(sizes) - sizes // 2 - 1) * threads // sizes.sum()
    shares = [[pieces[i] for i in np.flatnonzero(thread_of == thread).tolist()] for thread in np.unique(thread_of)]
    with ThreadPoolExecutor(threads) as pool:
        outcomes = list(pool.map(lambda own: _in_order(CpuEngine(), tape, own, terms, team, lambda done: None), shares))

    parts = np.concatenate([own.accounts for own in outcomes])
    whole = parts[-1:].copy()
    for group in "ledger", "counts":
        for name in parts[group].dtype.names or ():
            whole[group][name] = parts[group][name].sum(0)
    largest = max(whole["ledger"]["load"][0], parts["counts"]["ordered_lots"].sum(dtype=np.float64))
    whole["overflowed"] = parts["overflowed"].any() or largest > 2.0**61
    journals = [journal for own in outcomes for journal in own.journals]
    sent = parts["counts"]["orders"]
    for journal, earlier in zip(journals, np.cumsum(sent) - sent, strict=False):
        journal["order"] += earlier
    return ReplayResult(whole, [np.concatenate(journals)] if journals else [])
