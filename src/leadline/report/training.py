"""Charts of how a network trained, and of what it learned."""

from collections.abc import Mapping, Sequence

import numpy as np
import plotly.graph_objects as go
from markupsafe import Markup

from leadline.report.numbers import named
from leadline.report.page import BLUE, GREEN, GREY, GUIDE, ORANGE, Table, chart, colours, legend, panels

_MAX_POINTS = 400
_LOGARITHMIC, _FROM_ZERO = {"type": "log", "dtick": 1, "exponentformat": "power"}, {"rangemode": "tozero"}
_CONTROLLERS: dict[str, tuple[str, Table]] = {  # slot: its title and its axis
    "horizon_loss": ("smoothed loss", {}),
    "loss_weight": ("uncertainty weight", {}),
    "trunk_gain": ("balance gain", {}),
    "jitter": ("jitter", _LOGARITHMIC),
    "smoothness": ("smoothness penalty", _LOGARITHMIC),
    "damping": ("skip damping", {"range": [0, 1.05]}),
    "activity": ("bucket activity", _FROM_ZERO),
    "bucket_size": ("bucket size", _FROM_ZERO),
}


def training_charts(metrics: Table, signals: Sequence[Table], keys: list[str]) -> dict[str, Markup | None]:
    return {
        "learning": _learning(signals, metrics),
        "controllers": _controllers([row for row in signals if row["step"]], metrics, keys),
        "taus": _time_constants(metrics["time_constants"], metrics["routing"]) if metrics["time_constants"] else None,
        "gate": _gate(metrics["gate"]) if metrics["gate"] else None,
    }


def _mark_routing(figure: go.Figure, metrics: Table, **label: str) -> None:
    if metrics["routing"] and metrics["routing"]["update"]:
        figure.add_vline(metrics["routing"]["update"], line=GUIDE, **label)


def _learning(signals: Sequence[Table], metrics: Table) -> Markup:
    """The training loss is the mean since the previous validation."""
    validated: list[Table] = []
    losses = []
    for row in signals:
        losses += [row["train_loss"]] if row["step"] else []
        if "validation_loss" in row:
            validated.append({**row, "train_loss": np.mean(losses) if losses else None})
            losses = []
    figure = go.Figure()
    curves = {
        "train_loss": ("training", GREEN),
        "validation_loss": ("validation", BLUE),
        "logistic_validation_loss": ("logistic baseline, validation", ORANGE),
    }
    for column, (name, colour) in curves.items():
        x, y = ([row[key] for row in validated] for key in ("step", column))
        figure.add_scatter(x=x, y=y, name=name, mode="lines+markers", line={"color": colour}, marker={"size": 4})
    best = metrics["training"]["best_update"]
    figure.add_vline(best, line=GUIDE, annotation_text="kept", annotation_position="top left")
    _mark_routing(figure, metrics, annotation_text="routed", annotation_position="bottom left")
    return chart("learning", figure.update_xaxes(title="update").update_yaxes(title="log loss"))


def _controllers(signals: Sequence[Table], metrics: Table, keys: list[str]) -> Markup:
    slots, rows = [slot for slot in _CONTROLLERS if slot in signals[0]], signals[:: len(signals) // _MAX_POINTS + 1]
    figure, places = panels([_CONTROLLERS[slot][0] for slot in slots])
    for index, (slot, panel) in enumerate(zip(slots, places, strict=True)):
        own = [row for row in rows if any(row[slot])]  # a slot is zero until it is first observed
        for h, (key, colour) in enumerate(colours(keys).items()):
            figure.add_scatter(
                x=[row["step"] for row in own],
                y=[row[slot][h] for row in own],
                mode="lines",
                line={"color": colour, "width": 1.5},
                **legend(named(key), h, shown=index == 0),
                **panel,
            )
        figure.update_yaxes(**_CONTROLLERS[slot][1], **panel)
    _mark_routing(figure, metrics)
    figure.update_xaxes(title={"text": "update", "standoff": 4}, range=[0, signals[-1]["step"]])
    return chart("controllers", figure)


def _time_constants(taus: Sequence[float], routing: Table | None) -> Markup:
    buckets = routing["buckets"] if routing else {"all": {"channels": range(len(taus))}}
    figure, start = go.Figure(), 0
    for key, colour in colours(buckets).items():
        own = sorted(taus[channel] for channel in buckets[key]["channels"])
        figure.add_scatter(
            x=list(range(start, start + len(own))), y=own, mode="markers", marker={"color": colour}, name=named(key)
        )
        if routing:
            low, high = buckets[key]["tau_bounds"]
            band = {"x0": start - 0.5, "x1": start + len(own) - 0.5, "y0": low, "y1": high}
            figure.add_shape(type="rect", fillcolor=colour, opacity=0.12, line_width=0, **band)
        start += len(own)
    figure.update_yaxes(type="log", dtick=1, title="time constant, in events")
    return chart("taus", figure.update_xaxes(title="channel, in order", zeroline=False))


def _gate(weights: Mapping[str, float]) -> Markup:
    names = sorted(weights, key=weights.__getitem__)
    figure = go.Figure()
    figure.add_bar(
        y=names,
        x=[weights[name] - 1 for name in names],
        base=1,
        orientation="h",
        marker_color=[BLUE if weights[name] > 1 else GREY for name in names],
        hovertemplate="%{y}: %{x:.2f}<extra></extra>",
    )
    figure.update_xaxes(title="mean weight").update_yaxes(dtick=1)
    return chart("gate", figure.update_layout(height=100 + 18 * len(names)))
