from collections.abc import Callable, Sequence
from typing import Any, Final, TypeAlias

from numpy.typing import ArrayLike, NDArray

_Array: TypeAlias = NDArray[Any]
_Outputs: TypeAlias = Callable[[_Array, bool], _Array]  # from an event's inputs, and whether it starts a segment

def instruction_set() -> str: ...
def parse_decimals(offsets: _Array, text: _Array, decimals: int, point: str, out: _Array) -> int:
    """Returns the index of the first cell that is no number, or -1."""

def synthesize(seed: int, edge: float, wait_ns: _Array, levels: _Array, prints: _Array) -> None: ...

class OrderBook:
    unknown_orders: Final[int]
    def replay(
        self,
        ts: _Array,
        action: _Array,
        side: _Array,
        price: _Array,
        size: _Array,
        order_id: _Array,
        flags: _Array,
        wipe: _Array,
        emit: _Array,
        out: _Array,
        match_counts: _Array,
        order_counts: _Array | None = None,
    ) -> _Array:
        """Empties the book before each `wipe` record, and writes its levels after each `emit` record.

        Returns the size and the priority time of each order that a trade filled, and writes how many each record has.
        """

class OrderTimes:
    def replay(self, ts: _Array, order_id: _Array, change: _Array, priority_ts: _Array) -> None:
        """`change` is the size that each message adds to its order, or takes from it."""

class BestQuotes:
    holes: int
    def merge(self, sequence: _Array, is_quote: _Array, breaks: _Array, levels: _Array, is_fresh: _Array) -> None:
        """Replaces each book by the merged one, and marks the quotes that were older than what was known."""

def place_trades(
    ts: _Array, levels: _Array, event: _Array, price: _Array, size: _Array, side: _Array, lead_ns: _Array
) -> None:
    """Moves each trade that an earlier book shows to just before that book, by lengthening its lead."""

NO_SHAPE: int
SKIPPED_LINE: int

def split_json_lines(text: bytes, mark: bytes) -> tuple[list[bytes], _Array, _Array, _Array, bytes]:
    """Returns the shapes, lines, values, offsets and numbers of `JsonLines` in data/json_lines.hpp."""

class Sequencer:
    @property
    def num_buffered(self) -> int: ...
    def process(self, headers: _Array) -> _Array: ...
    def take_counts(self) -> tuple[int, int, int, int]: ...
    def forget_rows(self, rows: int) -> int:
        """Returns how many of the rows no buffered message needs. The others then count from 0."""

class LevelBook:
    evicted: Final[int]
    def replay(self, side: _Array, price: _Array, size: _Array, wipe: _Array, emit: _Array, out: _Array) -> None:
        """Works as `OrderBook.replay`. `side` is +1 for a bid, -1 for an ask, and 0 for a row that sets no level."""

def unpack_levels(records: _Array, offset: int, depth: int, size_unit: int, out: _Array) -> None: ...
def measure_columns(values: _Array, divisor: _Array, largest: _Array) -> None: ...
def divide_columns(values: _Array, unit: _Array, out: _Array) -> None: ...

STATUSES: tuple[str, ...]  # the name of each `Status` in data/events.hpp

class EventBuilder:
    """Applies the rules of data/events.hpp to whole numbers. An update that is not `valid` gets `bad_number`."""

    gap_ns: int
    last_ts: int
    last_event_ts: int
    outage_ts: int
    widen_locked_by: int  # `add_books` widens locked books in place
    keeps_repeats: bool
    keeps_all: bool
    waiting: list[list[int]]
    num_waiting: Final[int]
    def __init__(self, gap_ns: int) -> None: ...
    def set_last_book(self, levels: _Array, /) -> None: ...
    def mark_break(self) -> None: ...
    def add_books(
        self,
        ts: _Array,
        levels: _Array,
        valid: _Array,
        breaks: _Array,
        trades: _Array,
        book_precedes_trade: bool,
        status: _Array,
        outage_ts: _Array,
    ) -> _Array:
        """Takes trades as rows of (update, price, size, side, lead_ns), in order, and returns the events' alike."""

    def add_bars(self, ts: _Array, bars: _Array, valid: _Array, breaks: _Array, status: _Array) -> None: ...

class BarFeatures:
    def run(self, ts: _Array, bars: _Array, reset: _Array, out: _Array) -> None: ...

