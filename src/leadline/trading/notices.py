"""What a reader must know before trusting a backtest's numbers."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leadline.data.crypto import is_perpetual
from leadline.data.io.file_names import listed
from leadline.data.market import DAY_NS, NANO, Market, from_nanos, iso
from leadline.forecast.provenance import Provenance
from leadline.report.formatting import duration, money
from leadline.runs.settings import duration_ns
from leadline.trading.account_backtest import AccountBacktest, AccountResult
from leadline.trading.carried import carried_over_breaks
from leadline.trading.config import BacktestConfig, RiskConfig, risk_rules
from leadline.trading.contract import Contract
from leadline.trading.simulator.structs import LIQUIDITY, Records

NO_FEES = (
    "No fee was given, which flatters every strategy. Give --maker-fee and --taker-fee, in money per contract, or "
    "--maker-rate and --taker-rate, as shares of the value."
)
NOT_REPEATABLE = (
    "The strategy gave another result when it ran again on the same events, so other latencies and fees are left out. "
    "It draws random numbers, or remembers events outside `state`, where later passes and other settings see them."
)
NO_TRADES = "The data has no trades, so resting orders fill only when the other side's quote reaches them."
_FUNDING_NS = DAY_NS // 3  # most venues settle at 00:00, 08:00 and 16:00 UTC
_MIN_PLAUSIBLE_FEE = 1e-7  # as a share of the value. Index futures pay about fifty times that.


def about_models(market: Market, runs: Sequence[Provenance]) -> list[str]:
    notices = [run.look_ahead_notice(market) for run in runs]
    others = [listed(run.symbols) for run in runs if market.symbol not in run.symbols]
    notices += [f"The model learned from {symbol}, and trades {market.symbol} here." for symbol in others]
    return list(dict.fromkeys(filter(None, notices)))


def about_settings(config: BacktestConfig, unused: set[str]) -> list[str]:
    is_rule = re.compile(r"risk\.|costs\.volume_share").match  # one that is off needs no effect
    stated = {name: value for name, value in config.stated().items() if value != "conservative"}  # as bars' queues are
    names = [name for name, value in stated.items() if name in unused and (value or not is_rule(name))]
    return [f"These settings have no effect on this strategy and kind of data: {', '.join(names)}."] if names else []


def _fee_in_ticks(account: AccountBacktest) -> str:
    contract, fee = account.contract, account.config.costs.taker_fee
    if not fee or contract.is_inverse:
        return ""
    ticks = fee / (contract.multiplier * contract.tick_nanos / NANO)
    return f" At a multiplier of {contract.multiplier:g}, the taker's fee is {ticks:,.2f} ticks."


def about_forecasts(account: AccountBacktest, result: AccountResult, seen_events: int) -> list[str]:
    notices, inputs = [], account.simulation.inputs
    if seen_events:
        notices.append(f"These results are in-sample: the model learned from {seen_events:,} of the traded events.")
    if inputs.moves is None:
        return notices
    moves = inputs.moves if account.signal_column is None else inputs.moves[:, account.signal_column]
    traded_moves = (moves[segment.start - inputs.moves_from :][: len(segment)] for segment in account.segments)
    by_part = [abs(part).amax(0).tolist() if hasattr(part, "amax") else abs(part).max(0) for part in traded_moves]
    by_column = np.max([np.atleast_1d(own) for own in by_part], 0)
    if not (largest := float(by_column.max())):
        notices.append("On the validation part the forecasts told nothing of the move, so the expected move is 0.")
    elif not result.metrics["orders"] and account.strategy_name in ("taker", "ensemble"):
        cause = "no member made money" if account.strategy_name == "ensemble" else "that never paid for crossing"
        notices.append(
            f"The expected move reached {largest:,.{2 * (largest < 10)}f} ticks, and {cause}. A taker needs the "
            f"spread, two fees and strategy.threshold ({account.config.strategy.threshold:g}).{_fee_in_ticks(account)}"
        )
    elif not result.metrics["orders"] and account.simulation.options.program:
        reached = zip(account.simulation.horizons, by_column.tolist(), strict=False)  # `p_up` follows
        moved = (f"expected_move[{index}] (horizon {key}) {ticks:.2f}" for index, (key, ticks) in enumerate(reached))
        notices.append(f"The strategy sent no order. The largest forecasts, in ticks, were: {', '.join(moved)}.")
    return notices


def about_data(market: Market) -> list[str]:
    notices = []
    if not market.instrument.has_sizes:
        notices.append(
            "The quotes have no sizes, so the depth was unknown. A taker got its whole size at the quote, which may "
            "flatter a large order. A resting order had no place in a queue: it filled only if the market went past it."
        )
    if widened := market.counts.get("widened_locked_books"):
        notices.append(
            f"{widened:,} books that rounding had locked were traded at a spread of two ticks, which is more than the "
            "true one. A trade filled a resting order only if it went past its price."
        )
    if market.sample_ns:
        notices.append(
            "This data only samples the book, so an order that took got the prices of the next sample, and not the "
            "last."
        )
    return notices


def about_venue(account: AccountBacktest, result: AccountResult) -> list[str]:
    market, notices = account.market, []
    if market.instrument.is_pro_rata and market.kind == "book" and result.metrics["volume"]["maker"]:
        notices.append(
            f"The exchange matches {market.symbol} partly pro rata, and the simulator first in, first out. Real "
            "resting orders would fill at other times and in other sizes."
        )
    were_given = "funding_files_unused" in market.counts
    if len(market.funding.ts) or were_given or is_perpetual(market.symbol, market.venue):
        last_ts, known = market.ts[account.segments[-1].stop - 1], market.funding.ts
        usual = np.arange(account.first_ts // _FUNDING_NS + 1, last_ts // _FUNDING_NS + 1) * _FUNDING_NS
        positions = np.append(0, np.cumsum(result.fills["side"] * result.fills["lots"]))
        held = usual[positions[np.searchsorted(result.fills["ts"], usual)] != 0]
        is_unknown = np.searchsorted(known, held - _FUNDING_NS, "right") == np.searchsorted(known, held + _FUNDING_NS)
        if is_unknown.any():
            advice = "Reading says why the rates given were not used" if were_given else "Give its rates with the data"
            notices.append(
                f"A position was held over {np.count_nonzero(is_unknown):,} of a perpetual's usual funding times that "
                f"have no rate, so no funding was paid there. {advice}."
            )
    return notices


def about_costs(account: AccountBacktest, result: AccountResult, swept: list[str]) -> list[str]:
    costs, market, contract = account.config.costs, account.market, account.contract
    notices = [NO_FEES]
    if costs.states_a_fee:
        notices = [
            f"Some fills are a {kind}'s, and that fee was left at zero. Give --{kind}-fee or --{kind}-rate."
            for kind in LIQUIDITY
            if result.metrics["volume"][kind] and not costs.states_fee_of(kind)
        ]
    notional = abs(contract.lot_worth(market.mid_half_ticks(slice(1))[0])) * contract.cash_unit / market.lot_size
    for kind, fee in zip(LIQUIDITY, (costs.maker_fee, costs.taker_fee), strict=True):
        if 0 < abs(fee) < _MIN_PLAUSIBLE_FEE * notional:
            notices.append(
                f"A {kind} fee of {fee:g} is next to nothing on a contract worth {money(notional)}. If it is a share "
                f"of the value, give it as --{kind}-rate."
            )
    if market.kind == "book" and duration_ns(costs.latency) < (delay_ns := market.feed_delay_ns or 0):
        notices.append(
            f"The latency, {costs.latency}, is under the feed's own delay of {duration(delay_ns / 1e9)}, so orders "
            "meet books that were gone before anyone here saw them. Give a --latency that includes that delay."
        )
    if swept and not result.metrics["orders"]:
        notices.append("The sweep's choice never trades here. Look at the other settings in its table.")
    if chosen := ", ".join(name for name in swept if name.startswith("costs.")):
        notices.append(f"The sweep also chose {chosen}. It favours the lowest costs, which may not be yours.")
    return notices


def about_trading(account: AccountBacktest, result: AccountResult) -> list[str]:
    market, contract, segments, metrics = account.market, account.contract, account.segments, result.metrics
    counts, table_rows, notices = result.account["counts"], len(account.simulation.options.order_table), []
    if (outside := table_rows - counts["orders"]) > 0:
        notices.append(
            f"{outside:,} of {table_rows:,} orders met no market, and were left out: they fall in a break, or outside "
            f"the traded events, {iso(account.first_ts)} to {iso(market.ts[segments[-1].stop - 1])}."
        )
    if waited := counts["waited_for_book"]:
        notices.append(f"{waited:,} orders arrived while the market seemed closed or had no usable book, and waited.")
    if (user := result.user_account) is not None and (user["delayed"] or user["dropped"]):
        notices.append(
            f"So many orders were in flight that limit orders waited {user['delayed']:,} times for room, and "
            f"{user['dropped']:,} market or IOC orders were not sent. More `slots=` give more room."
        )
    if cut := counts["cut_by_volume"]:
        notices.append(
            f"{cut:,} times an order got less than it asked for, since only {account.config.costs.volume_share:.3g} of "
            "a bar's volume can fill (costs.volume_share). The rest of a market order expires."
        )
    if cuts := cuts_by_rule(counts, account.config.risk, contract):
        largest = contract.quantities(np.array(result.max_position_lots))
        notices += [f"{cut.rule} cut the size {cut.times:,} times. {cut.advice}" for cut in cuts]
        notices[-1] += f" The largest position was {largest:,.10g}."
    exits = {name: metrics["forced_exits"][name] for name in ("trailing_stop", "holding_time", "margin")}
    if any(exits.values()):
        listed = ", ".join(f"{count:,} by {name.replace('_', ' ')}" for name, count in exits.items() if count)
        kept = f", and kept them closed at {counts['blocked']:,} events" if counts["blocked"] else ""
        notices.append(f"Risk rules closed {'or cut ' * bool(exits['margin'])}positions ({listed}){kept}.")
    if held := metrics["final_position"]:
        notices.append(f"A position of {held:,.10g} is still open. It is marked at the mid, with no cost to close it.")
    if account.strategy_name in ("momentum", "mean-reversion", "vwap"):
        waiting = sum(min(len(segment), account.config.strategy.lookback) for segment in segments)
        if 2 * waiting > sum(map(len, segments)):
            notices.append("The strategy waits strategy.lookback events in each segment, which is most of this data.")
    if counts["lots_beyond_book"]:
        notices.append(
            f"At a segment's end, a quantity of {contract.quantities(counts['lots_beyond_book']):,.10g} found no "
            "visible size, and was closed a tick beyond the last level. The true cost may be higher."
        )
    if metrics["stopped_at"]:
        notices.append(f"The circuit breaker stopped the account at {metrics['stopped_at']}.")
    if market.kind == "book" and not len(market.tape.event) and metrics["volume"]["maker"]:
        notices.append(NO_TRADES)
    return notices + _about_carried_positions(account, result)


class SizeCut(NamedTuple):
    rule: str
    times: int
    advice: str


def cuts_by_rule(counts: Records, risk: RiskConfig, contract: Contract) -> list[SizeCut]:
    """Returns the risk rules that cut an account's size. Each cut counts under the tightest rule."""
    limit, lot = f"The position limit of {risk.position_limit}", from_nanos(contract.lot_nanos)
    rules = {
        "cut_by_limit": (limit, "Raise risk.position_limit, or set it off."),
        "cut_by_kelly": ("The Kelly cap", f"It starts at one lot, which is {lot}. Set risk.kelly=off to lift it."),
        "cut_by_margin": ("The margin", "Raise risk.equity."),
    }
    return [SizeCut(rule, int(counts[name]), advice) for name, (rule, advice) in rules.items() if counts[name]]


def _about_carried_positions(account: AccountBacktest, result: AccountResult) -> list[str]:
    carried = carried_over_breaks(account, result)
    if not carried.breaks:
        return []
    held = f"A position was carried over {carried.breaks:,} of the data's breaks, which made {money(carried.gain)}."
    if risk_rules(account.strategy_name, account.config).flat_at_end:
        return [f"{held} No one could foresee those. To close before each day's end, give --hours."]
    if not len(carried.rolls):
        return [held]
    return [f"{held} Of that, {money(carried.roll_gain)} is the gap between two contracts at a roll, and is not real."]
