"""Many accounts that advance together over a stretch of events, on the CPU or on the GPU."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from leadline.native import _core
from leadline.trading.simulator.structs import (
    ACCOUNT,
    CONSUMED_LIQUIDITY,
    FILE_ORDER,
    JOURNAL_ROW,
    NEVER,
    ORDER,
    ORDER_TYPES,
    Records,
    as_words,
)

STATE_TYPES = {"accounts": ACCOUNT, "orders": ORDER, "used": CONSUMED_LIQUIDITY}

Array = Any  # a NumPy array on the CPU, and a tensor on the GPU


@dataclass(frozen=True)
class Chunk:
    """Events of one segment, named as `Job` in native/sim/tape.hpp names them."""

    ts: NDArray[np.int64]
    values: NDArray[np.signedinteger]  # [rows, 40 or 5]
    trade_event: NDArray[np.int64]
    trade_price_nanos: NDArray[np.int64]
    trade_size: NDArray[np.int64]
    trade_side: NDArray[np.int8]
    moves: Array
    targets: NDArray[np.int64]
    outage_ts: NDArray[np.int64]
    first: int
    offset: int
    tick_nanos: int
    next_segment_ts: int


class Engine(Protocol):
    """Where the accounts live, and what runs them."""

    @property
    def threads(self) -> int: ...
    def put(self, array: Array) -> Array: ...
    def get(self, array: Array) -> NDArray[Any]: ...
    def zeros(self, *shape: int) -> Array: ...
    def copy(self, array: Array) -> Array: ...
    def simulate(self, only_strategy: int | None, **job: Any) -> None:
        """`only_strategy` is given if all accounts have it, and keep no journal."""


@dataclass(frozen=True)
class CpuEngine:
    threads: int = 1

    def put(self, array: Array) -> Array:
        return np.ascontiguousarray(array if isinstance(array, np.ndarray) else array.cpu().numpy())

    def get(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def zeros(self, *shape: int) -> Array:
        return np.zeros(shape, np.int64)

    def copy(self, array: Array) -> Array:
        return array.copy()

    def simulate(self, only_strategy: int | None, **job: Any) -> None:
        _core.simulate(**job, threads=self.threads)


@dataclass(frozen=True)
class SimOptions:
    """What all accounts of a run share."""

    members: int = 0  # an ensemble's paper accounts
    file: Records = field(default_factory=lambda: np.zeros(0, FILE_ORDER))
    journal: bool = False
    keeps_orders: bool = False
    player: Callable[..., Any] | None = None  # a policy, which runs the accounts in `replay`'s place
    orders_may_wait: bool = False  # for a book, in any number

    @property
    def slots(self) -> int:
        """The most orders that an account can have at once."""
        if not len(self.file):
            return _core.STRATEGY_SLOTS
        if self.orders_may_wait:
            return len(self.file)
        rests = np.isin(self.file["type"], [ORDER_TYPES.index("limit"), ORDER_TYPES.index("post_only")])
        cancels = np.sort(np.where(rests, self.file["cancel_ts"], NEVER))
        return int((np.cumsum(rests) - np.searchsorted(cancels, self.file["ts"])).max()) + 1

    @property
    def account_bytes(self) -> int:
        return (1 + self.members) * (
            ACCOUNT.itemsize + self.slots * ORDER.itemsize + _core.USED_SLOTS * CONSUMED_LIQUIDITY.itemsize
        )


class Accounts:
    def __init__(self, engine: Engine, terms: Records, team: SimOptions) -> None:
        self._engine, self._team, self._count = engine, team, len(terms)
        self._fixed = {"terms": engine.put(as_words(terms)), "file": engine.put(as_words(team.file))}
        self._only_strategy = None if np.ptp(terms["strategy"]) else int(terms["strategy"][0])
        group = len(terms), 1 + team.members
        self.state = {
            "accounts": engine.zeros(*group, ACCOUNT.itemsize // 8),
            "orders": engine.zeros(*group, team.slots, ORDER.itemsize // 8),
            "used": engine.zeros(*group, _core.USED_SLOTS, CONSUMED_LIQUIDITY.itemsize // 8),
        }
        self._counts, self._journal = engine.zeros(len(terms)), self._new_journal(0)

    def advance(self, stretch: Chunk) -> list[Records]:
        """Returns each account's new journal rows, if the team keeps a journal."""
        engine = self._engine
        job = {name: own if isinstance(own, int) else engine.put(own) for name, own in vars(stretch).items()}
        job |= self._fixed | {"journal_counts": self._counts, "keeps_orders": self._team.keeps_orders}
        if not self._team.journal:
            engine.simulate(self._only_strategy, **job, **self.state, journal=self._journal)
            return []
        if self._journal.shape[1] < (usual := len(stretch.ts) // 4 + 16):
            self._journal = self._new_journal(usual)
        while True:  # with too little room, the stretch is run again
            state = {name: engine.copy(own) for name, own in self.state.items()}
            engine.simulate(None, **job, **state, journal=self._journal)
            counts = engine.get(self._counts).tolist()
            if max(counts) <= self._journal.shape[1]:
                break
            self._journal = self._new_journal(2 * max(counts))
        self.state = state
        rows = engine.get(self._journal[:, : max(counts)])
        return [own[:count].copy().view(JOURNAL_ROW)[:, 0] for own, count in zip(rows, counts, strict=True)]

    def read(self) -> Records:
        """The accounts as they stand, without their members."""
        return self._engine.get(self.state["accounts"][:, 0]).copy().view(ACCOUNT)[:, 0]

    def _new_journal(self, rows: int) -> Array:
        return self._engine.zeros(self._count, rows, JOURNAL_ROW.itemsize // 8)
