"""The layouts of metrics.json and charts.json for each kind of run. The user docs define every key."""

from typing import Literal, NotRequired, TypeAlias, TypedDict, TypeVar

_Value = TypeVar("_Value")
ByHorizon: TypeAlias = dict[str, _Value]  # keyed by the horizon as text, such as "30" or "500ms"
_Return = TypedDict("_Return", {"return": float})  # a keyword cannot name a field


class Span(TypedDict):
    """A range of events: how many, and the times of the first and the last."""

    events: int
    start: str
    end: str


# Backtests and agents
class TradedSpan(Span):
    """What was traded, and how."""

    symbol: str
    kind: str
    synthetic: bool
    strategy: str
    strategy_sha256: str | None  # these two are for a user's strategy. Format 1 lacks them.
    strategy_params: dict[str, float] | None
    costs: dict[str, float | str | None]
    equity: float
    sample: str
    notices: list[str]


class SampleMetrics(TypedDict):
    samples: int
    sharpe: float | None
    annual_sharpe: float | None
    net_pnl_interval: list[float] | None


class ReturnMetrics(SampleMetrics, _Return):
    sortino: float | None
    annualised: bool
    annual_sortino: float | None
    max_drawdown: float
    max_drawdown_share: float
    calmar: float
    cvar: float


class BreakEven(TypedDict):
    """The fee on every fill that would leave no P&L: per contract, share or coin, or else as a share of the value."""

    fee: float
    rate: float


class RoundTripMetrics(TypedDict):
    round_trips: int
    win_rate: float | None
    profit_factor: float | None


class TradeMetrics(RoundTripMetrics):
    fills: int
    orders: int
    rejected: int
    fill_ratio: float | None
    volume: dict[str, float]
    turnover: float
    forced_exits: dict[str, int]


class MarkoutGroup(TypedDict):
    fills: int
    markouts: dict[str, float | None]  # by lag


class MarkoutMetrics(TypedDict):
    markouts: dict[str, dict[str, float | None]]
    markouts_by: dict[str, dict[str, MarkoutGroup]]  # side, level and signal. Format 1 lacks it.
    pnl_parts: dict[str, float]
    adverse_selection_at: str


class AccountMetrics(ReturnMetrics, TradeMetrics, MarkoutMetrics):
    net_pnl: float
    gross_pnl: float
    fees: float
    funding: float
    final_position: float
    break_even: BreakEven | None
    stopped_at: str | None


class TradingMetrics(TradedSpan, AccountMetrics):
    contract: str
    horizon: str | None
    seen_events_left_out: int
    seen_events_traded: int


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
    objective: NotRequired[str]  # in format 1 it was the net P&L, with no least number of round trips
    score: NotRequired[float]
    min_round_trips: NotRequired[int]
    eligible: NotRequired[int]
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


class BacktestMetrics(TradingMetrics):
    verdict: str
    summary: str
    baselines: dict[str, Baseline]
    by_latency: list[CostCase]
    by_fees: list[CostCase]
    sweep: SweepSummary | None
    instruments: dict[str, "BacktestMetrics"] | None  # a portfolio's parts. Format 1 lacks it.


class AgentMetrics(BacktestMetrics):
    training: AgentTraining
    parts: dict[str, Span]


class HeatMap(TypedDict):
    axes: dict[str, list[object]]
    net_pnl: list[list[float]]
    score: NotRequired[list[list[float | None]]]


class QuoteChart(TypedDict):
    ms: list[float]
    touch: list[list[float]]  # the best bids and the best asks, or the closes
    orders: list[list[float]]  # each one's side, price, start and end
    fills: dict[str, list[float]]


class LearningCurve(TypedDict):
    step: list[float]
    value: list[float]
    limit: float | None  # of the metric's healthy range


class BacktestCharts(TypedDict):
    curves: dict[str, list[float]]
    fills: dict[str, list[float]]
    sweep: HeatMap | None
    quotes: NotRequired[QuoteChart | None]
    instruments: NotRequired[dict[str, dict[str, list[float]]]]  # each part's `ms` and `profit`
    learning: NotRequired[dict[str, LearningCurve]]  # an agent's


# Forecasters
Verdict = Literal["better", "no clear difference", "worse", "too little data"]


class CalibrationBin(TypedDict):
    events: int
    forecast: float
    observed: float


