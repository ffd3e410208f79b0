"""The `Market` that users hold: its events, with all that gets data out of it and features into it."""

import importlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from leadline.data import market as events
from leadline.data.config import Period, ReadConfig
from leadline.data.export import event_columns, trade_table
from leadline.features.causality import require_causal
from leadline.features.export import feature_columns, label_columns
from leadline.features.extra import declared, features_of_other, join_features
from leadline.features.labels import Horizon, Labeller, as_horizon
from leadline.features.sets import compute_features
from leadline.report.notebook import table_html
from leadline.report.tables import market_rows
from leadline.runs.settings import build_config, duration_ns
from leadline.runtime.messages import LeadlineError

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from leadline.api.arguments import Timestamp


class Market(events.Market):
    """The events of one instrument, as `leadline.read` returns them. `len(market)` counts them.

    `market[a:b]` is a market of those events alone, whose features start afresh. Every table that comes out has `ts`
    in UTC nanoseconds, and prices and sizes in the instrument's units.

    Attributes:
        ts: When each event could first be known, in UTC nanoseconds. It never decreases.

    Examples:
        >>> len(market), market.symbol, market.tick_size, market.ts[0], market.mid[0], market[1000:2000]
    """

    @classmethod
    def of(cls, market: events.Market) -> Self:
        events.require_market(market)
        public = object.__new__(cls)
        vars(public).update(vars(market))
        return public

    def __getitem__(self, rows: slice) -> Self:
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise LeadlineError("A market takes a range of events with no step, as in market[1000:2000].")
        start, stop, _ = rows.indices(len(self))
        if start >= stop:
            raise LeadlineError(f"No event of {self.symbol}'s {len(self):,} lies in that range.")
        part = self.window(start, stop)
        return part if start in self.segment_starts else part.with_cached(None, self.read_with)

    def _repr_html_(self) -> str:
        extra = [("extra features", ", ".join(self.extra_features))] if self.extra else []
        return table_html("Market", [*market_rows(self.summary()), *extra])

    @property
    def extra_features(self) -> tuple[str, ...]:
        """The names of the features that `with_features` and `with_market` have added."""
        return tuple(self.extra)

    def between(self, start: "Timestamp | None" = None, end: "Timestamp | None" = None) -> Self:
        """Cuts the market by time. A run still knows its own events in the result.

        Args:
            start: The first time, written as for `read`.
            end: The last, which is itself left out.

        Returns:
            A market of the events between them.

        Examples:
            >>> later = market.between(market.ts[1000])
        """
        times = {"data.start": start, "data.end": end}
        config = build_config(
            ReadConfig, {name: int(ts) if isinstance(ts, np.integer) else ts for name, ts in times.items()}
        )
        period = Period(config.data)
        first, stop = np.searchsorted(self.ts, [period.start_ns, period.end_ns]).tolist()
        if first >= stop:
            whole = f"{events.iso(self.ts[0])} to {events.iso(self.ts[-1])}"
            raise LeadlineError(f"No event of {self.symbol} lies between those times. It runs from {whole}.")
        return self[first:stop]

    def to_arrow(self) -> pa.Table:
        """Gives the events as a table, which `leadline.read` takes back.

        Returns:
            `ts`, `segment` and `mid`; then `bid_px_00`, `bid_sz_00`, `ask_px_00`, `ask_sz_00` and so on, with null for
            an absent level, or a bar's `open`, `high`, `low`, `close` and `volume`. A book that is only sampled at
            trades, as TBBO is, also has `at_trade`, so that it is read back as such.

        Examples:
            >>> spread = market.to_arrow()["ask_px_00"].to_numpy() - market.to_arrow()["bid_px_00"].to_numpy()
        """
        return pa.table(event_columns(self, slice(0, len(self)), self.depth(len(self))))

    def to_pandas(self) -> Any:
        """Gives the events as a pandas frame.

        Returns:
            The columns of `to_arrow`.

        Examples:
            >>> book = market.to_pandas()
        """
        _require("pandas")
        return self.to_arrow().to_pandas(self_destruct=True)

    def to_polars(self) -> Any:
        """Gives the events as a Polars frame.

        Returns:
            The columns of `to_arrow`.

        Examples:
            >>> book = market.to_polars()
        """
        return _require("polars").from_arrow(self.to_arrow())

    def trades(self) -> pa.Table:
        """Gives the trades.

        Returns:
            `ts`, `price`, `size`, and the aggressor as `side`: `buy`, `sell` or null.

        Examples:
            >>> volume = market.trades()["size"].to_numpy().sum()
        """
        return trade_table(self)

    def features(self) -> pa.Table:
        """Gives each event's features, unscaled.

        Returns:
            `ts`, the built-in features, and then your own, which are null where none was known.

        Examples:
            >>> imbalance = market.features()["imbalance_1"]
        """
        return pa.table({"ts": self.ts, **feature_columns(self, compute_features(self), slice(None))})

    def labels(self, horizons: Horizon | Sequence[Horizon], latency: str | None = None) -> pa.Table:
        """Gives how far the mid moves after each event.

        Args:
            horizons: Counts of events, or durations such as `500ms`.
            latency: Start each move from the book that an order would meet so much later. By default, at once.

        Returns:
            `ts`, and `move_<h>` in ticks. It is null where the horizon reaches past a break or the end.

        Examples:
            >>> moves = market.labels([30, "500ms"], latency="1ms")
        """
        columns = label_columns(
            Labeller(self), slice(0, len(self)), checked_horizons(horizons), length_ns("latency", latency)
        )
        return pa.table({"ts": self.ts, **columns})

    def plot(self) -> "Figure":
        """Draws the book's depth over time with its trades, or the bars. Cut the market first to see it closer.

        Returns:
            A Plotly figure, which a notebook shows, and whose `write_html` saves it.

        Examples:
            >>> figure = market[:2000].plot()
        """
        from leadline.report.market import market_chart

        return market_chart(self)

    def with_features(
        self,
        table: object,
        *,
        signed: str | Sequence[str] = (),
        unsigned: str | Sequence[str] = (),
        columns: str | Sequence[str] | None = None,
    ) -> Self:
        """Adds your own features, which every model and agent then learns from.

        Args:
            table: A pandas, Polars or Arrow table, a dict of columns, or a CSV or Parquet file. With a column `ts`, a
                row is known from that time on. Without one, it has a row for each event.
            signed: The columns that change sign when bids and asks are swapped, as a return does.
            unsigned: Those that stay the same, as a volatility does. A column in neither list is learned in both ways.
            columns: Take only these. By default, all but the time.

        Returns:
            A market with the same events, and these features too.

        Examples:
            >>> extended = market.with_features({"half_tick": market.mid % market.tick_size}, unsigned=["half_tick"])
        """
        signed, unsigned, wanted = (
            [names] if isinstance(names, str) else list(names)
            for names in (signed, unsigned, () if columns is None else columns)
        )
        joined = join_features(table, self, wanted)
        if missing := [name for name in wanted if name not in joined]:
            raise LeadlineError(f"The table of features has no column {missing[0]!r}.")
        return self.with_extra(declared(self, joined, signed, unsigned))

    def with_market(self, other: events.Market, name: str | None = None, delay: str | timedelta | None = None) -> Self:
        """Adds another instrument's features, as they were last known at each event.

        Args:
            other: Its market, on the same clock as this one.
            name: What its features' names start with. By default its symbol.
            delay: How much later than its own times you would know of it, such as `2ms`. By default, at once.

        Returns:
            A market that also has `<name>.<feature>`, and `<name>.basis`: the other mid less this one.

        Examples:
            >>> extended = market.with_market(leadline.read("ESH4.mbp-10.dbn.zst"), name="spot", delay="2ms")
        """
        events.require_market(other)
        if not (isinstance(name := other.symbol if name is None else name, str) and name):
            raise LeadlineError(f"`name` is text such as spot, not {name!r}.")
        return self.with_extra(features_of_other(self, other, name, length_ns("delay", delay)))


