"""What every report shares: the templates and the look of the charts."""

import html
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import cycle

import jinja2
import plotly.graph_objects as go
from markupsafe import Markup
from plotly.io import templates, to_html
from plotly.offline import get_plotlyjs
from plotly.subplots import make_subplots

from leadline.report.formatting import interval, money, number, timestamp

# These stay distinct under any common colour blindness.
BLUE, ORANGE, GREEN, GREY, BROWN = "#0072b2", "#d55e00", "#009e73", "#7a8590", "#5c4400"
_SERIES_COLOURS = BLUE, GREEN, "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#882255", "#000000"
GUIDE = {"color": GREY, "width": 1, "dash": "dot"}
_PANELS_PER_ROW = 3


def colours(names: Iterable[str]) -> dict[str, str]:
    """Assigns each series a colour, and never the baselines' orange, grey or brown."""
    return dict(zip(names, cycle(_SERIES_COLOURS)))


def panels(titles: Sequence[str]) -> tuple[go.Figure, list[dict[str, int]]]:
    """Returns a grid of subplots, and the row and column of each."""
    columns, rows = min(len(titles), _PANELS_PER_ROW), -(-len(titles) // _PANELS_PER_ROW)
    figure = make_subplots(rows, columns, subplot_titles=titles, vertical_spacing=0.32 / rows)
    figure.update_layout(height=40 + 300 * rows).update_annotations(font_size=13)
    return figure, [{"row": index // columns + 1, "col": index % columns + 1} for index in range(len(titles))]


def pnl_bars(groups: Mapping[str, Sequence[tuple[str, float]]]) -> go.Figure:
    """Returns a subplot for each titled group, with a bar for each of its labels and net P&Ls."""
    figure, cells = panels(list(groups))
    for bars, cell in zip(groups.values(), cells, strict=True):
        labels, pnls = zip(*bars, strict=True)
        figure.add_bar(x=labels, y=pnls, marker_color=[BLUE if pnl > 0 else ORANGE for pnl in pnls], name="", **cell)
    figure.update_layout(showlegend=False).update_xaxes(type="category").update_yaxes(matches="y")
    return figure.update_yaxes(title="net P&L", col=1)


@cache
def _theme() -> object:
    return templates["plotly_white"].to_plotly_json()


def _chart_html(name: str, figure: go.Figure) -> Markup:
    # Plotly interprets tags in a series' name, which may be a folder's.
    figure.for_each_trace(lambda trace: trace.update(name=trace.name and html.escape(trace.name, quote=False)))
    figure.update_layout(
        height=figure.layout.height or 360,
        margin={"l": 10, "r": 10, "t": 50, "b": 10},
        font={"family": "system-ui, sans-serif", "size": 13},
        legend={"orientation": "h", "x": 0, "y": 1, "yref": "container", "yanchor": "top"},
    )
    config = {"displayModeBar": False, "responsive": True}
    chart = figure.to_dict()
    chart["layout"]["template"] = _theme()  # a figure would validate it anew, which is slow
    return Markup(to_html(chart, config, full_html=False, include_plotlyjs=False, div_id=name, validate=False))


def render(template: str, charts: Mapping[str, go.Figure | None], **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("leadline.report"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(number=number, interval=interval, timestamp=timestamp, money=money, count="{:,}".format)
    drawn = {name: _chart_html(name, figure) for name, figure in charts.items() if figure is not None}
    return environment.get_template(template).render(
        plotly=Markup(get_plotlyjs()), charts=defaultdict(str, drawn), **values
    )
