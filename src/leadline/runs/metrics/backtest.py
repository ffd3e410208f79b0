"""What a backtest stores, and an agent's run with it. docs/backtest.md defines each key."""

from typing import NotRequired, TypedDict

from leadline.runs.metrics import Span

_Return = TypedDict("_Return", {"return": float})  # a keyword cannot name a field


class ReturnMetrics(_Return):
    samples: int
    sharpe: float | None
    sortino: float | None
    annualised: bool
    annual_sharpe: float | None
    annual_sortino: float | None
    max_drawdown: float
    max_drawdown_share: float
    calmar: float
    cvar: float
    net_pnl_interval: list[float] | None


class TradeMetrics(TypedDict):
    fills: int
    orders: int
    rejected: int
    fill_ratio: float | None
    volume: dict[str, float]
    turnover: float
    round_trips: int
    win_rate: float | None
    profit_factor: float | None
    forced_exits: dict[str, int]


class MarkoutMetrics(TypedDict):
    markouts: dict[str, dict[str, float | None]]
    pnl_parts: dict[str, float]
    adverse_selection_at: str


class AccountMetrics(ReturnMetrics, TradeMetrics, MarkoutMetrics):
    net_pnl: float
    gross_pnl: float
    fees: float
    final_position: float
    stopped_at: str | None


class RunMetrics(Span, AccountMetrics):
    """One account's metrics, with what was traded."""

    symbol: str
    kind: str
    synthetic: bool
    strategy: str
    horizon: str | None
    seen_events_left_out: int
    seen_events_traded: int
    equity: float
    sample: str
    costs: dict[str, float | str | None]
    notices: list[str]


class Baseline(TypedDict):
    net_pnl: float
    size: float


class CostCase(TypedDict):
    """The net P&L at another latency, another multiple of the fees, or another fee."""

    latency: NotRequired[str]
    factor: NotRequired[float]
    fee: NotRequired[float]
    net_pnl: float


class SweepSummary(Span):
    tried: int
    chosen: dict[str, object]
    net_pnl: float
    profitable: int


class AgentTraining(TypedDict):
    algo: str
    device: str
    updates: int
    components: list[str]
    decisions: int
    skipped_steps: int
    best_update: int
    validation_net_pnl: float
    health: dict[str, float]


class BacktestMetrics(RunMetrics):
    verdict: str
    summary: str
    baselines: dict[str, Baseline]
    by_latency: list[CostCase]
    by_fees: list[CostCase]
    sweep: SweepSummary | None


class AgentMetrics(BacktestMetrics):
    training: AgentTraining
    parts: dict[str, Span]


class HeatMap(TypedDict):
    axes: dict[str, list[object]]
    net_pnl: list[list[float]]


class LearningCurve(TypedDict):
    step: list[float]
    value: list[float]
    limit: float | None  # of the metric's healthy range


class BacktestCharts(TypedDict):
    curves: dict[str, list[float]]
    fills: dict[str, list[float]]
    sweep: HeatMap | None
    learning: NotRequired[dict[str, LearningCurve]]  # an agent's
