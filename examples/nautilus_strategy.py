"""A Leadline forecaster inside a nautilus_trader strategy, in that engine's backtest.

    pip install nautilus_trader
    python examples/nautilus_strategy.py RUN FILE

The strategy only needs books and trades, so it also runs on that engine's live feeds. FILE is a book whose sizes are
whole numbers. The fills are nautilus_trader's, here with a latency of 1 ms and no fees.
"""

import sys
from decimal import Decimal

from nautilus_trader.backtest.engine import BacktestEngine, BacktestEngineConfig
from nautilus_trader.backtest.models import LatencyModel
from nautilus_trader.config import LoggingConfig
from nautilus_trader.model import BookOrder, InstrumentId, Money, OrderBookDepth10, Price, Quantity, TradeId, TradeTick
from nautilus_trader.model.currencies import USD
from nautilus_trader.model.enums import AccountType, AggressorSide, BookType, OmsType, OrderSide
from nautilus_trader.model.instruments import Equity
from nautilus_trader.trading.strategy import Strategy

import leadline

INSTRUMENT = InstrumentId.from_str("BOOK.SIM")
AGGRESSORS = {"buy": AggressorSide.BUYER, "sell": AggressorSide.SELLER}


class ForecastTaker(Strategy):
    """Holds one lot on the forecast's side, from when the expected move at the longest horizon passes the spread."""

    def __init__(self, live, trades_from):
        super().__init__()
        self.live, self.trades_from = live, trades_from
        self.bought = self.sold = self.trade_count = 0

    def on_start(self):
        self.tick = float(self.cache.instrument(INSTRUMENT).price_increment)
        self.subscribe_order_book_depth(INSTRUMENT)
        self.subscribe_trade_ticks(INSTRUMENT)

    def on_trade_tick(self, trade):
        self.bought += float(trade.size) * (trade.aggressor_side == AggressorSide.BUYER)
        self.sold += float(trade.size) * (trade.aggressor_side == AggressorSide.SELLER)
        self.trade_count += 1

    def on_order_book_depth(self, depth):
        bid_px, ask_px = ([float(level.price) for level in side] for side in (depth.bids, depth.asks))
        bid_sz, ask_sz = ([float(level.size) for level in side] for side in (depth.bids, depth.asks))
        self.live.step(depth.ts_init, bid_px, bid_sz, ask_px, ask_sz, self.bought, self.sold, self.trade_count)
        self.bought = self.sold = self.trade_count = 0

        move = self.live.expected_move[-1] * self.tick  # NaN on a book that cannot be used
        if depth.ts_init < self.trades_from or self.cache.orders_inflight() or not abs(move) > ask_px[0] - bid_px[0]:
            return
        if lots := (1 if move > 0 else -1) - int(self.portfolio.net_position(INSTRUMENT)):
            side = OrderSide.BUY if lots > 0 else OrderSide.SELL
            self.submit_order(self.order_factory.market(INSTRUMENT, side, Quantity.from_int(abs(lots))))


def nautilus_data(market, digits):
    """Yields the market's books, each after the trades that it shows."""
    trades = market.trades().to_pylist()[::-1]
    for row in market.to_arrow().to_pylist():
        ts = row["ts"]
        while trades and trades[-1]["ts"] <= ts:
            trade = trades.pop()
            price, size = Price(trade["price"], digits), Quantity(trade["size"], 0)
            side = AGGRESSORS.get(trade["side"], AggressorSide.NO_AGGRESSOR)
            yield TradeTick(INSTRUMENT, price, size, side, TradeId(str(len(trades))), trade["ts"], trade["ts"])
        bids, asks = (
            [
                BookOrder(side, Price(row[f"{name}_px_0{level}"], digits), Quantity(size, 0), 0)
                if (size := row.get(f"{name}_sz_0{level}"))
                else BookOrder(OrderSide.NO_ORDER_SIDE, Price(0, digits), Quantity(0, 0), 0)
                for level in range(10)
            ]
            for name, side in (("bid", OrderSide.BUY), ("ask", OrderSide.SELL))
        )
        yield OrderBookDepth10(INSTRUMENT, bids, asks, [0] * 10, [0] * 10, 0, 0, ts, ts)


def backtest(market, strategy):
    engine = BacktestEngine(BacktestEngineConfig(logging=LoggingConfig(log_level="ERROR"), run_analysis=False))
    latency = LatencyModel(base_latency_nanos=1_000_000)
    engine.add_venue(
        INSTRUMENT.venue, OmsType.NETTING, AccountType.MARGIN, [Money(1_000_000, USD)],
        book_type=BookType.L2_MBP, latency_model=latency,
    )  # fmt: skip
    tick = Price.from_str(f"{Decimal(str(market.tick_size)):f}")
    engine.add_instrument(Equity(INSTRUMENT, INSTRUMENT.symbol, USD, tick.precision, tick, Quantity(1, 0), 0, 0))
    engine.add_data(list(nautilus_data(market, tick.precision)), validate=False)
    engine.add_strategy(strategy)
    engine.run()
    return engine


if __name__ == "__main__":
    model, market = leadline.load(sys.argv[1]), leadline.read(sys.argv[2])
    unseen = market.ts[~model.predict(market)["in_sample"].to_numpy()]  # earlier events only warm the stream up
    engine = backtest(market, ForecastTaker(model.stream(), unseen[0]))
    fills = sum(order.filled_qty > 0 for order in engine.cache.orders())
    print(f"{fills} orders filled. Realised P&L before fees: {engine.portfolio.realized_pnl(INSTRUMENT)}")
