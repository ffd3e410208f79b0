"""A walk-forward validation from start to end: planning its folds, running them, and saving the result."""

import json
from collections.abc import Sequence
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from leadline.data.market import Ints, Market
from leadline.report.research import validation_report
from leadline.research.experiment import SPACE_PREFIX, Experiment
from leadline.research.request import ResearchRequest, fingerprint, require_same_fingerprint
from leadline.research.walk_forward.jobs import Candidate, FoldRunner, JobCache
from leadline.research.walk_forward.verdict import Walk, validation_metrics
from leadline.runs import schemas
from leadline.runs.folder import RunFolder
from leadline.runs.settings import toml_text
from leadline.runtime.files import atomic_write, parsing, write_text
from leadline.runtime.messages import LeadlineError, note, progress, warn_all
from leadline.trading.contract import Float64Array

_CHART_POINTS = 2000


def run_validation(market: Market, request: ResearchRequest) -> schemas.ValidationMetrics:
    """Validates, warns of the notices, and saves the result. Nothing is written until a job has finished."""
    walk, folder = Walk.planned(market, request.experiment, request), request.folder
    if request.experiment.config.walk.pooled:
        raise LeadlineError(
            "--pooled trains one forecaster for several instruments. Give a list of them, or --symbols."
        )
    request.warn_of_unused("tune.", SPACE_PREFIX)
    with request.output.locked(walk.market.sources):
        if finished := start_or_resume(request, [walk], walk.candidate.experiment):
            return finished
        run_folds(walk, request)
        metrics = validation_metrics(walk)
        metrics["notices"] += request.notices
        if folder:
            candidate = walk.candidate
            ts, by_seed = candidate.sample_times(), candidate.pnl_by_seed()
            folds = np.concatenate([np.full(fold["samples"], fold["fold"]) for fold in metrics["folds"]])
            equity = equity_table(ts, by_seed, metrics).add_column(1, "fold", [folds])
            charts = equity_chart(ts, by_seed)
            charts["sweep"] = candidate.of_seed(candidate.seeds[0])[-1].metrics.get("heat_map")
            save_validation(folder, metrics, charts, equity, fills_table(candidate))
    warn_all(metrics["notices"])
    return metrics


def start_or_resume(
    request: ResearchRequest, walks: Sequence[Walk], experiment: Experiment
) -> schemas.ValidationMetrics | None:
    """Checks a folder that is resumed against these markets, and returns its metrics if it is finished."""
    if not (folder := request.folder):
        return None
    first, *others = (fingerprint(walk.market, walk.candidate.experiment) for walk in walks)
    if not (request.resume and folder.manifest.exists()):
        manifest = first | {"other_instruments": others} if others else first
        folder.start(request.kind, manifest, toml_text(experiment.settings_to_store))
        return None
    with parsing(folder.manifest):
        stored = folder.read_manifest()
        if len(stored_others := stored.get("other_instruments", ())) != len(others):
            raise LeadlineError(f"{folder.path}: cannot resume, since it began on other instruments.")
        for began, current in zip([stored, *stored_others], [first, *others], strict=True):
            require_same_fingerprint(str(folder.path), began, current, ("tune.",))
    if not folder.metrics.exists():
        return None
    note(f"{folder.path} is already finished.")
    return cast(schemas.ValidationMetrics, folder.read_metrics())


def run_folds(walk: Walk, request: ResearchRequest) -> None:
    market, candidate, folds = walk.market, walk.candidate, walk.folds
    experiment, total = candidate.experiment, len(folds) * len(candidate.seeds)
    seeds = f" and {len(candidate.seeds)} seeds" if len(candidate.seeds) > 1 else ""
    note(f"{market.symbol}: validating {experiment.name} over {len(folds)} fold{'s' if folds[1:] else ''}{seeds}.")
    with (
        request.advising_resume(lambda: bool(request.folder and candidate.results)),
        request.executor.open(market) as executor,
        progress("Validating", total, quiet=not experiment.uses_earlier_data) as show,
    ):
        cache = JobCache(request.folder)
        runner = FoldRunner(folds, executor, cache, detailed=True, progress=lambda n: show(n, f"{n} of {total} jobs"))
        for stage in runner.stages(sequential=experiment.config.walk.warm):
            for _ in runner.run([candidate], stage):
                if candidate.failure:
                    raise LeadlineError(candidate.failure)


def equity_table(ts: Ints, by_seed: Float64Array, metrics: schemas.ValidationMetrics) -> pa.Table:
    profits, seeds = by_seed.cumsum(1), [seed["seed"] for seed in metrics["seeds"]]
    each = {f"equity_seed_{seed}": metrics["equity"] + profit for seed, profit in zip(seeds, profits, strict=True)}
    return pa.table({"ts": ts, "equity": metrics["equity"] + profits.mean(0), **each})


def equity_chart(ts: Ints, by_seed: Float64Array) -> schemas.ValidationCharts:
    points = np.unique(np.linspace(0, len(ts) - 1, _CHART_POINTS).astype(np.int64))
    return {"ms": (ts[points] // 10**6).tolist(), "profits": by_seed.cumsum(1)[:, points].round(9).tolist()}


def fills_table(candidate: Candidate) -> pa.Table:
    """A job that an earlier release finished has fewer columns."""
    fills = []
    for (fold, seed), result in sorted(candidate.results.items()):
        if result.fills is not None:
            with_fold = result.fills.append_column("fold", [np.full(len(result.fills), fold)])
            fills.append(with_fold.append_column("seed", [np.full(len(result.fills), seed)]))
    return pa.concat_tables(fills, promote_options="default")


def save_validation(
    folder: RunFolder,
    metrics: schemas.ValidationMetrics,
    charts: schemas.ValidationCharts,
    equity: pa.Table,
    fills: pa.Table,
) -> None:
    for path, table in (folder.equity, equity), (folder.fills, fills):
        with atomic_write(path) as file:
            pyarrow.parquet.write_table(table, file)
    write_text(folder.charts, json.dumps(charts))
    folder.finish(validation_report(metrics, charts), metrics)
    JobCache(folder).clear()
