"""A user's table of orders, or of target positions, as a strategy. docs/backtest.md gives their columns."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc

from leadline.data.config import DataConfig
from leadline.data.grid import are_noisy, nearest
from leadline.data.io.row_block import RowBlock
from leadline.data.io.text import find_columns, normalise_name
from leadline.data.market import DECIMALS, MISSING, NANO, Ints, Market, from_nanos, iso
from leadline.data.row_numbers import numbers_of, require_same_start
from leadline.data.user_tables import blocks_of, carry_bar_opens, is_bar_open, open_table, time_parser
from leadline.forecast.provenance import Provenance
from leadline.runtime.messages import LeadlineError
from leadline.trading.contract import MAX_LOTS, Contract
from leadline.trading.simulator.accounts import SimOptions
from leadline.trading.simulator.replay import ReplayInputs
from leadline.trading.simulator.structs import NEVER, ORDER_TYPES, TABLE_ORDER, ParamsBuilder, Records
from leadline.trading.strategy import Simulation, StrategySetup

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
_UNSUPPORTED = r"cancel|expir|timeinforce|^tif$|goodt|validuntil|stop|trigger"  # would change an order's meaning
_TYPES = {name.upper(): code for code, name in enumerate(ORDER_TYPES)}
_MOVED_TO_CLOSES = (
    "The bar files stamp each bar's open, and so may the {}, so each is acted on at that bar's close. Stamp one "
    "with the open of the last bar that it was worked out from."
)


@dataclass(frozen=True)
class TableStrategy:
    """Sends a user's orders at their own times, or follows a user's target positions with market orders."""

    name: Literal["orders", "positions"]
    source: object  # a file or a table; for positions, also a number for each event
    provenance: Sequence[Provenance] = ()

    def prepare(self, setup: StrategySetup) -> Simulation:
        market, params = setup.market, ParamsBuilder(self.name, setup.contract)
        # The table is read as the market was, except for the settings that the backtest itself was given.
        overrides = setup.config.data.model_dump(exclude_unset=True)
        config = (market.read_with or setup.config).data.model_copy(update=overrides)
        if self.name == "positions":
            targets, notices = _read_positions(self.source, market, setup.contract, config)
            return Simulation(ReplayInputs(market, targets=targets), params, notices=notices)

        orders = _read_orders(self.source, market, setup.contract, config)
        is_early = carry_bar_opens(orders["ts"], market)
        orders["ts"] += is_early  # a nanosecond into the bar, it waits for the close
        orders["cancel_ts"] += (orders["cancel_ts"] < NEVER) & is_early.any() & is_bar_open(orders["cancel_ts"], market)
        by_time = np.argsort(orders["ts"], kind="stable")
        options = SimOptions(order_table=orders[by_time])
        notices = [_MOVED_TO_CLOSES.format("orders")] if is_early.any() else []
        return Simulation(ReplayInputs(market), params, options, order_numbers=by_time + 1, notices=notices)


def _read_orders(source: object, market: Market, contract: Contract, config: DataConfig) -> Records:
    """Returns the orders in a file or a table, with prices in ticks and sizes in lots."""
    parts = [np.zeros(0, TABLE_ORDER)]
    parse_ts, parse_cancel_ts = (time_parser(market, config, name) for name in ("ts", "cancel_ts"))
    for block in _read_blocks(source, "orders", _ORDER_COLUMNS, market, config):
        orders = np.zeros(len(block), TABLE_ORDER)
        orders["ts"] = parse_ts(block)
        orders["side"] = block.codes("side", {"BUY": 1, "SELL": -1})
        types = pc.replace_substring_regex(block.text("type"), "(?i)^post[- ]?only$", "post_only")
        orders["type"] = replace(block, columns={"type": types}).codes("type", _TYPES)
        orders["lots"] = _lots(block, "qty", contract)
        block.reject("qty", orders["lots"] < 0, "is a negative size. Give its direction as the side")
        block.reject("qty", orders["lots"] == 0, "is a size of zero")
        if (priced := orders["type"] != ORDER_TYPES.index("market")).any():
            if "price" not in block:
                raise block.error("type", int(priced.argmax()), "needs a price, and the table has no such column")
            orders["price"][priced] = _ticks(block.where(priced), contract)
        orders["cancel_ts"] = NEVER
        if "cancel_ts" in block and (has_cancel := block.is_present("cancel_ts")).any():
            orders["cancel_ts"][has_cancel] = parse_cancel_ts(block.where(has_cancel))
            block.reject("cancel_ts", orders["cancel_ts"] < orders["ts"], "is before the order's own time")
        parts.append(orders)
    return np.concatenate(parts)


def _read_positions(source: Any, market: Market, contract: Contract, config: DataConfig) -> tuple[Ints, list[str]]:
    """Returns each event's target in lots, and notices. A row holds from the first event at or after its time."""
    if hasattr(source, "rename_axis") and source.ndim == 1 and source.index.dtype.kind == "M":  # a pandas time series
        source = source.rename("position").rename_axis("ts").to_frame()
    if not isinstance(source, str | os.PathLike | Mapping) and not hasattr(source, "columns"):
        return _lots_per_event(source, market, contract), []
    parse_ts = time_parser(market, config, "ts")
    parts = [np.zeros((2, 0), np.int64)]
    for block in _read_blocks(source, "positions", _POSITION_COLUMNS, market, config):
        parts.append(np.stack([parse_ts(block), _lots(block, "position", contract)]))
    ts, lots = np.concatenate(parts, axis=1)
    order = np.argsort(ts, kind="stable")
    if np.array_equal(ts[order], market.ts):
        return lots[order], []
    is_early = carry_bar_opens(ts, market)
    ts, notices = ts + is_early * market.bar_shift_ns, [_MOVED_TO_CLOSES.format("positions")] if is_early.any() else []
    if outside := np.count_nonzero((ts < market.ts[0] - market.bar_shift_ns) | (ts > market.ts[-1])):
        notices.append(
            f"{outside:,} of {len(ts):,} positions lie outside the data, {iso(market.ts[0])} to {iso(market.ts[-1])}. "
            "The last earlier one holds at its start. Times with no zone are UTC, unless data.timezone says otherwise."
        )
    order = np.argsort(ts, kind="stable")
    ts, lots = ts[order], lots[order]
    if conflicts := np.count_nonzero((np.diff(ts) == 0) & (np.diff(lots) != 0)):
        notices.append(f"{conflicts:,} positions share their time with a different one. The later row counts.")
    return np.append(0, lots)[np.searchsorted(ts, market.ts, "right")], notices


