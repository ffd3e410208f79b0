"""A backtest from start to end: the request, the sweep, one account's run, and the result beside its baselines.

`prepare_backtest` gives the market to the strategy, whose `Simulation` replays it to the simulator.
Fills come back, and `metrics.py` measures them.
"""

import copy
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import pyarrow as pa
import pyarrow.parquet

from leadline.data.market import Market
from leadline.data.reading import with_read_settings
from leadline.features.splits import describe_span, tuned_notice
from leadline.forecast.passages import tuning_in
from leadline.forecast.provenance import span_of
from leadline.forecast.tables import has_forecasts, with_forecasts
from leadline.report.backtest import backtest_report, backtest_rows
from leadline.report.notebook import table_html
from leadline.runs.folder import RunFolder, RunOutput
from leadline.runs.schemas import BacktestCharts, BacktestMetrics, SweepSummary, TradingMetrics
from leadline.runs.settings import Settings, as_toml, duration_ns, override
from leadline.runtime.files import atomic_write, write_text
from leadline.runtime.messages import LeadlineError, note, printable, warn_all
from leadline.runtime.threads import core_count
from leadline.trading import notices, trained_models
from leadline.trading.account_backtest import AccountBacktest, AccountResult
from leadline.trading.builtin_strategies import choose_strategy
from leadline.trading.carried import require_rolled_orders
from leadline.trading.config import (
    BacktestConfig,
    is_own,
    reads_forecasts,
    risk_rules,
    unused_settings,
    with_default_equity,
)
from leadline.trading.own_strategy.program import FunctionStrategy
from leadline.trading.simulator.accounts import CpuEngine, Engine
from leadline.trading.simulator.replay import split_into_segments
from leadline.trading.strategy import Strategy, StrategySetup
from leadline.trading.sweep import SweepAxes, SweepGrid, SweepResult, SweepSpec, parse_axes
from leadline.trading.trained_models import Periods, TradingAgent, TrainedModel, choose_periods, contract_of
from leadline.trading.verdict import verdict_of

_MIN_GPU_ACCOUNTS = 512


@dataclass(frozen=True)
class BacktestRequest:
    """What to trade and how: all that can be checked before the data is read."""

    config: BacktestConfig
    strategy: Strategy
    models: Sequence[TrainedModel] = ()  # the events that they learned from are left out
    axes: SweepAxes = field(default_factory=dict)
    device: str = "cpu"
    events: slice | None = None  # trade just these of the unseen events
    sweep_events: slice | None = None  # with no run, sweep on these
    forecasts: object = None  # a table, which is still to be laid on the market

    @classmethod
    def checked(
        cls,
        settings: Settings,
        models: Sequence[TrainedModel],
        *,
        orders: object = None,
        positions: object = None,
        forecasts: object = None,
        sweep: SweepSpec | None = None,
        device: str = "cpu",
    ) -> Self:
        config = trained_models.backtest_config(models, settings)
        axes = parse_axes(sweep, config) if sweep else {}
        strategy = choose_strategy(config, models, orders, positions, has_table=forecasts is not None)
        return cls(config, strategy, models, axes, device, forecasts=forecasts)


@dataclass(frozen=True, eq=False, repr=False)
class Backtest:
    """The result of `leadline.backtest`.

    Attributes:
        fills: One row a fill: its `ts`, `side`, `price`, `qty` and `fee`, how it came about, and its markouts.
        orders: One row an order: what was sent, when it arrived and ended, and how much of it filled.
        equity: One row a sample of the account: `ts`, `equity` and `position`.
        sweep: One row a swept setting, with its results on the validation part; None without a sweep.

    For several instruments, `equity` is the portfolio's, and the other tables begin with a `symbol`.

    Examples:
        >>> result = leadline.backtest(market, model, taker_fee=1.25)
        >>> result.metrics["net_pnl"], result.fills.to_pandas()
    """

    _metrics: BacktestMetrics
    fills: pa.Table
    orders: pa.Table
    equity: pa.Table
    sweep: pa.Table | None
    charts: BacktestCharts

    def __repr__(self) -> str:
        return f"<Backtest: {printable(self._metrics['summary'])}>"

    def _repr_html_(self) -> str:
        return table_html(self._metrics["summary"], backtest_rows(self._metrics), notices=self._metrics["notices"])

    @property
    def metrics(self) -> BacktestMetrics:
        """A copy of the folder's `metrics.json`, as a dict."""
        return copy.deepcopy(self._metrics)

    def with_metrics(self, metrics: BacktestMetrics) -> Self:
        return replace(self, _metrics=metrics)

    def save(self, folder: RunFolder) -> None:
        """Writes the tables, the report and the metrics into a folder whose run has been started."""
        report = backtest_report(self._metrics, self.charts)
        tables = self.fills, self.orders, self.equity, self.sweep
        for path, table in zip((folder.fills, folder.orders, folder.equity, folder.sweep), tables, strict=True):
            if table is not None:
                with atomic_write(path) as file:
                    pyarrow.parquet.write_table(table, file)
        write_text(folder.charts, json.dumps(self.charts))
        folder.finish(report, self._metrics)


