"""The user's own trading: a table of orders, or of target positions. docs/backtest.md gives their columns."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from leadline.data.clock import MIN_EPOCH_COUNT
from leadline.data.config import DataConfig, ReadConfig
from leadline.data.io.arrow import ArrowTable, is_table
from leadline.data.io.block import RowBlock
from leadline.data.io.inputs import InputFile, find_files
from leadline.data.io.text import TextFile, normalise_name
from leadline.data.io.times import TimeReader
from leadline.data.market import DECIMALS, MISSING, NANO, Ints, Market, Mask, from_nanos, iso
from leadline.runtime.errors import LeadlineError
from leadline.trading.contract import Contract
from leadline.trading.simulator.structs import FILE_ORDER, MAX_LOTS, NEVER, ORDER_TYPES, Records

_TIME = "ts", "tsevent", "time", "timestamp", "datetime", "indexlevel0"
_ORDER_COLUMNS = {
    "ts": _TIME,
    "side": ("side",),
    "qty": ("qty", "quantity", "size"),
    "type": ("type", "ordertype"),
    "price": ("price", "limitprice"),
    "cancel_ts": ("cancelts", "canceltime", "canceltimestamp"),
}
_POSITION_COLUMNS = {"ts": _TIME, "position": ("position", "target", "targetposition")}
_OPTIONAL = "price", "cancel_ts"
_SYMBOL = {"symbol": ("symbol", "rawsymbol", "ticker", "instrument")}
_LIFETIME = r"cancel|expir|timeinforce|^tif$|goodt|validuntil|stop|trigger"  # columns that would change an order
_TYPES = {name.upper(): code for code, name in enumerate(ORDER_TYPES)}


@dataclass(frozen=True)
class Orders:
    records: Records  # in the order of time
    numbers: Ints  # each one's place in the table, from 1
    notices: list[str]


class _WholeText(TextFile):
    def _looks_cut(self, line: bytes, line_before: bytes) -> bool:
        """A market order's line ends in empty cells. A line that really is short is refused."""
        return False


def read_orders(source: object, market: Market, contract: Contract, config: DataConfig) -> Orders:
    parts = [np.zeros(0, FILE_ORDER)]
    sent, cancelled = (_time_reader(market, config, name) for name in ("ts", "cancel_ts"))
    for block in _blocks(source, "orders", _ORDER_COLUMNS, market, config):
        orders = np.zeros(len(block), FILE_ORDER)
        orders["ts"] = sent(block)
        orders["side"] = block.codes("side", {"BUY": 1, "SELL": -1})
        spelt = pc.replace_substring_regex(block.text("type"), "(?i)^post[- ]?only$", "post_only")
        orders["type"] = replace(block, columns={"type": spelt}).codes("type", _TYPES)
        orders["lots"] = _lots(block, "qty", contract)
        block.refuse("qty", orders["lots"] < 0, "is a negative size. Give its direction as the side")
        block.refuse("qty", orders["lots"] == 0, "is no size")
        if (priced := orders["type"] != ORDER_TYPES.index("market")).any():
            if "price" not in block:
                raise block.error("type", int(priced.argmax()), "needs a price, and the table has no such column")
            orders["price"][priced] = _ticks(block.where(priced), contract)
        orders["cancel_ts"] = NEVER
        if "cancel_ts" in block and (given := _filled(block, "cancel_ts")).any():
            orders["cancel_ts"][given] = cancelled(block.where(given))
            block.refuse("cancel_ts", orders["cancel_ts"] < orders["ts"], "is before the order's own time")
        parts.append(orders)
    records = np.concatenate(parts)
    order = np.argsort(records["ts"], kind="stable")
    return Orders(records[order], order + 1, _if_at_opens(records["ts"], market, "orders"))


