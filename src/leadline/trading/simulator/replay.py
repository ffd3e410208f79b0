"""Replaying a market to accounts, a chunk at a time, so that memory never grows with the number of events."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from leadline.data.market import Ints, Market
from leadline.runtime.console import progress
from leadline.trading.simulator.accounts import Accounts, Array, Chunk, CpuEngine, Engine, SimOptions
from leadline.trading.simulator.structs import JOURNAL_ROW, NEVER, STRATEGIES, Records, require_no_overflow

_MAX_CHUNK_EVENTS = 1 << 18
_CACHED_CHUNK_EVENTS = 4096  # on a CPU, many accounts take turns on events that stay in its cache
_LAUNCH_WORK = 1 << 31  # account-events: a fraction of a second, which a display's GPU can spare
_QUIET_WORK = 10**8  # account-events that need no progress bar on a CPU


def split_into_segments(market: Market, periods: Sequence[slice]) -> list[range]:
    """Cuts the periods at each of the market's breaks. Each range is then traded as a segment."""
    starts, segments = market.segment_starts, []
    for period in periods:
        edges = [period.start, *starts[(starts > period.start) & (starts < period.stop)].tolist(), period.stop]
        segments += [range(start, stop) for start, stop in pairwise(edges) if start < stop]
    return segments


@dataclass(frozen=True)
class ReplayInputs:
    """A market, with what the strategy is told at each event."""

    market: Market
    moves: Array | None = None  # [events from `moves_from` on, columns]: expected moves in ticks, as float32
    moves_from: int = 0
    targets: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # positions in lots, or an agent's actions

    def chunks(self, segments: Sequence[range], length: int) -> Iterator[Chunk]:
        market, trades = self.market, self.market.trades
        next_starts_ts = [*(int(market.ts[segment.start]) for segment in segments[1:]), NEVER]
        for segment, next_ts in zip(segments, next_starts_ts, strict=True):
            for start in segment[::length]:
                overlap, stop = int(start > segment.start), min(start + length, segment.stop)
                rows, prints = slice(start - overlap, stop), slice(*np.searchsorted(trades.event, [start, stop]))
                count = stop - rows.start
                moves = self.moves[rows.start - self.moves_from :][:count] if self.moves is not None else None
                yield Chunk(
                    ts=market.ts[rows],
                    values=market.values[rows].reshape(count, -1),
                    trade_event=trades.event[prints],
                    trade_price_nanos=trades.price_nanos[prints],
                    trade_size=trades.size[prints],
                    trade_side=trades.side[prints],
                    moves=np.zeros((count, 0), np.float32) if moves is None else moves,
                    targets=self.targets[rows],
                    outage_ts=self._outage_ts(rows),
                    first=overlap,
                    offset=rows.start,
                    tick_nanos=market.instrument.tick_nanos,
                    next_segment_ts=next_ts if stop == segment.stop else -1,
                )

    def _outage_ts(self, rows: slice) -> Ints:
        """Returns when the outage before each row began, or NEVER; or an empty array if the rows have no outage."""
        outages = self.market.outages
        within = slice(*np.searchsorted(outages.event, [rows.start, rows.stop]))
        times = np.full(rows.stop - rows.start if within.start < within.stop else 0, NEVER)
        times[outages.event[within] - rows.start] = outages.ts[within]
        return times


@dataclass(frozen=True)
class ReplayResult:
    accounts: Records
    journals: list[Records]  # one an account, if `SimOptions.journal` is on


def replay(
    engine: Engine, inputs: ReplayInputs, segments: Sequence[range], params: Records, options: SimOptions
) -> ReplayResult:
    """Runs an account for each row of `params` over the segments."""
    options = replace(options, orders_may_wait=bool(len(inputs.market.outages.ts)))
    events = sum(map(len, segments))
    quiet = events * len(params) * (1 + options.members) < _QUIET_WORK * (1 if isinstance(engine, CpuEngine) else 1000)
    with progress("Simulating", max(events, 1), quiet=quiet) as show:
        if len(params) == 1 and min(engine.threads, len(segments)) > 1 and _segments_are_independent(params[0]):
            result = _replay_on_threads(engine.threads, inputs, segments, params, options)
        else:
            result = _replay_in_order(engine, inputs, segments, params, options, show)
    require_no_overflow(result.accounts)
    return result


def _replay_in_order(
    engine: Engine,
    inputs: ReplayInputs,
    segments: Sequence[range],
    params: Records,
    options: SimOptions,
    show: Callable[[int, str], None] = lambda done, status: None,
) -> ReplayResult:
    takes_turns = isinstance(engine, CpuEngine) and len(params) > engine.threads
    length = _CACHED_CHUNK_EVENTS if takes_turns else min(_MAX_CHUNK_EVENTS, max(_LAUNCH_WORK // len(params), 1))
    accounts, done = Accounts(engine, params, options), 0
    journals = [[np.zeros(0, JOURNAL_ROW)] for _ in params] if options.journal else []
    for chunk in inputs.chunks(segments, length):
        for journal, rows in zip(journals, accounts.advance(chunk), strict=True):
            journal.append(rows)
        done += len(chunk.ts) - chunk.first
        show(done, "")
    return ReplayResult(accounts.read(), [np.concatenate(journal) for journal in journals])


def _segments_are_independent(params: np.void) -> bool:
    has_history = params["margin"] or params["breaker"] or (params["kelly"] and params["position_limit"])
    return bool(params["flat_at_end"] and not has_history and STRATEGIES[params["strategy"]] != "ensemble")


def _replay_on_threads(
    threads: int, inputs: ReplayInputs, segments: Sequence[range], params: Records, options: SimOptions
) -> ReplayResult:
    """Shares one account's segments among threads. Only its totals, its counts and its journal are put together."""
    sizes = np.array(list(map(len, segments)))
    thread_of = (np.cumsum(sizes) - sizes // 2 - 1) * threads // sizes.sum()
    shares = [[segments[i] for i in np.flatnonzero(thread_of == thread).tolist()] for thread in np.unique(thread_of)]
    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(lambda share: _replay_in_order(CpuEngine(), inputs, share, params, options), shares))
    accounts = np.concatenate([result.accounts for result in results])
    total = accounts[-1:].copy()
    for group in "exchange", "counts":
        for name in accounts[group].dtype.names or ():
            total[group][name] = accounts[group][name].sum(0)
    largest = max(total["exchange"]["sum_bound"][0], accounts["counts"]["ordered_lots"].sum(dtype=np.float64))
    total["overflowed"] = accounts["overflowed"].any() or largest > 2.0**61
    journals = [journal for result in results for journal in result.journals]
    sent = accounts["counts"]["orders"]
    for journal, sent_before in zip(journals, np.cumsum(sent) - sent, strict=False):
        journal["order"] += sent_before
    return ReplayResult(total, [np.concatenate(journals)] if journals else [])
