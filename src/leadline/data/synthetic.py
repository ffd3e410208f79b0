"""A seeded, made-up market with a planted edge. native/data/synthetic.hpp holds its rules."""

from pathlib import Path

import databento_dbn
import numpy as np
import zstandard

from leadline.data.market import DAY_NS, LEVELS, NANO, SYNTHETIC_SYMBOL, Instrument, Market, Trades
from leadline.data.vendors.databento import F_LAST, MBP_10, SCHEMAS
from leadline.native import _core
from leadline.runtime.files import atomic_write
from leadline.runtime.messages import LeadlineError

_START_NS = 10_959 * DAY_NS  # 2000-01-03
_TICK_NANOS = NANO // 4


def synthetic_market(events: int, *, edge: float = 1.0, seed: int = 0) -> Market:
    """Generates a market. With `edge` 0 the mid is a fair random walk, and with 1 it is as predictable as it gets.

    Resting orders are picked off, so without an edge a maker earns nothing either.
    """
    if not 0 <= edge <= 1:
        raise LeadlineError(f"The synthetic market's edge must be from 0 to 1, not {edge}.")
    wait_ns, levels = np.empty(events, np.int64), np.empty((events, 4, LEVELS), np.int64)
    prints = np.empty((events, 4), np.int64)
    _core.synthesize(seed, edge, wait_ns, levels, prints)

    event = np.repeat(np.arange(events), prints[:, 0])
    count, side, price, volume = prints[event].T
    fill_index = np.arange(len(event)) - np.searchsorted(event, event)
    trades = Trades(event, price * _TICK_NANOS, (volume + fill_index) // count, side.astype(np.int8))
    instrument = Instrument(SYNTHETIC_SYMBOL, _TICK_NANOS, NANO)
    return Market(instrument, _START_NS + np.cumsum(wait_ns), levels, trades, np.zeros(1, np.int64))


def write_dbn(market: Market, path: Path) -> None:
    """Saves a market of one segment and whole lots as Databento MBP-10 records, compressed with zstd."""
    trades = market.tape
    event = np.sort(np.concatenate([trades.event, np.arange(len(market))]))
    is_trade = np.diff(event, append=len(market)) == 0  # an event's last record carries its book

    records = np.zeros(len(event), SCHEMAS["mbp-10"][0])
    records["length"], records["rtype"], records["instrument_id"] = records.itemsize // 4, MBP_10, 1
    records["ts_event"] = records["ts_recv"] = market.ts[event]
    records["sequence"] = event
    records["action"] = np.where(is_trade, ord("T"), ord("M"))
    records["flags"] = np.where(is_trade, 0, F_LAST)
    records["side"] = ord("N")
    records["side"][is_trade] = np.frombuffer(b"ANB", np.uint8)[trades.side + 1]
    records["price"][is_trade], records["size"][is_trade] = trades.price_nanos, trades.size
    tick = market.instrument.tick_nanos
    for row, (name, unit) in enumerate({"bid_px": tick, "bid_sz": 1, "ask_px": tick, "ask_sz": 1}.items()):
        records["levels"][name] = market.values[event, row] * np.int64(unit)

    metadata = databento_dbn.Metadata(
        dataset="LEADLINE",
        start=int(market.ts[0]),
        stype_in=databento_dbn.SType("raw_symbol"),
        stype_out=databento_dbn.SType("instrument_id"),
        schema=databento_dbn.Schema("mbp-10"),
        symbols=[market.symbol],
    )
    with atomic_write(path) as file, zstandard.ZstdCompressor().stream_writer(file, closefd=False) as writer:
        writer.write(metadata.encode())
        writer.write(records.view(np.uint8).data)
