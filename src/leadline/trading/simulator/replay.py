"""Replaying a market to many accounts on a CPU or a GPU, a chunk at a time, so that memory does not grow with it."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise, takewhile

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import NANO, BookOutages, Ints, Market
from leadline.runtime.messages import progress
from leadline.runtime.threads import interruptibly
from leadline.trading.contract import Float64Array
from leadline.trading.simulator import structs
from leadline.trading.simulator.accounts import (
    PYTHON_CHUNK_EVENTS,
    Accounts,
    Array,
    Chunk,
    CpuEngine,
    Engine,
    SimOptions,
)
from leadline.trading.simulator.exchange_view import (
    day_starts,
    foreseen_ends,
    simulated_outages,
    simulated_prints,
    simulated_values,
)
from leadline.trading.simulator.structs import JOURNAL_ROW, NEVER, Records

_MAX_CHUNK_EVENTS = 1 << 18
_CACHED_CHUNK_EVENTS = 4096  # on a CPU, many accounts take turns on events that stay in its cache
_USER_CHUNK_EVENTS = 1 << 16  # on a GPU, a user's function reads rows of some 400 bytes
_LAUNCH_WORK = 1 << 31  # account-events: a fraction of a second, which a display's GPU can spare
_QUIET_WORK = 10**8  # account-events that need no progress bar on a CPU


def split_into_segments(market: Market, periods: Sequence[slice]) -> list[range]:
    """Cuts the periods at each of the market's breaks. Each range is then traded as a segment."""
    starts, segments = np.union1d(market.segment_starts, day_starts(market)), []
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
    features: Sequence[NDArray[np.floating]] = ()  # the columns that a user's function reads

    @cached_property
    def outages(self) -> BookOutages:
        return simulated_outages(self.market)

    def chunks(self, segments: Sequence[range], length: int) -> Iterator[Chunk]:
        market = self.market
        next_starts_ts = [*(int(market.ts[segment.start]) for segment in segments[1:]), NEVER]
        for segment, next_ts, is_foreseen in zip(
            segments, next_starts_ts, foreseen_ends(market, segments), strict=True
        ):
            for start in segment[::length]:
                overlap, stop = int(start > segment.start), min(start + length, segment.stop)
                rows, (prints, matched) = slice(start - overlap, stop), simulated_prints(market, start, stop)
                count = stop - rows.start
                moves = self.moves[rows.start - self.moves_from :][:count] if self.moves is not None else None
                yield Chunk(
                    ts=market.ts[rows],
                    values=simulated_values(market, rows),
                    prints=structs.as_words(prints),
                    matched=matched,
                    moves=np.zeros((count, 0), np.float32) if moves is None else moves,
                    targets=self.targets[rows],
                    outage_ts=self._outage_ts(rows),
                    overlap=overlap,
                    first_event=rows.start,
                    tick_nanos=market.instrument.tick_nanos,
                    sample_ns=market.sample_ns,
                    next_segment_ts=next_ts if stop == segment.stop else -1,
                    end_is_foreseen=is_foreseen,
                )

    def user_inputs(self, chunk: Chunk) -> Float64Array:
        """Returns each event's buy and sell volume, forecasts and features, for a user's function.

        The volumes are those received by each event. The chunk's prints may hold trades that were received later.
        """
        rows = slice(chunk.first_event, chunk.first_event + len(chunk.ts))
        trades, first_feature = self.market.tape.window(rows.start, rows.stop), 2 + chunk.moves.shape[1]
        inputs = np.zeros((len(chunk.ts), first_feature + len(self.features)))
        cells = trades.event * inputs.shape[1] + (trades.side < 0)
        np.add.at(flat := inputs.ravel(), cells, trades.size * np.abs(trades.side, dtype=np.float64))
        flat[cells] = flat[cells] * self.market.instrument.lot_nanos / NANO
        inputs[:, 2:first_feature] = chunk.moves
        for column, feature in enumerate(self.features, first_feature):
            inputs[:, column] = feature[rows]
        return inputs

    def _outage_ts(self, rows: slice) -> Ints:
        """Returns when the outage before each row began, or NEVER; or an empty array if the rows have no outage."""
        outages = self.outages
        within = slice(*np.searchsorted(outages.event, [rows.start, rows.stop]))
        times = np.full(rows.stop - rows.start if within.start < within.stop else 0, NEVER)
        times[outages.event[within] - rows.start] = outages.ts[within]
        return times


