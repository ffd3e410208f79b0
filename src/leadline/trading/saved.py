"""Accounts as plain values by field name, which do not depend on how a build lays them out."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_plain(records: NDArray[Any]) -> Any:
    if records.dtype.names is None:
        return records.tolist()
    return {name: as_plain(records[name]) for name in records.dtype.names}


def from_plain(records: NDArray[Any], plain: Any) -> None:
    if records.dtype.names is None:
        records[...] = np.array(plain, records.dtype).reshape(records.shape)
    for name in records.dtype.names or ():
        from_plain(records[name], plain[name])
