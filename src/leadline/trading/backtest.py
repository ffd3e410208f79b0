"""The whole backtest, from a market and a strategy to a result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from leadline.data.market import Ints, Market
from leadline.data.reading import with_read_settings
from leadline.features.splits import describe_span, tuned_notice
from leadline.runs.folder import RunFolder
from leadline.runs.settings import as_toml, override
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError
from leadline.runtime.threads import core_count
from leadline.trading import notices
from leadline.trading.choices import (
    Model,
    contract_of,
    forecasters,
    set_up,
    strategy_of,
    warn_all,
)
from leadline.trading.config import BacktestConfig, unused_settings
from leadline.trading.contract import Contract
from leadline.trading.metrics import judge
from leadline.trading.order_tables import read_orders, read_positions
from leadline.trading.periods import Periods, choose_periods
from leadline.trading.player import Player
from leadline.trading.result import Backtest, save
from leadline.trading.run import RunResult, Trial, baselines, drawn_fills, fills_table, play, what_ifs
from leadline.trading.simulator.accounts import CpuEngine, Engine, SimOptions
from leadline.trading.simulator.replay import ReplayInputs
from leadline.trading.sweep import SweepAxes, SweepGrid, SweepResult, parse_axes

if TYPE_CHECKING:
    from leadline.trading.forecasts import Signal

_MIN_GPU_ACCOUNTS = 512
_MANY_ORDERS = 2000


@dataclass(frozen=True)
class BacktestRequest:
    """All that can be checked before the data is read."""

    config: BacktestConfig
    models: Sequence[Model]
    tables: Mapping[str, object]  # the user's orders or positions
    strategy: str
    axes: SweepAxes
    device: str
    only: slice | None = None  # trade just these of the unseen events

    @classmethod
    def checked(
        cls,
        config: BacktestConfig,
        models: Sequence[Model],
        tables: Mapping[str, object],
        sweep: Any,
        device: str,
    ) -> "BacktestRequest":
        given = {name: table for name, table in tables.items() if table is not None}
        axes = parse_axes(sweep, config) if sweep else {}
        return cls(config, models, given, strategy_of(config, models, list(given)), axes, device)


def run_backtest(market: Market, request: BacktestRequest, folder: RunFolder | None, *, force: bool) -> Backtest:
    """Nothing is written until the result is complete."""
    result, config = trade(market, request)
    if folder:
        manifest = {"data": {"symbol": market.symbol, "files": [vars(source) for source in market.sources]}}
        toml = as_toml(with_read_settings(config, market), without=["cache", *config.costs.fees_not_given])
        save(result, folder, manifest, toml, force=force)
    warn_all(result._metrics["notices"])
    return result


@dataclass(frozen=True)
class Plan:
    """A trial that is ready to play, after any sweep."""

    trial: Trial
    parts: Periods
    signals: Sequence["Signal"]
    swept: SweepResult | None
    order_numbers: Ints | None
    notices: list[str]


def plan(market: Market, request: BacktestRequest) -> Plan:
    config, axes = request.config, request.axes
    contract, early = contract_of(market, config, request.models)
    if request.strategy == "vwap" and not market.has_volume():
        raise LeadlineError(f"The vwap strategy needs trades or volume, and this data of {market.symbol} has none.")
    horizons = axes.get("strategy.horizon", [config.strategy.horizon])
    setup, signals = set_up(request.models, request.strategy, contract, horizons)
    unused = unused_settings(setup.strategy, market.kind, forecasts=bool(signals))
    if idle := [name for name in axes if name in unused]:
        raise LeadlineError(f"--sweep: {idle[0]} has no effect on the {setup.strategy} strategy here.")
    parts = choose_periods(market, request.models, config, sweeps=bool(axes))
    parts, engine = replace(parts, traded=[request.only]) if request.only else parts, _engine(request)
    tape, team, order_numbers, of_tables = _inputs(market, request, contract, signals, parts)

    swept = SweepGrid(axes, config, setup).run(engine, tape, tape.pieces([parts.validation]), team) if axes else None
    config = override(config, swept.chosen if swept else {})
    lone = engine if request.device == "cuda" else CpuEngine(core_count())
    trial = Trial(lone, tape, tape.pieces(parts.traded), setup, team, config)
    return Plan(trial, parts, signals, swept, order_numbers, [*early, *of_tables, *notices.of_settings(config, unused)])


def measure(market: Market, request: BacktestRequest) -> tuple[Plan, RunResult, dict[str, Any]]:
    """One account's run, with its metrics and notices."""
    planned = plan(market, request)
    trial, played = planned.trial, play(planned.trial)
    if planned.order_numbers is not None:
        played.fills["order"] = planned.order_numbers[played.fills["order"] - 1]
    metrics = _describe(trial, planned.parts, planned.signals) | played.metrics
    metrics["notices"] = [
        *filter(None, [tuned_notice(trial.config.tuned, market.ts[trial.pieces[0].start])]),
        *notices.of_forecasts(trial, metrics),
        *(notices.of_runs(market, request.models) if planned.signals or trial.team.player else []),
        *planned.notices,
        *notices.of_data(market, played),
        *notices.of_costs(trial, played, list(request.axes)),
        *notices.of_trading(trial, played),
    ]
    return planned, played, metrics


