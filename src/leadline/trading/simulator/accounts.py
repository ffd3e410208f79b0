"""Many accounts on a CPU or a GPU, and advancing them together by a chunk of events."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import Ints
from leadline.native import _core
from leadline.runtime.messages import LeadlineError
from leadline.trading.contract import Float64Array
from leadline.trading.simulator import structs
from leadline.trading.simulator.structs import (
    ACCOUNT,
    ACCOUNT_PARAMS,
    CONSUMED_LIQUIDITY,
    JOURNAL_ROW,
    NEVER,
    ORDER,
    ORDER_SLOT,
    PERFORMANCE,
    USER_ACCOUNT,
    Records,
)
from leadline.trading.simulator.user_accounts import UserProgram, order_capacity, whole_rows

Array = Any  # a NumPy array on the CPU, and a tensor on the GPU
PYTHON_CHUNK_EVENTS = 512
_RECORDS = {"accounts": ACCOUNT, "performance": PERFORMANCE, "user_accounts": USER_ACCOUNT}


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
    def simulate(self, only_strategy: int | None, is_plain: bool, program: UserProgram | None, **batch: Any) -> None:
        """`only_strategy` is given if all accounts have it, and keep no journal. `is_plain` is as in simulator.cu."""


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

    def simulate(self, only_strategy: int | None, is_plain: bool, program: UserProgram | None, **batch: Any) -> None:
        if not program:
            return _core.simulate(**batch, threads=self.threads)
        if not program.compiles:
            return _interpret(program, batch, from_event=0)
        batch["user"] |= {"compiled_address": program.address, "python_address": 0, "python_from": NEVER}
        _core.simulate(**batch, threads=self.threads)


def _interpret(program: UserProgram, batch: dict[str, Any], from_event: int) -> None:
    """Simulates with plain Python in the function's place from this event on, and raises what it does wrong."""
    python, user = program.interpreter(), batch["user"]
    user |= {"compiled_address": program.address if program.compiles else 0, "python_address": python.address}
    user |= {"python_from": from_event, "interrupted": python.interrupted}
    with python.running():
        _core.simulate(**batch, threads=1)
    if python.error:
        raise _Failure(python.error, user["user_accounts"].view(USER_ACCOUNT)[:, 0])


class _Failure(Exception):
    def __init__(self, error: BaseException | None, accounts: Records) -> None:
        self.error, self.index = error, int(accounts["failed"].argmax())
        self.event = int(accounts["failed_event"][self.index])


@dataclass(frozen=True)
class SimOptions:
    """The options that all accounts of a run share."""

    members: int = 0  # an ensemble's shadow accounts, one for each signal
    order_table: Records = field(default_factory=lambda: np.zeros(0, structs.TABLE_ORDER))  # a table of orders to send
    journal: bool = False  # record the fills and the funding
    records_orders: bool = False  # record orders and cancels too
    orders_may_wait: bool = False  # between samples, any number of orders may wait for a book
    ranks_accounts: bool = False  # their `Performance` is needed, so none is shared among threads
    program: UserProgram | None = None  # a user's strategy

    @cached_property
    def _most_standing(self) -> int:
        """The most orders of the table that may rest at once."""
        rests = np.isin(self.order_table["type"], structs.RESTING_TYPES)
        cancels = np.sort(np.where(rests, self.order_table["cancel_ts"], NEVER))
        return int((np.cumsum(rests) - np.searchsorted(cancels, self.order_table["ts"])).max(initial=0))

    @property
    def parked_slots(self) -> int:
        """The room on each side for orders far from the touch. Cancelled ones linger there, so it is twice the need."""
        return min(2 * self._most_standing, len(self.order_table)) * (self._most_standing > _core.STRATEGY_SLOTS)

    def slots(self, levels: int = 1) -> int:
        """Returns the most orders that an account can have at once, and the room for parked ones."""
        if self.program:
            return order_capacity(self.program)
        if not len(self.order_table):
            return _core.STRATEGY_SLOTS + 4 * (levels - 1)  # as `maker_slots` in native/sim/maker.hpp
        return (len(self.order_table) if self.orders_may_wait else self._most_standing + 1) + 2 * self.parked_slots

    def account_bytes(self, levels: int = 1) -> int:
        lists = self.slots(levels) * ORDER.itemsize + _core.CONSUMED_SLOTS * CONSUMED_LIQUIDITY.itemsize
        if self.program:
            lists += self.program.initial_state.nbytes + int(self.program.layout["slots"][0]) * ORDER_SLOT.itemsize
        return (1 + self.members) * (ACCOUNT.itemsize + lists)


