"""What an argument must be. Each refusal names it."""

import math
from typing import Any, NoReturn, TypeGuard

import numpy as np
from numpy.typing import NDArray

from leadline.runtime.errors import LeadlineError

Floats = NDArray[np.float32]
Indices = NDArray[np.int32]
LARGEST = np.iinfo(np.int32).max


def refuse(name: str, rule: str) -> NoReturn:
    raise LeadlineError(f"{name} must {rule}.")


def vector(name: str, given: object, dtype: type[np.generic], length: int | None = None) -> NDArray[Any]:
    """A read-only copy, so that the caller's array is neither kept nor changed."""
    if not is_array(given) or given.dtype != dtype or given.ndim != 1:
        found = f"{given.dtype} of the shape {given.shape}" if is_array(given) else type(given).__name__
        refuse(name, f"be a NumPy vector of {dtype.__name__}, not {found}")
    if length not in (None, len(given)):
        refuse(name, f"have {length:,} items, not {len(given):,}")
    return sealed(np.array(given))


def is_array(given: object) -> TypeGuard[NDArray[Any]]:
    """A masked array would hide values from the checks."""
    return type(given) in (np.ndarray, np.memmap)


def is_plain_empty(array: NDArray[Any]) -> bool:
    """As NumPy makes it from `[]`."""
    return not len(array) and array.dtype == np.float64


def sealed(array: NDArray[Any]) -> NDArray[Any]:
    """A view of a read-only array cannot be made writeable again."""
    array.flags.writeable = False
    return array.view()


def is_whole(given: object) -> bool:
    return isinstance(given, int | np.integer) and not isinstance(given, bool | np.timedelta64)


def whole(name: str, given: Any, least: int, most: int = LARGEST) -> int:
    if not (is_whole(given) and least <= given <= most):
        refuse(name, f"be an integer from {least} to {most:,}, not {given!r}")
    return int(given)


def positive(name: str, given: Any, most: float = math.inf) -> np.float32:
    if not ((is_whole(given) or isinstance(given, float | np.floating)) and 0 < given <= most):
        refuse(name, f"be a number above 0{f' and at most {most:g}' * (most < math.inf)}, not {given!r}")
    with np.errstate(all="ignore"):
        rounded = np.float32(min(given, 2**128) if isinstance(given, int) else given)
    if not 0 < rounded < np.inf:
        refuse(name, f"neither underflow nor overflow float32, as {given!r} does")
    return rounded


def require_under(name: str, values: NDArray[Any], limit: int, limit_name: str) -> None:
    if len(values) and not 0 <= values.min() <= values.max() < limit:
        refuse(name, f"lie from 0 to {limit_name} - 1, which is {limit - 1:,}")


def require_rising(name: str, values: NDArray[Any]) -> None:
    if (values[1:] <= values[:-1]).any():
        refuse(name, "rise strictly")