def trade(market: Market, request: BacktestRequest) -> tuple[Backtest, BacktestConfig]:
    """The result beside its baselines and what-ifs, and the settings with a sweep's choice among them."""
    planned, played, metrics = measure(market, request)
    trial, setup, swept = planned.trial, planned.trial.setup, planned.swept
    metrics |= {"baselines": baselines(trial, played), **what_ifs(trial)}
    metrics["sweep"] = swept and swept.summary() | describe_span(market.ts, [planned.parts.validation])
    charts = {"curves": played.curves.drawn, "fills": drawn_fills(played, setup), "sweep": swept and swept.heat_map()}
    tables = fills_table(played.fills, played.fees, setup), _equity(trial, played), swept and swept.table
    tuned_here = trial.config.tuned.until_ns > market.ts[trial.pieces[0].start]
    return Backtest(judge(metrics, tuned_here=tuned_here) | metrics, *tables, charts), trial.config


def _inputs(
    market: Market, request: BacktestRequest, contract: Contract, signals: Sequence["Signal"], parts: Periods
) -> tuple[ReplayInputs, SimOptions, Ints | None, list[str]]:
    """The last two are each order's number in the user's table, and notices of that table."""
    given = request.config.data
    reading = (market.read_with or request.config).data.model_copy(update=given.model_dump(exclude_unset=True))
    if "orders" in request.tables:
        orders = read_orders(request.tables["orders"], market, contract, reading)
        if (standing := SimOptions(file=orders.records).slots) > _MANY_ORDERS:
            note(f"Up to {standing:,} orders stand at once, and each event visits them all. Cancels make it faster.")
        return ReplayInputs(market), SimOptions(file=orders.records), orders.numbers, orders.notices
    risk, axes = request.config.risk, request.axes
    poorest = {
        "equity": min(axes.get("risk.equity", [risk.equity])),
        "margin": max(axes.get("risk.margin", [risk.margin])),
    }
    contract.require_margin(risk.model_copy(update=poorest), int(market.mid_half_ticks(np.array([parts.first]))[0]))
    if "positions" in request.tables:
        targets, found = read_positions(request.tables["positions"], market, contract, reading)
        return ReplayInputs(market, targets=targets), SimOptions(), None, found
    if request.models and isinstance(player := request.models[0], Player):
        return ReplayInputs(market), SimOptions(player=player._playing(market)), None, []
    if not signals:
        return ReplayInputs(market), SimOptions(), None, []
    from leadline.trading.forecasts import expected_moves

    moves = expected_moves(signals, market, parts.first, core_count())
    return (
        ReplayInputs(market, moves, parts.first),
        SimOptions(members=moves.shape[1] * (request.strategy == "ensemble")),
        None,
        [],
    )


def _engine(request: BacktestRequest) -> Engine:
    """A GPU thread is far slower than a core, so `auto` uses the GPU only for a wide sweep."""
    device, models, accounts = request.device, request.models, math.prod(map(len, request.axes.values()))
    if device == "cpu" or (device == "auto" and accounts < _MIN_GPU_ACCOUNTS):
        if device == "auto" and (not models or any(own._model.device.type == "cuda" for own in forecasters(models))):
            note(f"Simulating on the CPU, as for any run of under {_MIN_GPU_ACCOUNTS} settings.")
        return CpuEngine(core_count())
    from leadline.runtime.device import choose_device
    from leadline.trading.simulator.gpu import GpuEngine

    chosen = choose_device(device)
    return GpuEngine(chosen) if chosen.type == "cuda" else CpuEngine(core_count())


def _describe(trial: Trial, parts: Periods, signals: Sequence["Signal"]) -> dict[str, Any]:
    market, config, setup = trial.tape.market, trial.config, trial.setup
    insists, one_horizon = config.backtest.include_seen, signals and setup.strategy != "ensemble"
    return {
        "symbol": market.symbol,
        "kind": market.kind,
        "synthetic": market.synthetic,
        "strategy": setup.strategy,
        "horizon": signals[0].keys[setup.columns[config.strategy.horizon]] if one_horizon else None,
        **describe_span(market.ts, parts.traded),
        "seen_events_left_out": 0 if insists else parts.seen,
        "seen_events_traded": parts.seen if insists else 0,
        "equity": config.risk.equity,
        "sample": config.backtest.sample,
        "costs": config.costs.model_dump() | {"multiplier": setup.contract.multiplier},
    }


def _equity(trial: Trial, played: RunResult) -> pa.Table:
    curves, position = played.curves, trial.setup.contract.quantities(played.curves.position)
    return pa.table({"ts": curves.ts, "equity": trial.config.risk.equity + curves.profit, "position": position})
