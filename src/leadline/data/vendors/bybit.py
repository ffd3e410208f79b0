"""Bybit's recorded order-book and trade streams, and its order-book dumps."""

from typing import Any

from leadline.data.market import BookKey
from leadline.data.vendors.messages import Feed, Message, Stream


class Bybit(Feed):
    venue = "Bybit"
    signature = r'"topic"\s*:\s*"(orderbook|publicTrade|tickers|kline|liquidation|allLiquidation|insurance)\.'
    quote_mark = "orderbook.1."

    def __init__(self) -> None:
        super().__init__()
        self._tickers: dict[str, dict[str, str]] = {}  # by symbol. A message holds only what has changed.

    def parse(self, line: Any) -> list[Message]:
        channel = line.get("topic", "").rpartition(".")[0]
        name, _, depth = channel.partition(".")
        if name == "orderbook" and depth.isdigit():  # orderbook.rpi adds orders that few may trade with
            book, update_id = line["data"], line["data"]["u"]
            stream = Stream(book["s"], "bybit", channel, "diffs", int(depth))
            is_snapshot, ids = line["type"] == "snapshot", (update_id, update_id, -1)
            sides, order = (book["b"], book["a"]), book.get("seq")
            return [Message.depth(stream, line["ts"], "restart" if is_snapshot else "diff", *sides, ids, order)]
        if name == "tickers" and isinstance(changes := line.get("data"), dict) and "symbol" in changes:
            (ticker := self._tickers.setdefault(changes["symbol"], {})).update(changes)
            due, rate, mark_price = (ticker.get(key, "") for key in ("nextFundingTime", "fundingRate", "markPrice"))
            self.note_funding(BookKey(ticker["symbol"], publisher="bybit"), line["ts"], due, rate, mark_price or "0")
        if name == "publicTrade":
            return [
                Message.trade(
                    Stream(trade["s"], "bybit", name, "trades"), line["ts"], trade["S"] == "Buy", trade["p"], trade["v"]
                )
                for trade in line.get("data") or ()
                if not (trade.get("BT") or trade.get("RPI"))  # block trades and RPI orders are off the book
            ]
        return []
