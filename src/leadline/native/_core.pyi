from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numpy.typing import ArrayLike, NDArray

_Array: TypeAlias = NDArray[Any]

def instruction_set() -> str: ...
def parse_decimals(offsets: _Array, text: _Array, decimals: int, point: str, out: _Array) -> int:
    """Return the index of the first cell that is no number, or -1."""

def synthesize(seed: int, edge: float, wait_ns: _Array, levels: _Array, prints: _Array) -> None: ...

class OrderBook:
    @property
    def unknown_orders(self) -> int: ...
    def replay(
        self,
        action: _Array,
        side: _Array,
        price: _Array,
        size: _Array,
        order_id: _Array,
        flags: _Array,
        wipe: _Array,
        emit: _Array,
        out: _Array,
    ) -> None:
        """Empty the book before each `wipe` record, and write its levels after each `emit` record."""

class LevelBook:
    @property
    def evicted(self) -> int: ...
    def replay(self, side: _Array, price: _Array, size: _Array, wipe: _Array, emit: _Array, out: _Array) -> None:
        """As for `OrderBook`. `side` is +1 for a bid, -1 for an ask, and 0 for a row that sets no level."""

def unpack_levels(records: _Array, offset: int, depth: int, size_unit: int, out: _Array) -> None: ...
def judge_books(levels: _Array, wanted: _Array, last_sound: _Array, out: _Array) -> None:
    """Give each book a verdict. Changes are judged against `last_sound`, which follows the wanted books."""

def measure_columns(values: _Array, divisor: _Array, largest: _Array) -> None: ...
def divide_columns(values: _Array, unit: _Array, out: _Array) -> None: ...

class BarFeatureState:
    def run(self, ts: _Array, bars: _Array, reset: _Array, out: _Array) -> None: ...

class FeatureState:
    def __init__(self, ticks_per_unit: float) -> None: ...
    def run(self, ts: _Array, levels: _Array, traded: _Array, reset: _Array, out: _Array) -> None: ...

class LevelInputState:
    def __init__(self, ticks_per_unit: float) -> None: ...
    def run(self, levels: _Array, reset: _Array, out: _Array) -> None: ...

# These take the arrays of their namesakes in scan.hpp and cfc.hpp, each with a lane axis in front.
def scan_forward(*arrays: _Array, threads: int) -> None: ...
def scan_backward(*arrays: _Array, threads: int) -> None: ...
def cfc_forward(*arrays: _Array, threads: int) -> None: ...
def cfc_backward(*arrays: _Array, threads: int) -> None: ...

class Feed:
    """A row holds a book as [4, 10] and then its three trade figures, or a bar."""

    def __init__(
        self, width: int, tick: float, lot: float, gap_ns: int, depth: int, trading: float, dated: bool, /
    ) -> None: ...
    @property
    def width(self) -> int: ...
    @property
    def status(self) -> int: ...
    def reset(self) -> None: ...
    def replay(self, ts: _Array, rows: _Array, inputs: _Array, status: _Array) -> None: ...

def step_feeds(
    feeds: Sequence[Feed], ts: _Array, rows: _Array, active: _Array, inputs: _Array, status: _Array, doubts: _Array
) -> None:
    """A feed that is not active gets the status 0."""

class Dense:
    def __init__(self, weight: _Array, bias: _Array, /) -> None: ...

class Stage: ...

class Chain:
    def __init__(self, stages: Sequence[Stage], weights: _Array, /) -> None: ...

def scale_stage(inputs: int, first: int, centre: _Array, inverse_scale: _Array, clip: float, /) -> Stage: ...
def linear_stage(dense: Dense, /) -> Stage: ...
def gate_stage(score: Dense, /) -> Stage: ...
def state_space_stage(w_in: Dense, gates: Dense, w_c: Dense, /) -> Stage: ...
def norm_stage(weight: _Array, bias: _Array, epsilon: float, /) -> Stage: ...
def pool_stage(query: _Array, decay_logit: float, /) -> Stage: ...
def cfc_stage(drive: Dense, recurrent: Dense, rate: _Array, /) -> Stage: ...
def gru_stage(drive: Dense, recurrent: Dense, /) -> Stage: ...
def heads_stage(hidden: Dense, readouts: Sequence[Dense], skip: Dense, /) -> Stage: ...

class Stream:
    _feed: Feed
    def __init__(
        self,
        feed: Feed,
        chains: Sequence[Chain],
        in_python: Callable[[_Array, bool], _Array] | None,
        warn_of: Callable[[int], None],
    ) -> None: ...
    def step(
        self,
        ts: int,
        bid_px: ArrayLike,
        bid_sz: ArrayLike,
        ask_px: ArrayLike,
        ask_sz: ArrayLike,
        buy_volume: float = 0,
        sell_volume: float = 0,
        trade_count: float = 0,
        out: _Array | None = None,
    ) -> _Array: ...
    def step_bar(
        self, ts: int, open: float, high: float, low: float, close: float, volume: float = 0, out: _Array | None = None
    ) -> _Array: ...
    @property
    def p_move(self) -> _Array: ...
    def _catch_up(self, inputs: _Array, reset: _Array, terms: _Array) -> None: ...
    def _export_state(self) -> tuple[list[float], list[int]]: ...
    def _import_state(self, reals: Sequence[float], wholes: Sequence[int], /) -> None: ...

STRATEGY_SLOTS: int
USED_SLOTS: int

def simulator_types() -> tuple[list[Any], ...]: ...
def simulate(**job: Any) -> None:
    """The arguments are `Job`'s arrays and numbers in sim/tape.hpp, without its sizes, and `threads`."""

def environment_types() -> tuple[list[Any], ...]: ...
def step_lanes(**job: Any) -> None:
    """The arguments are the arrays of `Arena` in sim/environment.hpp, those of `Job` that it reads, and the tick."""

class DefaultFloats:
    """Within it, this thread rounds to nearest and keeps subnormals."""

    def __enter__(self) -> None: ...
    def __exit__(self, *problem: object) -> None: ...

def plasticity(**job: Any) -> None:
    """The arguments are `Job`'s arrays in plasticity.hpp, and `threads`."""

def copy_runs(source: Any, target: Any, runs: Any, threads: int) -> None:
    """Between two arrays of bytes. Each run is a row of: from where, to where, and how many."""
