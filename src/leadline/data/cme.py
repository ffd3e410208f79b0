"""CME's common futures: what a point is worth, with prices as the exchange displays them, and how orders match."""

import re

import numpy as np

from leadline.data.futures import root_of

# In dollars. Grains and livestock are quoted in cents, and Treasuries in percent of par.
_ROOTS_BY_MULTIPLIER = {
    0.1: "MBT MET",
    0.5: "MYM",
    2: "MNQ",
    5: "MES M2K YM NKD BTC",
    10: "MGC",
    20: "NQ",
    50: "ES RTY ETH PL ZC ZS ZW KE ZO",
    100: "EMD GC PA MCL ZM",
    400: "LE HE",
    500: "GF QM",
    600: "ZL",
    1000: "CL BZ SIL ZF ZN TN ZB UB",
    2000: "ZT",
    2500: "SR3 QG MHG",
    4167: "ZQ SR1",
    5000: "SI",
    6250: "M6B",
    10_000: "NG M6A",
    12_500: "M6E",
    25_000: "HG",
    42_000: "HO RB",
    62_500: "6B",
    100_000: "6A 6C 6N",
    125_000: "6E 6S",
    500_000: "6M",
    12_500_000: "6J",
}
_MULTIPLIERS = {root: float(value) for value, roots in _ROOTS_BY_MULTIPLIER.items() for root in roots.split()}
_VENUE_NAMES = r"x?(cme|cbo?t|nym|cec)|glbx|globex|nymex|comex"
_VENUES = f"|1|{_VENUE_NAMES}"  # 1 is Databento's id, and many files name none
# A contract of so many of these may be quoted in cents or in percent, which its definition does not say.
UNITS_OF_UNCLEAR_SCALE = "BU", "LBS", "USD"
# CME's codes for matching that shares some of each trade by size, and the common products that have it.
PRO_RATA_ALGORITHMS = set("CKOQY")
_PRO_RATA_ROOTS = ["SR3", "SR1", "GE", "ZQ", "ZT", "ZC", "ZS", "ZW", "KE", "ZO", "ZL", "ZM"]


def shares_trades_by_size(symbol: str, publisher: str) -> bool:
    return _root(symbol) in _PRO_RATA_ROOTS and bool(re.fullmatch(_VENUES, publisher))


def _root(symbol: str) -> str | None:
    """Returns ES for ESH4, ES.c.0, ES 03-24, ES=F, ES1! or /ES. A bare ES may be a share."""
    match = re.fullmatch(r"([A-Z0-9]{1,5}?)(\.[cnv]\.\d+| \d\d-\d\d|=F|\d!)", contract := _without_venue(symbol))
    return match[1] if match else root_of(contract) or (contract if re.fullmatch(r"[/@]\w{1,4}", symbol) else None)


def _without_venue(symbol: str) -> str:
    """Returns ESH4 for /ESH4, @ESH4, ESH4.XCME or CME_MINI:ESH4."""
    return re.sub(rf"(?i)^([/@]|({_VENUE_NAMES})(_MINI)?:)|[.:]({_VENUE_NAMES})$", "", symbol)


def cme_multiplier(symbol: str, publisher: str) -> float | None:
    return _MULTIPLIERS.get(_root(symbol) or "") if re.fullmatch(_VENUES, publisher) else None


def looks_like_future(symbol: str, ts: int) -> bool:
    """Returns whether a symbol names a contract that could be trading at this time. KLBN3 and SYM2 are shares."""
    if not (root := root_of(contract := _without_venue(symbol))):
        return _root(symbol) is not None
    month, year = "FGHJKMNQUVXZ".index(contract[len(root)]), contract[len(root) + 1 :]
    now = int(np.datetime64(ts, "ns").astype("datetime64[M]").astype(np.int64)) + 12 * 1970
    months_ahead = (12 * int(year) + month - now + 1) % (12 * 10 ** len(year))
    return bool(months_ahead <= (14 if len(year) == 1 else 120))
