"""What trading takes from the runs that it is given: default settings, the contract, and which events are unseen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias, runtime_checkable

from leadline.data.cme import cme_multiplier, looks_like_future
from leadline.data.config import SplitConfig, with_latest_tuning
from leadline.data.crypto import crypto_contract
from leadline.data.grid import FROM_VENUE
from leadline.data.market import (
    BOOK_GAP_NS,
    SYNTHETIC_SYMBOL,
    UNKNOWN_MULTIPLIER,
    Market,
    MarketKind,
    bar_gap_ns,
    require_market,
    to_nanos,
)
from leadline.features.splits import split_by_time
from leadline.forecast.provenance import Provenance, span_of
from leadline.runs.settings import Settings, build_config, duration_ns
from leadline.runtime.messages import LeadlineError
from leadline.trading.config import BacktestConfig
from leadline.trading.contract import Contract, require_in_range
from leadline.trading.paper_agent import LiveAgent
from leadline.trading.strategy import Strategy

if TYPE_CHECKING:
    from leadline.forecast.forecaster import Forecaster


@runtime_checkable
class TradingAgent(Protocol):
    """A trained model that is a strategy by itself."""

    provenance: Provenance
    kind: MarketKind
    trading_config: BacktestConfig  # the costs and risk rules that it trained under

    @property
    def strategy(self) -> Strategy: ...

    def live(self) -> LiveAgent: ...


TrainedModel: TypeAlias = "Forecaster | TradingAgent"
UNKNOWN_TICK = "The run learned from prices on no grid, so what a trade costs is unknown. Give the real tick_size=."


def backtest_config(models: Sequence[TrainedModel], settings: Settings) -> BacktestConfig:
    """Returns the checked configuration. The first model's own settings are the defaults."""
    inherited = _inherited_settings(models[0]) if models else {}
    configs = [model.trading_config if isinstance(model, TradingAgent) else model.run.config for model in models]
    return with_latest_tuning(build_config(BacktestConfig, inherited, settings), *(config.tuned for config in configs))


def _inherited_settings(model: TrainedModel) -> Settings:
    """A forecaster passes on the latency that it was scored with, and an agent its costs and risk rules."""
    if not isinstance(model, TradingAgent):
        return {"costs.latency": model.run.config.score.latency}
    stated = model.trading_config.stated()
    return {name: value for name, value in stated.items() if name != "costs.multiplier"}


def contract_of(market: Market, config: BacktestConfig, models: Sequence[TrainedModel]) -> tuple[Contract, list[str]]:
    """Returns the market's contract, and a notice if its multiplier is not known."""
    require_market(market)
    instrument = market.instrument
    is_inverse, origin = _is_inverse(config, by_data=instrument.is_inverse), instrument.origins.get("multiplier")
    is_known = instrument.has_multiplier and (is_inverse or origin != FROM_VENUE)
    from_data = config.data.multiplier or (instrument.multiplier if is_known else None)
    multiplier, notices = _choose_multiplier(config, models, market.symbol, from_data, is_inverse=is_inverse)
    if notices and (is_inverse or origin == UNKNOWN_MULTIPLIER):
        _require_no_money(config, market.symbol)
    contract = Contract.of(market, multiplier, is_inverse=is_inverse)
    require_in_range(contract, market)
    return contract, [] if market.synthetic else notices


