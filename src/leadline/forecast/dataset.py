"""A market made ready for training, or refused with the reason."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from leadline.data.grid import infer_tick_nanos
from leadline.data.market import Market, Mask
from leadline.features.labels import UP, Horizon, Labeller, Labels
from leadline.features.sets import FeatureSet
from leadline.features.splits import Split, split_by_time
from leadline.forecast.config import ForecastConfig
from leadline.forecast.horizons import MIN_SPANS_CHOSEN, MIN_SPANS_DEFAULT, wanted_horizons
from leadline.runs.settings import duration_ns
from leadline.runtime.messages import LeadlineError, note
from leadline.runtime.threads import chunks, thread_map

SIZE_STEPS, UNKNOWN_SIZE = 16, -128  # `sizes` are bytes, which count sixteenths
_MIN_VALIDATION_EVENTS = 100


@dataclass(frozen=True)
class Dataset:
    """Features and resets cover the whole market. Labels stop where the test part starts."""

    split: Split
    spans: dict[Horizon, int]  # each horizon's length in events, shortest first
    feature_set: FeatureSet
    tick_nanos: int  # that the features count in
    features: NDArray[np.float32]
    resets: Mask
    labels: Labels  # [events, horizons]
    market: Market
    wanted: tuple[Horizon, ...]  # the horizons, with those that did not fit
    latency_ns: int

    @property
    def horizons(self) -> tuple[Horizon, ...]:
        return tuple(self.spans)

    @property
    def event_bytes(self) -> int:
        return 4 * len(self.feature_set) + 2 * len(self.spans) + 1

    @cached_property
    def sizes(self) -> NDArray[np.int8]:
        """The size head's targets, [events, horizons]: the move after the latency, over the volatility times √span."""
        labeller, sizes = Labeller(self.market, self.split.cuts), np.empty_like(self.labels)
        ticks = self.market.instrument.tick_nanos / self.tick_nanos
        scales = SIZE_STEPS * ticks / np.sqrt(list(self.spans.values()))

        def fill(rows: slice) -> None:
            moves = labeller.move_table(range(rows.start, rows.stop), self.horizons, self.latency_ns)
            inverse_volatility = np.exp(-self.features[rows, self.feature_set.volatility_column])
            for h, steps in enumerate(moves.T):  # in place and a horizon at a time, for speed
                steps *= scales[h]
                steps *= inverse_volatility
                steps.round(out=steps).clip(-127, 127, out=steps)
                sizes[rows, h] = np.fmax(steps, UNKNOWN_SIZE, out=steps)  # which replaces only NaN

        thread_map(fill, chunks(len(sizes), 1 << 19))
        return sizes

    def moves(self, rows: slice, horizon: Horizon) -> tuple[NDArray[np.float64], Mask]:
        """Returns the known moves at these events, in the features' ticks, and which events they are."""
        moves, known = Labeller(self.market, self.split.cuts).moves(range(len(self.market))[rows], horizon, 0)
        return moves * (self.market.instrument.tick_nanos / self.tick_nanos), known

    def without_test(self) -> "Dataset":
        """Returns a view whose features and resets also stop where the test part starts."""
        events = self.split.test.start
        return replace(
            self, features=self.features[:events], resets=self.resets[:events], market=self.market.window(0, events)
        )


def prepare(market: Market, config: ForecastConfig, inputs: FeatureSet, tick_nanos: int | None = None) -> Dataset:
    """Splits and labels the market. Distances count in `tick_nanos`, by default the training part's tick."""
    split = split_by_time(market.ts, config.split)
    labeller = Labeller(market, split.cuts)
    wanted = wanted_horizons(config, [(market, split.train.stop)])
    spans = spans_that_fit(market, labeller, split, config, wanted)

    labels = labeller.labels(range(split.test.start), list(spans))
    problems: dict[Horizon, str] = {}
    for name, part in ("training", split.train), ("validation", split.validation):
        for h, horizon in enumerate(spans):
            column = labels[part, h]
            if not any((np.abs(column[rows]) == UP).any() for rows in chunks(len(column), 1 << 20)):
                problem = f"the mid never moves over horizon {horizon} within a segment of the {name} part"
                problems.setdefault(horizon, problem)
    kept = {horizon: span for horizon, span in spans.items() if horizon not in problems}
    for horizon, problem in problems.items():
        if config.train.horizons or not kept:
            raise LeadlineError(f"{market.symbol}: {problem}. Give more data, or other --horizons.")
        note(f"Horizon {horizon} is left out: {problem}.")

    if problems:
        labels = labels.compress([horizon in kept for horizon in spans], axis=1)
    tick = tick_nanos or infer_tick_nanos(market, split.train.stop)
    features, latency_ns = inputs.compute(market, tick), duration_ns(config.score.latency)
    return Dataset(split, kept, inputs, tick, features, market.resets(), labels, market, wanted, latency_ns)


def spans_that_fit(
    market: Market, labeller: Labeller, split: Split, config: ForecastConfig, wanted: tuple[Horizon, ...]
) -> dict[Horizon, int]:
    chosen = config.train.horizons
    min_spans = MIN_SPANS_CHOSEN if chosen else MIN_SPANS_DEFAULT
    available = split.validation.stop - split.validation.start
    training = range(max(split.train.stop, 1))
    spans = {horizon: labeller.span(training, horizon) for horizon in wanted}
    ordered = sorted(spans, key=lambda horizon: (spans[horizon], labeller.median_duration_ns(training, horizon) or 0))
    deciding = ordered[-1] if chosen else ordered[0]
    if available < (needed := max(min_spans * spans[deciding], _MIN_VALIDATION_EVENTS)) or not split.train.stop:
        raise LeadlineError(
            f"{market.symbol}: too few events to train on. Of {len(market):,}, the validation part has {available:,}, "
            f"and horizon {deciding} needs {needed:,} there. Give more data, or shorter --horizons."
        )
    if not labeller.mid_moves:
        raise LeadlineError(f"{market.symbol}: the mid never moves, so there is nothing to learn. Give more data.")
    if too_long := [horizon for horizon in ordered if min_spans * spans[horizon] > available]:
        note(
            f"Horizons left out: {', '.join(map(str, too_long))}. The validation part has {available:,} events, and "
            f"must be {min_spans} times as long as a horizon."
        )
    return {horizon: spans[horizon] for horizon in ordered if horizon not in too_long}
