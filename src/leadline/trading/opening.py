"""Opening a paper account, for a run's instrument or for one that the user describes."""

from collections.abc import Sequence

from leadline.data.market import BOOK_GAP_NS, SYNTHETIC_SYMBOL, MarketKind, bar_gap_ns, to_nanos
from leadline.runs.settings import duration_ns
from leadline.runtime.errors import LeadlineError
from leadline.trading import choices
from leadline.trading.config import BacktestConfig, unused_settings
from leadline.trading.contract import Contract, require_linear
from leadline.trading.notices import of_settings
from leadline.trading.paper import Paper


def open_paper(runs: Sequence[choices.Model], config: BacktestConfig, *, bars: bool) -> Paper:
    if len(models := choices.forecasters(runs)) < len(runs):
        raise LeadlineError("A paper account takes a forecaster's run, not an agent's.")
    strategy, data = choices.strategy_of(config, models), config.data
    kinds: set[MarketKind] = {own._model.features.kind for own in models} | ({"bars"} if bars else set())
    if len(kinds) > 1:
        raise LeadlineError("A run that learned from books cannot trade bars, or beside one that learned from bars.")
    kind: MarketKind = kinds.pop() if kinds else "book"
    known = models[0]._trained_on if models else {}
    tick = to_nanos(data.tick_size) if data.tick_size else known.get("tick_nanos")
    lot = to_nanos(data.lot_size) if data.lot_size else known.get("lot_nanos")
    if not (tick and lot):
        raise LeadlineError("Without a run, a paper account needs tick_size= and lot_size=.")
    # With its own tick size, it may be another instrument than the run's.
    symbol = known["symbol"] if known and tick == known["tick_nanos"] else "The instrument"
    if known and not config.costs.linear:
        require_linear(symbol, known["venue"])
    multiplier = choices.multiplier_of(config, models, symbol, data.multiplier)
    contract = Contract(kind, tick, lot, multiplier or 1.0)

    setup, signals = choices.set_up(models, strategy, contract, [config.strategy.horizon])
    bar_ns = duration_ns(data.bar_interval) if data.bar_interval else 0
    usual_gap_ns = known.get("gap_ns") or (bar_gap_ns(bar_ns) if kind == "bars" else BOOK_GAP_NS)
    account = Paper(setup, config, signals, duration_ns(data.max_gap) if data.max_gap else usual_gap_ns)
    notices = [] if choices.has_fees(config) else [choices.NO_FEES]
    notices += of_settings(config, unused_settings(setup.strategy, kind, forecasts=bool(signals)))
    choices.warn_all(notices + ([] if multiplier or symbol == SYNTHETIC_SYMBOL else [choices.no_multiplier(symbol)]))
    return account
