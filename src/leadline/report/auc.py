"""The chart of AUC by horizon, for any set of forecasts."""

from collections.abc import Mapping

import plotly.graph_objects as go
from markupsafe import Markup

from leadline.report.numbers import duration, named
from leadline.report.page import GUIDE, Table, chart


def auc_chart(predictors: Mapping[str, Table], colours: Mapping[str, str], keys: list[str], seconds: Table) -> Markup:
    figure, apart = go.Figure(), min(0.12, 0.7 / len(predictors))
    for place, (name, scores) in enumerate(predictors.items()):
        values, bounds = ([scores[column].get(key) for key in keys] for column in ("auc", "auc_interval"))
        reach = [
            [abs(ends[end] - y) if ends else None for y, ends in zip(values, bounds, strict=True)] for end in (0, 1)
        ]
        figure.add_scatter(
            x=[index + apart * (place - (len(predictors) - 1) / 2) for index in range(len(keys))],
            y=values,
            error_y={"arrayminus": reach[0], "array": reach[1], "thickness": 1.5},
            name=name,
            mode="markers",
            marker={"color": colours[name], "size": 10},
            hovertemplate="%{y:.3f}",
        )
    figure.add_hline(0.5, line=GUIDE, annotation_text="chance", annotation_position="bottom left")
    ticks = [f"{named(key)}<br>{duration(seconds[key]) if key.isdecimal() and key in seconds else ''}" for key in keys]
    figure.update_xaxes(
        tickvals=list(range(len(keys))), ticktext=ticks, range=[-0.5, len(keys) - 0.5], showgrid=False, zeroline=False
    )
    return chart("auc", figure.update_yaxes(title="AUC"))
