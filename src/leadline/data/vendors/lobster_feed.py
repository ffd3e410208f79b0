"""The feed of LOBSTER's rows, which have `type`, `price`, `size`, `direction` and `levels`."""

from collections.abc import Iterable, Iterator

import numpy as np

from leadline.data.events import Updates
from leadline.data.market import Trades
from leadline.data.stats import ReadStats
from leadline.data.vendors.reader import Reader
from leadline.data.vendors.rows import Rows, any_in_update, following, latest, update_of_row, whole_updates

ADD, EXECUTION, HIDDEN, CROSS, HALT = 1, 4, 5, 6, 7
PRICE_DECIMALS = 5  # prices are dollars times 10,000, so this many more make units of 1e-9
_RESUME = 10**PRICE_DECIMALS  # a halt message's price: -1 halts, 0 reopens quoting, 1 resumes trading


def updates(chunks: Iterable[Rows], reader: Reader, gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
    was_halted = False
    for rows in whole_updates(chunks, lambda rows: {"ends": following(rows["ts"], -1) != rows["ts"]}, stats):
        ends, kind = rows["ends"], rows["type"]
        traded = np.isin(kind, (EXECUTION, HIDDEN, CROSS))
        # A halt lasts until the resume message. An execution also shows that trading is back.
        halted = latest((kind == HALT) & (rows["price"] != _RESUME), traded | (kind == HALT), was_halted).astype(bool)
        was_halted = halted[-1]
        # `direction` is the resting order's side. It says nothing dependable for hidden orders and crosses.
        side = np.where(kind == EXECUTION, -rows["direction"], 0).astype(np.int8)
        trades = Trades(update_of_row(ends), rows["price"], rows["size"], side).where(traded & (rows["size"] > 0))
        breaks = any_in_update(kind == HALT, ends)
        yield Updates(rows["ts"][ends], rows["levels"][ends], breaks, trades, {"halted": halted[ends]})
