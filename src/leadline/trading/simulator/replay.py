"""Replaying a market to many accounts on a CPU or a GPU, a chunk at a time, so that memory does not grow with it."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import BookOutages, Ints, Market
from leadline.native import _core
from leadline.runtime.messages import progress
from leadline.trading.simulator import structs
from leadline.trading.simulator.exchange_view import (
    day_starts,
    foreseen_ends,
    simulated_outages,
    simulated_prints,
    simulated_values,
)
from leadline.trading.simulator.structs import ACCOUNT, CONSUMED_LIQUIDITY, JOURNAL_ROW, NEVER, ORDER, Records

Array = Any  # a NumPy array on the CPU, and a tensor on the GPU
_MAX_CHUNK_EVENTS = 1 << 18
_CACHED_CHUNK_EVENTS = 4096  # on a CPU, many accounts take turns on events that stay in its cache
_LAUNCH_WORK = 1 << 31  # account-events: a fraction of a second, which a display's GPU can spare
_QUIET_WORK = 10**8  # account-events that need no progress bar on a CPU


@dataclass(frozen=True)
class Chunk:
    """Consecutive events of one segment. `SimBatch` in native/sim/market.hpp describes the fields."""

    ts: NDArray[np.int64]
    values: NDArray[np.signedinteger]  # [rows, 40 or 5]
    prints: Ints  # the words of `PRINT` records
    matched: Ints
    moves: Array
    targets: NDArray[np.int64]
    outage_ts: NDArray[np.int64]
    overlap: int  # 1 if row 0 repeats the previous chunk's last event
    first_event: int  # the index of row 0 in the market
    tick_nanos: int
    sample_ns: int
    next_segment_ts: int
    end_is_foreseen: bool


class Engine(Protocol):
    """The device that holds the accounts and runs the simulator."""

    @property
    def threads(self) -> int: ...
    def to_device(self, array: Array) -> Array: ...
    def to_host(self, array: Array) -> NDArray[Any]: ...
    def zeros(self, *shape: int) -> Array: ...
    def copy(self, array: Array) -> Array: ...
    def simulate(self, only_strategy: int | None, **batch: Any) -> None:
        """`only_strategy` is given if all accounts have it, and keep no journal."""


@dataclass(frozen=True)
class CpuEngine:
    threads: int = 1

    def to_device(self, array: Array) -> Array:
        return np.ascontiguousarray(array if isinstance(array, np.ndarray) else array.cpu().numpy())

    def to_host(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def zeros(self, *shape: int) -> Array:
        return np.zeros(shape, np.int64)

    def copy(self, array: Array) -> Array:
        return array.copy()

    def simulate(self, only_strategy: int | None, **batch: Any) -> None:
        _core.simulate(**batch, threads=self.threads)


@dataclass(frozen=True)
class SimOptions:
    """The options that all accounts of a run share."""

    members: int = 0  # an ensemble's shadow accounts, one for each signal
    order_table: Records = field(default_factory=lambda: np.zeros(0, structs.TABLE_ORDER))  # a table of orders to send
    journal: bool = False  # record the fills and the funding
    records_orders: bool = False  # record orders and cancels too
    orders_may_wait: bool = False  # between samples, any number of orders may wait for a book

    @cached_property
    def _most_standing(self) -> int:
        """The most orders of the table that may rest at once."""
        rests = np.isin(self.order_table["type"], [structs.ORDER_TYPES.index(name) for name in ("limit", "post_only")])
        cancels = np.sort(np.where(rests, self.order_table["cancel_ts"], NEVER))
        return int((np.cumsum(rests) - np.searchsorted(cancels, self.order_table["ts"])).max(initial=0))

    @property
    def parked_slots(self) -> int:
        """The room on each side for orders far from the touch. Cancelled ones linger there, so it is twice the need."""
        return min(2 * self._most_standing, len(self.order_table)) * (self._most_standing > _core.STRATEGY_SLOTS)

    @property
    def slots(self) -> int:
        """The most orders that an account can have at once, and the room for parked ones."""
        if not len(self.order_table):
            return _core.STRATEGY_SLOTS
        return (len(self.order_table) if self.orders_may_wait else self._most_standing + 1) + 2 * self.parked_slots

    @property
    def account_bytes(self) -> int:
        lists = self.slots * ORDER.itemsize + _core.CONSUMED_SLOTS * CONSUMED_LIQUIDITY.itemsize
        return (1 + self.members) * (ACCOUNT.itemsize + lists)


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


class Accounts:
    """An account for each row of `params`, held on the engine's device. They advance together, a chunk at a time."""

    def __init__(self, engine: Engine, params: Records, options: SimOptions) -> None:
        self._engine, self._options, self._count = engine, options, len(params)
        self._counts, self._journal = engine.zeros(len(params)), self._new_journal(0)
        self._fixed = {
            "params": engine.to_device(structs.as_words(params)),
            "order_table": engine.to_device(structs.as_words(options.order_table)),
        }
        self._fixed |= {"journal_counts": self._counts, "records_orders": options.records_orders}
        self._fixed["parked_slots"] = options.parked_slots
        self._only_strategy = None if np.ptp(params["strategy"]) else int(params["strategy"][0])
        group = len(params), 1 + options.members
        self.state = {
            "accounts": engine.zeros(*group, ACCOUNT.itemsize // 8),
            "orders": engine.zeros(*group, options.slots, ORDER.itemsize // 8),
            "consumed": engine.zeros(*group, _core.CONSUMED_SLOTS, CONSUMED_LIQUIDITY.itemsize // 8),
        }

    def run(
        self, inputs: ReplayInputs, segments: Sequence[range], show: Callable[[int, str], None] = lambda *_: None
    ) -> ReplayResult:
        """Advances through the segments in order. `show` is told how many events are done."""
        takes_turns = isinstance(self._engine, CpuEngine) and self._count > self._engine.threads
        length = _CACHED_CHUNK_EVENTS if takes_turns else min(_MAX_CHUNK_EVENTS, max(_LAUNCH_WORK // self._count, 1))
        journals = [[np.zeros(0, JOURNAL_ROW)] for _ in range(self._count)] if self._options.journal else []
        done = 0
        for chunk in inputs.chunks(segments, length):
            for journal, rows in zip(journals, self.advance(chunk), strict=True):
                journal.append(rows)
            done += len(chunk.ts) - chunk.overlap
            show(done, "")
        return ReplayResult(self.read(), [np.concatenate(journal) for journal in journals])

    def advance(self, chunk: Chunk) -> list[Records]:
        """Returns each account's new journal rows, if `SimOptions.journal` is on."""
        engine = self._engine
        arrays = {name: engine.to_device(value) for name, value in vars(chunk).items() if not isinstance(value, int)}
        batch = vars(chunk) | arrays | self._fixed
        if not self._options.journal:
            engine.simulate(self._only_strategy, **batch, **self.state, journal=self._journal)
            return []
        if self._journal.shape[1] < (expected_rows := len(chunk.ts) // 4 + 16):
            self._journal = self._new_journal(expected_rows)
        while True:  # with too little room, the chunk is run again
            state = {name: engine.copy(array) for name, array in self.state.items()}
            engine.simulate(None, **batch, **state, journal=self._journal)
            counts = engine.to_host(self._counts).tolist()
            if max(counts) <= self._journal.shape[1]:
                break
            self._journal = self._new_journal(2 * max(counts))
        self.state = state
        rows = engine.to_host(self._journal[:, : max(counts)])
        return [journal[:count].copy().view(JOURNAL_ROW)[:, 0] for journal, count in zip(rows, counts, strict=True)]

    def read(self) -> Records:
        """Returns a copy of the accounts, without an ensemble's members."""
        return self._engine.to_host(self.state["accounts"][:, 0]).copy().view(ACCOUNT)[:, 0]

    def records(self) -> tuple[Records, Records, Records]:
        """Returns writable views of the accounts, their orders and their consumed liquidity. For the CPU only."""
        accounts, orders, consumed = self.state.values()
        return accounts.view(ACCOUNT), orders.view(ORDER), consumed.view(CONSUMED_LIQUIDITY)

    def _new_journal(self, rows: int) -> Array:
        return self._engine.zeros(self._count, rows, JOURNAL_ROW.itemsize // 8)


def replay(
    engine: Engine, inputs: ReplayInputs, segments: Sequence[range], params: Records, options: SimOptions
) -> ReplayResult:
    """Runs an account for each row of `params` over the segments."""
    options = replace(options, orders_may_wait=bool(inputs.market.sample_ns))
    events = sum(map(len, segments))
    quiet = events * len(params) * (1 + options.members) < _QUIET_WORK * (1 if isinstance(engine, CpuEngine) else 1000)
    with progress("Simulating", max(events, 1), quiet=quiet) as show:
        may_share = len(params) == 1 and min(engine.threads, len(segments)) > 1
        if may_share and _segments_are_independent(params[0]) and all(foreseen_ends(inputs.market, segments)):
            result = _replay_on_threads(engine.threads, inputs, segments, params, options)
        else:
            result = Accounts(engine, params, options).run(inputs, segments, show)
    structs.require_no_overflow(result.accounts)
    return result


def _segments_are_independent(params: np.void) -> bool:
    has_history = params["margin"] or params["breaker"] or (params["kelly"] and params["position_limit"])
    return bool(params["flat_at_end"] and not has_history and structs.STRATEGIES[params["strategy"]] != "ensemble")


def _replay_on_threads(
    threads: int, inputs: ReplayInputs, segments: Sequence[range], params: Records, options: SimOptions
) -> ReplayResult:
    """Shares one account's segments among threads. Only its totals, its counts and its journal are put together."""
    sizes = np.array(list(map(len, segments)))
    thread_of = (np.cumsum(sizes) - sizes // 2 - 1) * threads // sizes.sum()
    shares = [[segments[i] for i in np.flatnonzero(thread_of == thread).tolist()] for thread in np.unique(thread_of)]
    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(lambda share: Accounts(CpuEngine(), params, options).run(inputs, share), shares))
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
