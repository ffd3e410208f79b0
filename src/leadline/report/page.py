"""What every report shares: the templates and the look of the charts."""

from typing import Any

import jinja2
import plotly.graph_objects as go
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from leadline.report.numbers import duration, interval, moment, number

# Told apart by people with any common colour blindness.
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#7a8590"


def chart(name: str, figure: go.Figure, height: int = 360) -> Markup:
    figure.update_layout(
        template="plotly_white",
        height=height,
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
    environment.filters["count"] = "{:,}".format
    return environment.get_template(template).render(plotly=Markup(get_plotlyjs()), **values)
