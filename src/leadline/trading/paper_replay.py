"""Stepping a paper account through a whole market, as its feed would have."""

from collections.abc import Iterator

import numpy as np

from leadline.data.market import LEVELS, NANO, Market, require_market
from leadline.features.extra import require_extra_features
from leadline.runtime.messages import LeadlineError
from leadline.trading.contract import require_tick
from leadline.trading.own_strategy.program import require_features
from leadline.trading.paper_engine import PaperEngine
from leadline.trading.paper_steps import Step
from leadline.trading.simulator.exchange_view import simulated_outages, simulated_prints, simulated_values
from leadline.trading.simulator.structs import as_words


def replay_steps(engine: PaperEngine, market: Market) -> Iterator[Step]:
    """Yields each event's step, and that of each segment's end before the last."""
    _require_tradable(engine, market)
    engine.read_like(market.instrument)
    tick, lot, trades, is_bars = market.tick_size, market.lot_size, market.tape, market.kind == "bars"
    closed, planned, breaks = simulated_outages(market), set(market.planned_breaks), market.resets()
    outages = dict(zip(closed.event.tolist(), closed.ts.tolist(), strict=True))
    engine.native.sample_ns = market.sample_ns
    engine.native.has_volume |= is_bars and market.has_volume
    prints, matched = simulated_prints(market, 0, len(market))
    trade_starts, print_starts = (
        np.searchsorted(at, np.arange(len(market) + 1)) for at in (trades.event, prints["event"])
    )
    prints["size"] = np.rint(prints["size"] * (lots := market.instrument.lot_nanos / engine.contract.lot_nanos))
    matched = np.column_stack([np.rint(matched[:, 0] * lots).astype(np.int64), matched[:, 1]])
    words, units = as_words(prints), np.array([tick] * 4 + [lot] if is_bars else [[tick], [lot]] * 2)
    for index, ts in enumerate(market.ts.tolist()):
        if index and breaks[index]:
            yield engine.end_segment(is_foreseen=ts in planned)
        elif index and is_bars and ts in planned:
            yield engine.native.close_segment(True)
        if index in outages:
            engine.step(outages[index], (), (), (), (), None, None)
        features = [market.extra[name].values[index] for name in engine.extra_features] or None
        known = features, words[print_starts[index] : print_starts[index + 1]], matched
        if is_bars:
            yield engine.step_bar(ts, *(market.values[index] * units), *known)
        else:
            rows = slice(trade_starts[index], trade_starts[index + 1])
            columns = (
                trades.price_nanos[rows] / NANO,
                trades.size[rows] * lot,
                trades.side[rows],
                ts - trades.lead_ns[rows],
            )
            book = simulated_values(market, slice(index, index + 1)).reshape(4, LEVELS) * units
            yield engine.step(ts, *book, zip(*columns, strict=True), *known)


def _require_tradable(engine: PaperEngine, market: Market) -> None:
    require_market(market)
    require_tick(market)
    instrument, contract, costs = market.instrument, engine.contract, engine.config.costs
    if market.kind != contract.kind:
        traded = "bars" if contract.kind == "bars" else "a book"
        raise LeadlineError(f"This account trades {traded}, and the market is not that.")
    if instrument.is_inverse and not (contract.is_inverse or costs.contract):
        raise LeadlineError(
            f'{market.symbol} is an inverse contract. Open the account with contract="inverse" and '
            f"multiplier={instrument.multiplier:g}."
        )
    for run in engine.runs:
        run.check_quotes_alike(market)
    require_extra_features(market, engine.extra)
    require_features(market, engine.extra_features)
    needed = instrument.spread_ticks * instrument.tick_nanos // (contract.spread_ticks * contract.tick_nanos)
    if instrument.spread_ticks > 1 and costs.spread < needed:
        raise LeadlineError(f"{market.symbol} is held on a finer grid than it trades on. Set costs.spread={needed}.")