@dataclass(frozen=True)
class ReplayResult:
    accounts: Records
    journals: list[Records]  # one an account, if `SimOptions.journal` is on
    performance: Records | None = None  # with `SimOptions.ranks_accounts`
    user_accounts: Records | None = None


def _run(
    engine: Engine,
    inputs: ReplayInputs,
    segments: Sequence[range],
    params: Records,
    options: SimOptions,
    show: Callable[[int, str], None] = lambda *_: None,
) -> ReplayResult:
    """Advances new accounts through the segments in order. `show` is told how many events are done."""
    accounts, program = Accounts(engine, params, options), options.program
    takes_turns = isinstance(engine, CpuEngine) and len(params) > engine.threads
    length = _CACHED_CHUNK_EVENTS if takes_turns else min(_MAX_CHUNK_EVENTS, max(_LAUNCH_WORK // len(params), 1))
    if program:
        length = min(length, _USER_CHUNK_EVENTS if program.compiles else PYTHON_CHUNK_EVENTS)
    journals = [bytearray() for _ in params] if options.journal else []  # these grow with no copy

    def advance() -> None:
        done = 0
        for chunk in takewhile(lambda _: not accounts.interrupted[0], inputs.chunks(segments, length)):
            new_rows = accounts.advance(chunk, inputs.user_inputs(chunk) if program else None)
            for journal, rows in zip(journals, new_rows, strict=True):
                journal.extend(rows.data)
            done += len(chunk.ts) - chunk.overlap
            show(done, "")

    if program and program.compiles:
        interruptibly(advance, stop=lambda: accounts.interrupted.fill(True))
    else:
        advance()
    performance = accounts.read("performance") if options.ranks_accounts else None
    records = performance, accounts.read("user_accounts") if program else None
    return ReplayResult(accounts.read(), [np.frombuffer(journal, JOURNAL_ROW) for journal in journals], *records)


def replay(
    engine: Engine, inputs: ReplayInputs, segments: Sequence[range], params: Records, options: SimOptions
) -> ReplayResult:
    """Runs an account for each row of `params` over the segments."""
    options = replace(options, orders_may_wait=bool(inputs.market.sample_ns))
    events = sum(map(len, segments))
    quiet = events * len(params) * (1 + options.members) < _QUIET_WORK * (1 if isinstance(engine, CpuEngine) else 1000)
    with progress("Simulating", max(events, 1), quiet=quiet) as show:
        may_share = len(params) == 1 and not options.ranks_accounts and min(engine.threads, len(segments)) > 1
        if may_share and _segments_are_independent(params[0]) and all(foreseen_ends(inputs.market, segments)):
            result = _replay_on_threads(engine.threads, inputs, segments, params, options)
        else:
            result = _run(engine, inputs, segments, params, options, show)
    structs.require_no_overflow(result.accounts)
    return result


def _segments_are_independent(params: np.void) -> bool:
    has_history = params["margin"] or params["breaker"] or (params["kelly"] and params["position_limit"])
    return bool(
        params["flat_at_end"] and not has_history and structs.STRATEGIES[params["strategy"]] not in ("ensemble", "user")
    )


def _replay_on_threads(
    threads: int, inputs: ReplayInputs, segments: Sequence[range], params: Records, options: SimOptions
) -> ReplayResult:
    """Shares one account's segments among threads. Only its totals, its counts and its journal are put together."""
    sizes = np.array(list(map(len, segments)))
    thread_of = (np.cumsum(sizes) - sizes // 2 - 1) * threads // sizes.sum()
    shares = [[segments[i] for i in np.flatnonzero(thread_of == thread).tolist()] for thread in np.unique(thread_of)]
    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(lambda share: _run(CpuEngine(), inputs, share, params, options), shares))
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