def check_causal(make_features: Callable[[Market], object], market: events.Market) -> None:
    """Raises if a function's features change when the future is cut off, which it tries at sixteen places.

    Args:
        make_features: A function of a market that gives what `with_features` takes, or an array.
        market: The market to try it on.

    Examples:
        >>> leadline.check_causal(lambda market: market.to_pandas()[["mid"]].diff(10), market)
    """
    if not callable(make_features):
        raise LeadlineError("Give the function that makes the features from a market, and not its result.")
    require_causal(make_features, Market.of(market))


def checked_horizons(horizons: object) -> list[Horizon]:
    written = horizons.split(",") if isinstance(horizons, str) else np.atleast_1d(np.array(horizons, object)).tolist()
    try:
        return list(map(as_horizon, written))
    except ValueError as error:
        raise LeadlineError(f"The horizons {horizons!r}: {error}.") from error


def length_ns(argument: str, duration: str | timedelta | None) -> int:
    if isinstance(duration, timedelta):
        duration = f"{getattr(duration, 'value', duration // timedelta(microseconds=1) * 1000)}ns"
    try:
        return duration_ns(str(duration)) if duration else 0
    except ValueError as error:
        raise LeadlineError(f"`{argument}`: {error}.") from error


def _require(library: str) -> Any:
    try:
        return importlib.import_module(library)
    except ModuleNotFoundError as error:
        raise LeadlineError(f"{library} is not installed. Install it, or use to_arrow().") from error
