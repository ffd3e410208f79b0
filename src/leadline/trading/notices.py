"""What a reader must know before trusting a backtest's numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from leadline.data.market import iso
from leadline.report.numbers import duration, money
from leadline.runtime.settings import duration_ns
from leadline.sim.codes import LIQUIDITY
from leadline.sim.trial import Played, Trial
from leadline.trading.choices import NO_FEES, has_fees


def of_costs(trial: Trial, played: Played, swept: list[str]) -> list[str]:
    costs, market, notices = trial.config.costs, trial.tape.market, []
    if not has_fees(trial.config):
        notices.append(NO_FEES)
    else:
        notices += [
            f"Some fills are a {kind}'s, and that fee was left at zero. Give --{kind}-fee."
            for kind in LIQUIDITY
            if played.metrics["volume"][kind] and not {f"{kind}_fee", f"{kind}_rate"} & costs.model_fields_set
        ]
    if market.kind == "book" and duration_ns(costs.latency) < (delay := market.feed_delay_ns or 0):
        notices.append(
            f"The latency, {costs.latency}, is under the feed's own delay of {duration(delay / 1e9)}, so orders meet "
            "books that were gone before anyone here saw them. Give a --latency that includes that delay."
        )
    if chosen := [name for name in swept if name.startswith("costs.")]:
        notices.append(
            f"The sweep also chose {', '.join(chosen)}. It favours the lowest costs, which may not be yours."
        )
    return notices


def of_trading(trial: Trial, played: Played) -> list[str]:
    counts, market, notices = played.account["counts"], trial.tape.market, []
    if (outside := len(trial.team.file) - counts["orders"]) > 0:
        span = f"{iso(market.ts[trial.pieces[0].start])} to {iso(market.ts[trial.pieces[-1].stop - 1])}"
        notices.append(
            f"{outside:,} of {len(trial.team.file):,} orders met no market, and were left out: they fall in a "
            f"break, or outside the traded events, {span}."
        )
    if counts["capped"]:
        notices.append(
            f"The position limit, the Kelly cap or the margin cut the target position at {counts['capped']:,} events. "
            "The Kelly cap starts at one lot; --set risk.kelly=off lifts it."
        )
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


def _carried(trial: Trial, played: Played) -> list[str]:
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
