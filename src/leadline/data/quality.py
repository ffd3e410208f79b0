"""Judging what reading dropped: which locked books to keep after all, and when too little of the data is left."""

from leadline.data.events import ReadStats
from leadline.data.vendors.reader import Reader
from leadline.runtime.messages import LeadlineError

_FEW = 20  # so many faults say nothing of a file
_ROUNDED_LOCK_SHARE = 0.2  # US stocks' best quotes are truly locked 1% to 2% of the time

# The likely cause of each fault, where it is common.
_CAUSES = {
    "crossed": (
        "The bid is above the ask. If their columns are swapped, map columns.bid_price, bid_size, ask_price and "
        "ask_size. If this is an auction, leave it out with --start or --hours."
    ),
    "locked": "The bid equals the ask. Check that columns.bid_price and ask_price name the quotes.",
    "one_sided": "The bid or the ask has no price or no size. If a blank cell means no change, fill it in.",
    "levels_out_of_order": (
        "The levels have holes, or do not move away from the touch. If the worst comes first, list their columns "
        "from the best in columns.bid_price, bid_size, ask_price and ask_size."
    ),
    "inconsistent_bar": (
        "The high and the low do not hold the open and the close. If the columns are mixed up, or only the close is "
        "adjusted, map columns.open, high, low and close."
    ),
    "empty_bar": "The bars lack some of their prices. If those are in other columns, map columns.open and the like.",
    "awaiting_snapshot": "There is no snapshot to apply the changes to. If it is in another file, give that one too.",
    "maybe_bad_book": "The vendor flags the books as possibly bad.",
}


def is_locked_by_rounding(events: int, stats: ReadStats) -> bool:
    """Returns whether the prices were rounded to a step over the market's, which locks books but crosses none."""
    locked = stats.dropped["locked"]
    is_common = locked >= _ROUNDED_LOCK_SHARE * (locked + events)
    return is_common and min(locked, events) >= _FEW and 10 * stats.dropped["crossed"] < locked


def likely_cause(stats: ReadStats) -> str:
    """Explains the commonest fault, or returns "" if there was none."""
    fault = max(_CAUSES, key=stats.dropped.__getitem__)
    return _CAUSES[fault] if stats.dropped[fault] else ""


def require_mostly_usable(reader: Reader, events: int, stats: ReadStats, max_dropped: float) -> None:
    """Raises if more than the share `max_dropped` was dropped as faulty."""
    faults = {fault: stats.dropped[fault] for fault in _CAUSES}
    faults["empty_bar"] -= stats.blank_bars
    # In an exchange's own feed an empty side is a fact: a small venue's book may lack one most of the day.
    if reader.has_trades or reader.is_incremental or "bbo" in reader.schema:
        faults["one_sided"] = 0
    waiting = faults.pop("awaiting_snapshot")  # it counts records, of which an update may have many
    updates = sum(faults.values()) + events + stats.dropped["unchanged"]
    shares = {fault: count / updates for fault, count in faults.items()}
    shares["awaiting_snapshot"] = waiting / max(stats.counts["records"], waiting + events)
    share, fault = sum(shares.values()), max(shares, key=shares.__getitem__)
    if min(share, 1) > max_dropped and sum(faults.values()) + waiting >= _FEW:
        raise LeadlineError(
            f"{reader.name}: {min(share, 1):.0%} of the data would be dropped, mostly as {fault.replace('_', ' ')}. "
            f"{_CAUSES[fault]} To read only the rest, add --set data.max_dropped=1."
        )
