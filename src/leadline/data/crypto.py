"""What a crypto derivative's symbol and venue say of it: whether it is inverse, how large, and whether perpetual."""

import re

_MONTH = r"[FGHJKMNQUVXZ]\d\d"
# Contracts that are worth a fixed sum of the quote currency and settle in the coin: the symbol, the venues where that
# holds, and the sum for bitcoin and for other coins.
_INVERSE = (
    (r"[A-Z0-9]+USD_(PERP|\d{6})", "", 100, 10),  # Binance
    (rf"XBT(USD|EUR|{_MONTH})", "^(?!.*kraken)", 1, 1),  # BitMEX
    (r"(BTC|ETH)-(PERPETUAL|\d\d?[A-Z]{3}\d\d)", "^(?!.*bybit)", 1, 1),  # Deribit, whose amounts count dollars
    (r"[A-Z0-9]+-USD-(SWAP|\d{6})", "", 100, 10),  # OKX
    (r"[PF]I_[A-Z]+USD(_\d{6})?", "", 1, 1),  # Kraken
    (rf"[A-Z0-9]+USD({_MONTH})?", "bybit(?!-spot)", 1, 1),
    (r"[A-Z0-9]+(-USD|_[CN][WQ])", "huobi-dm", 100, 10),
)
_PERPETUAL = r".*(PERP|PERPETUAL|-SWAP)|P[IF]_.*|XBT(USD|EUR)T?"
_PERPETUAL_VENUES = r"binance[- ]futures|bybit(?!-spot)|bitmex|huobi-dm-.*swap"  # where a symbol has no expiry


def inverse_contract_size(symbol: str, venue: str) -> float | None:
    """Returns an inverse contract's size in the quote currency, or None for any other instrument."""
    for pattern, venues, of_bitcoin, of_others in _INVERSE:
        if re.fullmatch(pattern, symbol.upper()) and re.search(venues, venue.lower()):
            return float(of_bitcoin if symbol.upper().startswith("BTC") else of_others)
    return None


def is_perpetual(symbol: str, venue: str) -> bool:
    is_undated = not re.search(r"\d\d$", symbol) and re.search(_PERPETUAL_VENUES, venue.lower())
    return bool(is_undated or re.fullmatch(_PERPETUAL, symbol.upper()))
