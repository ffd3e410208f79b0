"""A run's dataset and its provenance, from one market or several, and from whatever training goes on from."""

from collections.abc import Sequence
from dataclasses import replace

from leadline.data.grid import infer_tick_nanos
from leadline.data.io.file_names import listed
from leadline.data.market import Market
from leadline.features.extra import Extra, fit_columns, require_same_extra, scaled_as, stored_extra
from leadline.features.splits import Split, split_by_time
from leadline.forecast.builtin_predictors import StartPoint
from leadline.forecast.config import ForecastConfig
from leadline.forecast.dataset import Dataset, prepare
from leadline.forecast.models import input_set
from leadline.forecast.pooling import Member, Pool, common_splits, prepare_pool, typical_extra
from leadline.forecast.provenance import Provenance, WarmStart
from leadline.forecast.run import checked_manifest
from leadline.runs.folder import RunFolder
from leadline.runtime.messages import LeadlineError, note, warn


def prepare_one(market: Market, config: ForecastConfig, start: StartPoint) -> tuple[Dataset, Provenance]:
    """Returns the features and labels, in the tick of the run that training goes on from, if there is one."""
    if isinstance(start, RunFolder):
        extra, provenance = _resumed(start, [market])
        inputs = input_set(market.kind, config.model, extra=extra)
        return prepare(market, config, inputs, provenance.tick_nanos), provenance
    parent = start.provenance if start else None
    extra = _extra_for(market, split_by_time(market.ts, config.split), start)
    inputs = input_set(market.kind, config.model, extra=extra)
    data = prepare(market, config, inputs, parent.tick_nanos_for(market) if parent else None)
    _check_warm_start(start, config, data, [(market, data.split)])
    return data, Provenance.of(market, data.split, data.tick_nanos, parent)


def prepare_several(markets: Sequence[Market], config: ForecastConfig, start: StartPoint) -> tuple[Pool, Provenance]:
    """Like `prepare_one`, for several instruments."""
    parts = list(zip(markets, common_splits(markets, config.split), strict=True))
    if isinstance(start, RunFolder):
        extra, provenance = _resumed(start, markets)
    else:
        provenance = _pooled_provenance(parts, start)
        extra = typical_extra([run.extra for run in provenance.instruments])
    inputs = input_set(markets[0].kind, config.model, extra=extra)
    members = [
        Member(market, split, scaled_as(inputs, run.extra), run.tick_nanos)
        for (market, split), run in zip(parts, provenance.instruments, strict=True)
    ]
    pool = prepare_pool(members, config, inputs)
    _check_warm_start(None if isinstance(start, RunFolder) else start, config, pool, parts)
    return pool, provenance


def _pooled_provenance(parts: Sequence[tuple[Market, Split]], start: WarmStart | None) -> Provenance:
    parent, runs = start.provenance if start else None, list[Provenance]()
    for market, split in parts:
        tick_nanos = (parent and parent.tick_nanos_for(market)) or infer_tick_nanos(market, split.train.stop)
        by_name = {column.name: column for column in _extra_for(market, split, start)}
        order = [column.name for column in runs[0].extra] if runs else by_name  # the first market's
        runs.append(replace(Provenance.of(market, split, tick_nanos), extra=tuple(by_name[name] for name in order)))
    return replace(runs[0], peers=tuple(runs[1:]), earlier=parent.lineage if parent else ())


def _resumed(run: RunFolder, markets: Sequence[Market]) -> tuple[Extra, Provenance]:
    manifest, provenance = checked_manifest(run), Provenance.read(run)
    require_same_extra(manifest, run.path, *markets)
    provenance.require_same_events(markets, run.path)
    return stored_extra(manifest), provenance


def _extra_for(market: Market, split: Split, start: WarmStart | None) -> Extra:
    """Scales the market's extra features on its training part, or as the run to start from did."""
    if not start:
        return fit_columns(market, split.train)
    if unused := [name for name in market.extra if name not in {column.name for column in start.extra}]:
        warn(f"The run to start from has no inputs for these features, so they are not used: {listed(unused)}.")
    return (start.provenance and start.provenance.extra_of(market.symbol)) or start.extra


def _check_warm_start(
    start: WarmStart | None, config: ForecastConfig, data: Dataset, parts: Sequence[tuple[Market, Split]]
) -> None:
    if not (start and start.provenance):
        return
    source = config.train.init or "the fold before"
    if data.horizons != start.horizons:
        raise LeadlineError(
            f"From short to long, the horizons are {list(start.horizons)} in {source} and "
            f"{list(data.horizons)} on this data, so its heads do not fit. Train without --init."
        )
    note(f"Starting from the run {source}.")
    for market, split in parts:
        start.provenance.require_unseen_test(market, split)
