"""Formats numbers, times and scores for reports, messages and the terminal."""

from leadline.runs.schemas import HeadlineScores, Span


def number(value: float | None, digits: int = 3) -> str:
    return "n/a" if value is None else f"{value:.{digits}f}"


def interval(bounds: list[float] | None, sign: str = "") -> str:
    return "n/a" if bounds is None else f"{bounds[0]:{sign}.3f} to {bounds[1]:{sign}.3f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "n/a"
    for length, unit in (86_400, "days"), (3600, "h"), (60, "min"), (1, "s"), (1e-3, "ms"):
        if seconds >= length:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def timestamp(iso: str) -> str:
    return iso[:19].replace("T", " ")


def period(span: Span) -> str:
    return f"{timestamp(span['start'])} to {timestamp(span['end'])} UTC"


def horizon_label(horizon: str) -> str:
    return f"{horizon} events" if horizon.isdecimal() else horizon


def rounded_down(probability: float | None) -> str:
    """Returns three decimals, such that a near miss never reads as 0.950."""
    return number(probability and int(1000 * probability) / 1000)


def money(value: float | None) -> str:
    """Formats an amount with two decimals, or with three significant digits if it is under 0.1."""
    if value is None:
        return "n/a"
    return f"{value:,.2f}" if abs(value) >= 0.1 or not value else f"{value:.3g}"


def money_with_interval(value: float, bounds: list[float] | None) -> str:
    return money(value) + (f" (95%: {money(bounds[0])} to {money(bounds[1])})" if bounds else "")


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{100 * value:.3g}%"


def score_cells(scores: HeadlineScores, horizon: str) -> tuple[str, ...]:
    """Returns the AUC, its interval, the late AUC and the log loss."""
    auc = number(scores["auc"][horizon]), interval(scores["auc_interval"][horizon])
    return *auc, number(scores["auc_late"][horizon]), number(scores["log_loss"][horizon])


def ic_cells(scores: HeadlineScores, horizon: str) -> tuple[str, ...]:
    """Returns the rank IC, its interval and the late one."""
    ic, late = (number(by_horizon.get(horizon)) for by_horizon in (scores.get("ic", {}), scores.get("ic_late", {})))
    return ic, interval(scores.get("ic_interval", {}).get(horizon)), late
