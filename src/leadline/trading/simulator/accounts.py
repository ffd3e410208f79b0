"""Many accounts that advance together over a chunk of events, on the CPU or on the GPU."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from leadline.native import _core
from leadline.trading.simulator import structs
from leadline.trading.simulator.structs import ACCOUNT, CONSUMED_LIQUIDITY, JOURNAL_ROW, NEVER, ORDER, Records, as_words

Array = Any  # a NumPy array on the CPU, and a tensor on the GPU


@dataclass(frozen=True)
class Chunk:
    """Consecutive events of one segment. `SimBatch` in native/sim/market.hpp describes the fields."""

    ts: NDArray[np.int64]
    values: NDArray[np.signedinteger]  # [rows, 40 or 5]
    trade_event: NDArray[np.int64]
    trade_price_nanos: NDArray[np.int64]
    trade_size: NDArray[np.int64]
    trade_side: NDArray[np.int8]
    moves: Array
    targets: NDArray[np.int64]
    outage_ts: NDArray[np.int64]
    first: int  # 1 if row 0 repeats the previous chunk's last event
    offset: int
    tick_nanos: int
    next_segment_ts: int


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
    file: Records = field(default_factory=lambda: np.zeros(0, structs.FILE_ORDER))  # a table of orders to send
    journal: bool = False  # record the fills
    records_orders: bool = False  # record orders and cancels too
    orders_may_wait: bool = False  # the market has outages, during which any number of orders may wait for a book

    @property
    def slots(self) -> int:
        """The most orders that an account can have at once."""
        if not len(self.file):
            return _core.STRATEGY_SLOTS
        if self.orders_may_wait:
            return len(self.file)
        rests = np.isin(self.file["type"], [structs.ORDER_TYPES.index(name) for name in ("limit", "post_only")])
        cancels = np.sort(np.where(rests, self.file["cancel_ts"], NEVER))
        return int((np.cumsum(rests) - np.searchsorted(cancels, self.file["ts"])).max()) + 1

    @property
    def account_bytes(self) -> int:
        lists = self.slots * ORDER.itemsize + _core.CONSUMED_SLOTS * CONSUMED_LIQUIDITY.itemsize
        return (1 + self.members) * (ACCOUNT.itemsize + lists)


class Accounts:
    """An account for each row of `params`, held on the engine's device. They advance together, a chunk at a time."""

    def __init__(self, engine: Engine, params: Records, options: SimOptions) -> None:
        self._engine, self._options, self._count = engine, options, len(params)
        self._counts, self._journal = engine.zeros(len(params)), self._new_journal(0)
        self._fixed = {"params": engine.to_device(as_words(params)), "file": engine.to_device(as_words(options.file))}
        self._fixed |= {"journal_counts": self._counts, "records_orders": options.records_orders}
        self._only_strategy = None if np.ptp(params["strategy"]) else int(params["strategy"][0])
        group = len(params), 1 + options.members
        self.state = {
            "accounts": engine.zeros(*group, ACCOUNT.itemsize // 8),
            "orders": engine.zeros(*group, options.slots, ORDER.itemsize // 8),
            "consumed": engine.zeros(*group, _core.CONSUMED_SLOTS, CONSUMED_LIQUIDITY.itemsize // 8),
        }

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
