"""Validating one strategy on several instruments: each has its own account, and the verdict is on their sum."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from leadline.data.market import Market
from leadline.research.experiment import SPACE_PREFIX
from leadline.research.request import ResearchRequest
from leadline.research.walk_forward import pooled, validate, verdict
from leadline.research.walk_forward.verdict import Walk
from leadline.runs import schemas
from leadline.runs.settings import duration_ns
from leadline.runtime.messages import warn_all
from leadline.trading.metrics import on_one_clock
from leadline.trading.portfolio import combined_span, require_portfolio, with_symbols


def validate_portfolio(markets: Sequence[Market], request: ResearchRequest) -> schemas.ValidationMetrics:
    experiment = request.experiment
    require_portfolio(markets, experiment.backtest_config(), has_table=experiment.has_table)
    is_pooled = experiment.config.walk.pooled
    plan = (
        pooled.planned(markets, request)
        if is_pooled
        else [Walk.planned(m, replace(experiment, instrument=m.symbol), request) for m in markets]
    )
    walks = {walk.market.symbol: walk for walk in plan}
    request.warn_of_unused("tune.", SPACE_PREFIX)
    with request.output.locked([source for market in markets for source in market.sources]):
        if finished := validate.start_or_resume(request, list(walks.values()), experiment):
            return finished
        if is_pooled:
            pooled.run_folds(plan, request)
        for walk in () if is_pooled else plan:
            validate.run_folds(walk, request)
        samples = {
            symbol: (walk.candidate.sample_times(), walk.candidate.pnl_by_seed()) for symbol, walk in walks.items()
        }
        ts, by_seed = on_one_clock(list(samples.values()), duration_ns(experiment.config.backtest.sample))
        parts = {symbol: verdict.validation_metrics(walk, len(walks)) for symbol, walk in walks.items()}
        span, first = combined_span(list(parts.values())), parts[markets[0].symbol]
        candidates = [walk.candidate for walk in walks.values()]
        results, seeds = (
            [result for candidate in candidates for result in candidate.ordered_results],
            candidates[0].seeds,
        )
        first_ts = min(int(walk.market.ts[walk.folds[0].test_start]) for walk in walks.values())
        choices = 1 + len(walks) * (experiment.settings_swept - 1)
        combined: schemas.OutOfSampleMetrics = {
            **span,
            "subject": f"{experiment.name} on {len(walks):,} instrument{'s' * (len(walks) > 1)}",
            "walk": first["walk"],
            **verdict.totals_of(results, len(seeds)),
            **verdict.pnl_statistics(ts, by_seed, span["equity"], first_ts, experiment, choices),
            "break_even": verdict.break_even_of(results),
            "folds": [],
            "seeds": [
                verdict.seed_metrics(
                    [result for candidate in candidates for result in candidate.of_seed(seed)], seed, pnl
                )
                for seed, pnl in zip(seeds, by_seed, strict=True)
            ],
            "regimes": {},
        }
        metrics = verdict.judged(combined, experiment, by_seed, results)
        metrics["instruments"] = parts
        if request.folder:
            charts, lines = (
                validate.equity_chart(ts, by_seed),
                {symbol: validate.equity_chart(*part) for symbol, part in samples.items()},
            )
            charts["instruments"] = {
                symbol: {"ms": list(line["ms"]), "profit": np.mean(line["profits"], 0).tolist()}
                for symbol, line in lines.items()
            }
            fills = with_symbols({symbol: validate.fills_table(walk.candidate) for symbol, walk in walks.items()})
            validate.save_validation(
                request.folder, metrics, charts, validate.equity_table(ts, by_seed, metrics), fills
            )
    warn_all(metrics["notices"])
    return metrics