def _lots_per_event(source: Any, market: Market, contract: Contract) -> Ints:
    try:
        values = np.asarray(source, np.float64)
    except (ValueError, TypeError) as error:
        raise LeadlineError(f"`positions` must be numbers, a table or a file ({error}).") from error
    if values.shape != (len(market),):
        expected = f"It needs one for each of {len(market):,} events."
        raise LeadlineError(f"`positions` has the shape {values.shape}. {expected}")
    require_same_start(numbers_of(source), market, "`positions`")
    exact = values * (NANO / contract.lot_nanos)
    lots = np.rint(np.nan_to_num(exact))
    for invalid, cause in (
        (~(np.abs(exact) <= MAX_LOTS), "is not a number that the integer accounts can hold"),
        (np.abs(exact - lots) > 1e-6, f"is not a whole number of lots of {from_nanos(contract.lot_nanos)}"),
    ):
        if invalid.any():
            raise LeadlineError(f"`positions`, row {invalid.argmax():,}: {values[invalid.argmax()]:g} {cause}.")
    return lots.astype(np.int64)


def _read_blocks(
    source: object, what: str, columns: Mapping[str, Sequence[str]], market: Market, config: DataConfig
) -> Iterator[RowBlock]:
    expected = f"A table of {what} has the columns {', '.join(columns)}"
    table = open_table(
        source, what, expected, config, lambda cells: len(cells) > 1 and bool(find_columns(cells, columns))
    )
    indices = find_columns(table.header, columns)
    if missing := [role for role in columns if role not in indices and role not in _OPTIONAL]:
        raise LeadlineError(f"{table}: the column {missing[0]} is missing. {expected}.")
    unread = [name for index, name in enumerate(table.header) if index not in indices.values()]
    unsupported = [name for name in unread if re.search(_UNSUPPORTED, normalise_name(name))]
    if unsupported and "cancel_ts" in columns:
        raise LeadlineError(
            f"{table}: the column {unsupported[0]!r} would be ignored. If it holds cancel times, name it cancel_ts; "
            f"otherwise remove it. The types are {', '.join(ORDER_TYPES)}."
        )
    return blocks_of(table, indices, what, market)


def _lots(block: RowBlock, name: str, contract: Contract) -> Ints:
    """Returns a column of sizes in lots. They are parsed with nine decimals, or with three if that overflows."""
    decimals = DECIMALS if block.parse(name, DECIMALS)[1] < 0 or contract.lot_nanos % 10**6 else 3
    lot = contract.lot_nanos // 10 ** (DECIMALS - decimals)
    lots, rest = np.divmod(block.numbers(name, decimals, required=True), lot)
    block.reject(name, rest != 0, f"is not a whole number of lots of {from_nanos(contract.lot_nanos)} (see --lot-size)")
    block.reject(name, np.abs(lots) > MAX_LOTS, "would overflow the integer accounts")
    return lots


def _ticks(block: RowBlock, contract: Contract) -> Ints:
    nanos, tick = block.numbers("price", DECIMALS), contract.tick_nanos
    block.reject("price", nanos == MISSING, "is empty, and only a market order needs no price")
    nanos = nearest(nanos, tick) if are_noisy(nanos, tick) else nanos
    block.reject("price", nanos % tick != 0, f"is off the tick grid of {from_nanos(tick)} (see --tick-size)")
    block.reject("price", np.abs(nanos // tick) > contract.most_ticks, "would overflow the integer accounts")
    return nanos // tick
