"""A module per vendor. To add a feed, subclass `Reader` or `Feed` in its module, and list it here."""

from functools import partial

from leadline.data.vendors import binance, bybit, coinbase, hftbacktest, kraken, okx
from leadline.data.vendors.reader import Opener
from leadline.data.vendors.streams import open_recording

FEEDS: dict[str, Opener] = {  # by --format
    "hftbacktest": hftbacktest.open_events,
    "binance": partial(open_recording, binance.Binance),
    "bybit": partial(open_recording, bybit.Bybit),
    "okx": partial(open_recording, okx.Okx),
    "coinbase": partial(open_recording, coinbase.Coinbase),
    "kraken": partial(open_recording, kraken.Kraken),
}
