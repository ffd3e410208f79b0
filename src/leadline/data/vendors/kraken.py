"""Kraken's recorded book and trade streams: spot's versions 1 and 2, and futures. Trades report the taker's side."""

from typing import Any

from leadline.data.vendors.messages import Feed, Message, Stream

_DEPTHS = 10, 25, 100, 500, 1000  # that one can subscribe to


class Kraken(Feed):
    venue = "Kraken"
    signature = (
        r'(?m:^(?=.*"symbol"\s*:\s*"[\w.]+/\w+").*"channel"\s*:\s*"(book|trade|ticker|ohlc|level3|instrument)")'
        r'|"(book-\d+|trade|ticker|spread|ohlc-\d+)",\s*"[\w.]+/\w+"\s*\]|\[\d+,\s*\{\s*"as"\s*:'
        r'|"feed"\s*:\s*"(book|trade|ticker)(_snapshot|_lite)?"'
    )

    def __init__(self) -> None:
        super().__init__()
        self._subscribed: dict[str, int] = {}  # depths, by symbol

    def parse(self, line: Any) -> list[Message]:
        if isinstance(line, list):
            return _version_1(line)
        if "feed" in line:
            return [] if "event" in line else _futures(line)
        if line.get("method") == "subscribe" and (result := line.get("result", {})).get("channel") == "book":
            self._subscribed[result["symbol"]] = int(result.get("depth", 0))
        if line.get("channel") == "book":
            return [self._book(book, line["type"] == "snapshot") for book in line["data"]]
        if line.get("channel") == "trade" and line["type"] == "update":  # its snapshot is of old trades
            return [_trade(trade["symbol"], "kraken", trade["timestamp"], trade) for trade in line["data"]]
        return []

    def _book(self, book: dict[str, Any], is_snapshot: bool) -> Message:
        stream, time = Stream(book["symbol"], "kraken", "book", "diffs"), book.get("timestamp")
        bids, asks = _pairs(book.get("bids", ())), _pairs(book.get("asks", ()))
        if not is_snapshot:
            return Message.depth(stream, time, "diff", bids, asks)
        # Kraken sends no delete for a level that is pushed past the subscribed depth.
        levels = max(len(bids), len(asks))
        depth = self._subscribed.get(stream.symbol) or next((depth for depth in _DEPTHS if depth >= levels), levels)
        return Message.depth(stream, time, "restart", bids, asks)._replace(max_depth=min(depth, _DEPTHS[-1]))


def _pairs(levels: list[dict[str, Any]]) -> list[list[Any]]:
    return [[level["price"], level["qty"]] for level in levels]


def _trade(symbol: str, publisher: str, time: int | str, trade: dict[str, Any]) -> Message:
    stream = Stream(symbol, publisher, "trade", "trades")
    return Message.trade(stream, time, trade["side"] == "buy", trade["price"], trade["qty"])


def _version_1(line: list[Any]) -> list[Message]:
    _, *parts, channel, symbol = line
    if channel == "trade":
        stream = Stream(symbol, "kraken", "trade, version 1", "trades")
        return [Message.trade(stream, time, side == "b", price, size) for price, size, time, side, *_ in parts[0]]
    if not channel.startswith("book-"):
        return []
    stream = Stream(symbol, "kraken", channel, "diffs")
    bids, asks = (
        [level for part in parts for name in (side, f"{side}s") for level in part.get(name, ())] for side in "ba"
    )
    pairs = [level[:2] for level in bids], [level[:2] for level in asks]
    # A level's time is of its last change. That is long past in a snapshot, and for a level republished with "r".
    if "as" in parts[0] or "bs" in parts[0]:
        depth = min(int(channel.removeprefix("book-")), _DEPTHS[-1])
        return [Message.depth(stream, None, "restart", *pairs)._replace(max_depth=depth)]
    time = max((level[2] for level in bids + asks if len(level) == 3), default=None)
    return [Message.depth(stream, time, "diff", *pairs)]


def _futures(line: dict[str, Any]) -> list[Message]:
    feed = line["feed"]
    if feed == "trade" and line.get("type", "fill") == "fill":  # the others are blocks, liquidations and the like
        return [_trade(line["product_id"], "kraken-futures", line["time"], line)]
    if feed not in ("book", "book_snapshot"):
        return []
    stream, time = Stream(line["product_id"], "kraken-futures", "book", "diffs"), line.get("timestamp")
    ids = int(line["seq"]), int(line["seq"]), -1
    if feed == "book_snapshot":
        return [Message.depth(stream, time, "restart", _pairs(line["bids"]), _pairs(line["asks"]), ids)]
    level, is_bid = _pairs([line]), line["side"] == "buy"
    return [Message.depth(stream, time, "diff", level if is_bid else [], [] if is_bid else level, ids)]