class BookFeatures:
    def __init__(self, ticks_per_unit: float) -> None: ...
    def run(self, ts: _Array, levels: _Array, traded: _Array, reset: _Array, out: _Array) -> None: ...

class MidFeatures:
    def __init__(self, is_book: bool, ticks_per_unit: float) -> None: ...
    def run(self, mids: _Array, reset: _Array, out: _Array) -> None: ...

class LevelFeatures:
    def __init__(self, ticks_per_unit: float) -> None: ...
    def run(self, levels: _Array, reset: _Array, out: _Array) -> None: ...

# These take the arrays of their namesakes in nn/recurrences.hpp, each with a batch axis in front.
def scan_forward(*arrays: _Array, threads: int) -> None: ...
def scan_backward(*arrays: _Array, threads: int) -> None: ...
def cfc_forward(*arrays: _Array, threads: int) -> None: ...
def cfc_backward(*arrays: _Array, threads: int) -> None: ...

class Feed:
    """A row holds a book as [4, 10] and then its three trade totals, or a bar."""

    width: Final[int]
    status: Final[int]
    def __init__(
        self,
        width: int,
        tick: float,
        lot: float,
        gap_ns: int,
        depth: int,
        trade_rate: float,
        dated: bool,
        has_sizes: bool = True,
        widens_locked: bool = False,
    ) -> None: ...
    def reset(self) -> None: ...
    def export_state(self) -> tuple[list[float], list[int]]: ...
    def import_state(self, floats: list[float], ints: list[int], /) -> None: ...
    def replay(self, ts: _Array, rows: _Array, inputs: _Array, status: _Array) -> None: ...

def step_feeds(
    feeds: Sequence[Feed], ts: _Array, rows: _Array, active: _Array, inputs: _Array, status: _Array, warnings: _Array
) -> None:
    """Steps each feed by its row. A feed that is not active gets the status `waiting`."""

class Dense:
    def __init__(self, weight: _Array, bias: _Array, /) -> None: ...

class Stage: ...

class Trees:
    def __init__(self, inputs: int, features: _Array, values: _Array, starts: Sequence[int]) -> None: ...
    def stage(self) -> Stage: ...
    def run(self, rows: _Array, logits: _Array) -> None: ...

class Chain:
    def __init__(self, stages: Sequence[Stage], weights: _Array, /) -> None: ...

def scale_stage(inputs: int, centre: _Array, inverse_scale: _Array, clip: float, /) -> Stage: ...
def linear_stage(dense: Dense, /) -> Stage: ...
def embedding_stage(dense: Dense, /) -> Stage: ...
def skip_stage(cell: Stage, /) -> Stage: ...
def gate_stage(score: Dense, /) -> Stage: ...
def state_space_stage(w_in: Dense, gates: Dense, w_c: Dense, /) -> Stage: ...
def norm_stage(weight: _Array, bias: _Array, epsilon: float, /) -> Stage: ...
def pool_stage(query: _Array, decay_logit: float, /) -> Stage: ...
def cfc_stage(drive: Dense, recurrent: Dense, rate: _Array, /) -> Stage: ...
def gru_stage(drive: Dense, recurrent: Dense, /) -> Stage: ...
def heads_stage(hidden: Dense, readouts: Sequence[Dense], skip: Dense, /) -> Stage: ...

class ExtraInputs:
    def __init__(
        self,
        names: Sequence[str],
        first: int,
        sources: Sequence[int],
        centres: Sequence[float],
        inverse_scales: Sequence[float],
        limit: float,
        /,
    ) -> None: ...

class ExpectedMove:
    def __init__(
        self, slopes: _Array, size_weights: _Array, volatility_column: int, has_size_head: bool, /
    ) -> None: ...

