"""Small markets written out, rough random ones, and ways to trade them. A tick and a lot are both 1."""

import warnings
from dataclasses import replace

import numpy as np
import pyarrow as pa

import leadline
from leadline.data.market import DAY_NS, LEVELS, NANO, BookOutages, Funding, Instrument, Market, Trades
from leadline.runs.settings import build_config
from leadline.trading.config import BacktestConfig
from leadline.trading.contract import Contract
from leadline.trading.own_strategy.program import Program
from leadline.trading.paper_steps import Fill
from leadline.trading.simulator.accounts import CpuEngine, SimOptions
from leadline.trading.simulator.replay import ReplayInputs, replay, split_into_segments
from leadline.trading.simulator.structs import NEVER, TABLE_ORDER, ParamsBuilder

START, MS = 19_800 * DAY_NS, 1_000_000
BUY, SELL = 1, -1
SPLIT = {"split.validation": 0.3, "split.test": 0.075}
VALIDATION, TEST, END = 62_500, 92_500, 100_000  # where that cuts the synthetic market of the trading tests
PLAIN = Instrument("TEST", NANO, NANO, origins={"multiplier": "given"})
NO_RULES = {f"risk.{name}": "off" for name in ("position_limit", "margin", "breaker", "kelly", "trailing_stop")}


def at(ms):
    return START + round(ms * MS)


def book_market(*events, breaks=()):
    """An event is (ms, bids, asks, *trades), with levels as {price: size} and a trade as (aggressor, price, size)."""
    values = np.zeros((len(events), 4, LEVELS), np.int32)
    for row, (_, bids, asks, *_) in zip(values, events, strict=True):
        for side, levels in enumerate((bids, asks)):
            row[2 * side : 2 * side + 2, : len(levels)] = list(levels), list(levels.values())
    prints = [(i, round(px * NANO), size, side) for i, event in enumerate(events) for side, px, size in event[3:]]
    event, price, size, side = np.array(prints, np.int64).reshape(-1, 4).T.copy()
    trades = Trades(event, price, size, side.astype(np.int8))
    return Market(PLAIN, np.array([at(event[0]) for event in events]), values, trades, np.array([0, *breaks]))


def bids_market(bids, step_ms=1000, size=100, breaks=()):
    """A spread of one tick above each bid."""
    return book_market(*((i * step_ms, {bid: size}, {bid + 1: size + i}) for i, bid in enumerate(bids)), breaks=breaks)


def bar_market(*bars, breaks=()):
    """A bar is (open, high, low, close). The first closes at 0 ms, and each takes a minute."""
    values = np.array([(*bar, 10**6)[:5] for bar in bars], np.int32)
    return Market(PLAIN, at(0) + 60_000 * MS * np.arange(len(bars)), values, Trades.none(), np.array([0, *breaks]))


def order_table(*orders):
    """An order is (ms, side, qty, type, price, cancel_ms), of which the last two may be left out."""
    rows = [(*order, None, None)[:6] for order in orders]
    names = "ts", "side", "qty", "type", "price", "cancel_ts"
    return pa.Table.from_pylist(
        [dict(zip(names, (at(ms), *rest, cancel and at(cancel)), strict=True)) for ms, *rest, cancel in rows]
    )


def backtest(market, *arguments, settings=None, **named):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", leadline.LeadlineWarning)
        return leadline.backtest(market, *arguments, settings=settings, **{"device": "cpu"} | named)


def listed(result, *columns):
    """Each fill as (ms, signed quantity, price, ...)."""
    return [
        (
            (row["ts"] - START) / MS,
            row["qty"] * (1 if row["side"] == "buy" else -1),
            row["price"],
            *map(row.get, columns),
        )
        for row in result.fills.to_pylist()
    ]


def fills_of(market, *orders, **costs):
    return listed(backtest(market, orders=order_table(*orders), settings={"costs": costs}))


def paper_rows(fills):
    """A backtest's fills, with the columns that a paper account's have."""
    return fills.select(Fill._fields).to_pylist()


@leadline.strategy(params={"size": 1, "lookback": 3, "threshold": 0.0}, state={"events": 0, "mids": [0] * 80}, slots=3)
def rough_strategy(ctx, params, state):
    """Makes every call, and reads all that both books and bars have. Its state is too large for a GPU's registers."""
    state.events += 1
    state.mids[state.events % 80] = ctx.mid
    move, drift = ctx.expected_move[0], ctx.mid - state.mids[(state.events - params.lookback) % 80]
    ctx.limit(0, BUY, ctx.mid - 1 + move / 3 - 0.1 * ctx.position, params.size, post_only=True)
    ctx.limit(1, SELL, ctx.mid + 1 + move / 3 - 0.1 * ctx.position, params.size)
    if ctx.orders[0].queue_ahead < 3 and not ctx.orders[2].open:
        ctx.limit(2, BUY if ctx.pnl < 0 else SELL, ctx.mid, ctx.orders[0].filled_qty + 1)
    if abs(move) > 2 + params.threshold and not ctx.pending_qty:
        ctx.ioc(BUY if move > 0 else SELL, ctx.mid + move, params.size)
    elif ctx.position * (ctx.mid - ctx.entry_price) < -8:
        ctx.market(BUY if ctx.position < 0 else SELL, abs(ctx.position))
        ctx.cancel(2)
    elif 2 < abs(drift) < 4:
        ctx.cancel_all()


