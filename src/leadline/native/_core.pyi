from typing import Any, TypeAlias

from numpy.typing import NDArray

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
