"""The whole walk-forward validation, from a market to a verdict in a folder."""

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import count
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from leadline.data.market import Market
from leadline.report.validation import validation_report
from leadline.research.request import SPACE, ResearchRequest, identity, prepared, require_same, resumable
from leadline.research.walk_forward.folds import Fold, first_tested, make_folds
from leadline.research.walk_forward.job_cache import JobCache
from leadline.research.walk_forward.verdict import describe, sample_times
from leadline.research.walk_forward.walk import Candidate, Walk
from leadline.runs.folder import RunFolder
from leadline.runs.settings import toml_text
from leadline.runtime.console import note, progress
from leadline.runtime.errors import LeadlineError, warn_all
from leadline.runtime.files import atomic_write, parsing, write_text

KIND: Final = "validation"
_DRAWN_POINTS = 2000


def validate(market: Market, request: ResearchRequest) -> dict[str, Any]:
    """Nothing is written until a job has finished."""
    whole, folder = prepared(market, request.subject), request.folder
    subject = request.subject.on(market)
    config, learns = subject.config, subject.kind != "script"
    folds = make_folds(
        whole.ts, first_tested(whole.ts, config, learns=learns), config.walk.folds, config.walk, learns=learns
    )
    walker = Candidate(subject, subject.seeds(config.walk.seeds))
    if request.resume and not folder:
        raise LeadlineError("To resume a validation, give its folder as `out`.")
    request.warn_of_idle(KIND, "tune.", SPACE)

    with folder.locked() if folder else nullcontext():
        if folder:
            folder.require_writable(KIND, resume=request.resume, force=request.force)
            now = identity(whole, subject)
            if request.resume and folder.manifest.exists():
                with parsing(folder.manifest):
                    require_same(str(folder.path), folder.read_manifest(), now, ("tune.",))
                if folder.metrics.exists():
                    note(f"{folder.path} is already finished.")
                    return folder.read_metrics()
            else:
                folder.start(KIND, now, toml_text(subject.chosen), defer=True)
        _walk(whole, walker, folds, request)
        metrics = describe(whole, walker, folds)
        if folder:
            _save(folder, walker, metrics)
    warn_all(metrics["notices"])
    return metrics


def _walk(market: Market, walker: Candidate, folds: Sequence[Fold], request: ResearchRequest) -> None:
    total, done, folder = len(folds) * len(walker.seeds), count(1), request.folder
    seeds = f" and {len(walker.seeds)} seeds" * (len(walker.seeds) > 1)
    note(f"{market.symbol}: validating {walker.subject.name} over {len(folds)} fold{'s' * (len(folds) > 1)}{seeds}.")
    with (
        resumable(folder, lambda: bool(folder and walker.results)),
        request.place.open(market) as workers,
        progress("Validating", total, quiet=walker.subject.kind == "script") as show,
    ):
        walk = Walk(folds, workers, JobCache(folder), in_full=True)
        for stage in walk.stages(in_turn=walker.subject.config.walk.warm):
            for _ in walk.advance([walker], stage, lambda: show(number := next(done), f"{number} of {total} jobs")):
                if walker.failure:
                    raise LeadlineError(walker.failure.reason)


def _save(folder: RunFolder, walker: Candidate, metrics: Mapping[str, Any]) -> None:
    ts, profits = sample_times(walker), walker.changes().cumsum(1)
    numbers = np.concatenate([np.full(own["samples"], own["fold"]) for own in metrics["folds"]])
    columns = {
        "equity": profits.mean(0),
        **{f"equity_seed_{seed}": own for seed, own in zip(walker.seeds, profits, strict=True)},
    }
    equity = pa.table({"ts": ts, "fold": numbers, **{name: metrics["equity"] + own for name, own in columns.items()}})
    fills = [
        result.fills.append_column("fold", [np.full(len(result.fills), fold)]).append_column(
            "seed", [np.full(len(result.fills), seed)]
        )
        for (fold, seed), result in sorted(walker.results.items())
        if result.fills is not None
    ]
    for path, table in (folder.equity, equity), (folder.fills, pa.concat_tables(fills)):
        with atomic_write(path) as file:
            pyarrow.parquet.write_table(table, file)
    shown = np.unique(np.linspace(0, len(ts) - 1, _DRAWN_POINTS).astype(np.int64))
    drawn = {"ms": (ts[shown] // 10**6).tolist(), "profits": profits[:, shown].round(9).tolist()}
    write_text(folder.charts, json.dumps(drawn))
    folder.finish(validation_report(metrics, drawn), metrics)
    JobCache(folder).clear()
