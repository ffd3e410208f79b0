"""Running one account, and the baselines and cost sensitivities that stand beside its result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from leadline.data.market import Market, iso
from leadline.runs.schemas import AccountMetrics, Baseline, CostCase
from leadline.runs.settings import duration_ns, duration_text
from leadline.trading.config import FEES, NO_RISK, BacktestConfig, StrategyConfig
from leadline.trading.contract import MAX_LOTS, Contract, Float64Array
from leadline.trading.markouts import fill_markouts, markout_metrics
from leadline.trading.metrics import (
    EquityCurve,
    compute_equity_curve,
    return_metrics,
    trade_metrics,
)
from leadline.trading.order_log import OrderLog, fill_points
from leadline.trading.quantities import lots_text
from leadline.trading.simulator import structs
from leadline.trading.simulator.accounts import Engine
from leadline.trading.simulator.replay import ReplayInputs
from leadline.trading.strategy import Simulation
from leadline.trading.verdict import break_even

_LATENCIES_NS = 0, 10**5, 10**6, 10**7, 10**8, 10**9
_FEE_FACTORS = 0, 0.5, 1, 1.5, 2, 3
_FEE_TICKS = 0, 0.02, 0.05, 0.1, 0.25, 0.5
_MAX_CHART_FILLS = 3000


@dataclass(frozen=True)
class AccountResult:
    contract: Contract
    account: np.void  # as it stood at the end
    log: OrderLog
    fees: Float64Array  # of each fill, in the cash unit
    signals: Float64Array  # the expected move before each fill, or NaN
    markouts: dict[str, Float64Array]
    curve: EquityCurve
    metrics: AccountMetrics
    user_account: np.void | None  # of a user's strategy

    @property
    def fills(self) -> structs.Records:
        return self.log.fills

    @property
    def max_position_lots(self) -> int:
        return int(np.abs(np.cumsum(self.fills["side"] * self.fills["lots"])).max(initial=0))

    def fills_table(self) -> pa.Table:
        return self.log.fills_table(self.fees, self.signals, self.markouts)

    def fills_chart(self) -> dict[str, list[float]]:
        return fill_points(self.fills[:: len(self.fills) // _MAX_CHART_FILLS + 1], self.contract)


@dataclass(frozen=True)
class AccountBacktest:
    """One strategy with one set of settings, on these segments of its market."""

    engine: Engine
    simulation: Simulation
    segments: Sequence[range]
    config: BacktestConfig

    @property
    def market(self) -> Market:
        return self.simulation.inputs.market

    @property
    def contract(self) -> Contract:
        return self.simulation.params.contract

    @property
    def strategy_name(self) -> str:
        return self.simulation.params.strategy

    @property
    def costs(self) -> dict[str, float | str | None]:
        """The settings of costs, with what the data settles filled in. Levels alone have no order-level queue."""
        costs, contract = self.config.costs, self.contract
        queue = "conservative" if costs.queue == "order-level" and not len(self.market.matches) else costs.queue
        kind = "inverse" if contract.is_inverse else "linear"
        return costs.model_dump() | {"multiplier": contract.multiplier, "contract": kind, "queue": queue}

    @property
    def first_ts(self) -> int:
        return int(self.market.ts[self.segments[0].start])

    @property
    def signal_column(self) -> int | None:
        """The column of expected moves that the account trades on; None if it has none, or uses them all."""
        if not self.simulation.horizons or self.strategy_name == "ensemble":
            return None
        return 0 if self.simulation.options.program else self.simulation.params.columns[self.config.strategy.horizon]

    def run(self) -> AccountResult:
        market, segments, contract, equity = self.market, self.segments, self.contract, self.config.risk.equity
        params = self.simulation.params.build(self.config)
        replayed = self.simulation.run(self.engine, segments, params, journal=True, orders=True)
        (account,), (journal,) = replayed.accounts, replayed.journals
        if self.simulation.order_numbers is not None:
            journal["order"] = self.simulation.order_numbers[journal["order"] - 1]
        log = OrderLog(market, segments, contract, journal, int(params["latency_ns"][0]))
        fills, journal = log.fills, log.fills_and_funding
        signals, markouts = self._signals_before(fills), fill_markouts(log, self.config.backtest.markouts)
        fees, funding = structs.fill_fees(params, fills, contract), account["exchange"]["funding"]
        gross = structs.gross_profit(replayed.accounts, contract)[0]
        total_fees = structs.fees_paid(params, replayed.accounts, contract)[0]
        curve = compute_equity_curve(market, segments, journal, params, contract, equity)
        stopped_ts = account["risk"]["stopped_ts"]
        trades = trade_metrics(account, journal, params, contract)
        before_fees = float(contract.money(gross - funding))
        metrics: AccountMetrics = {
            "net_pnl": float(contract.money(gross - (total_fees + funding))),
            "gross_pnl": float(contract.money(gross)),
            "fees": float(contract.money(total_fees)),
            "funding": float(contract.money(funding)),
            "final_position": float(contract.quantities(account["exchange"]["position"])),
            **return_metrics(curve, equity, self.first_ts),
            **trades,
            "break_even": break_even(before_fees, sum(trades["volume"].values()), trades["turnover"]),
            **markout_metrics(log, markouts, signals, gross, {"fees": total_fees, "funding": funding}),
            "stopped_at": iso(stopped_ts) if stopped_ts else None,
        }
        user_account = None if replayed.user_accounts is None else replayed.user_accounts[0]
        return AccountResult(contract, account, log, fees, signals, markouts, curve, metrics, user_account)

    def _signals_before(self, fills: structs.Records) -> Float64Array:
        """Returns the last expected move that was known before each fill."""
        inputs = self.simulation.inputs
        if inputs.moves is None or self.signal_column is None:
            return np.full(len(fills), np.nan)
        rows = fills["event"] - (fills["reason"] != structs.REASONS.index("segment_end")) - inputs.moves_from
        return np.array(inputs.moves[rows.clip(0), self.signal_column].tolist(), np.float64)

    def baselines(self, result: AccountResult) -> dict[str, Baseline]:
        """Runs simple strategies on the same events and costs, at the result's largest position, with no risk rule."""
        lots = min(result.max_position_lots, MAX_LOTS) or int(self.simulation.params.build(self.config)["size"][0])
        risk = NO_RISK.model_copy(update={"flat_at_end": True})
        config = self.config.model_copy(update={"risk": risk, "strategy": StrategyConfig(size=lots_text(lots))})
        names = ["buy-and-hold", "random"]
        if self.strategy_name == "agent":  # the scripts that it may have learned from
            names += ["momentum", "mean-reversion", *(["vwap"] if self.market.has_volume else [])]
        baselines, size = {"flat": Baseline(net_pnl=0.0, size=0.0)}, float(self.contract.quantities(np.array(lots)))
        for name in names:
            simulation = Simulation(ReplayInputs(self.market), structs.ParamsBuilder(name, self.contract))
            (net,) = replace(self, simulation=simulation).net_pnls([config])
            baselines[name.replace("-", "_")] = Baseline(net_pnl=net, size=size)
        return baselines

    def cost_sensitivity(self) -> tuple[list[CostCase], list[CostCase]]:
        """Returns the net P&L at other latencies, and at other fees. The strategy runs again for each."""
        costs, tick_value = self.config.costs, self.contract.tick_value(int(self.market.mid_half_ticks(slice(1))[0]))
        latencies_ns = sorted({*_LATENCIES_NS, duration_ns(costs.latency)}) if self.contract.kind == "book" else []
        cases = [CostCase(latency=duration_text(latency_ns), net_pnl=0) for latency_ns in latencies_ns]
        changes: list[dict[str, object]] = [{"latency": case["latency"]} for case in cases]
        if costs.has_fees:
            cases += [CostCase(factor=factor, net_pnl=0) for factor in _FEE_FACTORS]
            changes += [{name: _scaled_fee(getattr(costs, name), factor) for name in FEES} for factor in _FEE_FACTORS]
        else:  # with no fees to scale, some are tried per contract
            fees = [float(f"{ticks * tick_value:.3g}") for ticks in _FEE_TICKS]
            cases += [CostCase(fee=fee, net_pnl=0) for fee in fees]
            changes += [{"maker_fee": fee, "taker_fee": fee} for fee in fees]
        configs = [self.config.model_copy(update={"costs": costs.model_copy(update=change)}) for change in changes]
        for case, net in zip(cases, self.net_pnls(configs), strict=True):
            case["net_pnl"] = net
        return cases[: len(latencies_ns)], cases[len(latencies_ns) :]

    def net_pnls(self, configs: Sequence[BacktestConfig]) -> list[float]:
        """Runs an account for each configuration, side by side."""
        params = self.simulation.params.build(*configs)
        accounts = self.simulation.run(self.engine, self.segments, params).accounts
        return [float(net) for net in structs.net_pnl(params, accounts, self.contract)]


def _scaled_fee(fee: float, factor: float) -> float:
    """Multiplies a fee. A rebate never grows: it shrinks as a fee grows, and is gone at twice the fees."""
    return fee * (factor if fee > 0 else min(max(2 - factor, 0), 1))
