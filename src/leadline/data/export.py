"""A market's events and trades as Arrow tables, in the instrument's units."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from leadline.data.market import DAY_NS, NANO, VOLUME, Market

_LEVEL_COLUMNS = "bid_px", "bid_sz", "ask_px", "ask_sz"
_BAR_COLUMNS = "open", "high", "low", "close", "volume"


def event_columns(market: Market, rows: slice, depth: int) -> dict[str, pa.Array]:
    """An absent level is null. Quotes that have no sizes get no such columns."""
    tick, lot, values = market.instrument.tick_nanos, market.instrument.lot_nanos, market.values[rows]
    columns = {
        "ts": pa.array(market.ts[rows]),
        "segment": pa.array(np.searchsorted(market.segment_starts, np.arange(rows.start, rows.stop), "right") - 1),
        "mid": pa.array(_in_units(market.mid_half_ticks(rows), tick) / 2),
    }
    if market.kind == "bars":
        units = (pa.array(_in_units(values[:, at], lot if at == VOLUME else tick)) for at in range(len(_BAR_COLUMNS)))
        return columns | dict(zip(_BAR_COLUMNS, units, strict=True))
    for level in range(depth):
        parts = np.ascontiguousarray(values[:, :, level].T)
        for at, name in enumerate(_LEVEL_COLUMNS):
            is_size, is_absent = at % 2, parts[at | 1] == 0
            if market.instrument.has_sizes or not is_size:
                numbers = _in_units(parts[at], lot if is_size else tick)
                columns[f"{name}_{level:02}"] = pa.array(numbers, mask=is_absent if is_absent.any() else None)
    if market.sample_ns == DAY_NS:  # which the times do not show, once the trades are left out
        columns["at_trade"] = pa.repeat(True, len(values))
    return columns


def trade_table(market: Market) -> pa.Table:
    """No trade's time is earlier than the last event that did not know of it, so a join on it cannot look ahead."""
    tape = market.tape
    received_ts = np.maximum(market.ts[tape.event] - tape.lead_ns, market.ts[np.maximum(tape.event - 1, 0)] + 1)
    return pa.table(
        {
            "ts": np.maximum.accumulate(np.minimum(received_ts, market.ts[tape.event])),
            "price": tape.price_nanos / NANO,
            "size": _in_units(tape.size, market.instrument.lot_nanos),
            "side": pa.array(["sell", None, "buy"]).take(tape.side + 1),
        }
    )


def _in_units(counts: NDArray[np.signedinteger], unit_nanos: int) -> NDArray[np.float64]:
    """Dividing last gives the float that the decimal text of the value would."""
    numbers = np.multiply(counts, float(unit_nanos), dtype=np.float64)
    return np.asarray(np.divide(numbers, NANO, out=numbers))
