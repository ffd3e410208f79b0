"""A perpetual's funding: the rates that tables and streams announce or list, as one payment for each funding time."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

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
_HOUR_NS = 60 * _MINUTE_NS
_MIN_RATE_CHANGES = 5  # that a table needs to show that its rows only repeat a payment's rate


class FundingTableReader(TableReader):
    """Reads rows that are each a payment or, with a column of funding times, what the next payment will be."""

    kind, schema = "funding", "funding rates"

    def __init__(self, table: Table, layout: Layout, config: ReadConfig) -> None:
        super().__init__(table, layout, config)
        self._parse_due = TimeParser(config.model_copy(update={"columns": ColumnsConfig()}), "funding_time")
        name = layout.header[layout.columns["funding_rate"]].lower()
        self._unit_decimals = 2 if re.search("%|pct|percent", name) else 4 if "bps" in name else 0

    def scan(self) -> Iterator[Rows]:
        self.funding, listed, hours = defaultdict(dict), set[BookKey](), MISSING
        for block, rows in self._timed_blocks(self.layout.columns):
            rows["rate"] = self._rates(block)
            has_rate = rows["rate"] != MISSING
            cause = "is too large for a funding rate. Write 0.0001 for 0.01%"
            block.reject("funding_rate", has_rate & (np.abs(rows["rate"]) > _MAX_RATE * 10**_RATE_DECIMALS), cause)
            rows["mark"] = self.prices(block, "mark_price") if "mark_price" in block else np.full(len(block), MISSING)
            rows["due"], rows["share"] = self._due_times(block, rows)
            if was_paid := "funding_time" not in block:
                rows["ts"] = rows["due"]
                listed.update(self.books[book] for book in np.unique(rows["book"]))
            if "funding_hours" in block:
                hours = min(hours, block.numbers("funding_hours").min())
            rows = take(rows, has_rate & (rows["due"] > 0))
            is_repeated = (lead(rows["due"], 0) == rows["due"]) & (lead(rows["book"], 0) == rows["book"])
            is_outdated = is_repeated & (rows["ts"] < lead(rows["ts"], 0)) & (lead(rows["ts"], 0) <= rows["due"])
            for row in map(_Row._make, zip(*(rows[name][~is_outdated].tolist() for name in _Row._fields), strict=True)):
                share, payments = row.share * row.rate / 10**_RATE_DECIMALS, self.funding[self.books[row.book]]
                FundingRate(row.ts, row.due, share, row.mark % MISSING, was_paid).add_to(payments, self.name)
        for book in listed & self.funding.keys():
            self._drop_unless_payments(book, hours % MISSING)
        return iter(())

    def decode(self, keep: RowFilter, size_decimals: int) -> Iterator[Rows]:
        return iter(())

    def decode_block(self, block: RowBlock, size_decimals: int) -> Rows:
        return {}

    def _rates(self, block: RowBlock) -> Ints:
        """Returns shares. The column's name or each cell may say that they are in percent."""
        text = block.text("funding_rate")
        in_percent = pc.ends_with(text, "%").to_numpy(zero_copy_only=False)
        if not in_percent.any():
            return block.numbers("funding_rate", _RATE_DECIMALS - self._unit_decimals)
        block.reject("funding_rate", ~in_percent & block.is_present("funding_rate"), "has no %, and others have")
        bare = replace(block, columns={"funding_rate": pc.utf8_rtrim(text, "% \u00a0\u202f")})
        return bare.numbers("funding_rate", _RATE_DECIMALS - 2)

    def _due_times(self, block: RowBlock, rows: Rows) -> tuple[Ints, np.typing.NDArray[np.float64]]:
        """Returns when each row's rate is paid, or 0, and how much of it. Deribit's is for 8 hours, and accrues."""
        ts = rows["ts"]
        if "funding_time" not in block:
            hour = (ts + _HOUR_NS // 2) // _HOUR_NS * _HOUR_NS
            return np.where(np.abs(ts - hour) < _MINUTE_NS, hour, ts), np.ones(len(ts))  # stamps come late
        accrues = np.array([book.publisher == "deribit" for book in self.books])[rows["book"]]
        due = np.where(accrues, ts - ts % _MINUTE_NS + _MINUTE_NS, 0)
        if (is_given := block.is_present("funding_time") & ~accrues).any():
            due[is_given] = self._parse_due(block.where(is_given))
        return due, np.where(accrues, 3 * _MINUTE_NS / DAY_NS, 1)

    def _drop_unless_payments(self, book: BookKey, hours: int) -> None:
        _, times, rates, *_ = map(np.array, zip(*sorted(self.funding[book].values()), strict=True))
        step_ns = np.median(np.diff(times)) if len(times) > 1 else DAY_NS
        # A resampled table repeats each rate until the next payment, so its changes all lie whole intervals apart.
        change_ts = times[1:][np.diff(rates) != 0]
        is_resampled = len(change_ts) >= _MIN_RATE_CHANGES and not (np.diff(change_ts) % (4 * _HOUR_NS)).any()
        if step_ns < max(_HOUR_NS / 2, hours * _HOUR_NS, 4 * _HOUR_NS * is_resampled):
            del self.funding[book]
            self.warnings.append(
                f"{self.name}: it has more rows than there are payments of funding, so it was not used. Keep a row "
                "for each payment, or add a column next_funding_time."
            )


class _Row(NamedTuple):
    book: int
    ts: int
    due: int
    rate: int
    share: float
    mark: int
