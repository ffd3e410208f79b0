"""What a walk-forward validation and a study store. docs/validation.md and docs/tuning.md explain the figures."""

from typing import TypedDict

from leadline.runs.metrics import Span

AucByHorizon = dict[str, float | None]


class FoldSpans(TypedDict):
    learning: Span | None  # None for a scripted strategy
    embargo: Span | None
    test: Span


class NetPnl(TypedDict):
    net_pnl: float


class Totals(NetPnl):
    """Sums over folds, as means over seeds."""

    fees: float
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


class SampleMetrics(TypedDict):
    samples: int
    sharpe: float | None
    annual_sharpe: float | None
    net_pnl_interval: list[float] | None


class Deflation(TypedDict):
    deflated_sharpe: float | None
    skewness: float | None
    kurtosis: float | None


class OutOfSampleMetrics(Span, Totals, SampleMetrics, Deflation):
    symbol: str
    kind: str
    synthetic: bool
    subject: str
    strategy: str
    costs: dict[str, float | str | None]
    equity: float
    sample: str
    walk: WalkSettings | None
    max_drawdown: float
    t_statistic: float
    independent_samples: int
    trials: int
    trial_correlation: float
    luckiest_t_statistic: float
    overfitting: float | None
    overfitting_among: str
    tuned_until: str | None
    folds: list[FoldMetrics]
    seeds: list[SeedMetrics]
    regimes: dict[str, list[RegimeMetrics]]
    notices: list[str]


class ValidationMetrics(OutOfSampleMetrics):
    verdict: str
    summary: str


class ValidationCharts(TypedDict):
    ms: list[int]
    profits: list[list[float]]  # [seeds, points]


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
