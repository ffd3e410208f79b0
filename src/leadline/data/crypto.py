"""What a crypto derivative's symbol and venue say of it: whether it is inverse, how large, and whether perpetual."""

import re
from typing import NamedTuple

_MONTH = r"[FGHJKMNQUVXZ]\d\d"
_VENUES = "binance|bitmex|bybit|deribit|okx|okex|kraken|huobi|kucoin|gate"
# Contracts that are worth a fixed sum of the quote currency and settle in the coin: the symbol, the venues where that
# holds, and the sum for bitcoin and for other coins.
_INVERSE = (
    (r"[A-Z0-9]+(?<!BTCB|ETHB)USD_(PERP|\d{6})", "", 100, 10),  # Binance, whose BUSD futures were linear
    (rf"XBT(USD|{_MONTH})", "^(?!.*kraken)", 1, 1),  # BitMEX
    ("XBTEUR", "bitmex", 1, 1),
    (r"(BTC|ETH)-(PERPETUAL|\d\d?[A-Z]{3}\d\d)", "^(?!.*bybit)", 1, 1),  # Deribit, whose amounts count dollars
    (r"[A-Z0-9]+-USD-(SWAP|\d{6})", "", 100, 10),  # OKX
    (r"[PF]I_[A-Z]+USD(_\d{6})?", "", 1, 1),  # Kraken
    (rf"[A-Z0-9]+USD({_MONTH})?", "bybit(?!-spot)", 1, 1),
    (r"[A-Z0-9]+(-USD|_[CN][WQ])", "huobi-dm", 100, 10),
    (r"([A-Z0-9]+)[/_]USD[:_]\1([-_]\d{6})?", "", 0, 0),  # ccxt's name, on any venue
)
# Linear and quanto contracts whose sizes count contracts, and not coins.
_OF_UNKNOWN_SIZE = (
    (r"[A-Z0-9]+-USD[TC]-(SWAP|\d{6})|[A-Z0-9]+USD[TC]M", ""),  # OKX and KuCoin
    (r"[A-Z0-9]+", "bitmex"),
    (r".*", "gate-io-futures|huobi-dm"),
)
_PERPETUAL = r".*(PERP|PERPETUAL|-SWAP|:[A-Z]+)|P[IF]_.*|XBTUSDT?"
_PERPETUAL_VENUES = r"binance[- ]futures|bybit(?!-spot)|bitmex|huobi-dm-.*swap|hyperliquid|dydx"  # with no expiry


class CryptoContract(NamedTuple):
    is_inverse: bool
    size: float  # of an inverse one, in the quote currency; or 0 if it is not known


def crypto_contract(symbol: str, venue: str) -> CryptoContract | None:
    """Returns None unless sizes count contracts. A file's name may give both, as in bybit_BTCUSD."""
    symbol, venue = _apart(symbol, venue)
    for pattern, venues, of_bitcoin, of_others in _INVERSE:
        if re.fullmatch(pattern, symbol) and re.search(venues, venue):
            return CryptoContract(True, float(of_bitcoin if symbol.startswith("BTC") else of_others))
    is_listed = any(re.fullmatch(pattern, symbol) and re.search(venues, venue) for pattern, venues in _OF_UNKNOWN_SIZE)
    return CryptoContract(False, 0) if is_listed else None


def is_perpetual(symbol: str, venue: str) -> bool:
    symbol, venue = _apart(symbol, venue)
    is_undated = not re.search(r"\d\d$", symbol) and re.search(_PERPETUAL_VENUES, venue)
    return bool(is_undated or re.fullmatch(_PERPETUAL, symbol))


def perpetual_name(symbol: str) -> str:
    """Returns BTCUSDT for btcusdt, for ccxt's BTC/USDT:USDT, and for the BTCUSDT Perpetual of Binance's pages."""
    return re.sub(r"^(\w+)/(\w+):\w+$", r"\1\2", symbol.upper()).removesuffix(" PERPETUAL")


def venue_name(publisher: str) -> str:
    """Returns okx for okex-swap."""
    return publisher.split("-")[0].replace("okex", "okx")


def pays_funding_of(publisher: str, rates_publisher: str) -> bool:
    """Spot markets share their symbols with perpetuals, and Tardis calls Binance's spot market binance."""
    if re.search("^binance$|-spot$", publisher):
        return rates_publisher == publisher
    return not (publisher and rates_publisher) or venue_name(publisher) == venue_name(rates_publisher)


def _apart(symbol: str, venue: str) -> tuple[str, str]:
    if named := re.fullmatch(rf"(?i)({_VENUES})[-_ ](.+)|(.+)[-_ ]({_VENUES})", symbol):
        symbol, venue = named[2] or named[3], f"{venue} {named[1] or named[4]}"
    return symbol.upper(), venue.lower()
