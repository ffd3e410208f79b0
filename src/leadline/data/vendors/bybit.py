"""Bybit's recorded order-book and trade streams, and its order-book dumps."""

from typing import Any

from leadline.data.vendors.messages import Feed, Message, Stream


class Bybit(Feed):
    venue = "Bybit"
    signature = r'"topic"\s*:\s*"(orderbook|publicTrade|tickers|kline|liquidation|allLiquidation|insurance)\.'

    def parse(self, line: Any) -> list[Message]:
        channel = line.get("topic", "").rpartition(".")[0]
        name, _, depth = channel.partition(".")
        if name == "orderbook" and depth.isdigit():  # orderbook.rpi adds orders that few may trade with
            book, update_id = line["data"], int(line["data"]["u"])
            stream = Stream(book["s"], "bybit", channel, "diffs", int(depth))
            is_snapshot, ids = line["type"] == "snapshot", (update_id, update_id, -1)
            return [Message.depth(stream, line["ts"], "restart" if is_snapshot else "diff", book["b"], book["a"], ids)]
        if name == "publicTrade":
            return [
                Message.trade(
                    Stream(trade["s"], "bybit", name, "trades"), line["ts"], trade["S"] == "Buy", trade["p"], trade["v"]
                )
                for trade in line.get("data") or ()
                if not (trade.get("BT") or trade.get("RPI"))  # block trades and RPI orders are off the book
            ]
        return []