class Decile(TypedDict):
    """A tenth of the events, by their forecast: the mean later move, at once and late, and the spread, in ticks."""

    events: int
    move: float
    move_late: float | None
    spread: float


class Decay(TypedDict):
    ic: float | None
    outer_move: float | None  # half of the highest decile's mean move less the lowest's


class Leak(TypedDict):
    feature: str
    horizon: str
    auc: float
    best_built_in_auc: float


class RankScores(TypedDict, total=False):
    """Runs of format version 1 lack these."""

    ic: ByHorizon[float | None]
    ic_interval: ByHorizon[list[float] | None]
    ic_late: ByHorizon[float | None]


class HeadlineScores(RankScores):
    auc: ByHorizon[float | None]
    auc_interval: ByHorizon[list[float] | None]
    auc_late: ByHorizon[float | None]
    log_loss: ByHorizon[float | None]


class ModelScores(HeadlineScores):
    """The scores of one model or baseline: for `p_up`, and with the prefix `move_` for `p_move`."""

    calibration_error: ByHorizon[float | None]
    calibration: ByHorizon[list[CalibrationBin]]
    auc_by_day: ByHorizon[dict[str, float | None]]
    move_auc: ByHorizon[float | None]
    move_auc_interval: ByHorizon[list[float] | None]
    move_log_loss: ByHorizon[float | None]
    move_calibration_error: ByHorizon[float | None]
    move_calibration: ByHorizon[list[CalibrationBin]]


class BaselineComparison(TypedDict):
    """The model against the baselines at one horizon. The gains are keyed by baseline."""

    result: Verdict
    auc_gain: dict[str, float]
    auc_gain_interval: dict[str, list[float]]
    result_late: Verdict


class ScoringSetup(TypedDict):
    symbol: str
    synthetic: bool
    horizons: list[int | str]
    latency: str
    median_seconds: ByHorizon[float | None]
    tuned_until: str | None


class ForecastScores(Span, ScoringSetup, ModelScores):
    """The keys that metrics.json and `evaluate` share."""

    format_version: int
    kind: str
    summary: str
    moves: ByHorizon[int]
    baselines: dict[str, ModelScores]
    comparison: ByHorizon[BaselineComparison]
    deciles: NotRequired[ByHorizon[list[Decile]]]
    by_latency: NotRequired[ByHorizon[dict[str, Decay]]]
    by_day: NotRequired[ByHorizon[dict[str, Decay]]]
    leaks: NotRequired[list[Leak]]


class Evaluation(ForecastScores):
    seen_events: int


class ValidationScores(TypedDict):
    auc: ByHorizon[float | None]
    log_loss: ByHorizon[float]
    move_log_loss: ByHorizon[float]


class ValidationPartMetrics(ValidationScores):
    baselines: dict[str, ValidationScores]
    seen: bool


class ByOutput(TypedDict):
    up: ByHorizon[float]
    move: ByHorizon[float]


class ForecastTraining(TypedDict):
    device: str
    plan: dict[str, int]
    controllers: list[str]
    updates: int
    lifetime_updates: int
    skipped_steps: int
    best_update: int
    validation_loss: float | None
    logistic_validation_loss: float | None


class RoutingBucket(TypedDict):
    channels: list[int]
    tau_bounds: list[float]
    remedies: int


class RoutingMetrics(TypedDict):
    update: int
    buckets: ByHorizon[RoutingBucket]


class BlendMember(TypedDict):
    run: str
    model: str
    weights: ByOutput


class FitDetails(TypedDict, total=False):
    """The keys of `ForecastMetrics` that only some models report."""

    training: ForecastTraining
    time_constants: list[float]
    gate: dict[str, float]
    routing: RoutingMetrics
    degraded: list[str]
    members: list[BlendMember]


class ForecastMetrics(ForecastScores):
    """A forecaster's metrics.json. A key is None where it does not apply."""

    model: str
    parameters: int
    init: str | None
    parts: dict[str, Span]
    validation: ValidationPartMetrics
    expected_move: dict[str, ByHorizon[float]]
    factors: ByOutput
    training: ForecastTraining | None
    time_constants: list[float] | None
    gate: dict[str, float] | None
    routing: RoutingMetrics | None
    degraded: list[str]
    members: list[BlendMember] | None
    extra_features: NotRequired[list[str]]
    importance: NotRequired[dict[str, float]]
    instruments: NotRequired[dict[str, ForecastScores]]  # by symbol; empty unless it was given a list


