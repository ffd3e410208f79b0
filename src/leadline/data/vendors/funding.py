"""A perpetual's funding: the rates that tables and streams announce or list, as one payment for each funding time."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from leadline.data.config import ColumnsConfig, ReadConfig
from leadline.data.io.row_block import RowBlock
from leadline.data.io.times import TimeParser
from leadline.data.market import DAY_NS, MISSING, NANO, BookKey, Ints
from leadline.data.vendors.columns import Layout
from leadline.data.vendors.reader import FundingRate, RowFilter, Rows, lead, take
from leadline.data.vendors.tables import Table, TableReader

_RATE_DECIMALS = 12
_MINUTE_NS = 60 * NANO
_MAX_RATE = 0.1  # venues cap a payment at a few percent
_MAX_DENSE_PAYMENTS, _MIN_INTERVAL_NS = 50, 30 * _MINUTE_NS


class FundingTableReader(TableReader):
    """Reads rows that are each a payment or, with a column of funding times, what the next payment will be."""

    kind, schema = "funding", "funding rates"

    def __init__(self, table: Table, layout: Layout, config: ReadConfig) -> None:
        super().__init__(table, layout, config)
        self._parse_due = TimeParser(config.model_copy(update={"columns": ColumnsConfig()}), "funding_time")

    def scan(self) -> Iterator[Rows]:
        self.funding, listed = defaultdict(dict), set[BookKey]()
        for block, rows in self._timed_blocks(self.layout.columns):
            rows["rate"] = block.numbers("funding_rate", _RATE_DECIMALS)
            has_rate = rows["rate"] != MISSING
            cause = "is too large for a funding rate. Write 0.0001 for 0.01%"
            block.reject("funding_rate", has_rate & (np.abs(rows["rate"]) > _MAX_RATE * 10**_RATE_DECIMALS), cause)
            rows["mark"] = self.prices(block, "mark_price") if "mark_price" in block else np.full(len(block), MISSING)
            rows["due"], rows["share"] = self._due_times(block, rows)
            if "funding_time" not in block:
                listed.update(self.books[book] for book in np.unique(rows["book"]))
            rows = take(rows, has_rate & (rows["due"] > 0))
            is_repeated = (lead(rows["due"], 0) == rows["due"]) & (lead(rows["book"], 0) == rows["book"])
            is_outdated = is_repeated & (rows["ts"] < lead(rows["ts"], 0)) & (lead(rows["ts"], 0) <= rows["due"])
            for row in map(_Row._make, zip(*(rows[name][~is_outdated].tolist() for name in _Row._fields), strict=True)):
                rate = FundingRate(row.ts, row.due, row.share * row.rate / 10**_RATE_DECIMALS, row.mark % MISSING)
                rate.add_to(self.funding[self.books[row.book]])
        for book in listed & self.funding.keys():
            self._drop_unless_payments(book)
        return iter(())

    def decode(self, keep: RowFilter, size_decimals: int) -> Iterator[Rows]:
        return iter(())

    def decode_block(self, block: RowBlock, size_decimals: int) -> Rows:
        return {}

    def _due_times(self, block: RowBlock, rows: Rows) -> tuple[Ints, np.typing.NDArray[np.float64]]:
        """Returns when each row's rate is paid, or 0, and how much of it. Deribit's is for 8 hours, and accrues."""
        ts = rows["ts"]
        if "funding_time" not in block:
            return np.where(ts % _MINUTE_NS < NANO // 10, ts - ts % NANO, ts), np.ones(len(ts))  # stamps come late
        accrues = np.array([book.publisher == "deribit" for book in self.books])[rows["book"]]
        due = np.where(accrues, ts - ts % _MINUTE_NS + _MINUTE_NS, 0)
        if (is_given := block.is_present("funding_time") & ~accrues).any():
            due[is_given] = self._parse_due(block.where(is_given))
        return due, np.where(accrues, 3 * _MINUTE_NS / DAY_NS, 1)

    def _drop_unless_payments(self, book: BookKey) -> None:
        times = sorted(self.funding[book])
        if len(times) > _MAX_DENSE_PAYMENTS and np.median(np.diff(times)) < _MIN_INTERVAL_NS:
            del self.funding[book]
            self.warnings.append(
                f"{self.name}: its rows are too close to be payments of funding, so it was not used. Keep a row for "
                "each payment, or add a column next_funding_time."
            )


class _Row(NamedTuple):
    book: int
    ts: int
    due: int
    rate: int
    share: float
    mark: int