def read_positions(source: Any, market: Market, contract: Contract, config: DataConfig) -> tuple[Ints, list[str]]:
    """The target at each event, in lots, and notices. A row holds from the first event at or after its time."""
    if hasattr(source, "rename_axis") and source.ndim == 1 and source.index.dtype.kind == "M":  # pandas, over time
        source = source.rename("position").rename_axis("ts").to_frame()
    if not isinstance(source, str | os.PathLike) and not hasattr(source, "columns"):
        return _per_event(source, market, contract), []
    read_times, notices = _time_reader(market, config, "ts"), []
    blocks = [
        (read_times(block), _lots(block, "position", contract))
        for block in _blocks(source, "positions", _POSITION_COLUMNS, market, config)
    ]
    ts, lots = (np.concatenate([np.zeros(0, np.int64), *(own[i] for own in blocks)]) for i in range(2))
    if np.array_equal(ts, market.ts):
        return lots, []
    if _are_opens(ts, market):
        ts = ts + market.bar_shift_ns
        notices.append("The positions carry the times of the bars' opens, so each is acted on at its bar's close.")
    else:
        notices += _if_at_opens(ts, market, "positions")
    if outside := np.count_nonzero((ts < market.ts[0] - market.bar_shift_ns) | (ts > market.ts[-1])):
        notices.append(
            f"{outside:,} of {len(ts):,} positions lie outside the data, {iso(market.ts[0])} to {iso(market.ts[-1])}. "
            "Times with no zone are UTC, unless data.timezone says otherwise."
        )
    order = np.argsort(ts, kind="stable")
    ts, lots = ts[order], lots[order]
    if clashes := np.count_nonzero((np.diff(ts) == 0) & (np.diff(lots) != 0)):
        notices.append(f"{clashes:,} positions share their time with a different one. The later row counts.")
    return np.append(0, lots)[np.searchsorted(ts, market.ts, "right")], notices


def _are_opens(ts: Ints, market: Market) -> bool:
    """Back to back, one bar's open is another's close. The first bar after a pause tells them apart."""
    at_open, at_close = np.isin(ts, market.ts - market.bar_shift_ns), np.isin(ts, market.ts)
    only_close = at_close & ~at_open & (ts < market.ts[-1])  # the data may have been cut shorter than the table
    return bool((at_open & ~at_close).any() and not only_close.any() and at_open.mean() > 0.5)


def _if_at_opens(ts: Ints, market: Market, what: str) -> list[str]:
    at_open = np.isin(ts, market.ts - market.bar_shift_ns)
    if not market.bar_shift_ns or not at_open.any() or (np.isin(ts, market.ts) & ~at_open)[ts < market.ts[-1]].any():
        return []
    return [
        f"The bar files stamp each bar's open, and the {what} are acted on at their own times. If one carries the "
        "stamp of the bar that it was worked out from, it sees that bar ahead: add the bar's length to its time."
    ]


def _per_event(source: Any, market: Market, contract: Contract) -> Ints:
    try:
        values = np.asarray(source, np.float64)
    except (ValueError, TypeError) as error:
        raise LeadlineError(f"`positions` must be numbers, a table or a file ({error}).") from error
    if values.shape != (len(market),):
        raise LeadlineError(
            f"`positions` has the shape {values.shape}. It needs one for each of {len(market):,} events."
        )
    exact = values * (NANO / contract.lot_nanos)
    lots = np.rint(np.nan_to_num(exact))
    for wrong, cause in (
        (~(np.abs(exact) <= MAX_LOTS), "is not a number that the integer accounts can hold"),
        (np.abs(exact - lots) > 1e-6, f"is not a whole number of lots of {from_nanos(contract.lot_nanos)}"),
    ):
        if wrong.any():
            raise LeadlineError(f"`positions`, row {wrong.argmax():,}: {values[wrong.argmax()]:g} {cause}.")
    return lots.astype(np.int64)


