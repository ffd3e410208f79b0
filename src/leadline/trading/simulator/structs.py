"""The simulator's structs, and the names of its enums in the order of native/sim/state.hpp."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadline.native import _core

Records = NDArray[np.void]

ACCOUNT_PARAMS, ACCOUNT, ORDER, CONSUMED_LIQUIDITY, FILE_ORDER, JOURNAL_ROW, SIM_BATCH = map(
    np.dtype, _core.simulator_types()
)
NEVER = np.iinfo(np.int64).max

ORDER_TYPES = "market", "limit", "ioc", "post_only"
LIQUIDITY = "maker", "taker"
REASONS = "strategy", "circuit_breaker", "margin", "trailing_stop", "holding_time", "segment_end"
STRATEGIES = (
    *("taker", "maker", "ensemble", "random", "momentum", "mean-reversion", "vwap"),
    *("positions", "orders", "buy-and-hold", "agent"),
)
FILL, SENT, CANCEL_SENT = range(3)


def as_words(records: Records) -> NDArray[Any]:
    """Returns the same memory as rows of int64, which is how the native code takes it."""
    return records.view(np.int64).reshape(*records.shape, records.itemsize // 8)
