"""A walk-forward validation from start to end: the folds, their jobs, the verdict and the files."""

import json
from collections.abc import Sequence
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from leadline.data.market import Market
from leadline.report.validation import validation_report
from leadline.research.request import SPACE_PREFIX, ResearchRequest, fingerprint, require_same_fingerprint
from leadline.research.walk_forward.folds import Fold, first_test_event, make_folds
from leadline.research.walk_forward.runner import Candidate, FoldRunner, JobCache
from leadline.research.walk_forward.verdict import validation_metrics
from leadline.runs.folder import RunFolder
from leadline.runs.metrics import ValidationCharts, ValidationMetrics
from leadline.runs.settings import toml_text
from leadline.runtime.console import note, progress
from leadline.runtime.errors import LeadlineError, warn_all
from leadline.runtime.files import atomic_write, parsing, write_text

_CHART_POINTS = 2000


def run_validation(market: Market, request: ResearchRequest) -> ValidationMetrics:
    """Validates, warns of the notices, and saves the result. Nothing is written until a job has finished."""
    experiment, folder = request.experiment.with_read_settings(market), request.folder
    market, config = request.prepare_market(market), experiment.config
    test_start = first_test_event(market.ts, config, learns=experiment.learns)
    folds = make_folds(market.ts, test_start, config.walk.folds, config.walk, learns=experiment.learns)
    candidate = Candidate(experiment, experiment.seeds(config.walk.seeds))
    request.warn_of_unused("tune.", SPACE_PREFIX)

    with request.locked():
        if folder and request.resume and folder.manifest.exists():
            current = fingerprint(market, experiment)
            with parsing(folder.manifest):
                require_same_fingerprint(str(folder.path), folder.read_manifest(), current, ("tune.",))
            if folder.metrics.exists():
                note(f"{folder.path} is already finished.")
                return cast(ValidationMetrics, folder.read_metrics())
        elif folder:
            toml = toml_text(experiment.settings_to_store)
            folder.start(request.kind, fingerprint(market, experiment), toml, defer=True)
        _run_folds(market, candidate, folds, request)
        metrics = validation_metrics(market, candidate, folds)
        if folder:
            _save(folder, candidate, metrics)
    warn_all(metrics["notices"])
    return metrics


def _run_folds(market: Market, candidate: Candidate, folds: Sequence[Fold], request: ResearchRequest) -> None:
    experiment, total = candidate.experiment, len(folds) * len(candidate.seeds)
    seeds = f" and {len(candidate.seeds)} seeds" if len(candidate.seeds) > 1 else ""
    note(f"{market.symbol}: validating {experiment.name} over {len(folds)} fold{'s' if folds[1:] else ''}{seeds}.")
    with (
        request.advising_resume(lambda: bool(request.folder and candidate.results)),
        request.executor.open(market) as executor,
        progress("Validating", total, quiet=not experiment.learns) as show,
    ):
        cache = JobCache(request.folder)
        runner = FoldRunner(folds, executor, cache, detailed=True, progress=lambda n: show(n, f"{n} of {total} jobs"))
        for stage in runner.stages(sequential=experiment.config.walk.warm):
            for _ in runner.run([candidate], stage):
                if candidate.failure:
                    raise LeadlineError(candidate.failure.reason)


def _save(folder: RunFolder, candidate: Candidate, metrics: ValidationMetrics) -> None:
    ts, profits = candidate.sample_times(), candidate.pnl_by_seed().cumsum(1)
    equity = {
        "ts": ts,
        "fold": np.concatenate([np.full(fold["samples"], fold["fold"]) for fold in metrics["folds"]]),
        "equity": metrics["equity"] + profits.mean(0),
        **{f"equity_seed_{seed}": metrics["equity"] + profits[row] for row, seed in enumerate(candidate.seeds)},
    }
    fills = []
    for (fold, seed), result in sorted(candidate.results.items()):
        if result.fills is not None:
            with_fold = result.fills.append_column("fold", [np.full(len(result.fills), fold)])
            fills.append(with_fold.append_column("seed", [np.full(len(result.fills), seed)]))
    for path, table in (folder.equity, pa.table(equity)), (folder.fills, pa.concat_tables(fills)):
        with atomic_write(path) as file:
            pyarrow.parquet.write_table(table, file)
    points = np.unique(np.linspace(0, len(ts) - 1, _CHART_POINTS).astype(np.int64))
    charts = ValidationCharts(ms=(ts[points] // 10**6).tolist(), profits=profits[:, points].round(9).tolist())
    write_text(folder.charts, json.dumps(charts))
    folder.finish(validation_report(metrics, charts), metrics)
    JobCache(folder).clear()
