"""Vendors' tables, as data: how each is recognised, and what its header or its name leaves unsaid."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from leadline.data.io.row_block import THOUSANDS_MARK
from leadline.data.io.text import normalise_name


@dataclass(frozen=True)
class VendorTable:
    """A description fits a table if `path`, `has`, `record` and `first_row` do. If several fit, all apply."""

    vendor: str = ""
    path: str = ""  # a pattern. Its groups, joined, are the symbol, except for those named `minutes` and `venue`.
    has: str = ""  # normalised names of columns
    record: str = ""  # a pattern for the first record of a table with no header, with commas between its cells
    first_row: str = ""  # the same for the row below a header
    is_unmistakable: bool = False  # if so, the record counts even below a header that is not understood

    header: str = ""  # the names of such a table's columns
    columns: Mapping[str, str] = field(default_factory=dict)  # a normalised name for each role, or "" for none
    settings: Mapping[str, object] = field(default_factory=dict)  # defaults for the section `data`
    holds: str = ""  # if it is neither a book, bars nor trades
    blank_is_unchanged: bool = False
    quote_precedes_trade: bool = False  # where a row has both
    off_book_venue: str = ""  # the code under which trades away from any exchange are reported
    venue: str = ""
    symbol: str = ""  # as found in the path


_NUMBER, _COUNT, _FLAG = r"-?[.\d]+(?:[eE][-+]?\d+)?", r"\d{13}(?:\d{3})?", r"(?i:true|false)"
_GROUPING = re.compile(rf"(?<=\d){THOUSANDS_MARK}(?=\d{{3}}(\D|$))")
_OHLC = ",".join([_NUMBER] * 4)
_BINANCE_FILE = r"-(?:\d+(?:[smhdw]|mo)|trades|aggTrades|bookTicker|fundingRate)-\d{4}-\d\d[^/]*(?:(?<=\.zip)/[^/]*)?$"
_KLINES = "open_time,open,high,low,close,volume,close_time,quote_volume,count,taker_volume,taker_quote_volume,ignore"
_AGG_TRADES = "agg_trade_id,price,quantity,first_trade_id,last_trade_id,transact_time,is_buyer_maker,is_best_match"
_CTP = ",".join(
    [
        *("TradingDay", "InstrumentID", *["other"] * 18, "UpdateTime", "UpdateMillisec"),
        *(f"{part}{level}" for level in range(1, 6) for part in ("BidPrice", "BidVolume", "AskPrice", "AskVolume")),
        *("AveragePrice", "ActionDay"),
    ]
)
_LAST_TRADE = {"trade_price": "last", "trade_size": "volume"}
_BEST_QUOTE = {"bid_price": "bestbid", "ask_price": "bestask"}

VENDOR_TABLES = (
    VendorTable("Binance", path=rf"/([A-Z0-9]+(?:_PERP|_\d{{6}})?){_BINANCE_FILE}"),
    VendorTable(path=f"/spot/.*{_BINANCE_FILE}", venue="binance"),
    VendorTable(path=f"/um/.*{_BINANCE_FILE}", venue="binance-futures"),
    VendorTable(path=f"/cm/.*{_BINANCE_FILE}", venue="binance-delivery"),
    VendorTable(path=r"/(?:exchange|venue)=(?P<venue>[^/]+)/"),
    VendorTable("Binance", path=r"/((?:markPrice|indexPrice|premiumIndex)Klines/)(\w+)/"),
    VendorTable("Binance", record=rf"{_COUNT},{_OHLC},{_NUMBER},{_COUNT}(,{_NUMBER}){{5}}", header=_KLINES),
    VendorTable(
        "Binance",
        record=rf"\d+,{_NUMBER},{_NUMBER},{_NUMBER},{_COUNT},{_FLAG}(,{_FLAG})?",
        header="id,price,qty,quote_qty,time,is_buyer_maker,is_best_match",
    ),
    VendorTable("Binance", record=rf"\d+,[.\d]+,[.\d]+,\d+,\d+,{_COUNT},{_FLAG}(,{_FLAG})?", header=_AGG_TRADES),
    VendorTable(
        "Binance",
        record=rf"\d+,{_OHLC},{_COUNT},{_COUNT}",
        header="update_id,bid_price,bid_qty,ask_price,ask_qty,transaction_time,event_time",
    ),
    VendorTable(has="percentage depth notional", holds="depth within bands of price"),
    VendorTable(has="sumopeninterest", holds="open interest"),
    VendorTable(has="accumulatedfillquantity", holds="liquidations"),
    VendorTable(has="calctime indexvalue", holds="an index"),
    # Freqtrade lays these out as bars.
    VendorTable(path=r"-\d+[mhd]-(?:mark|index|premiumIndex)\.\w+$", holds="mark or index prices"),
    VendorTable(
        "CTP",
        has="tradingday updatetime updatemillisec",
        columns={"date": "tradingday", "trading_day": "tradingday", "time": "updatetime"}
        | {"time_offset": "updatemillisec", "symbol": "instrumentid", "instrument_id": ""},
        settings={"timezone": "Asia/Shanghai"},
    ),
    VendorTable(
        record=r"\d{8},\w[^,]*(,[^,]*){18},\d\d?:\d\d:\d\d,\d+(,[^,]*){21},\d{8}", header=_CTP, is_unmistakable=True
    ),
    VendorTable("CTP", has="actionday updatetime updatemillisec", columns={"date": "actionday"}),
    # Its own fills have the same columns as the market's trades, and name their order.
    VendorTable("ccxt", has="order takerormaker cost fee", columns={"off_book": "order"}),
    VendorTable("Dukascopy", has="gmttime", settings={"day_first": True}),
    VendorTable("Dukascopy", has="localtime ask bid askvolume bidvolume", settings={"day_first": True}),
    VendorTable("Dukascopy", has="localtime open high low close volume", settings={"day_first": True}),
    VendorTable("IBKR", has="pricebid priceask sizebid sizeask"),
    VendorTable(
        "Kraken", record=rf"\d{{9}}0,{_OHLC},{_NUMBER},\d+", header="open_time,open,high,low,close,volume,trades"
    ),
    VendorTable(
        path=r"(?:^|/)([A-Z0-9.]+)_(?P<minutes>1|5|15|30|60|240|720|1440)\.csv",
        record=rf"\d{{9}}0,{_OHLC},{_NUMBER},\d+",
    ),
    VendorTable(
        "MetaTrader",
        record=rf"\d{{4}}\.\d\d\.\d\d,\d\d?:\d\d(:\d\d)?,{_OHLC},\d+(,\d+){{0,2}}",
        header="date,time,open,high,low,close,volume,real_volume,spread",
    ),
    VendorTable(
        "MetaTrader",
        record=rf"\d{{4}}\.\d\d\.\d\d( \d\d?:\d\d(:\d\d)?)?,{_OHLC},\d+(,\d+){{0,2}}",
        header="time,open,high,low,close,volume,real_volume,spread",
    ),
    VendorTable("MetaTrader", has="date time bid ask flags", columns=_LAST_TRADE, blank_is_unchanged=True),
    VendorTable("MetaTrader", has="timemsc", columns={"time": "timemsc"}),
    VendorTable("Nasdaq", has="closelast", columns={"close": "closelast"}, settings={"day_first": False}),
    VendorTable(record=rf"\d{{8}}( \d{{6}})?,{_OHLC},\d+", header="time,open,high,low,close,volume"),
    VendorTable(
        record=rf"\d{{8}} \d{{6}}( \d{{7}})?(,{_NUMBER}){{3}},\d+",
        header="time,last,bid,ask,volume",
        columns=_LAST_TRADE,
        quote_precedes_trade=True,
    ),
    VendorTable("NinjaTrader", path=r"([^/]+?)(?:\.Last|(\.Bid|\.Ask))\.txt[^/]*$"),
    VendorTable(path=r"\.(?:Last|Bid|Ask)\.txt", record=r"\d{8} \d{6}.*", settings={"bar_stamp": "close"}),
    VendorTable(
        "HistData", path=r"DAT_(?:ASCII|MT|NT)_([A-Z0-9]+)_(?:M1|T)_[^/]*$", settings={"timezone": "Etc/GMT+5"}
    ),
    VendorTable(record=rf"\d{{8}} \d{{9}},{_NUMBER},{_NUMBER},\d+", header="time,bid,ask,volume"),
    VendorTable("OKX", path=r"/([A-Z0-9]+-[A-Z]+(?:-SWAP|-\d{6})?)-(?:(?:agg)?trades|candlesticks)-\d{4}-\d\d[^/]*$"),
    VendorTable("OKX", record=rf"\d+,(?i:buy|sell),{_NUMBER},{_NUMBER},{_COUNT}", header="id,side,size,price,time"),
    VendorTable("Polygon", has="windowstart", columns={"time": "windowstart"}, settings={"bar_stamp": "open"}),
    VendorTable(path="/minute_aggs", has="windowstart", settings={"bar_interval": "1min"}),
    VendorTable("Polygon", has="siptimestamp", columns={"time": "siptimestamp"}),
    VendorTable("Sierra Chart", has="open high low last bidvolume askvolume"),
    VendorTable(
        has="date time open high low last bidvolume askvolume",  # a row a trade: no open, and the quote as its range
        first_row=r"[^,]*,[^,]*,0(\.0+)?,.*",
        columns=_LAST_TRADE | {"bid_price": "low", "ask_price": "high", "bid_size": "", "ask_size": "", "open": ""},
        quote_precedes_trade=True,
    ),
    VendorTable("TAQ", has="timem symroot", settings={"timezone": "America/New_York"}, off_book_venue="D"),
    VendorTable("TAQ", has="ofr ofrsiz", settings={"timezone": "America/New_York"}),
    VendorTable(
        has="timem bestbid bestask bestbidsiz bestasksiz",  # the national best, whichever venue's quote changed it
        columns=_BEST_QUOTE | {"bid_size": "bestbidsiz", "ask_size": "bestasksiz", "exchange": ""},
    ),
    VendorTable(
        "Leadline",
        has="ts segment mid",
        columns={"segment": "segment"},
        settings={"bar_stamp": "close", "time_unit": "ns"},
    ),
    VendorTable(has="ts segment mid attrade", columns={"at_trade": "attrade"}),
    VendorTable("Tardis", has="exchange symbol localtimestamp"),
)


def is_known_record(cells: Sequence[str], *, is_below_header: bool) -> bool:
    entries = (entry for entry in VENDOR_TABLES if entry.header and (entry.is_unmistakable or not is_below_header))
    return any(_fits(entry.record, cells) for entry in entries)


def describe(
    path: str, header: Sequence[str], first_record: Sequence[str], first_row: Sequence[str] = ()
) -> VendorTable:
    """Returns all that is known of a table, which has either a header or a first record."""
    known, names = VendorTable(), set(map(normalise_name, header))
    for entry in VENDOR_TABLES:
        fits = (
            set(entry.has.split()) <= names and _fits(entry.record, first_record) and _fits(entry.first_row, first_row)
        )
        if not (fits and (match := re.search(entry.path, path))):
            continue
        named = match.groupdict()
        unnamed = [text or "" for at, text in enumerate(match.groups(), 1) if at not in match.re.groupindex.values()]
        interval = {"bar_interval": f"{named['minutes']}min"} if "minutes" in named else {}
        known = replace(
            known,
            vendor=known.vendor or entry.vendor,
            header=known.header or entry.header,
            columns={**known.columns, **entry.columns},
            settings={**known.settings, **entry.settings, **interval},
            holds=known.holds or entry.holds,
            blank_is_unchanged=known.blank_is_unchanged or entry.blank_is_unchanged,
            quote_precedes_trade=known.quote_precedes_trade or entry.quote_precedes_trade,
            off_book_venue=known.off_book_venue or entry.off_book_venue,
            symbol="".join(unnamed) or known.symbol,
            venue=known.venue or named.get("venue", entry.venue).lower(),
        )
    return known


def _fits(pattern: str, cells: Sequence[str]) -> bool:
    if not pattern:
        return True
    ungrouped = (cell if ":" in cell else _GROUPING.sub("", cell) for cell in cells[:50])
    record = ",".join(cell.replace(",", ".").removesuffix(".0") for cell in ungrouped)
    return bool(re.fullmatch(pattern, record.rstrip(",")))
