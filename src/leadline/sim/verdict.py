"""A backtest's result in plain words."""

from collections.abc import Mapping
from typing import Any

from leadline.report.numbers import money

LEAST_ROUND_TRIPS = 30


def judge(metrics: Mapping[str, Any], *, tuned_here: bool) -> dict[str, str]:
    net, interval, trips = metrics["net_pnl"], metrics["net_pnl_interval"], metrics["round_trips"]
    name = metrics["strategy"]
    subject = {"orders": "The order file", "positions": "The position table", "agent": "The agent"}.get(
        name, f"The {name} strategy"
    )
    if metrics["synthetic"]:
        subject = f"On synthetic data, {subject[0].lower()}{subject[1:]}"
    over = f"over {trips:,} round trip{'s' * (trips != 1)}"
    if not metrics["fills"]:
        verdict, text = "no trades", "never got a fill" if metrics["orders"] else "never traded"
    elif net <= 0:
        verdict = "loses after costs" if net else "breaks even"
        text = f"{verdict}: {money(net)} {over}"
        if metrics["gross_pnl"] > 0:
            text += f", though it makes {money(metrics['gross_pnl'])} before fees"
    elif metrics["seen_events_traded"] or tuned_here:
        learned = metrics["seen_events_traded"]
        seen = "that the model learned from" if learned else "from before the end of the study that tuned it"
        verdict, text = "in-sample", f"makes {money(net)} after costs, but on data {seen}"
    elif interval is None or trips < LEAST_ROUND_TRIPS:
        verdict, text = (
            "too little data",
            f"makes {money(net)} after costs {over}, which is too little to tell from luck",
        )
    elif interval[0] <= 0:
        verdict, text = "within noise", f"makes {money(net)} after costs {over}, which may well be luck"
    else:
        verdict, text = "profitable", f"makes {money(net)} after costs {over}, which is more than noise"
    return {"verdict": verdict, "summary": f"{subject} {text}."}