def builder_for(market, strategy):
    return ParamsBuilder(
        rough_strategy.name if strategy == "user" else strategy,
        Contract.of(market, market.instrument.multiplier, is_inverse=market.instrument.is_inverse),
    )


def params_for(market, strategy, *settings):
    if strategy == "user":
        known = {f"strategy.{name}" for name in rough_strategy.defaults}
        settings = [
            {name: value for name, value in values.items() if name in known or not name.startswith("strategy.")}
            | {"strategy.name": rough_strategy.name}
            for values in settings
        ]
    return builder_for(market, strategy).build(*(build_config(BacktestConfig, values) for values in settings))


def simulate(
    market,
    strategy,
    *settings,
    engine=None,
    moves=None,
    targets=None,
    order_table=None,
    orders=False,
    journal=True,
    ranks=False,
):
    """An account for each mapping of settings, with made-up expected moves in place of a model's."""
    inputs = ReplayInputs(market, None if moves is None else np.array(moves, np.float32).reshape(len(market), -1))
    inputs = replace(inputs, targets=np.array(targets)) if strategy == "positions" else inputs
    if strategy == "agent":
        inputs = replace(inputs, targets=np.where(np.arange(len(market)) % 3, -1, np.array(targets) * 37 % 108))
    options = SimOptions(inputs.moves.shape[1] if strategy == "ensemble" else 0, journal=journal, records_orders=orders)
    options = replace(options, ranks_accounts=ranks)
    options = replace(options, order_table=order_table) if strategy == "orders" else options
    if strategy == "user":
        options = replace(options, program=Program(rough_strategy, builder_for(market, strategy).contract, 1))
        inputs = replace(inputs, moves=inputs.moves[:, :2])
    params = params_for(market, strategy, *settings or [{}])
    return replay(
        engine or CpuEngine(), inputs, split_into_segments(inputs.market, [slice(0, len(market))]), params, options
    )


def with_a_planned_break(market):
    """The first break could be foreseen, and any others could not."""
    return replace(market, planned_breaks=market.ts[market.segment_starts[1:2]].tolist())


def as_inverse(market):
    return replace(market, instrument=replace(market.instrument, is_inverse=True, multiplier=1e6))


def with_rough_funding(market, random):
    """Rates in 1024ths and whole marks, so that their sums are exact in any order."""
    ts = np.sort(random.choice(market.ts, 8) - random.choice([0, 1, MS], 8))
    return replace(market, funding=Funding(ts, random.integers(-3, 4, 8) / 1024, random.choice([0, 1000 * NANO], 8)))


def with_rough_matches(market, random):
    """Each trade filled an old order and a recent one."""
    trades, count = market.tape, len(market.tape.event)
    old = random.integers(0, trades.size + 1)
    recent_ts = market.ts[trades.event] - random.choice([1, 5 * MS, 900 * MS], count)
    matches = np.column_stack([old, 0 * old, trades.size - old, recent_ts]).reshape(-1, 2)
    trades = replace(trades, match_start=2 * np.arange(count), match_stop=2 * np.arange(count) + 2)
    return replace(market, tape=trades, matches=matches)


def with_calm_spells(market, random):
    """Most books are the one before with one size changed, or none."""
    values = np.array(market.values)
    for event in np.flatnonzero(random.random(len(market) - 1) < 0.8) + 1:
        values[event] = values[event - 1]
        sizes, level = values[event, random.choice([1, 3])], random.choice([0, 0, 1, 2, 7])
        sizes[level] = random.integers(1, 7) * (sizes[level] > 0)
    return replace(market, values=values)


