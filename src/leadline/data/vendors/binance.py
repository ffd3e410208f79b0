"""Binance's recorded depth and trade streams, spot and futures, with their REST snapshots."""

import re
from typing import Any

from leadline.data.vendors.streams import JsonStreamReader, Message


class BinanceReader(JsonStreamReader):
    venue = "Binance"
    signature = r'"depthUpdate"|"lastUpdateId"|"stream"\s*:\s*"\w+@'

    def parse(self, line: dict[str, Any]) -> list[Message]:
        data, stream = line.get("data", line), line.get("stream", "")
        if not isinstance(data, dict):
            return []
        event = data.get("e")
        exchange_ms = int(data["E"]) if "E" in data else None
        if "lastUpdateId" in data:
            symbol = data.get("symbol") or stream.partition("@")[0].upper()
            last_id = int(data["lastUpdateId"])
            return [Message.depth(symbol, exchange_ms, "snapshot", data["bids"], data["asks"], 0, last_id)]
        if event == "depthUpdate":
            kind = "snapshot" if re.search(r"@depth\d", stream) else "diff"  # @depth20 sends its levels whole
            ids = int(data["U"]), int(data["u"]), int(data.get("pu", -1))
            return [Message.depth(data["s"], exchange_ms, kind, data["b"], data["a"], *ids)]
        # Other values of X are the insurance fund's trades and the like, which never met the book.
        if event in ("trade", "aggTrade") and data.get("X", "MARKET") == "MARKET" and float(data["q"]) > 0:
            return [Message.trade(data["s"], exchange_ms, event, not data["m"], data["p"], data["q"])]
        return []
