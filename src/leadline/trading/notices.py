"""What a reader must know before trusting a backtest's numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from leadline.data.market import Market, from_nanos, iso
from leadline.forecast.provenance import past_notice, seen_events
from leadline.report.numbers import duration, money
from leadline.runs.settings import as_mapping, duration_ns
from leadline.trading.choices import NO_FEES, Model, has_fees
from leadline.trading.config import BacktestConfig, RiskConfig
from leadline.trading.contract import Contract
from leadline.trading.player import Player
from leadline.trading.run import RunResult, Trial, largest_position
from leadline.trading.simulator.structs import LIQUIDITY

_MIN_USUAL_FEE = 1e-7  # as a share of the value. Index futures pay about fifty times that.


def of_runs(market: Market, models: Sequence[Model]) -> list[str]:
    notices = [past_notice(own._trained_on, market, seen_events(own._trained_on, market)) for own in models]
    others = [own._trained_on["symbol"] for own in models if own._trained_on["symbol"] != market.symbol]
    notices += [f"The model learned from {symbol}, and trades {market.symbol} here." for symbol in others]
    notices += [text for own in models if isinstance(own, Player) for text in _of_grids(market, own._trained_on)]
    return list(dict.fromkeys(filter(None, notices)))


def _of_grids(market: Market, trained_on: Mapping[str, Any]) -> list[str]:
    effects = {
        "lot": "Its sizes are shares of risk.position_limit, which counts lots, so scale that to match.",
        "tick": "Costs that count ticks, such as the spread on bars, change with it.",
    }
    return [
        f"The agent learned with a {name} of {from_nanos(then)}, and this data's is {from_nanos(now)}. {effect}"
        for name, effect in effects.items()
        if (then := trained_on[f"{name}_nanos"]) != (now := getattr(market.instrument, f"{name}_nanos"))
        and market.symbol == trained_on["symbol"]
    ]


def of_settings(config: BacktestConfig, unused: set[str]) -> list[str]:
    usual = as_mapping(BacktestConfig())
    idle = [name for name, value in as_mapping(config).items() if name in unused and value != usual[name]]
    return [f"These settings have no effect on this strategy and kind of data: {', '.join(idle)}."] if idle else []


def of_data(market: Market, played: RunResult) -> list[str]:
    if any("bbo" in source.format for source in market.sources):
        return [
            "This data shows the book only at trades or at intervals. Orders meet stale quotes, and a trade may fill "
            "an order that came after it, so these fills cannot be trusted. Use MBP-1 or deeper data."
        ]
    if (
        played.metrics["volume"]["maker"]
        and len(market.trades.event)
        and (late := market.counts.get("trades_between_updates"))
    ):
        after = np.unique(market.trades.event[:: -(-len(market.trades.event) // 100_000)])
        wait = duration(float(np.quantile(market.ts[after] - market.ts[np.maximum(after - 1, 0)], 0.9)) / 1e9)
        return [
            f"In this data {late:,} trades came between two updates of the book, and count as of the later one. Such "
            "a trade may fill an order that arrived after it. To limit that, add the time between such updates to "
            f"--latency: nine in ten are within {wait}."
        ]
    return []


def capped_notice(risk: RiskConfig, contract: Contract) -> str:
    caps = [f"the position limit of {risk.position_limit:,} lots"] * bool(risk.position_limit)
    caps += ["the Kelly cap (which starts at one lot)"] * bool(risk.position_limit and risk.kelly)
    caps += ["the margin"] * bool(risk.margin)
    cure = "Raise risk.equity"
    if risk.position_limit:
        cure = "Set risk.position_limit=off, or raise it" + " and set risk.kelly=off" * risk.kelly
    return f"The size was cut by {' or '.join(caps)}. A lot is {from_nanos(contract.lot_nanos)}. {cure}."


def of_costs(trial: Trial, played: RunResult, swept: list[str]) -> list[str]:
    costs, market, notices = trial.config.costs, trial.tape.market, []
    if not has_fees(trial.config):
        notices.append(NO_FEES)
    else:
        notices += [
            f"Some fills are a {kind}'s, and that fee was left at zero. Give --{kind}-fee or --{kind}-rate."
            for kind in LIQUIDITY
            if played.metrics["volume"][kind] and {f"costs.{kind}_fee", f"costs.{kind}_rate"} <= costs.fees_not_given
        ]
    value = abs(trial.setup.contract.prices(market.mid_half_ticks(slice(1)))[0]) * trial.setup.contract.multiplier
    notices += [
        f"A {kind} fee of {fee:g} is next to nothing on a contract worth {money(value)}. If it is a share of the "
        f"value, give it as --{kind}-rate."
        for kind in LIQUIDITY
        if 0 < abs(fee := getattr(costs, f"{kind}_fee")) < _MIN_USUAL_FEE * value
    ]
    if market.kind == "book" and duration_ns(costs.latency) < (delay := market.feed_delay_ns or 0):
        notices.append(
            f"The latency, {costs.latency}, is under the feed's own delay of {duration(delay / 1e9)}, so orders meet "
            "books that were gone before anyone here saw them. Give a --latency that includes that delay."
        )
    if swept and not played.metrics["orders"]:
        notices.append("The sweep's choice never trades here. Not trading is what wins when every other setting loses.")
    if chosen := [name for name in swept if name.startswith("costs.")]:
        notices.append(
            f"The sweep also chose {', '.join(chosen)}. It favours the lowest costs, which may not be yours."
        )
    return notices


def of_trading(trial: Trial, played: RunResult) -> list[str]:
    counts, market, contract, notices = played.account["counts"], trial.tape.market, trial.setup.contract, []
    if (outside := len(trial.team.file) - counts["orders"]) > 0:
        span = f"{iso(market.ts[trial.pieces[0].start])} to {iso(market.ts[trial.pieces[-1].stop - 1])}"
        notices.append(
            f"{outside:,} of {len(trial.team.file):,} orders met no market, and were left out: they fall in a "
            f"break, or outside the traded events, {span}."
        )
    if counts["waited"]:
        notices.append(f"{counts['waited']:,} orders arrived while the feed showed no usable book, and waited for one.")
    if counts["capped"]:
        held = contract.quantities(np.array(largest_position(played.fills)))
        notices.append(f"{capped_notice(trial.config.risk, contract)} The largest position was {held:,.10g}.")
    exits = {name: played.metrics["forced_exits"][name] for name in ("trailing_stop", "holding_time", "margin")}
    if trial.setup.strategy == "positions" and any(exits.values()):
        listed = ", ".join(f"{count:,} by {name.replace('_', ' ')}" for name, count in exits.items() if count)
        notices.append(
            f"Risk rules closed your positions ({listed}), and kept them closed at {counts['barred']:,} events. To "
            "follow them as given, set risk.trailing_stop and the other rules to off."
        )
    if left := played.metrics["final_position"]:
        notices.append(f"A position of {left:,.10g} is still open. It is marked at the mid, with no cost to close it.")
    if trial.setup.strategy in ("momentum", "mean-reversion", "vwap"):
        waiting = sum(min(len(own), trial.config.strategy.lookback) for own in trial.pieces)
        if 2 * waiting > sum(map(len, trial.pieces)):
            notices.append("The strategy waits strategy.lookback events in each segment, which is most of this data.")
    if counts["lots_beyond_book"]:
        notices.append(
            f"At a segment's end, {counts['lots_beyond_book']:,} lots found no visible size, and were closed a tick "
            "beyond the last level. The true cost may be higher."
        )
    if played.metrics["stopped_at"]:
        notices.append(f"The circuit breaker stopped the account at {played.metrics['stopped_at']}.")
    if market.kind == "book" and not len(market.trades.event) and played.metrics["volume"]["maker"]:
        notices.append("The data has no trades, so resting orders fill only when the other side's quote reaches them.")
    return notices + _carried(trial, played)


def _carried(trial: Trial, played: RunResult) -> list[str]:
    lasts, firsts = (
        np.array(own, np.int64)
        for own in ([piece.stop - 1 for piece in trial.pieces[:-1]], [piece.start for piece in trial.pieces[1:]])
    )
    fills, market = played.fills, trial.tape.market
    held: Any = np.append(0, np.cumsum(fills["side"] * fills["lots"]))[np.searchsorted(fills["event"], lasts, "right")]
    if not held.any():
        return []
    jumps = market.mid_half_ticks(firsts) - market.mid_half_ticks(lasts)
    gain = float(trial.setup.contract.money((held * jumps.astype(np.float64)).sum()))
    return [
        f"A position was carried over {np.count_nonzero(held):,} of the data's breaks, which made {money(gain)}. "
        "Where a break is a contract roll, that is not real."
    ]


def of_forecasts(trial: Trial, metrics: Mapping[str, Any]) -> list[str]:
    notices, tape = [], trial.tape
    if seen := metrics["seen_events_traded"]:
        notices.append(f"These results are in-sample: the model learned from {seen:,} of the traded events.")
    if tape.moves is None:
        return notices
    columns = slice(None) if metrics["horizon"] is None else trial.setup.columns[trial.config.strategy.horizon]
    largest = max(
        float(abs(tape.moves[own.start - tape.moves_from :][: len(own), columns]).max()) for own in trial.pieces
    )
    if not largest:
        notices.append("On the validation part the forecasts told nothing of the move, so the expected move is 0.")
    elif not metrics["orders"] and metrics["strategy"] != "maker":
        cause = "no paper account made money" if metrics["strategy"] == "ensemble" else "that never paid for crossing"
        notices.append(
            f"The expected move reached {largest:.2g} ticks, and {cause}. A taker needs the spread, two fees and "
            f"strategy.threshold ({trial.config.strategy.threshold:g}). The maker strategy can use a smaller edge."
        )
    return notices