def _blocks(
    source: object, what: str, columns: Mapping[str, Sequence[str]], market: Market, config: DataConfig
) -> Iterator[RowBlock]:
    def find(header: Sequence[str], columns: Mapping[str, Sequence[str]] = columns) -> dict[str, int]:
        names = list(map(normalise_name, header))
        found = {role: [names.index(name) for name in known if name in names] for role, known in columns.items()}
        return {role: places[0] for role, places in found.items() if places}

    needed = f"A table of {what} has the columns {', '.join(columns)}"
    table: TextFile | ArrowTable | None
    if is_table(source):
        table = ArrowTable.in_memory(source)
    else:
        file, *others = find_files(source)
        if others:
            raise LeadlineError(f"{source}: give one file of {what}, not {len(others) + 1}.")
        head = file.head()
        if head.startswith(b"PAR1"):
            table = ArrowTable.parquet(file)
        elif not (table := _open_text(file, head, config, lambda cells: len(cells) > 1 and bool(find(cells)))):
            raise LeadlineError(f"{file}: no header was found. {needed}.")
    places = find(table.header)
    if missing := [role for role in columns if role not in places and role not in _OPTIONAL]:
        raise LeadlineError(f"{table}: the column {missing[0]} is missing. {needed}.")
    unread = [name for at, name in enumerate(table.header) if at not in places.values()]
    if "cancel_ts" in columns and (odd := [name for name in unread if re.search(_LIFETIME, normalise_name(name))]):
        raise LeadlineError(
            f"{table}: the column {odd[0]!r} would be ignored. If it holds the times of cancels, name it cancel_ts; "
            f"otherwise remove it. The types are {', '.join(ORDER_TYPES)}."
        )
    for block in table.blocks(places | find(table.header, _SYMBOL)):
        if "symbol" in block:
            names, index = block.categories("symbol")
            other = np.array([not name.upper().startswith(market.symbol.upper()) for name in names])[index]
            block.refuse("symbol", other, f"is not {market.symbol}. Keep only its rows, or remove the column")
        yield block
    if any(own.cut_off for own in table.inputs):
        raise LeadlineError(f"{table}: the file is cut off, so some {what} are missing. Save it again.")


def _open_text(
    file: InputFile, head: bytes, config: DataConfig, is_header: Callable[[list[str]], bool]
) -> TextFile | None:
    """Its decimal mark need not be the market's, so the setting only settles a doubt."""
    try:
        return _WholeText.open(file, head, DataConfig(), is_header)
    except LeadlineError as error:
        if config.decimal:
            return _WholeText.open(file, head, config, is_header)
        raise LeadlineError(f"{error} If the market's files differ, write a fourth decimal.") from error


def _time_reader(market: Market, config: DataConfig, column: str) -> TimeReader:
    unit = "ns" if market.ts[0] < MIN_EPOCH_COUNT["ns"] else None  # before 1973, a count does not show its unit
    return TimeReader(ReadConfig(data=config.model_copy(update={"time_unit": unit})), column)


def _filled(block: RowBlock, name: str) -> Mask:
    blank = pc.match_substring_regex(block.text(name), "(?i)^(|nan|nat|n/?a|null|none|<na>)$")
    return ~np.asarray(blank.to_numpy(zero_copy_only=False), bool)


def _lots(block: RowBlock, name: str, contract: Contract) -> Ints:
    """Sizes get all nine decimals, unless some are so large that they then overflow."""
    decimals = DECIMALS if block.parse(name, DECIMALS)[1] < 0 or contract.lot_nanos % 10**6 else 3
    counts, lot = block.numbers(name, decimals, required=True), contract.lot_nanos // 10 ** (DECIMALS - decimals)
    block.refuse(
        name, counts % lot != 0, f"is not a whole number of lots of {from_nanos(contract.lot_nanos)} (see --lot-size)"
    )
    block.refuse(name, np.abs(counts // lot) > MAX_LOTS, "would overflow the integer accounts")
    lots: Ints = counts // lot
    return lots


def _ticks(block: RowBlock, contract: Contract) -> Ints:
    nanos, tick = block.numbers("price", DECIMALS), contract.tick_nanos
    block.refuse("price", nanos == MISSING, "is empty, and only a market order needs no price")
    block.refuse("price", nanos % tick != 0, f"is off the tick grid of {from_nanos(tick)} (see --tick-size)")
    block.refuse("price", np.abs(nanos // tick) > contract.most_ticks, "would overflow the integer accounts")
    return nanos // tick
