"""How an agent's training went, for its report."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from leadline.report.page import BLUE, GUIDE, Table, chart, panels

_MOST_POINTS = 200
_TITLES = {
    "validation_net_pnl": "validation net P&L",
    "profit_reward": "reward from profit",
    "exposure": "mean position size",
    "loss": "loss",
    "q_value": "mean Q value",
    "entropy": "entropy",
    "gradient_norm": "gradient norm",
    **{f"{name}_penalty": f"{name} penalty" for name in ("drawdown", "inventory", "tail")},
}


def learning_curves(signals: Sequence[Table]) -> dict[str, dict[str, list[float]]]:
    """Means over stretches of `signals.jsonl`. A penalty that is off is left out."""
    curves = {}
    for name in _TITLES:
        pairs = np.array([(row["step"], row[name]) for row in signals if row.get(name) is not None]).reshape(-1, 2)
        if len(pairs) and (pairs[:, 1].any() or not name.endswith("penalty")):
            steps, values = np.array([own.mean(0) for own in np.array_split(pairs, min(len(pairs), _MOST_POINTS))]).T
            curves[name] = {"step": steps.tolist(), "value": values.tolist()}
    return curves


def learning_chart(curves: Table, training: Table) -> Markup:
    figure, places = panels([_TITLES[name] for name in curves])
    for (name, curve), panel in zip(curves.items(), places, strict=True):
        mode = "lines+markers" if name.startswith("validation") else "lines"
        figure.add_scatter(
            x=curve["step"], y=curve["value"], mode=mode, line={"color": BLUE, "width": 1.5}, name="", **panel
        )
    figure.add_vline(training["best_update"], line=GUIDE).update_layout(showlegend=False)
    return chart("learning", figure.update_xaxes(title={"text": "update", "standoff": 4}))
