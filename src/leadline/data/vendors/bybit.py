"""Bybit's recorded order-book and trade streams, and its order-book dumps."""

from typing import Any

from leadline.data.vendors.streams import JsonStreamReader, Message


class BybitReader(JsonStreamReader):
    venue = "Bybit"
    signature = r'"topic"\s*:\s*"orderbook\.'

    def parse(self, line: dict[str, Any]) -> list[Message]:
        topic = line.get("topic", "")
        if topic.startswith("orderbook."):
            kind = "restart" if line["type"] == "snapshot" else "diff"
            book, update_id = line["data"], int(line["data"]["u"])
            return [Message.depth(book["s"], int(line["ts"]), kind, book["b"], book["a"], update_id, update_id)]
        if topic.startswith("publicTrade."):
            return [
                Message.trade(trade["s"], line["ts"], "trade", trade["S"] == "Buy", trade["p"], trade["v"])
                for trade in line.get("data") or ()
            ]
        return []
