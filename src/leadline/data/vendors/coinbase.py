"""Coinbase's recorded streams: the Exchange's level2 and matches, and Advanced Trade's l2_data and market_trades."""

from typing import Any

from leadline.data.vendors.messages import NO_IDS, Feed, Message, Stream

_IS_ASK = {"buy": False, "bid": False, "sell": True, "offer": True, "ask": True}
_AFTER_A_GAP = 1, 1, 1  # ids that follow no message with NO_IDS


class Coinbase(Feed):
    venue = "Coinbase"
    signature = (
        r'"sequence_num"\s*:|(?m:^(?!.*"feed")(?=.*"product_ids?").*'
        r'"type"\s*:\s*"(snapshot|l2update|match|last_match|ticker|heartbeat|subscriptions)")'
    )

    def __init__(self) -> None:
        super().__init__()
        self._sequence: int | None = None
        self._has_every_channel = False
        self._products: set[str] = set()
        self._after_gap: set[str] = set()  # the products whose next diff follows lost messages

    def parse(self, line: Any) -> list[Message]:
        if "events" in line:
            return self._advanced_trade(line)
        kind, time = line.get("type"), line.get("time")
        if kind == "match":  # last_match is an old trade, sent on subscribing
            return [_trade("matches", time, line)]
        if kind not in ("snapshot", "l2update"):
            return []
        stream = Stream(line["product_id"], "coinbase", "level2", "diffs")
        if kind == "snapshot":
            return [Message.depth(stream, time, "restart", line["bids"], line["asks"])]
        return [Message.depth(stream, time, "diff", *_by_side(line["changes"]))]

    def _advanced_trade(self, line: dict[str, Any]) -> list[Message]:
        channel, time, events = line["channel"], line["timestamp"], line["events"]
        self._follow_sequence(channel, int(line["sequence_num"]))
        if channel == "l2_data":
            return [self._levels(event, time) for event in events]
        if channel == "market_trades":  # its snapshot is of old trades
            trades = [trade for event in events if event["type"] == "update" for trade in event["trades"]]
            return [_trade(channel, time, trade) for trade in trades]
        return []

    def _follow_sequence(self, channel: str, sequence: int) -> None:
        """Notice lost messages. One count runs over all channels, so it tells only if the recorder kept them all."""
        self._has_every_channel |= channel not in ("l2_data", "market_trades")
        if self._sequence is not None and sequence != self._sequence + 1:
            if self._has_every_channel or sequence < self._sequence:
                self._after_gap = set(self._products)
            elif channel == "l2_data":
                self.warning = (
                    "sequence_num skips, and the file has no heartbeats or subscriptions. They are taken to have been "
                    "left out. If depth messages were lost instead, the book is wrong until its next snapshot."
                )
        self._sequence = sequence

    def _levels(self, event: dict[str, Any], time: str) -> Message:
        product, is_snapshot = event["product_id"], event["type"] == "snapshot"
        ids = _AFTER_A_GAP if product in self._after_gap and not is_snapshot else NO_IDS
        self._products.add(product)
        self._after_gap.discard(product)
        bids, asks = _by_side([[row["side"], row["price_level"], row["new_quantity"]] for row in event["updates"]])
        stream = Stream(product, "coinbase", "l2_data", "diffs")
        return Message.depth(stream, time, "restart" if is_snapshot else "diff", bids, asks, ids)


def _by_side(changes: list[list[Any]]) -> tuple[list[list[Any]], list[list[Any]]]:
    sides: tuple[list[list[Any]], list[list[Any]]] = [], []
    for side, price, size in changes:
        sides[_IS_ASK[side]].append([price, size])
    return sides


def _trade(channel: str, time: str, trade: dict[str, Any]) -> Message:
    maker_sold = _IS_ASK[trade["side"].lower()]  # both feeds report the maker's side
    stream = Stream(trade["product_id"], "coinbase", channel, "trades")
    return Message.trade(stream, time, maker_sold, trade["price"], trade["size"])
