"""Whether a backtest's P&L is more than luck, and the sentence that says so."""

import numpy as np
from scipy import special

from leadline.report.formatting import money
from leadline.runs.schemas import BreakEven, TradingMetrics
from leadline.trading.contract import Float64Array

NO_COSTS = "costs not given"
MIN_ROUND_TRIPS = 30  # for a profit to count as more than luck
_BLOCKS, _MIN_SAMPLES = 30, 10  # for the interval of the net P&L
_SUBJECTS = {"orders": "The order file", "positions": "The position table", "agent": "The agent"}


def total_interval(changes: Float64Array) -> list[float] | None:
    """Returns a 95% interval for the total. It sums blocks of time, since neighbouring samples are correlated."""
    if len(changes) < _MIN_SAMPLES:
        return None
    sums = np.array([block.sum() for block in np.array_split(changes, min(len(changes), _BLOCKS))])
    half_width = special.stdtrit(len(sums) - 1, 0.975) * sums.std(ddof=1) * np.sqrt(len(sums))
    return [float(sums.sum() - half_width), float(sums.sum() + half_width)]


def break_even(gross_pnl: float, quantity: float, turnover: float) -> BreakEven | None:
    """Returns the fee per unit, and as a share of the value, that would take all the gross P&L."""
    return {"fee": gross_pnl / quantity, "rate": gross_pnl / turnover} if quantity and turnover else None


def without_fees(fees: BreakEven | None) -> str:
    """Says that costs were not given, and what they could be."""
    if not fees or fees["fee"] <= 0:
        return "Costs were not given, and any fee would make it worse"
    each = f"{money(fees['fee'])} a contract, share or coin, or {10_000 * fees['rate']:.3g} basis points"
    return f"Costs were not given, and a fee of {each}, would break even"


def verdict_of(metrics: TradingMetrics, *, tuned_on_it: bool, states_a_fee: bool) -> tuple[str, str]:
    """Returns the verdict in a few words, and as a sentence."""
    net, interval, trips = metrics["net_pnl"], metrics["net_pnl_interval"], metrics["round_trips"]
    subject = _SUBJECTS.get(metrics["strategy"], f"The {metrics['strategy']} strategy")
    if metrics["synthetic"]:
        subject = f"On synthetic data, {subject[0].lower()}{subject[1:]}"
    over = f"over {trips:,} round trip{'s' * (trips != 1)}"
    is_in_sample = metrics["seen_events_traded"] or tuned_on_it
    if not metrics["fills"]:
        verdict, text = "no trades", "never got a fill" if metrics["orders"] else "never traded"
    elif not (states_a_fee or (net > 0 and is_in_sample)):
        result = f"{'makes' if net >= 0 else 'loses'} {money(abs(net))} before fees {over}"
        verdict, text = NO_COSTS, f"{result}. {without_fees(metrics['break_even'])}"
    elif net <= 0:
        verdict = "loses after costs" if net else "breaks even"
        text = f"{verdict}: {money(net)} {over}"
        if metrics["gross_pnl"] > 0:
            text += f", though it makes {money(metrics['gross_pnl'])} before fees"
    elif is_in_sample:
        learned, costs = metrics["seen_events_traded"], "after costs" if states_a_fee else "before fees"
        seen = "that the model learned from" if learned else "from before the end of the study that tuned it"
        verdict, text = "in-sample", f"makes {money(net)} {costs}, but on data {seen}"
    elif interval is None or trips < MIN_ROUND_TRIPS:
        verdict = "too little data"
        text = f"makes {money(net)} after costs {over}, which is too little to tell from luck"
    elif interval[0] <= 0:
        verdict, text = "within noise", f"makes {money(net)} after costs {over}, which may well be luck"
    else:
        verdict, text = "profitable", f"makes {money(net)} after costs {over}, which is more than noise"
    return verdict, f"{subject} {text}."
