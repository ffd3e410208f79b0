"""One dataset from several instruments, all split at the same times, so that none's future teaches another's past.

Its arrays are every training part and then every validation part, end to end. They lie in files with no name, and are
written an instrument at a time, so that memory does not grow with the number of instruments.
"""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadline.data.clock import parse_time_ns
from leadline.data.config import SplitConfig
from leadline.data.io.file_names import listed
from leadline.data.market import DAY_NS, Market, Mask, iso, require_distinct
from leadline.features.extra import Extra
from leadline.features.labels import Horizon, Labeller
from leadline.features.sets import FeatureSet
from leadline.features.splits import Split, split_by_time
from leadline.forecast.config import ForecastConfig
from leadline.forecast.dataset import Dataset, spans_that_fit
from leadline.forecast.horizons import wanted_horizons
from leadline.runs.settings import duration_ns
from leadline.runtime.files import cache_folder, write_errors
from leadline.runtime.messages import LeadlineError
from leadline.runtime.threads import chunks

_SAMPLED_EVENTS = 2_000_000  # to place the cuts
_MIN_PART_EVENTS = 100
_CHUNK_EVENTS = 1 << 16


@dataclass(frozen=True)
class Member:
    """One instrument of a pool. Its features count in its own tick, and its extra ones have their own scales."""

    market: Market
    split: Split
    feature_set: FeatureSet
    tick_nanos: int

    def dataset(self, spans: dict[Horizon, int], wanted: tuple[Horizon, ...], latency_ns: int) -> Dataset:
        market, split, tick = self.market, self.split, self.tick_nanos
        labels = Labeller(market, split.cuts).labels(range(split.test.start), list(spans))
        features = self.feature_set.compute(market, tick)
        return Dataset(
            split, spans, self.feature_set, tick, features, market.resets(), labels, market, wanted, latency_ns
        )


@dataclass(frozen=True)
class Pool(Dataset):
    """It has no test part. `market` and `tick_nanos` are the first member's."""

    members: Sequence[Member]
    stored_sizes: NDArray[np.int8] | None  # if the features have the volatility

    @property
    def sizes(self) -> NDArray[np.int8]:
        assert self.stored_sizes is not None
        return self.stored_sizes

    def dataset_of(self, member: Member) -> Dataset:
        return member.dataset(self.spans, self.wanted, self.latency_ns)

    def moves(self, rows: slice, horizon: Horizon) -> tuple[NDArray[np.float64], Mask]:
        """Returns the known moves at these training events, each instrument's over their own root mean square."""
        events, first, parts = np.arange(rows.start, rows.stop, rows.step), 0, []
        for member in self.members:
            own = events[(events >= first) & (events < first + member.split.train.stop)] - first
            moves, known = Labeller(member.market, member.split.cuts).moves(own, horizon, 0)
            parts.append((moves / root_mean_square(moves), known))
            first += member.split.train.stop
        return np.concatenate([moves for moves, _ in parts]), np.concatenate([known for _, known in parts])

    def without_test(self) -> "Pool":
        return self


def root_mean_square(moves: NDArray[np.float64]) -> float:
    """Leaves out NaN, and is 1 if nothing moved."""
    return float(np.sqrt(np.nansum(np.square(moves)) / max(np.count_nonzero(~np.isnan(moves)), 1))) or 1.0


def require_poolable(markets: Sequence[Market]) -> None:
    require_distinct(markets)

    def traits(market: Market) -> dict[str, object]:
        return {
            "one is a book and the other bars": market.kind,
            "only one has sizes": market.instrument.has_sizes,
            "their extra features differ": {name: feature.sign for name, feature in market.extra.items()},
        }

    for market in markets[1:]:
        if problems := [what for what, value in traits(market).items() if value != traits(markets[0])[what]]:
            raise LeadlineError(f"One model cannot learn from {markets[0].symbol} and {market.symbol}: {problems[0]}.")