class Stream:
    _feed: Feed
    def __init__(
        self,
        feed: Feed,
        extra: ExtraInputs,
        chains: Sequence[Chain],
        expected_move: ExpectedMove,
        python_outputs: _Outputs | None,
        warn: Callable[[int], None],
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
        features: ArrayLike | None = None,
    ) -> _Array:
        """Takes one update of the book, and returns the forecast.

        Args:
            ts: When the update was received, in UTC nanoseconds.
            bid_px: The bid prices, best first. Levels after the tenth are ignored.
            bid_sz: The size at each bid. An absent level has size 0.
            ask_px: The ask prices, best first.
            ask_sz: The size at each ask.
            buy_volume: What aggressive buyers took since the previous call.
            sell_volume: What aggressive sellers took since the previous call.
            trade_count: How many trades printed since the previous call.
            out: A float32 or float64 vector of [horizons] to write into, so that the call allocates nothing.
            features: The latest value of each of `extra_features`, in that order or by name. NaN is unknown.

        Returns:
            `p_up` for each horizon, shortest first. A book that cannot be used gives NaN, and `status` says why.

        Examples:
            >>> p_up = model.stream().step(ts, bid_px, bid_sz, ask_px, ask_sz, buy_volume=3, trade_count=1)
        """

    def step_bar(
        self,
        ts: int,
        open: float,
        high: float,
        low: float,
        close: float,
        volume: float = 0,
        out: _Array | None = None,
        features: ArrayLike | None = None,
    ) -> _Array:
        """Takes one finished bar, and returns the forecast.

        Args:
            ts: When the bar closed, in UTC nanoseconds.
            open: Its first price.
            high: Its highest price.
            low: Its lowest price.
            close: Its last price.
            volume: The quantity traded in it.
            out: A float32 or float64 vector of [horizons] to write into.
            features: The latest value of each of `extra_features`, in that order or by name. NaN is unknown.

        Returns:
            `p_up` for each horizon, as from `step`.

        Examples:
            >>> p_up = leadline.load("runs/bars").stream().step_bar(ts, 4800.0, 4801.5, 4799.75, 4801.0, 1200)
        """

    @property
    def p_move(self) -> _Array:
        """The probability that the mid moves, at each horizon, from the last call. It is a new array."""

    @property
    def expected_move(self) -> _Array:
        """The ticks that are left to gain after the latency, at each horizon, from the last call."""

    def _catch_up(self, inputs: _Array, reset: _Array, outputs: _Array) -> None: ...
    def _export_state(self) -> tuple[list[float], list[int]]: ...
    def _import_state(self, floats: Sequence[float], ints: Sequence[int], /) -> None: ...

STRATEGY_SLOTS: int
MAX_TAKERS: int
CONSUMED_SLOTS: int

def simulator_types() -> tuple[list[Any], ...]: ...
def simulate(**arrays: Any) -> None:
    """The arguments are `SimBatch`'s arrays and numbers in sim/market.hpp, without its sizes, and `threads`.

    Those of a user's strategy are in the dict `user`.
    """

def strategy_types() -> tuple[list[Any], ...]: ...
def book_changes(values: Any, changes: Any) -> None:
    """Writes `SimBatch.changes`: how each book differs from the one before."""

def describe_events(layout: Any, values: Any, inputs: Any, rows: Any) -> None:
    """Writes each event's mid, its book or bar, and its inputs into the rows that a user's strategy reads."""

class PaperEngine:
    """bindings/paper.cpp describes it, and trading/paper_engine.py builds it."""

    events: Final[EventBuilder]
    status: int
    last_values: list[int]
    sample_ns: int
    has_volume: bool
    is_warm: bool
    def __init__(self, account: dict[str, Any], terms: dict[str, Any], listener: Any, /) -> None: ...
    def add_signal(self, *signal: Any) -> None: ...
    def set_agent(self, agent: Any, inputs: Any, policy: Any) -> None: ...
    def set_user_features(self, places: list[int], feed: Feed | None) -> None: ...
    def check(self) -> None: ...
    def step(self, *update: Any) -> Any: ...
    def step_bar(self, *update: Any) -> Any: ...
    def close_segment(self, is_foreseen: bool, /) -> Any: ...
    def repeat_in_python(self) -> None: ...

def environment_types() -> tuple[list[Any], ...]: ...
def step_envs(**arrays: Any) -> None:
    """The arguments are `EnvBatch`'s arrays in sim/environment.hpp, those of `SimBatch` that it reads, and the tick."""

class DefaultFloats:
    """Within it, this thread rounds to nearest and keeps subnormals."""

    def __enter__(self) -> None: ...
    def __exit__(self, *problem: object) -> None: ...

def plasticity(**arrays: Any) -> None:
    """The arguments are the arrays of `Batch` in plasticity/plasticity.hpp, and `threads`."""

def copy_ranges(source: Any, target: Any, ranges: Any, threads: int) -> None:
    """Between two arrays of bytes. Each range is a row of: from where, to where, and how many."""
