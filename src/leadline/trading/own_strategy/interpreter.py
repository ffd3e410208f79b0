"""Running a strategy as plain Python under the native loop: for `compile=False`, and to find where one failed."""

import ctypes
import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from leadline.native import _core
from leadline.trading.own_strategy.context import CONTEXT_MAKERS, SIGNALS_START
from leadline.trading.own_strategy.definition import UserStrategy
from leadline.trading.own_strategy.mistakes import FIXED_PARAMS, READ_ONLY, truncation, unknown_field
from leadline.trading.simulator.structs import ORDER_SLOT, TAKER_ORDER, USER_ACCOUNT, Records

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_double, *[ctypes.c_void_p] * 7)


class Numbers(np.ndarray):
    """An array whose elements are Python's numbers, as in compiled code: NumPy's would add two truths up to one."""

    def __getitem__(self, index: Any) -> Any:
        value = super().__getitem__(index)
        return value.item() if isinstance(value, np.generic) else value

    def __setitem__(self, index: Any, value: Any) -> None:
        _require_whole_store(None, self.dtype, value)
        super().__setitem__(index, value)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array.item() if return_scalar else array.view(Numbers)


class Fields:
    """`params` or `state`, or a native record. An assignment loses no digits. With a `refusal`, none is allowed."""

    def __init__(self, record: np.void, what: str, refusal: str = "") -> None:
        vars(self).update(_record=record, _what=what, _refusal=refusal)

    def __getattr__(self, name: str) -> Any:
        if name not in self._record.dtype.fields:
            raise AttributeError(unknown_field(name, self._what, self._record.dtype.names))
        value = self._record[name]
        return value.view(Numbers) if value.ndim else value.item()

    def __setattr__(self, name: str, value: Any) -> None:
        if self._refusal:
            raise AttributeError(self._refusal)
        getattr(self, name)
        _require_whole_store(name, self._record.dtype[name].base, value)
        self._record[name] = value

    __getitem__, __setitem__ = __getattr__, __setattr__

    def __repr__(self) -> str:
        return f"{self._what}({', '.join(f'{name}={getattr(self, name)}' for name in self._record.dtype.names)})"


def _require_whole_store(name: str | None, dtype: np.dtype[Any], value: Any) -> None:
    if dtype.kind in "ib" and type(value) is not bool:
        given, is_flag = np.asarray(value), dtype.kind == "b"
        if given.dtype.kind == "f" or (is_flag and (given != given.astype(bool)).any()):
            raise TypeError(truncation(name, is_flag=is_flag))


class Slots(tuple[Fields, ...]):
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int) and not -len(self) <= index < len(self):
            raise IndexError(f"there is no slot {index}, of {len(self)}. `slots=` on the decorator sets their number")
        return super().__getitem__(index)


class Interpreter:
    """Is called as the compiled function is. What the strategy raises is kept in `error`, since it cannot cross C++."""

    def __init__(self, strategy: UserStrategy, function: Callable[..., None], kind: str, layout: Records) -> None:
        self._strategy, self._function, self._make_context = strategy, function, CONTEXT_MAKERS[kind]
        self._layout, self._callback = Fields(layout[0], "layout"), _SIGNATURE(self._call)
        start, horizons = SIGNALS_START[kind], self._layout.horizons
        self._signals = (
            slice(start, start + horizons),
            slice(start + horizons, end := start + 2 * horizons),
            slice(end, None),
        )
        self._views = functools.cache(self._views_at)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        self.error: BaseException | None = None
        self.interrupted = np.zeros(1, np.int64)

    @contextmanager
    def running(self) -> Iterator[None]:
        """As in compiled code, dividing a number by zero raises, and other arithmetic gives NaN in silence."""
        with warnings.catch_warnings(), np.errstate(all="warn"):
            warnings.filterwarnings("ignore", ".* encountered in ", RuntimeWarning)
            warnings.filterwarnings(
                "error", "(divide by zero|invalid value) encountered in scalar .*(divide|remainder)"
            )
            yield

    def _call(self, ts: int, pnl: float, row: int, layout: int, *addresses: int) -> int:
        try:
            account, slots, orders, takers, params, state = self._views(*addresses)
            values = _array_at(row, np.dtype(np.float64), self._layout.row_width).copy().view(Numbers)
            values.flags.writeable = False
            signals = tuple(values[part] for part in self._signals)
            ctx = self._make_context(ts, pnl, values, signals, [self._layout], [account], slots, takers)
            self._function(ctx._replace(orders=orders), params, state)
            account.failed = 0
        except BaseException as error:
            self.error, self.interrupted[0] = error, True
        return 0

    def _views_at(self, account: int, slots: int, takers: int, params: int, state: int) -> tuple[Any, ...]:
        strategy = self._strategy
        records = _array_at(slots, ORDER_SLOT, strategy.slots)
        return (
            Fields(_array_at(account, USER_ACCOUNT, 1)[0], "account"),
            [Fields(slot, "order") for slot in records],
            Slots(Fields(slot, "order", READ_ONLY) for slot in records),
            [Fields(taker, "taker") for taker in _array_at(takers, TAKER_ORDER, _core.MAX_TAKERS)],
            Fields(_array_at(params, strategy.params_dtype, 1)[0], "params", FIXED_PARAMS),
            Fields(_array_at(state, strategy.initial_state.dtype, 1)[0], "state"),
        )


def _array_at(address: int, dtype: np.dtype[Any], length: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_char * (length * dtype.itemsize)).from_address(address)), dtype)