def common_splits(markets: Sequence[Market], config: SplitConfig) -> list[Split]:
    """Returns each market's parts. The shares are of all their events together."""
    step = sum(map(len, markets)) // _SAMPLED_EVENTS + 1
    ts = np.sort(np.concatenate([market.ts[::step] for market in markets]))
    cuts = split_by_time(ts, config).cuts
    # A cut between two days moves to midnight, since the day's first event may not be in the sample.
    times = [day if (day := ts[cut] // DAY_NS * DAY_NS) > ts[max(cut - 1, 0)] else ts[cut] for cut in cuts]
    times[1] = times[1] if config.test_from is None else parse_time_ns(config.test_from)
    splits = []
    for market in markets:
        first, second = np.searchsorted(market.ts, times).tolist()
        splits.append(Split(slice(0, first), slice(first, second), slice(second, len(market))))
    for name in "training", "validation", "test":
        sizes = [split.parts()[name].stop - split.parts()[name].start for split in splits]
        if short := [market.symbol for market, size in zip(markets, sizes, strict=True) if size < _MIN_PART_EVENTS]:
            raise LeadlineError(
                f"All instruments are split at {iso(times[0])} and {iso(times[1])}, which leaves {listed(short)} under "
                f"{_MIN_PART_EVENTS} events in the {name} part. Give instruments that cover the same period."
            )
    return splits


def typical_extra(extras: Sequence[Extra]) -> Extra:
    """Returns the median centre and scale of each extra feature, for an instrument that the run never saw."""
    return tuple(
        columns[0]._replace(
            centre=float(np.median([column.centre for column in columns])),
            scale=float(np.median([column.scale for column in columns])),
        )
        for columns in zip(*extras, strict=True)
    )


def prepare_pool(members: Sequence[Member], config: ForecastConfig, inputs: FeatureSet) -> Pool:
    """The member of median length decides which horizons fit, and how many events a duration spans."""
    wanted = wanted_horizons(config, [(member.market, member.split.train.stop) for member in members])
    median = sorted(members, key=lambda member: len(member.market))[len(members) // 2]
    spans = spans_that_fit(median.market, Labeller(median.market, median.split.cuts), median.split, config, wanted)
    latency_ns = duration_ns(config.score.latency)
    folder = config.cache.dir.expanduser() if config.cache.dir else cache_folder()
    features, resets, labels, *sizes = _write_end_to_end(members, (spans, wanted, latency_ns), folder)
    first, stop = sum(member.split.train.stop for member in members), len(resets)
    split, lead = Split(slice(0, first), slice(first, stop), slice(stop, stop)), members[0]
    arrays, stored_sizes = (features, resets, labels), sizes[0] if sizes else None
    return Pool(split, spans, inputs, lead.tick_nanos, *arrays, lead.market, wanted, latency_ns, members, stored_sizes)


def _write_end_to_end(
    members: Sequence[Member], targets: tuple[dict[Horizon, int], tuple[Horizon, ...], int], folder: Path
) -> list[NDArray[Any]]:
    """Returns the features, resets, labels and any sizes, mapped from their files."""
    places = [0, sum(member.split.train.stop for member in members)]  # of the next training and validation part
    with write_errors(folder), ExitStack() as stack:
        folder.mkdir(parents=True, exist_ok=True)
        files = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(4)]
        for member in members:
            data = member.dataset(*targets).without_test()
            data.resets[member.split.validation.start] = True  # in the pool, another instrument comes before it
            has_sizes = data.feature_set.volatility_column is not None
            columns: list[NDArray[Any]] = [
                data.features,
                data.resets,
                data.labels,
                *([data.sizes] if has_sizes else []),
            ]
            for index, part in enumerate((member.split.train, member.split.validation)):
                for file, column in zip(files, columns, strict=False):
                    file.seek(places[index] * column[:1].nbytes)
                    for rows in chunks(part.stop - part.start, _CHUNK_EVENTS):
                        file.write(column[part][rows].tobytes())
                    file.flush()
                places[index] += part.stop - part.start
        return [
            np.asarray(np.memmap(file, column.dtype, "r", shape=(places[1], *column.shape[1:])))
            for file, column in zip(files, columns, strict=False)
        ]