def run_backtest(market: Market, request: BacktestRequest, output: RunOutput) -> Backtest:
    """Backtests, warns of the notices, and saves the result. Nothing is written until it is complete."""
    result, config = compute_backtest(market, request)
    return finish_backtest(result, [market], with_read_settings(config, market), output)


def finish_backtest(result: Backtest, markets: Sequence[Market], config: BacktestConfig, output: RunOutput) -> Backtest:
    if output.folder:
        sources = list(dict.fromkeys(source for market in markets for source in market.sources))
        manifest = {"data": {"symbol": result.metrics["symbol"], "files": [vars(source) for source in sources]}}
        with output.writing(sources, manifest, as_toml(config, without=["cache", *config.not_given])):
            result.save(output.folder)
    warn_all(result.metrics["notices"])
    return result


def compute_backtest(market: Market, request: BacktestRequest) -> tuple[Backtest, BacktestConfig]:
    """Returns the result beside its baselines and cost sensitivities, and the settings that it was traded with."""
    prepared = prepare_backtest(market, request)
    return backtest_of(prepared, *run_prepared(prepared, request)), prepared.account.config


def backtest_of(prepared: "PreparedBacktest", result: AccountResult, run_metrics: TradingMetrics) -> Backtest:
    account, sweep = prepared.account, prepared.sweep
    verdict, summary = verdict_of(run_metrics, account.config.costs, tuned_on_it=prepared.was_tuned_on)
    by_latency, by_fees = account.cost_sensitivity()
    repeated = next(case["net_pnl"] for case in by_fees if case.get("factor") == 1 or case.get("fee") == 0)
    if account.simulation.options.program and not math.isclose(repeated, run_metrics["net_pnl"], abs_tol=1e-9):
        by_latency, by_fees = [], []
        run_metrics["notices"].append(notices.NOT_REPEATABLE)
    metrics: BacktestMetrics = {
        "verdict": verdict,
        "summary": summary,
        **run_metrics,
        "baselines": account.baselines(result),
        "by_latency": by_latency,
        "by_fees": by_fees,
        "sweep": prepared.sweep_summary,
        "instruments": None,
    }
    curve = result.curve
    charts = BacktestCharts(curves=curve.chart, fills=result.fills_chart(), sweep=sweep.heat_map() if sweep else None)
    charts["quotes"] = result.log.close_up()
    position = account.contract.quantities(curve.position)
    equity = pa.table({"ts": curve.ts, "equity": account.config.risk.equity + curve.profit, "position": position})
    tables = result.fills_table(), result.log.orders_table(), equity, sweep.table if sweep else None
    return Backtest(metrics, *tables, charts)


@dataclass(frozen=True)
class PreparedBacktest:
    """The account to run, with the settings that any sweep chose."""

    account: AccountBacktest
    periods: Periods
    sweep: SweepResult | None
    notices: list[str]

    @property
    def sweep_summary(self) -> SweepSummary | None:
        if not self.sweep:
            return None
        return self.sweep.summary(describe_span(self.account.market.ts, [self.periods.validation]))

    @property
    def was_tuned_on(self) -> bool:
        """Whether the study that chose the settings saw events that are traded here."""
        return tuning_in(self.account.market, self.account.config.tuned).until_ns > self.account.first_ts


