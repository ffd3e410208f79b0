"""Whether the prices of a Databento table are decimals, or fixed point in units of 1e-9."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leadline.data.io.row_block import RowBlock
from leadline.data.market import MISSING, NANO
from leadline.data.vendors.columns import Layout
from leadline.runtime.messages import LeadlineError

# As fixed point, these are a price of 0.001, a price of 1, and the first number too large to be read as a decimal.
_THOUSANDTH, _ONE, _TOO_LARGE = _MAGNITUDES = 10**6, NANO, MISSING // NANO + 1


def is_export(layout: Layout) -> bool:
    """Returns whether a table has the columns that every record's header gives."""
    return "rtype" in layout.columns or {"publisher_id", "instrument_id"} <= set(layout.columns)


def has_databento_names(layout: Layout) -> bool:
    """Returns whether a table is an export, or what users keep of one. The name of its time alone does not show it."""
    kept = "bid_px_00" in layout.header or bool({"instrument_id", "publisher_id", "action"} & set(layout.columns))
    return is_export(layout) or layout.content == "definitions" or (kept and layout.time_name in ("tsrecv", "tsevent"))


class PriceScale:
    """Goes by how prices are written: Databento gives fixed point as integers, and decimals as text or floats.

    A spreadsheet writes 38000.000000000 as an integer too, and so do other programs that borrow Databento's names.
    Where either may have happened, the size of the prices decides only whether to ask.
    """

    def __init__(self, layout: Layout, where: str) -> None:
        self._layout, self._where = layout, where
        self._has_decimals = self._is_untouched = False
        self._counts = np.zeros(len(_MAGNITUDES) + 1, np.int64)  # of the prices between the magnitudes

    def observe(self, block: RowBlock, names: tuple[str, ...]) -> None:
        if self._has_decimals:
            return
        for name in names:
            prices = block.numbers(name)
            sizes = np.abs(prices[(prices != MISSING) & (prices != 0)])
            if len(sizes):
                self._counts += np.bincount(np.digitize(sizes, _MAGNITUDES), minlength=len(self._counts))
                kind = block.cells(name).type
                self._is_untouched |= pa.types.is_integer(kind)
                if not pa.types.is_integer(kind) and _is_written_with_decimals(block, name):
                    self._has_decimals = True
                    block.require_full_precision(name)
        # A spreadsheet would have rounded a count of nanoseconds.
        self._is_untouched |= "time" in block and str(block.cells("time")[0]).isdecimal()

    def is_fixed_point(self, if_ambiguous: bool | None = None) -> bool:
        if not self._counts.any():
            return False
        median = (0, *_MAGNITUDES)[np.searchsorted(self._counts.cumsum(), self._counts.sum() // 2, "right")]
        has_names = has_databento_names(self._layout)
        if has_names and median == _TOO_LARGE:
            return True
        if self._has_decimals:
            return False
        if is_export(self._layout):
            if self._is_untouched or median >= _THOUSANDTH:
                return True
        elif median < (_THOUSANDTH if has_names else _ONE):
            return False
        if if_ambiguous is None:
            raise LeadlineError(
                f"{self._where}: every price is a whole number, which may be the price itself or Databento's units of "
                "1e-9. Say which with --set data.fixed_point=false or true."
            )
        return if_ambiguous


def _is_written_with_decimals(block: RowBlock, name: str) -> bool:
    kind = block.cells(name).type
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return True
    return bool(pc.any(pc.match_substring(block.text(name), block.decimal_mark)).as_py())
