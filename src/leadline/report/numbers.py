"""How numbers are written, in reports and on the terminal."""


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


def moment(iso: str) -> str:
    return iso[:19].replace("T", " ")


def named(horizon: str) -> str:
    return f"{horizon} events" if horizon.isdecimal() else horizon


def money(value: float | None) -> str:
    """With cents, or with three digits of an amount that they would hide."""
    return "n/a" if value is None else f"{value:,.2f}" if abs(value) >= 0.1 or not value else f"{value:.3g}"


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{100 * value:.3g}%"
