"""What the simulator needs of a user's function, and the rows that it gives it to read."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from leadline.native import _core
from leadline.trading.contract import Float64Array
from leadline.trading.simulator.structs import Records, as_words


class PythonFunction(Protocol):
    """The function as plain Python, behind a C address."""

    address: int
    error: BaseException | None
    interrupted: NDArray[np.int64]  # is set at the first error, which stops the other accounts

    def running(self) -> AbstractContextManager[None]: ...


class UserProgram(Protocol):
    layout: Records  # one `UserLayout`
    initial_state: NDArray[Any]
    compiles: bool
    sha256: str  # of its source

    @property
    def address(self) -> int:
        """That of the function, compiled for the CPU."""

    @property
    def key(self) -> str:
        """Names the compiled code."""

    def device_code(self, capability: tuple[int, int]) -> bytes: ...
    def interpreter(self) -> PythonFunction: ...
    def mistake(self, error: Exception | None, ts: int, params: Records) -> str:
        """Describes a failure, given what plain Python raised at that event."""


def order_capacity(program: UserProgram) -> int:
    """Returns how many orders an account can have at once, with those that are in flight or being cancelled."""
    return 3 * int(program.layout["slots"][0]) + 2 * _core.MAX_TAKERS + 1


def whole_rows(layout: Records, values: NDArray[np.signedinteger], inputs: Float64Array) -> Float64Array:
    """Returns [events, row_width]: the mid, the book or bar, and the inputs. A CPU makes each row as it goes."""
    rows = np.empty((len(values), layout["row_width"][0]))
    _core.describe_events(as_words(layout)[0], np.ascontiguousarray(values), inputs, rows)
    return rows
