"""What every report shares: the templates and the look of the charts."""

import html
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

import jinja2
import plotly.graph_objects as go
from markupsafe import Markup
from plotly.offline import get_plotlyjs
from plotly.subplots import make_subplots

from leadline.report.numbers import duration, interval, moment, money, number

Table = Mapping[str, Any]

# Told apart by people with any common colour blindness.
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#7a8590"
_SERIES = BLUE, GREEN, "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#882255", "#000000"
GUIDE = {"color": GREY, "width": 1, "dash": "dot"}
_PANELS_A_ROW = 3


def colours(names: Iterable[str]) -> dict[str, str]:
    """Never the baselines' orange or grey."""
    return dict(zip(names, cycle(_SERIES)))


def legend(name: str, rank: int, *, shown: bool) -> dict[str, Any]:
    """For a series that every panel draws."""
    return {"name": name, "legendgroup": name, "legendrank": rank, "showlegend": shown}


def panels(titles: Sequence[str]) -> tuple[go.Figure, list[dict[str, int]]]:
    """A grid of small charts, and the place of each."""
    columns, rows = min(len(titles), _PANELS_A_ROW), -(-len(titles) // _PANELS_A_ROW)
    figure = make_subplots(rows, columns, subplot_titles=titles, vertical_spacing=0.32 / rows)
    figure.update_layout(height=40 + 300 * rows).update_annotations(font_size=13)
    return figure, [{"row": index // columns + 1, "col": index % columns + 1} for index in range(len(titles))]


def chart(name: str, figure: go.Figure) -> Markup:
    # Plotly reads tags in a series' name, which may be a folder's.
    figure.for_each_trace(lambda own: own.update(name=own.name and html.escape(own.name, quote=False)))
    figure.update_layout(
        template="plotly_white",
        height=figure.layout.height or 360,
        margin={"l": 10, "r": 10, "t": 50, "b": 10},
        font={"family": "system-ui, sans-serif", "size": 13},
        legend={"orientation": "h", "x": 0, "y": 1, "yref": "container", "yanchor": "top"},
    )
    config = {"displayModeBar": False, "responsive": True}
    return Markup(figure.to_html(full_html=False, include_plotlyjs=False, div_id=name, config=config))


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("leadline.report"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"number": number, "interval": interval, "duration": duration, "moment": moment}
    environment.filters["money"], environment.filters["count"] = money, "{:,}".format
    return environment.get_template(template).render(plotly=Markup(get_plotlyjs()), **values)
