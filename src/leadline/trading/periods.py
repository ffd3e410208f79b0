"""Which events a backtest trades, and on which a sweep chooses."""

from collections.abc import Sequence
from dataclasses import dataclass

from leadline.data.config import SplitConfig
from leadline.data.market import Market
from leadline.features.splits import split_by_time
from leadline.forecast.provenance import leave_out_seen, seen_events
from leadline.runtime.errors import LeadlineError
from leadline.trading.choices import Model
from leadline.trading.config import BacktestConfig

_NOTHING = slice(0, 0)


@dataclass(frozen=True)
class Periods:
    traded: list[slice]
    validation: slice
    seen: int  # how many of the market's events a run learned from

    @property
    def first(self) -> int:
        return min(int(own.start) for own in (*self.traded, self.validation) if own.start < own.stop)


def choose_periods(market: Market, models: Sequence[Model], config: BacktestConfig, *, sweeps: bool) -> Periods:
    insists = config.backtest.include_seen
    if sweeps and insists:
        raise LeadlineError("A sweep is reported on the test part alone, so it cannot go with --include-seen.")
    seen, trained_until = _seen(market, models, announce=not insists)
    count, validation = seen.stop - seen.start, slice(trained_until, seen.stop)
    unseen = [own for own in (slice(0, seen.start), slice(seen.stop, len(market))) if own.start < own.stop]
    if not (unseen or insists):
        raise LeadlineError("Between them, the runs learned from all of these events. Give later data.")
    runs_split = validation.start < validation.stop < len(market)
    if config.split != SplitConfig() and (runs_split or not sweeps):
        raise LeadlineError("The split's settings place a sweep's parts on data that no run has seen. Leave them out.")
    if not sweeps:
        return Periods([slice(0, len(market))] if insists else unseen, _NOTHING, count)
    if runs_split:
        return Periods(unseen[-1:], validation, count)

    start, stop = unseen[-1].start, unseen[-1].stop
    first, second = (start + cut for cut in split_by_time(market.ts[start:stop], config.split).cuts)
    if not first < second < stop:
        raise LeadlineError(f"{market.symbol}: {stop - start:,} events are too few to split for a sweep.")
    return Periods([slice(second, stop)], slice(first, second), count)


def _seen(market: Market, models: Sequence[Model], *, announce: bool) -> tuple[slice, int]:
    """The span of what any run learned from, and where their training parts end."""
    find = leave_out_seen if announce else seen_events
    spans = [own for model in models if (own := find(model._trained_on, market)).start < own.stop]
    if not spans:
        return _NOTHING, 0
    seen = slice(min(own.start for own in spans), max(own.stop for own in spans))
    return seen, max(seen.start, *(seen_events(own._trained_on, market, "validation_from_ts").stop for own in models))
