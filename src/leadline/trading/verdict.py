"""Whether a backtest's P&L is more than luck, and the sentence that says so."""

import math

import numpy as np
from scipy import special

from leadline.report.formatting import money
from leadline.runs.schemas import BreakEven, TradingMetrics
from leadline.trading.config import CostConfig
from leadline.trading.contract import Float64Array

NO_COSTS = "costs not given"
MIN_ROUND_TRIPS = 30  # for a profit to count as more than luck
MIN_LOSSES = 5  # by `loss_count`, for a profit to be judged at all
# A loss of this share of the typical gain counts in full. Gains of 1 ± 0.5 then need 2,400 samples, which show nine in
# ten of the losses that come once in 1,000, and a normal Sharpe ratio of 0.5 a sample needs under 100.
_FULL_LOSS = 0.7
TOO_FEW_LOSSES = "too few losses to judge the risk: one rare large loss could take the whole profit"
_CLEAR_MEMORY = 1.3  # a variance ratio. Below it, a fit to sums would only add its noise, and cost power.
_BLOCKS, _MIN_SAMPLES = 30, 10  # for the interval of the net P&L
_SUBJECTS = {"orders": "The order file", "positions": "The position table", "agent": "The agent"}


def independent_samples(pnl: Float64Array) -> float:
    """Returns the effective sample size: n over the largest of three estimates of the long-run variance ratio.

    One is the variance ratio of sums of √n samples in a row, which misses a memory that is not far shorter. So the
    others fit an AR(1) to the samples, and to sums of ∛n, in which a slow drift stands out from the noise.
    """
    count = len(pnl)
    if count < 5 or not (variance := pnl.var()):
        return count
    running = np.cumsum(np.append(0, pnl - pnl.mean()))

    def variance_ratio(span: int) -> float:
        return float(np.mean(np.square(running[span:] - running[:-span])) / (span * variance * (1 - span / count)))

    def autoregressive_ratio(span: int) -> float:
        ratio, sums = variance_ratio(span), count / span
        correlation = (variance_ratio(2 * span) / ratio - 1) * (1 + 2 / sums)  # a short series' estimate is too low
        correlation = min(max(correlation, 0), 1 - 1 / sums)
        return ratio * (1 + correlation) / (1 - correlation)

    ratios = [1, variance_ratio(math.isqrt(count)), autoregressive_ratio(1)]
    if variance_ratio(span := round(math.cbrt(count))) > _CLEAR_MEMORY:
        ratios.append(autoregressive_ratio(span))
    return count / min(max(ratios), count)


def loss_count(pnl: Float64Array) -> float:
    """Counts the losing samples. One that is small beside the typical gain counts by the square of its size.

    No statistic can tell steady gains from a short option that has not yet been exercised, so a verdict needs losses.
    The typical gain is the net P&L over the effective number of samples, which nearly idle ones do not dilute.
    """
    losses = -pnl[pnl < 0]
    if pnl.sum() <= 0:
        return len(losses)
    typical_gain = pnl.sum() * np.square(pnl / np.abs(pnl).sum()).sum()
    return float(np.square(np.minimum(losses / (_FULL_LOSS * typical_gain), 1)).sum())


def unseen_loss(pnl: Float64Array) -> float:
    """Returns the loss to charge on top of those seen: the worst of them, times the excess kurtosis up to 1.5.

    With a fat tail, the samples that look best are those that happened to miss some of it.
    """
    if not (std := pnl.std()):
        return 0
    excess_kurtosis = np.mean(np.square(np.square((pnl - pnl.mean()) / std))) - 3
    return float(max(-pnl.min(), 0) * np.clip(excess_kurtosis, 0, 1.5))


def total_interval(changes: Float64Array) -> list[float] | None:
    """Returns a 95% interval for the total, or None if there are too few samples, or a profit has too few losses."""
    count, total = len(changes), float(changes.sum())
    if count < _MIN_SAMPLES or (total > 0 and loss_count(changes) < MIN_LOSSES):
        return None
    if not (std := changes.std(ddof=1)):
        return [total, total]
    samples = max(independent_samples(changes), 2)
    sums = np.array([block.sum() for block in np.array_split(changes, min(count, _BLOCKS))])
    error = max(std * count / math.sqrt(samples), sums.std(ddof=1) * math.sqrt(len(sums)))  # blocks see slow regimes
    quantile = special.stdtrit(min(samples, len(sums)) - 1, 0.975)
    # As in a score interval for a count: under negative skew, a lower mean implies more losses and so more variance.
    skew = max(-np.mean(((changes - changes.mean()) / std) ** 3), 0) * quantile / (2 * math.sqrt(samples))
    below = quantile * error * (skew + math.hypot(1, skew)) + unseen_loss(changes)
    return [float(total - below), float(total + quantile * error)]


def break_even(gross_pnl: float, quantity: float, turnover: float) -> BreakEven | None:
    """Returns the fee per unit, and as a share of the value, that would take all the gross P&L."""
    return {"fee": gross_pnl / quantity, "rate": gross_pnl / turnover} if quantity and turnover else None


def without_fees(fees: BreakEven | None) -> str:
    """Says that costs were not given, and what they could be."""
    if not fees or fees["fee"] <= 0:
        return "Costs were not given, and any fee would make it worse"
    each = f"{money(fees['fee'])} a contract, share or coin, or {10_000 * fees['rate']:.3g} basis points"
    return f"Costs were not given, and a fee of {each}, would break even"


def without_fee_of(kind: str) -> str:
    return f"but no fee was given for its fills as a {kind}. Give --{kind}-fee or --{kind}-rate, even as 0"


def verdict_of(metrics: TradingMetrics, costs: CostConfig, *, tuned_on_it: bool) -> tuple[str, str]:
    """Returns the verdict in a few words, and as a sentence."""
    net, interval, trips = metrics["net_pnl"], metrics["net_pnl_interval"], metrics["round_trips"]
    subject = _SUBJECTS.get(metrics["strategy"], f"The {metrics['strategy']} strategy")
    if metrics.get("strategy_sha256"):
        subject = f"The strategy {metrics['strategy']}"
    if metrics["synthetic"]:
        subject = f"On synthetic data, {subject[0].lower()}{subject[1:]}"
    over = f"over {trips:,} round trip{'s' * (trips != 1)}"
    is_in_sample, states_a_fee = metrics["seen_events_traded"] or tuned_on_it, costs.states_a_fee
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
        learned, after = metrics["seen_events_traded"], "after costs" if states_a_fee else "before fees"
        seen = "that the model learned from" if learned else "from before the end of the study that tuned it"
        verdict, text = "in-sample", f"makes {money(net)} {after}, but on data {seen}"
    elif metrics["samples"] < _MIN_SAMPLES or trips < MIN_ROUND_TRIPS:
        verdict = "too little data"
        text = f"makes {money(net)} after costs {over}, which is too little to tell from luck"
    elif interval is None or metrics["profit_factor"] is None:  # a winning trip's spread is a losing sample
        verdict, text = "too little data", f"makes {money(net)} after costs {over}, with {TOO_FEW_LOSSES}"
    elif interval[0] <= 0:
        verdict, text = "within noise", f"makes {money(net)} after costs {over}, which may well be luck"
    elif kind := costs.unpriced(metrics["volume"]):
        verdict, text = NO_COSTS, f"makes {money(net)} {over}, {without_fee_of(kind)}"
    else:
        verdict, text = "profitable", f"makes {money(net)} after costs {over}, which is more than noise"
    return verdict, f"{subject} {text}."
