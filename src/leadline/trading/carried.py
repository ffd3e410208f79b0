"""What a backtest's positions made over the data's breaks, and how much of that no one could have made."""

from typing import NamedTuple

import numpy as np

from leadline.data.market import Ints, iso
from leadline.report.formatting import money
from leadline.runtime.messages import LeadlineError
from leadline.trading.account_backtest import AccountBacktest, AccountResult


class Carried(NamedTuple):
    breaks: int
    gain: float
    rolls: Ints  # the times of those breaks that were rolls
    roll_gain: float  # the part of `gain` that is a gap between two contracts


def carried_over_breaks(account: AccountBacktest, result: AccountResult) -> Carried:
    before_break = np.array([segment.stop - 1 for segment in account.segments[:-1]], np.int64)
    after_break = np.array([segment.start for segment in account.segments[1:]], np.int64)
    fills, market, contract = result.fills, account.market, account.contract
    positions = np.append(0, np.cumsum(fills["side"] * fills["lots"]))
    held = positions[np.searchsorted(fills["event"], before_break, "right")]
    before, after = (contract.lot_worth(market.mid_half_ticks(events)) for events in (before_break, after_break))
    gains = held * (after - before).astype(np.float64)
    is_rolled = (held != 0) & np.isin(market.ts[after_break], market.rolls)
    gain, roll_gain = (float(contract.money(part.sum())) for part in (gains, gains[is_rolled]))
    return Carried(int(np.count_nonzero(held)), gain, market.ts[after_break[is_rolled]], roll_gain)


def require_rolled_orders(account: AccountBacktest, result: AccountResult) -> None:
    """A table of orders is traded as it is, so nothing else closes its position before a roll."""
    if account.strategy_name == "orders" and len((carried := carried_over_breaks(account, result)).rolls):
        raise LeadlineError(
            f"The orders hold a position over the roll at {iso(carried.rolls[0])}, and would book "
            f"{money(carried.roll_gain)} from the gap between two contracts. Add orders that close it before each roll "
            "and open it again after, or give the positions, which are rolled at the usual costs."
        )
