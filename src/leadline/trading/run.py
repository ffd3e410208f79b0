"""Running one setting, with the yardsticks and the what-ifs that stand beside its result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from leadline.data.market import iso
from leadline.runs.settings import duration_ns, duration_text
from leadline.trading import metrics
from leadline.trading.config import FEES, NO_RISK, BacktestConfig, StrategyConfig
from leadline.trading.contract import Reals
from leadline.trading.equity_curve import EquityCurve, compute_equity_curve
from leadline.trading.simulator.accounts import Engine, SimOptions
from leadline.trading.simulator.params import ParamsBuilder, fees_paid, fill_fees, gross_profit, net_pnl
from leadline.trading.simulator.replay import ReplayInputs, replay
from leadline.trading.simulator.structs import LIQUIDITY, MAX_LOTS, REASONS, Records

_LATENCIES_NS = 0, 10**5, 10**6, 10**7, 10**8, 10**9
_FEE_FACTORS = 0, 0.5, 1, 1.5, 2, 3
_FEE_TICKS = 0, 0.02, 0.05, 0.1, 0.25, 0.5
_DRAWN_FILLS = 3000


@dataclass(frozen=True)
class Trial:
    engine: Engine
    tape: ReplayInputs
    pieces: Sequence[range]
    setup: ParamsBuilder
    team: SimOptions
    config: BacktestConfig


@dataclass(frozen=True)
class RunResult:
    account: np.void
    fills: Records
    fees: Reals  # of each fill, in the cash unit
    curves: EquityCurve
    metrics: dict[str, Any]


def play(trial: Trial) -> RunResult:
    market, pieces, config, contract = trial.tape.market, trial.pieces, trial.config, trial.setup.contract
    terms = trial.setup.terms(config)
    outcome = replay(trial.engine, trial.tape, pieces, terms, replace(trial.team, journal=True))
    (account,), (fills,), equity = outcome.accounts, outcome.journals, config.risk.equity
    fees, gross, paid = (
        fill_fees(terms, fills),
        gross_profit(outcome.accounts)[0],
        fees_paid(terms, outcome.accounts)[0],
    )
    curves = compute_equity_curve(market, pieces, fills, fees, contract, equity, duration_ns(config.backtest.sample))
    found = {
        "net_pnl": float(contract.money(gross - paid)),
        "gross_pnl": float(contract.money(gross)),
        "fees": float(contract.money(paid)),
        "final_position": float(contract.quantities(account["ledger"]["position"])),
        **metrics.return_metrics(curves, equity, market.ts[pieces[0].start]),
        **metrics.trade_metrics(account, fills, fees, contract),
        **metrics.markout_metrics(market, pieces, fills, contract, gross, paid),
        "stopped_at": iso(stopped) if (stopped := account["guard"]["stopped_ts"]) else None,
    }
    return RunResult(account, fills, fees, curves, found)


def baselines(trial: Trial, played: RunResult) -> dict[str, dict[str, float]]:
    """On the same events and at the same costs, with the largest position that the strategy held, and no risk rule."""
    contract, found = trial.setup.contract, {"flat": {"net_pnl": 0.0, "size": 0.0}}
    lots = min(largest_position(played.fills), MAX_LOTS) or trial.config.strategy.size
    free = NO_RISK.model_copy(update={"flat_at_end": True})
    config = trial.config.model_copy(update={"risk": free, "strategy": StrategyConfig(size=lots)})
    scripts = ["momentum", "mean-reversion", *["vwap"] * trial.tape.market.has_volume()] if trial.team.player else []
    for name in "buy-and-hold", "random", *scripts:
        own = replace(
            trial, setup=ParamsBuilder(name, contract), tape=ReplayInputs(trial.tape.market), team=SimOptions()
        )
        size = float(contract.quantities(np.array(lots)))
        found[name.replace("-", "_")] = {"net_pnl": _net_pnls(own, [config])[0], "size": size}
    return found


def largest_position(fills: Records) -> int:
    return int(np.abs(np.cumsum(fills["side"] * fills["lots"])).max(initial=0))


def what_ifs(trial: Trial) -> dict[str, list[dict[str, Any]]]:
    """The strategy is run again, so it may trade otherwise. Without fees to scale, some are tried per contract."""
    config, contract, costs = trial.config, trial.setup.contract, trial.config.costs
    latencies = sorted({*_LATENCIES_NS, duration_ns(costs.latency)}) if contract.kind == "book" else []
    cases: list[tuple[str, dict[str, Any], dict[str, Any]]]
    cases = [("by_latency", {"latency": text}, {"latency": text}) for text in map(duration_text, latencies)]
    if any(getattr(costs, name) for name in FEES):
        scaled = [{name: factor * getattr(costs, name) for name in FEES} for factor in _FEE_FACTORS]
        cases += [("by_fees", {"factor": factor}, own) for factor, own in zip(_FEE_FACTORS, scaled, strict=True)]
    else:
        fees = [float(f"{ticks * trial.tape.market.tick_size * contract.multiplier:.3g}") for ticks in _FEE_TICKS]
        cases += [("by_fees", {"fee": fee}, {"maker_fee": fee, "taker_fee": fee}) for fee in fees]
    nets = _net_pnls(trial, [config.model_copy(update={"costs": costs.model_copy(update=own)}) for *_, own in cases])
    return {
        name: [label | {"net_pnl": net} for (kind, label, _), net in zip(cases, nets, strict=True) if kind == name]
        for name in ("by_latency", "by_fees")
    }


def _net_pnls(trial: Trial, configs: Sequence[BacktestConfig]) -> list[float]:
    terms = trial.setup.terms(*configs)
    accounts = replay(trial.engine, trial.tape, trial.pieces, terms, trial.team).accounts
    return [float(net) for net in net_pnl(terms, accounts, trial.setup.contract)]


def fills_table(fills: Records, fees: Reals, setup: ParamsBuilder) -> pa.Table:
    contract = setup.contract
    return pa.table(
        {
            "ts": np.ascontiguousarray(fills["ts"]),
            "side": pa.array(["sell", "buy"]).take((fills["side"] > 0).astype(np.int64)),
            "price": contract.prices(fills["price"]),
            "qty": contract.quantities(fills["lots"]),
            "fee": contract.money(fees),
            "liquidity": pa.array(LIQUIDITY).take(np.ascontiguousarray(fills["how"])),
            "order": np.ascontiguousarray(fills["order"]),
            "reason": pa.array(REASONS).take(np.ascontiguousarray(fills["reason"])),
        }
    )


def drawn_fills(played: RunResult, setup: ParamsBuilder) -> dict[str, list[Any]]:
    fills = played.fills[:: len(played.fills) // _DRAWN_FILLS + 1]
    columns = {"ms": fills["ts"] // 10**6, "side": fills["side"], "price": setup.contract.prices(fills["price"])}
    return {name: column.tolist() for name, column in columns.items()}
