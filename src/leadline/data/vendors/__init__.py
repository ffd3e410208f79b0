"""A module per vendor. To add a feed, subclass `Reader` or `JsonStreamReader` in its module, and list it here."""

from leadline.data.vendors import binance, bybit
from leadline.data.vendors.reader import Opener

FEEDS: dict[str, Opener] = {"binance": binance.BinanceReader.open, "bybit": bybit.BybitReader.open}  # by --format