def prepare_backtest(market: Market, request: BacktestRequest) -> PreparedBacktest:
    """Checks the request against the market, lets the strategy compute its inputs, and runs any sweep."""
    config, strategy, axes = request.config, request.strategy, request.axes
    contract, contract_notices = contract_of(market, config, request.models)
    if request.forecasts is not None:
        latency_ns = duration_ns(config.costs.latency) if reads_forecasts(strategy.name) else None
        market, table_notices = with_forecasts(market, request.forecasts, latency_ns)
        contract_notices += table_notices
    unused = unused_settings(strategy.name, market.kind, forecasts=bool(strategy.provenance) or has_forecasts(market))
    if ineffective := [name for name in axes if name in unused]:
        raise LeadlineError(f"--sweep: {ineffective[0]} has no effect on the {strategy.name} strategy here.")
    periods = choose_periods(market, request.models, config, sweeps=bool(axes) and not request.sweep_events)
    if request.events:
        periods = replace(periods, traded=[request.events], validation=request.sweep_events or periods.validation)
    engine = _choose_engine(request)

    first = int(span_of([*periods.traded, periods.validation]).start)
    first_mid = int(market.mid_half_ticks(slice(first, first + 1))[0])
    config = with_default_equity(config, contract, first_mid)
    risk = risk_rules(strategy.name, config)
    contract.require_margin(  # in a sweep, of its poorest account
        equity=min(axes.get("risk.equity", [risk.equity])),
        margin=max(axes.get("risk.margin", [risk.margin])),
        mid_half_ticks=first_mid,
    )
    horizons = [None] if is_own(strategy.name) else axes.get("strategy.horizon", [config.strategy.horizon])
    simulation = strategy.prepare(StrategySetup(market, contract, config, first, horizons))

    sweep = None
    if axes:
        sweep = SweepGrid(axes, config, simulation).run(engine, split_into_segments(market, [periods.validation]))
        config = override(config, sweep.best_settings)
    if request.device != "cuda":
        engine = CpuEngine(core_count())  # one account is faster there
    account = AccountBacktest(engine, simulation, split_into_segments(market, periods.traded), config)
    early_notices = [*contract_notices, *simulation.notices, *notices.about_settings(config, unused)]
    early_notices += sweep.notices if sweep else []
    return PreparedBacktest(account, periods, sweep, early_notices)


def run_prepared(prepared: PreparedBacktest, request: BacktestRequest) -> tuple[AccountResult, TradingMetrics]:
    """Runs the account, and returns its result with its metrics and notices."""
    account, periods = prepared.account, prepared.periods
    market, config, simulation = account.market, account.config, account.simulation
    result, program = account.run(), simulation.options.program
    require_rolled_orders(account, result)
    seen_traded = periods.seen_events if config.backtest.include_seen else 0
    metrics: TradingMetrics = {
        "symbol": market.symbol,
        "kind": market.kind,
        "synthetic": market.synthetic,
        "strategy": request.strategy.name,
        "strategy_sha256": program.sha256 if program else None,
        "strategy_params": config.strategy.model_dump(exclude={"name"}) if program else None,
        "horizon": None if account.signal_column is None or program else simulation.horizons[account.signal_column],
        **describe_span(market.ts, periods.traded),
        "seen_events_left_out": periods.seen_events - seen_traded,
        "seen_events_traded": seen_traded,
        "equity": config.risk.equity,
        "sample": config.backtest.sample,
        "costs": account.costs,
        "contract": str(account.costs["contract"]),
        **result.metrics,
        "notices": [
            *filter(None, [tuned_notice(tuning_in(account.market, config.tuned), account.first_ts)]),
            *notices.about_forecasts(account, result, seen_traded),
            *notices.about_models(market, request.strategy.provenance),
            *prepared.notices,
            *notices.about_data(market),
            *notices.about_venue(account, result),
            *notices.about_costs(account, result, list(request.axes)),
            *notices.about_trading(account, result),
        ],
    }
    return result, metrics


def _choose_engine(request: BacktestRequest) -> Engine:
    """A GPU thread is far slower than a core, so `auto` uses the GPU only for a wide sweep."""
    accounts = math.prod(map(len, request.axes.values()))
    if request.device == "auto" and accounts < _MIN_GPU_ACCOUNTS:
        forecasters = [model for model in request.models if not isinstance(model, TradingAgent)]
        if not request.models or any(model.device.type == "cuda" for model in forecasters):
            note(f"Simulating on the CPU: the GPU is for sweeps of {_MIN_GPU_ACCOUNTS} settings or more.")
    elif request.device != "cpu":
        from leadline.runtime.device import choose_device
        from leadline.trading.simulator.gpu import GpuEngine

        if (device := choose_device(request.device)).type == "cuda":
            problem = request.strategy.gpu_problem() if isinstance(request.strategy, FunctionStrategy) else None
            if not problem:
                return GpuEngine(device)
            if request.device != "auto":
                raise LeadlineError(problem)
            note(f"Simulating on the CPU. {problem}")
    return CpuEngine(core_count())
