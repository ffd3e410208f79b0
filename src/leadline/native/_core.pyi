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

class FeatureState:
    def __init__(self, ticks_per_unit: float) -> None: ...
    def run(self, ts: _Array, levels: _Array, traded: _Array, reset: _Array, out: _Array) -> None: ...

def scan_forward(
    z: _Array, v: _Array, reset: _Array, initial: _Array, states: _Array, threads: int
) -> None: ...
def scan_backward(
    z: _Array,
    v: _Array,
    reset: _Array,
    initial: _Array,
    states: _Array,
    d_states: _Array,
    d_z: _Array,
    d_v: _Array,
    d_initial: _Array,
    threads: int,
) -> None: ...
def cfc_forward(
    drive: _Array,
    transposed: _Array,
    rate: _Array,
    reset: _Array,
    initial: _Array,
    states: _Array,
    befores: _Array,
    targets: _Array,
    threads: int,
) -> None: ...
def cfc_backward(
    recurrent: _Array,
    rate: _Array,
    reset: _Array,
    befores: _Array,
    targets: _Array,
    d_states: _Array,
    d_drive: _Array,
    d_rate: _Array,
    d_initial: _Array,
    threads: int,
) -> None: ...