class ComparedRun(ScoringSetup, HeadlineScores):
    model: str
    parameters: int
    degraded: list[str]
    validation: ValidationPartMetrics | None  # a table of forecasts has none
    result: ByHorizon[Verdict]
    result_late: ByHorizon[Verdict]
    auc_gain: ByHorizon[float | None]  # over the logistic baseline
    baselines: dict[str, HeadlineScores]
    leaks: list[Leak]
    validation_losses: list[list[float]]  # pairs of the step, and the loss less the logistic baseline's


class TradingComparison(TypedDict):
    """What `leadline compare --json` prints for agents and backtests: their metrics, keyed by their folders."""

    format_version: int
    same_data: bool
    same_costs: bool
    runs: dict[str, BacktestMetrics]


class RunComparison(TypedDict):
    """What `leadline compare --json` prints. The runs are keyed by their folders."""

    format_version: int
    same_data: bool
    horizons: list[str]
    runs: dict[str, ComparedRun]


# Walk-forward validation
AucByHorizon = ByHorizon[float | None]


class FoldSpans(TypedDict):
    learning: Span | None  # None for a scripted strategy
    embargo: Span | None
    test: Span


class NetPnl(TypedDict):
    net_pnl: float


class Totals(NetPnl):
    """Sums over folds, as means over seeds."""

    fees: float
    funding: NotRequired[float]
    fills: float
    round_trips: float
    baselines: dict[str, NetPnl]


class FoldMetrics(FoldSpans, Totals):
    fold: int
    net_pnl_by_seed: list[float]
    samples: int
    t_statistic: float
    auc: AucByHorizon | None
    logistic_auc: AucByHorizon | None
    sweeps: NotRequired[list[SweepSummary]]  # one for each seed


class SeedMetrics(Totals):
    seed: int
    t_statistic: float
    max_drawdown: float


class RegimeMetrics(NetPnl):
    regime: str
    samples: int
    t_statistic: float


class WalkSettings(TypedDict):
    window: str
    warm: bool


class Deflation(TypedDict):
    deflated_sharpe: float | None
    skewness: float | None
    kurtosis: float | None


class PnlStatistics(SampleMetrics, Deflation):
    max_drawdown: float
    t_statistic: float
    independent_samples: int
    trials: int
    trial_correlation: float
    luckiest_t_statistic: float
    overfitting: float | None
    overfitting_among: str
    tuned_until: str | None


class OutOfSampleMetrics(TradedSpan, Totals, PnlStatistics):
    subject: str
    walk: WalkSettings | None
    break_even: BreakEven | None
    folds: list[FoldMetrics]
    seeds: list[SeedMetrics]
    regimes: dict[str, list[RegimeMetrics]]


class ValidationMetrics(OutOfSampleMetrics):
    verdict: str
    summary: str
    # A portfolio's parts. It has no folds itself. Format 1 lacks this.
    instruments: dict[str, "ValidationMetrics"] | None


class ValidationCharts(TypedDict):
    ms: list[int]
    profits: list[list[float]]  # [seeds, points]
    sweep: NotRequired[HeatMap | None]  # of the last fold's first seed
    instruments: NotRequired[dict[str, dict[str, list[float]]]]  # each part's `ms` and `profit`


# Studies
class Range(TypedDict):
    low: float  # both ends are ints if the setting is one
    high: float
    log: bool


Choice = bool | int | float | str | None
SearchSpace = dict[str, Range | list[Choice]]  # by `section.key`


class TrialMetrics(TypedDict):
    trial: int
    state: str
    value: float | None  # of a pruned trial, over its first folds alone
    net_pnl: float | None  # None unless the trial is complete, like `fills`
    fills: float | None
    failure: str | None
    settings: dict[str, Choice]


class SearchMetrics(TypedDict):
    summary: str
    objective: str
    objective_name: str
    trials: int
    complete: int
    pruned: int
    failed: int
    best: TrialMetrics
    trial_correlation: float
    luckiest_t_statistic: float
    overfitting: float | None
    importance: dict[str, float] | None
    history: list[TrialMetrics]
    notices: list[str]


class StudyMetrics(SearchMetrics):
    symbol: str
    synthetic: bool
    subject: str
    sampler: str
    storage: str | None
    name: str
    folds: list[FoldSpans]
    final_test: Span
    space: SearchSpace
    best_settings: dict[str, object]
