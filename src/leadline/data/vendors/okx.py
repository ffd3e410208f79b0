"""OKX's recorded book and trade channels, and its L2 downloads."""

from typing import Any

from leadline.data.market import BookKey
from leadline.data.vendors.messages import NO_IDS, Feed, Message, Stream

_DIFFS = "books", "books-l2-tbt", "books50-l2-tbt"
_WHOLE_BOOKS = {"books5": 5, "bbo-tbt": 1}  # with their depths


class Okx(Feed):
    venue = "OKX"
    signature = r'"arg"\s*:\s*\{[^{}]*"channel"|(?m:^(?=.*"instId")(?=.*"action").*"(asks|bids)")'
    quote_mark = "bbo-tbt"

    def parse(self, line: Any) -> list[Message]:
        if "arg" not in line:  # a download's line is the book alone
            return [_book(line["instId"], "download", line["action"], line)] if "instId" in line else []
        channel, items = line["arg"]["channel"], line.get("data", ())
        if channel in _DIFFS or channel in _WHOLE_BOOKS:
            return [_book(line["arg"]["instId"], channel, line.get("action"), book) for book in items]
        if channel in ("trades", "trades-all"):
            # A source of 1 is a trade with an order that these books do not show.
            return [_trade(channel, trade) for trade in items if trade.get("source", "0") != "1"]
        for item in filter(None, items) if channel == "funding-rate" else ():
            book, due = BookKey(item["instId"], publisher="okx"), item["fundingTime"]
            self.note_funding(book, item.get("ts", due), due, item["fundingRate"])
        return []


def _book(symbol: str, channel: str, action: str | None, book: dict[str, Any]) -> Message:
    bids, asks = ([level[:2] for level in book[side]] for side in ("bids", "asks"))
    if channel in _WHOLE_BOOKS:
        stream = Stream(symbol, "okx", channel, "books", _WHOLE_BOOKS[channel])
        return Message.depth(stream, book["ts"], "restart", bids, asks)
    ids = (int(book["seqId"]), int(book["seqId"]), int(book.get("prevSeqId", -1))) if "seqId" in book else NO_IDS
    stream = Stream(symbol, "okx", channel, "diffs")
    return Message.depth(stream, book["ts"], "restart" if action == "snapshot" else "diff", bids, asks, ids)


def _trade(channel: str, trade: dict[str, Any]) -> Message:
    stream = Stream(trade["instId"], "okx", channel, "aggregates" if channel == "trades" else "trades")
    return Message.trade(stream, trade["ts"], trade["side"] == "buy", trade["px"], trade["sz"])
