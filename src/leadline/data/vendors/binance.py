"""Binance's recorded depth, quote and trade streams, spot and futures, with their REST snapshots."""

import re
from functools import lru_cache
from typing import Any

from leadline.data.market import LEVELS, BookKey
from leadline.data.vendors.messages import Feed, Message, Stream, is_positive

_PARTIAL_CHANNEL = re.compile(r"depth(\d+)")
_EVENTS = r"depthUpdate|trade|aggTrade|bookTicker|forceOrder|\w*(kline|Ticker|PriceUpdate)"


class Binance(Feed):
    venue = "Binance"
    signature = rf'"lastUpdateId"|"stream"\s*:\s*"(\w+@|!)|"e"\s*:\s*"({_EVENTS})"|"B"\s*:\s*"[\d.]+",\s*"a"\s*:'
    quote_mark, depth_mark = "bookTicker", "depthUpdate"

    def parse(self, line: Any) -> list[Message]:
        data = line.get("data", line) if isinstance(line, dict) else line
        for item in data if isinstance(data, list) else [data]:
            if isinstance(item, dict) and item.get("e") == "markPriceUpdate" and item.get("r"):
                book = BookKey(item["s"], publisher=_publisher(item["s"], True))
                self.note_funding(book, item["E"], item["T"], item["r"], item["p"])
        if not (isinstance(line, dict) and isinstance(data, dict)):  # a list of all tickers, or of all mark prices
            return []
        name, _, channel = line.get("stream", "").partition("@")
        event, time = data.get("e"), data.get("E")
        if event in ("trade", "aggTrade"):
            return _trade(data)
        if event == "depthUpdate" and not channel.startswith("rpi"):  # that one adds orders that few may trade with
            symbol, is_futures = data["s"], "pu" in data
            stream = _depth_stream(symbol, is_futures, channel)
            ids = data["U"], data["u"], data.get("pu", -1)
            is_whole = stream.content == "books"
            return [Message.depth(stream, time, "snapshot" if is_whole else "diff", data["b"], data["a"], ids, ids[1])]
        if "lastUpdateId" in data:
            return [_snapshot(data, data.get("symbol") or name.upper(), channel)]
        if event == "bookTicker" or (event is None and data.keys() >= {"u", "s", "b", "B", "a", "A"}):
            stream = Stream(data["s"], _publisher(data["s"], event is not None), "bookTicker", "books", 1)
            bid, ask = [data["b"], data["B"]], [data["a"], data["A"]]
            return [Message.depth(stream, time, "snapshot", [bid], [ask], (0, data["u"], -1), data["u"])]
        return []


def _publisher(symbol: str, is_futures: bool) -> str:
    return "binance" if not is_futures else "binance-delivery" if "USD_" in symbol else "binance-futures"


@lru_cache(maxsize=4096)
def _depth_stream(symbol: str, is_futures: bool, channel: str) -> Stream:
    if partial := _PARTIAL_CHANNEL.match(channel):
        return Stream(symbol, _publisher(symbol, is_futures), channel, "books", int(partial[1]))
    return Stream(symbol, _publisher(symbol, is_futures), channel or "depth", "diffs")


def _snapshot(data: dict[str, Any], symbol: str, channel: str) -> Message:
    """Translate a REST snapshot or spot's partial depth. Without the stream's name they differ only in their depth."""
    bids, asks, publisher = data["bids"], data["asks"], _publisher(symbol, "E" in data)
    if _PARTIAL_CHANNEL.match(channel):
        stream = _depth_stream(symbol, False, channel)
    else:
        depth = 5 if len(bids) == len(asks) == 5 else LEVELS
        stream = Stream(symbol, publisher, "snapshot", "snapshots", depth, publisher_is_sure=False)
    last_id = data["lastUpdateId"]
    return Message.depth(stream, data.get("E"), "snapshot", bids, asks, (0, last_id, -1), last_id)


def _trade(data: dict[str, Any]) -> list[Message]:
    size = data.get("nq", data["q"])  # nq leaves out what traded with RPI orders, which the book does not show
    # Other values of X are the insurance fund's trades and the like, which never met the book.
    if data.get("X", "MARKET") != "MARKET" or not is_positive(size):
        return []
    symbol, event = data["s"], data["e"]
    is_sure = "M" in data or "X" in data or "nq" in data
    publisher = _publisher(symbol, "M" not in data)
    stream = Stream(symbol, publisher, event, "trades" if event == "trade" else "aggregates", LEVELS, is_sure)
    return [Message.trade(stream, data["E"], not data["m"], data["p"], size)]
