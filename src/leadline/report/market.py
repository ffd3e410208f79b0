"""A chart of a market: the book's depth over time with its trades, or its bars."""

from collections.abc import Callable
from html import escape

import numpy as np
import plotly.graph_objects as go

from leadline.data.market import ASK_PX, BID_PX, CLOSE, HIGH, LOW, NANO, OPEN, PRICES, SIZES, Ints, Market, iso
from leadline.report.page import BLUE, GREEN, ORANGE

_COLUMNS, _ROWS, _MAX_TRADES = 800, 300, 2000


def market_chart(market: Market) -> go.Figure:
    figure = _bars(market) if market.kind == "bars" else _book(market)
    title = escape(market.symbol) + (" (synthetic data)" if market.synthetic else "")
    legend = {"orientation": "h", "y": 1, "yanchor": "bottom"}
    figure.update_layout(template="plotly_white", title=title, height=560, legend=legend)
    return figure.update_xaxes(title="UTC", rangeslider_visible=False).update_yaxes(title="price", tickformat="~f")


def _times(ts: Ints) -> np.typing.NDArray[np.datetime64]:
    return ts.astype("datetime64[ns]").astype("datetime64[us]")


def _book(market: Market) -> go.Figure:
    """Samples the book at even steps of its open time. A row holds one tick, or several if the price ranges far."""
    stops = np.append(market.segment_starts[1:], len(market))
    opens, open_ns = (
        market.ts[market.segment_starts],
        np.cumsum(market.ts[stops - 1] - market.ts[market.segment_starts]),
    )
    elapsed = np.linspace(0, open_ns[-1], min(_COLUMNS, 4 * len(market))).astype(np.int64).clip(max=open_ns[-1])
    segment = np.searchsorted(open_ns, elapsed)
    ts = opens[segment] + elapsed - np.append(0, open_ns)[segment]

    def place(times: Ints) -> np.typing.NDArray[np.generic]:
        """With breaks, the axis counts open time, or nights would take most of it."""
        within = np.maximum(np.searchsorted(opens, times, "right") - 1, 0)
        return _times(times) if len(opens) == 1 else (times - opens[within] + np.append(0, open_ns)[within]) / NANO

    books, tick = market.values[np.searchsorted(market.ts, ts, "right") - 1].astype(np.int64), market.tick_size
    prices, sizes = books[:, PRICES].reshape(len(ts), -1), books[:, SIZES].reshape(len(ts), -1)
    low, high = books[:, BID_PX, 0].min(), books[:, ASK_PX, 0].max()
    margin = max(high - low, 20)  # a stray far level must not squeeze the rest
    shown = (sizes > 0) & (prices >= low - margin) & (prices <= high + margin)
    lowest, step = prices[shown].min(), np.ptp(prices[shown]) // _ROWS + 1
    depth = np.zeros((np.ptp(prices[shown]) // step + 1, len(ts)), np.float32)
    np.add.at(depth, ((prices[shown] - lowest) // step, shown.nonzero()[0]), sizes[shown] * market.lot_size)
    figure = go.Figure().add_heatmap(
        x=place(ts),
        y=(lowest + step * np.arange(len(depth)) + (step - 1) / 2) * tick,
        z=np.where(depth > 0, depth, np.nan),
        zmin=0,
        zmax=float(np.quantile(depth[depth > 0], 0.98)),
        colorscale=[[0, "#dbe9f3"], [1, BLUE]],
        colorbar={"title": "size"},
        hoverongaps=False,
        name="depth",
    )
    mid = (books[:, BID_PX, 0] + books[:, ASK_PX, 0]) * tick / 2
    figure.add_scatter(x=place(ts), y=mid, name="mid", line={"color": "black", "width": 1, "shape": "hv"})
    if len(opens) > 1:
        marks = ts[np.linspace(0, len(ts) - 1, 7).astype(np.int64)]
        figure.update_xaxes(tickvals=place(marks), ticktext=[iso(mark)[:19].replace("T", "<br>") for mark in marks])
    _add_trades(figure, market, place)
    return figure


def _add_trades(figure: go.Figure, market: Market, place: Callable[[Ints], object]) -> None:
    """An auction's trade comes just before its segment, and is drawn at the open."""
    tape, starts = market.tape, market.segment_starts
    largest = (
        np.sort(np.argpartition(-tape.size, _MAX_TRADES)[:_MAX_TRADES])
        if len(tape.size) > _MAX_TRADES
        else np.arange(len(tape.size))
    )
    for side, name, colour in (1, "buys", GREEN), (-1, "sales", ORANGE), (0, "trades with no side", "grey"):
        if len(rows := largest[tape.side[largest] == side]):
            events = tape.event[rows]
            opened = market.ts[starts[np.searchsorted(starts, events, "right") - 1]]
            figure.add_scatter(
                x=place(np.maximum(market.ts[events] - tape.lead_ns[rows], opened)),
                y=tape.price_nanos[rows] / NANO,
                customdata=tape.size[rows] * market.lot_size,
                hovertemplate="%{customdata} at %{y}",
                name=f"largest {name}" if len(largest) < len(tape.size) else name,
                mode="markers",
                marker={
                    "color": colour,
                    "opacity": 0.6,
                    "line": {"width": 0},
                    "size": 3 + 15 * np.sqrt(tape.size[rows] / max(tape.size.max(), 1)),
                },
            )


def _bars(market: Market) -> go.Figure:
    """Joins neighbouring bars where there are too many to see."""
    firsts = np.arange(0, len(market), -(-len(market) // _COLUMNS))
    lasts, values, tick = np.append(firsts[1:], len(market)) - 1, market.values, market.tick_size
    return go.Figure().add_candlestick(
        x=_times(market.ts[lasts]),
        open=values[firsts, OPEN] * tick,
        high=np.maximum.reduceat(values[:, HIGH], firsts) * tick,
        low=np.minimum.reduceat(values[:, LOW], firsts) * tick,
        close=values[lasts, CLOSE] * tick,
        increasing_line_color=BLUE,
        decreasing_line_color=ORANGE,
        name="",
    )
