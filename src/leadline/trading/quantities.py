"""Settings that are quantities: a number in the instrument's units, or a count of lots such as `4 lots`."""

import re

from leadline.data.market import NANO, from_nanos
from leadline.runtime.messages import LeadlineError
from leadline.trading.contract import MAX_LOTS

Quantity = int | float | str
QUANTITY_SETTINGS = "strategy.size", "risk.position_limit"


def lots_text(count: int) -> str:
    return f"{count} lot{'s' * (count != 1)}"


def lots_in(value: object) -> int | None:
    """Returns the count of a quantity that is written in lots, and None for any other value."""
    match = re.fullmatch(r"\s*(\d{1,16}) *lots?\s*", str(value).lower())
    return int(match[1]) if match else None


def as_quantity(value: object) -> Quantity:
    """Checks a setting. A whole number stays an integer, so that ranges of it take whole steps."""
    count = lots_in(value)
    try:
        number = float(str(value)) if count is None else count
    except ValueError:
        number = 0
    if not 0 < number <= MAX_LOTS:
        raise ValueError("give a quantity above 0 in the instrument's units, such as 0.5, or whole lots, as in 4 lots")
    return lots_text(count) if count else int(number) if number % 1 == 0 else number


def to_lots(quantity: Quantity, lot_nanos: int, setting: str) -> int:
    if isinstance(quantity, str):
        return lots_in(quantity) or 0
    exact = quantity * NANO / lot_nanos
    if exact > MAX_LOTS:
        raise LeadlineError(f"{setting} = {quantity:g} would overflow the integer accounts.")
    if abs(exact - round(exact)) > 1e-9 * exact:
        raise LeadlineError(
            f"{setting} = {quantity:g} is not a whole number of lots of {from_nanos(lot_nanos)}. Change it, or give "
            "the venue's smaller step with --lot-size."
        )
    return round(exact)
