"""The training curves in an agent's report."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from markupsafe import Markup

from leadline.report.page import BLUE, GUIDE, chart, panels
from leadline.runs.formats import Document
from leadline.runs.metrics import AgentTraining, LearningCurve

_MAX_POINTS = 200
_TITLES = {
    "learning": {
        "validation_net_pnl": "validation net P&L",
        "profit_reward": "reward from profit",
        "exposure": "mean position size",
        "loss": "loss",
        "q_value": "mean Q value",
        "entropy": "entropy",
        "gradient_norm": "gradient norm",
        **{f"{name}_penalty": f"{name} penalty" for name in ("drawdown", "inventory", "tail")},
        "reward_scale": "reward scale",
        "disagreement": "heads' disagreement",
        "surprise": "surprise",
    },
    "health": {
        "flat_share": "share with no trade",
        "q_drift": "Q drift",
        "target_drift": "target drift",
        "atoms_in_use": "atoms in use",
        "edge_mass": "mass on the end atoms",
        "action_entropy": "action entropy",
        "gradient_balance": "gradient balance",
        "expert_use": "least used expert",
        "penalty_share": "penalties' share",
    },
}


def learning_curves(telemetry: Sequence[Document], ranges: Mapping[str, Sequence[float]]) -> dict[str, LearningCurve]:
    """Returns each logged metric, averaged down to a bounded number of points. Penalties that are off are left out."""
    curves = {}
    for name in (name for titles in _TITLES.values() for name in titles):
        pairs = np.array([(row["step"], row[name]) for row in telemetry if row.get(name) is not None]).reshape(-1, 2)
        if len(pairs) and (pairs[:, 1].any() or "penalty" not in name):
            steps, values = np.array([part.mean(0) for part in np.array_split(pairs, min(len(pairs), _MAX_POINTS))]).T
            limit = next((bound for bound in ranges.get(name, ()) if 0 < bound < math.inf), None)
            curves[name] = LearningCurve(step=steps.tolist(), value=values.tolist(), limit=limit)
    return curves


def training_charts(curves: Mapping[str, LearningCurve], training: AgentTraining) -> dict[str, Markup]:
    charts = {}
    for kind, titles in _TITLES.items():
        shown = {title: curves[name] for name, title in titles.items() if name in curves}
        figure, cells = panels(list(shown))
        for curve, cell in zip(shown.values(), cells, strict=True):
            mode = "lines+markers" if len(curve["step"]) <= 20 else "lines"
            line = {"color": BLUE, "width": 1.5}
            figure.add_scatter(x=curve["step"], y=curve["value"], mode=mode, line=line, name="", **cell)
            if curve["limit"]:
                x, y = [0, training["updates"]], [curve["limit"]] * 2
                figure.add_scatter(x=x, y=y, mode="lines", line=GUIDE, name="limit", **cell)
        if kind == "learning":
            figure.add_vline(training["best_update"], line=GUIDE)
        else:
            figure.update_yaxes(rangemode="tozero")
        figure.update_layout(showlegend=False).update_xaxes(title={"text": "update", "standoff": 4})
        charts[kind] = chart(kind, figure)
    return charts