def live_contract_of(
    config: BacktestConfig, models: Sequence[TrainedModel], *, bars: bool
) -> tuple[Contract, list[str]]:
    """Like `contract_of`, with no market: the instrument is the first run's, or the one that the settings describe."""
    kinds: set[MarketKind] = {
        model.kind if isinstance(model, TradingAgent) else model.feature_set.kind for model in models
    } | ({"bars"} if bars else set())
    if len(kinds) > 1:
        raise LeadlineError("A run that learned from books cannot trade bars, or beside one that learned from bars.")
    data, run = config.data, models[0].provenance if models else None
    tick_nanos = to_nanos(data.tick_size) if data.tick_size else run and run.tick_nanos
    lot_nanos = to_nanos(data.lot_size) if data.lot_size else run and run.lot_nanos
    if not (tick_nanos and lot_nanos):
        raise LeadlineError("Without a run, a paper account needs tick_size= and lot_size=.")
    if run and run.spread_nanos == 0 and not data.tick_size:
        raise LeadlineError(UNKNOWN_TICK)
    spread_ticks = max((run.spread_nanos or 0) // tick_nanos, 1) if run and tick_nanos == run.tick_nanos else 1
    # With a tick size of its own, it may be another instrument than the run's.
    symbol = run.symbol if run and is_tick_of_run(tick_nanos, run) else "The instrument"
    crypto = crypto_contract(symbol, run.venue) if run and symbol == run.symbol else None
    by_data = bool(crypto and crypto.is_inverse) or bool(run and run.is_inverse and symbol == run.symbol)
    is_inverse = _is_inverse(config, by_data=by_data)
    listed = cme_multiplier(symbol, run.publisher) if run else None
    if run and is_inverse and not run.multiplier:
        listed = crypto.size if crypto else None
    multiplier, notices = _choose_multiplier(config, models, symbol, data.multiplier or listed, is_inverse=is_inverse)
    if notices and (is_inverse or crypto or (run and looks_like_future(symbol, run.first_ts))):
        _require_no_money(config, symbol)
    contract = Contract(kinds.pop() if kinds else "book", tick_nanos, lot_nanos, multiplier, spread_ticks, is_inverse)
    return contract, [] if symbol == SYNTHETIC_SYMBOL else notices


def is_tick_of_run(tick_nanos: int, run: Provenance) -> bool:
    """Returns whether this can be the tick of the run's own instrument, as any can if its prices lay on no grid."""
    had_no_grid = run.tick_nanos == 1 if run.spread_nanos is None else not run.spread_nanos
    return had_no_grid or tick_nanos in (run.tick_nanos, run.spread_nanos)


def live_gap_ns(config: BacktestConfig, models: Sequence[TrainedModel], kind: MarketKind) -> int:
    """Returns the silence that ends a paper account's segment: as set, as the first run's data had, or the default."""
    if config.data.max_gap:
        return duration_ns(config.data.max_gap)
    default_ns = bar_gap_ns(duration_ns(config.data.bar_interval or "0s")) if kind == "bars" else BOOK_GAP_NS
    return (models[0].provenance.gap_ns if models else None) or default_ns


def _is_inverse(config: BacktestConfig, *, by_data: bool) -> bool:
    return config.costs.contract == "inverse" if config.costs.contract else by_data


def _choose_multiplier(
    config: BacktestConfig, models: Sequence[TrainedModel], symbol: str, from_data: float | None, *, is_inverse: bool
) -> tuple[float, list[str]]:
    """A setting wins, then one that an agent trained under, then the data's own, then what a run's data had."""
    same_symbol = [model for model in models if symbol in model.provenance.symbols]
    of_agents = [model.trading_config.costs.multiplier for model in same_symbol if isinstance(model, TradingAgent)]
    runs = [model.provenance.of_symbol(symbol) for model in same_symbol]
    of_runs = [run.multiplier for run in runs if is_inverse or not run.is_inverse]
    if multiplier := next(filter(None, (config.costs.multiplier, *of_agents, from_data, *of_runs)), None):
        return multiplier, []
    advice = "That suits shares and coins; for a future, give --multiplier."
    if is_inverse:
        advice = "Give the contract's size in the quote currency with --multiplier."
    return 1.0, [f"The instrument has no known multiplier, so 1 is used. {advice}"]


def _require_no_money(config: BacktestConfig, symbol: str) -> None:
    """Without a multiplier the P&L counts points of price, and no fee in money can be taken from that."""
    if config.costs.maker_fee or config.costs.taker_fee:
        raise LeadlineError(
            f"{symbol} seems to be a future, and its multiplier is not known, so a fee per contract cannot be set "
            "against its P&L. Give the money that a point is worth with --multiplier (1 for a share)."
        )


@dataclass(frozen=True)
class Periods:
    """Which events a backtest trades, and on which a sweep chooses its setting."""

    traded: list[slice]
    validation: slice  # empty without a sweep
    seen_events: int  # how many of the market's events a run learned from


def choose_periods(market: Market, models: Sequence[TrainedModel], config: BacktestConfig, *, sweeps: bool) -> Periods:
    include_seen, runs = config.backtest.include_seen, [model.provenance for model in models]
    if sweeps and include_seen:
        raise LeadlineError("A sweep is reported on the test part alone, so it cannot go with --include-seen.")
    seen = span_of([run.seen_events(market) if include_seen else run.leave_out_seen(market) for run in runs])
    seen_count = seen.stop - seen.start
    unseen = [part for part in (slice(0, seen.start), slice(seen.stop, len(market))) if part.start < part.stop]
    if not (unseen or include_seen):
        raise LeadlineError("Between them, the runs learned from all of these events. Give later data.")

    validation = slice(max([seen.start, *(run.training_events(market).stop for run in runs)]), seen.stop)
    runs_have_split = validation.start < validation.stop < len(market)
    if config.split != SplitConfig() and (runs_have_split or not sweeps):
        raise LeadlineError("The split's settings place a sweep's parts on data that no run has seen. Leave them out.")
    if not sweeps:
        return Periods([slice(0, len(market))] if include_seen else unseen, slice(0, 0), seen_count)
    if runs_have_split:
        return Periods(unseen[-1:], validation, seen_count)
    start, stop = unseen[-1].start, unseen[-1].stop
    validation_start, test_start = (start + cut for cut in split_by_time(market.ts[start:stop], config.split).cuts)
    if not validation_start < test_start < stop:
        raise LeadlineError(f"{market.symbol}: {stop - start:,} events are too few to split for a sweep.")
    return Periods([slice(test_start, stop)], slice(validation_start, test_start), seen_count)
