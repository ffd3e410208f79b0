"""Reading a market together with its features, which the cache then holds too."""

import hashlib
import re
from itertools import pairwise
from pathlib import Path

import numpy as np

from leadline.data.config import ReadConfig
from leadline.data.market import BookKey, Market
from leadline.data.reading import open_market, symbols_in, worker_count
from leadline.features import sets
from leadline.runs.settings import override
from leadline.runtime.messages import LeadlineError

_PART_EVENTS = 1 << 18
_FEATURE_CODE = hashlib.sha256(Path(sets.__file__).read_bytes()).hexdigest()  # every key covers the native part


def read_with_features(
    source: object, config: ReadConfig, preferred_book: BookKey | None = None, *, announce: bool = False
) -> Market:
    """Reads a market. `preferred_book` names the book to take if there are several and the settings choose none."""
    with open_market(source, config, preferred_book, _FEATURE_CODE, announce=announce) as stored:
        if "features" not in stored.index["columns"]:
            market = stored.market()
            parts = [
                (rows, sets.feature_chunks(market.window(rows.start, rows.stop))) for rows in _whole_segments(market)
            ]
            stored.write_parts("features", len(sets.FEATURE_SETS[market.kind]), parts, worker_count(config.data))
            stored.save_index()
        return stored.market().with_cached(stored.column("features"), config)


def _whole_segments(market: Market) -> list[slice]:
    """Returns runs of whole segments, whose features owe nothing to one another."""
    _, firsts = np.unique(market.segment_starts // _PART_EVENTS, return_index=True)
    return [slice(start, stop) for start, stop in pairwise([*market.segment_starts[firsts].tolist(), len(market)])]


def read_symbols(source: object, config: ReadConfig, symbols: str) -> list[Market]:
    """Reads a market for each of `A,B,C`, or for `all` that the files hold."""
    if config.data.symbol:
        raise LeadlineError("Give only one of --symbol and --symbols.")
    names = symbols_in(source, config) if symbols.strip().lower() == "all" else re.findall(r"[^,\s][^,]*", symbols)
    if not names:
        raise LeadlineError("--symbols names no instrument. Write it as A,B,C, or as all for files of books or bars.")
    return [read_with_features(source, override(config, {"data.symbol": name.strip()})) for name in names]
