"""How an agent's training went, for its report."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup

from leadline.report.page import BLUE, GUIDE, Table, chart, panels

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


def learning_curves(signals: Sequence[Table], ranges: Mapping[str, Sequence[float]]) -> dict[str, dict[str, Any]]:
    """Means over stretches of `signals.jsonl`, each with the limit of its healthy range. What is off is left out."""
    curves = {}
    for name in (name for own in _TITLES.values() for name in own):
        pairs = np.array([(row["step"], row[name]) for row in signals if row.get(name) is not None]).reshape(-1, 2)
        if len(pairs) and (pairs[:, 1].any() or "penalty" not in name):
            steps, values = np.array([own.mean(0) for own in np.array_split(pairs, min(len(pairs), _MAX_POINTS))]).T
            limit = next((own for own in ranges.get(name, ()) if 0 < own < math.inf), None)
            curves[name] = {"step": steps.tolist(), "value": values.tolist(), "limit": limit}
    return curves


def training_charts(curves: Table, training: Table) -> dict[str, Markup]:
    charts = {}
    for kind, titles in _TITLES.items():
        names = [name for name in titles if name in curves]
        figure, places = panels([titles[name] for name in names])
        for name, panel in zip(names, places, strict=True):
            steps, values, limit = (curves[name][key] for key in ("step", "value", "limit"))
            mode = "lines+markers" if len(steps) <= 20 else "lines"
            figure.add_scatter(x=steps, y=values, mode=mode, line={"color": BLUE, "width": 1.5}, name="", **panel)
            if limit:
                figure.add_scatter(
                    x=[0, training["updates"]], y=[limit] * 2, mode="lines", line=GUIDE, name="limit", **panel
                )
        if kind == "learning":
            figure.add_vline(training["best_update"], line=GUIDE)
        else:
            figure.update_yaxes(rangemode="tozero")
        charts[kind] = chart(
            kind, figure.update_layout(showlegend=False).update_xaxes(title={"text": "update", "standoff": 4})
        )
    return charts