def rough_market(seed, kind="book", events=400):
    """Jumps, holes, short books, shared times, stray and sideless trades, and breaks."""
    random = np.random.default_rng(seed)
    breaks = np.unique(random.integers(1, events, random.integers(0, 4))).tolist()
    if kind == "bars":
        opens = 1000 + np.cumsum(random.integers(-6, 7, events))
        closes = opens + random.integers(-5, 6, events)
        reach = random.integers(0, 6, (2, events))
        high, low = np.maximum(opens, closes) + reach[0], np.minimum(opens, closes) - reach[1]
        volume = random.integers(0, 9, events)
        bars = bar_market(*zip(opens, high, low, closes, volume, strict=True), breaks=breaks)
        return with_rough_funding(with_a_planned_break(bars), random)
    rows, ms, bid, sizes = [], 0.0, 1000, {}
    for _ in range(events):
        ms += random.choice([0, 0.3, 1, 4, 300])
        bid += int(random.choice([-3, -1, 0, 0, 0, 0, 0, 0, 1, 3]))
        ask = bid + int(random.choice([1, 1, 1, 2]))
        sizes = {price: size for price, size in sizes.items() if random.random() < 0.7}
        sides = []
        for touch, step in (bid, -1), (ask, 1):
            prices = touch + step * np.cumsum([0, *random.choice([1, 1, 1, 2], random.choice([0, 3, 9]))])
            sides.append({price: sizes.setdefault(price, int(random.integers(1, 7))) for price in prices.tolist()})
        trades = [
            (side, (ask if side > 0 else bid) + side * random.choice([0, 0, 0, 1, -0.5]), int(random.integers(1, 9)))
            for side in random.choice([BUY, SELL, 0], random.choice([0, 0, 1, 3])).tolist()
        ]
        unchanged = rows and list(rows[-1][1:3]) == sides  # which no reader gives without a trade
        rows.append((ms, *sides, *trades, *([(0, bid, 1)] if unchanged else [])))
    market = with_a_planned_break(book_market(*rows, breaks=breaks))
    lead_ns = random.choice([0, 0, MS // 2, 400 * MS], len(market.tape.event))
    lead_ns = np.minimum(lead_ns, np.diff(market.ts, prepend=market.ts[0])[market.tape.event])
    lead_ns = lead_ns[np.lexsort([-lead_ns, market.tape.event])]
    market = replace(market, tape=replace(market.tape, lead_ns=lead_ns), sample_ns=5 * MS * (seed % 3 == 1))
    interrupted = (
        np.flatnonzero((np.diff(market.ts) > 0) & (random.random(events - 1) < 0.05) & ~market.resets()[1:]) + 1
    )
    outages = BookOutages(interrupted, (market.ts[interrupted - 1] // 2 + market.ts[interrupted] // 2))
    return with_rough_matches(with_rough_funding(replace(market, outages=outages), random), random)


def rough_inputs(market, seed):
    """What each strategy needs besides the market."""
    random, count = np.random.default_rng(seed), 120
    order_table, event = np.zeros(count, TABLE_ORDER), np.sort(random.integers(0, len(market), count))
    order_table["ts"] = np.sort(market.ts[event] + random.choice([0, 1, MS], count))
    order_table["side"], order_table["lots"] = random.choice([BUY, SELL], count), random.integers(1, 12, count)
    order_table["type"], order_table["price"] = (
        random.integers(0, 4, count),
        market.mid[event].round() + random.integers(-8, 9, count),
    )
    span = market.ts[-1] - market.ts[0]
    order_table["cancel_ts"] = np.where(
        random.random(count) < 0.2, NEVER, order_table["ts"] + random.choice([0, MS, span // 20], count)
    )
    moves = np.repeat(random.normal(0, 2, (len(market), 3)), 4, axis=0)[: len(market)]
    return {
        "moves": moves,
        "targets": np.repeat(random.integers(-6, 7, len(market)), 3)[: len(market)],
        "order_table": order_table,
    }


def rough_settings(seed):
    random = np.random.default_rng(seed)
    choices = {
        "costs.latency": ["0ms", "1ms", "5ms", "1s"],
        "costs.response_latency": ["0ms", "1ms", "400ms"],
        "costs.queue": ["order-level", "conservative", "probabilistic"],
        "costs.queue_weight": [0.5, 2, 3.5, "log"],
        "costs.maker_fee": [-0.02, 0, 0.03],
        "costs.taker_fee": [0, 0.07],
        "costs.taker_rate": [0, 1e-5],
        "costs.spread": [0, 1, 2],
        "costs.slippage": [0, 0.5],
        "costs.volume_share": [0, 0.3, 1],
        "strategy.size": [1, 2, 7],
        "strategy.lookback": [3, 20],
        "strategy.threshold": [-1, 0.25],
        "strategy.seed": [0, 1],
        "risk.enabled": [True],
        "risk.equity": [400, 1500, 100_000],
        "risk.position_limit": [1, 4, 9],
        "risk.kelly": [True, False],
        "risk.breaker": [0, 0.25],
        "risk.trailing_stop": [0, 0.7, 2],
        "risk.atr_interval": ["200ms"],
        "risk.max_hold": ["off", "500ms", "5min"],
        "risk.flat_at_end": [True, True, False],
        "backtest.sample": ["100ms"],
        "strategy.levels": [1, 1, 3],
        "strategy.half_spread": ["touch", "touch", 0, 1.25],
        "strategy.requote": [0, 0, 1],
    }
    return {name: values[random.integers(len(values))] for name, values in choices.items()}