class Accounts:
    """An account for each row of `params`, held on the engine's device. They advance together, a chunk at a time."""

    def __init__(self, engine: Engine, params: Records, options: SimOptions) -> None:
        self._engine, self._options, self._params = engine, options, params
        count, words, shared_words = len(params), structs.as_words(params), ACCOUNT_PARAMS.itemsize // 8
        self._journal = self._new_journal(0)
        self.interrupted = np.zeros(1, np.int64)  # once set, a user's function on the CPU is called no more
        self._fixed = {"params": engine.to_device(words[:, :shared_words]), "journal_counts": engine.zeros(count)}
        self._order_table = engine.to_device(structs.as_words(options.order_table))
        self._only_strategy = None if np.ptp(params["strategy"]) else int(params["strategy"][0])
        self._is_plain = not (params["inverse"] | params["probabilistic"]).any()
        group = count, 1 + options.members
        levels = int(params["levels"].max(initial=1, where=params["strategy"] == structs.STRATEGIES.index("maker")))
        is_measured = options.ranks_accounts or not isinstance(engine, CpuEngine)  # a CPU saves time without
        self.state = {
            "accounts": engine.zeros(*group, ACCOUNT.itemsize // 8),
            "orders": engine.zeros(*group, options.slots(levels), ORDER.itemsize // 8),
            "consumed": engine.zeros(*group, _core.CONSUMED_SLOTS, CONSUMED_LIQUIDITY.itemsize // 8),
            "performance": engine.zeros(count * is_measured, PERFORMANCE.itemsize // 8),
        }
        if program := options.program:
            own = words[:, shared_words:]
            self._fixed["user_params"] = engine.to_device(own.copy()) if own.size else engine.zeros(count, 1)
            self.state |= {
                "user_accounts": engine.zeros(count, USER_ACCOUNT.itemsize // 8),
                "user_slots": engine.zeros(count, int(program.layout["slots"][0]), ORDER_SLOT.itemsize // 8),
                "user_states": engine.to_device(structs.as_words(program.initial_state).repeat(count, 0)),
            }

    def advance(self, chunk: Chunk, user_inputs: Float64Array | None = None) -> list[Ints]:
        """Returns the words of any new journal rows, by account, which hold until the next call."""
        engine, options, program = self._engine, self._options, self._options.program
        # With too little room a chunk is run again, which would repeat what plain Python does besides trading.
        rows_per_event = 16 + 8 * int(program.layout["slots"][0]) if program and not program.compiles else 0.25
        if options.journal and self._journal.shape[1] < (expected_rows := int(len(chunk.ts) * rows_per_event) + 16):
            self._journal = self._new_journal(expected_rows)
        while True:
            may_repeat = options.journal or program
            state = {name: engine.copy(array) if may_repeat else array for name, array in self.state.items()}
            batch = self._batch(engine, chunk, user_inputs, {**self._fixed, **state, "journal": self._journal})
            try:
                engine.simulate(None if options.journal else self._only_strategy, self._is_plain, program, **batch)
                if program and (user_accounts := self._records(state, "user_accounts"))["failed"].any():
                    self._repeat_in_python(program, chunk, user_inputs, _Failure(None, user_accounts))
            except _Failure as failure:
                if not (program and isinstance(failure.error, Exception | None)):
                    raise failure.error or failure from None  # Ctrl-C
                ts, params = int(chunk.ts[failure.event - chunk.first_event]), self._params[failure.index :][:1]
                raise LeadlineError(program.mistake(failure.error, ts, params)) from failure.error
            counts = engine.to_host(self._fixed["journal_counts"]).tolist() if options.journal else []
            if max(counts, default=0) <= self._journal.shape[1]:
                break
            self._journal = self._new_journal(2 * max(counts))
        self.state = state
        rows: Array = engine.to_host(self._journal[:, : max(counts)]) if counts else []
        return [journal[:count] for journal, count in zip(rows, counts, strict=True)]

    def read(self, name: str = "accounts") -> Records:
        """Returns a copy of the accounts, without an ensemble's members; or of their other records."""
        return self._records(self.state, name)

    def records(self) -> tuple[Records, Records, Records]:
        """Returns writable views of the accounts, their orders and their consumed liquidity. For the CPU only."""
        accounts, orders, consumed, *_ = self.state.values()
        return accounts.view(ACCOUNT), orders.view(ORDER), consumed.view(CONSUMED_LIQUIDITY)

    def arrays(self) -> dict[str, Array]:
        """Returns the arrays themselves, by their names in `SimBatch`, for a caller that advances them on its own."""
        return self._fixed | self.state

    def _records(self, state: dict[str, Array], name: str) -> Records:
        words = self._engine.to_host(state[name][:, 0] if name == "accounts" else state[name])
        return words.copy().view(_RECORDS[name])[:, 0]

    def _batch(
        self, engine: Engine, chunk: Chunk, user_inputs: Float64Array | None, arrays: dict[str, Array]
    ) -> dict[str, Any]:
        """Returns the fields of a `SimBatch`, with those of a user's strategy under `user`."""
        options = self._options
        fields = {
            name: value if isinstance(value, int) else engine.to_device(value) for name, value in vars(chunk).items()
        }
        fields["changes"] = engine.to_device(self._book_changes(chunk))
        fields |= {"records_orders": options.records_orders, "parked_slots": options.parked_slots}
        user = {name: arrays.pop(name) for name in list(arrays) if name.startswith("user_")}
        if options.program:
            user["interrupted"] = self.interrupted if isinstance(engine, CpuEngine) else 0
            user["layout"] = engine.to_device(structs.as_words(options.program.layout)[0])
            if user_inputs is not None and not isinstance(engine, CpuEngine):
                user_inputs = whole_rows(options.program.layout, chunk.values, user_inputs)
            user["user_rows"] = engine.to_device(user_inputs)
        return fields | arrays | {"order_table": engine.to_device(self._order_table), "user": user}

    def _book_changes(self, chunk: Chunk) -> NDArray[np.int32]:
        """Returns `SimBatch.changes`. For one account, finding them would take longer than they save."""
        if len(self._params) == 1 or chunk.values.shape[1] == 5:
            return np.zeros(0, np.int32)
        _core.book_changes(np.ascontiguousarray(chunk.values), changes := np.empty(len(chunk.ts), np.int32))
        return changes

    def _repeat_in_python(
        self, program: UserProgram, chunk: Chunk, user_inputs: Float64Array | None, failure: _Failure
    ) -> None:
        """Compiled code keeps no traceback. So the account that failed runs again, with that event in plain Python."""
        arrays = {**self._fixed, **self.state, "journal": self._journal[:, :0]}
        one = {name: self._engine.to_host(array[failure.index :][:1]).copy() for name, array in arrays.items()}
        try:
            _interpret(program, self._batch(CpuEngine(), chunk, user_inputs, one), failure.event)
        except _Failure as again:
            failure.error = (
                again.error if again.event == failure.event or not isinstance(again.error, Exception) else None
            )
        raise failure

    def _new_journal(self, rows: int) -> Array:
        return self._engine.zeros(len(self._params), rows, JOURNAL_ROW.itemsize // 8)
