"""What a forecaster's run stores, and what `evaluate` and `compare` return. docs/runs.md defines each key."""

from typing import Literal, TypeAlias, TypedDict, TypeVar

from leadline.runs.metrics import Span

_Value = TypeVar("_Value")
ByHorizon: TypeAlias = dict[str, _Value]  # keyed by the horizon as text, such as "30" or "500ms"
Verdict = Literal["better", "no clear difference", "worse", "too little data"]


class CalibrationBin(TypedDict):
    events: int
    forecast: float
    observed: float


class HeadlineScores(TypedDict):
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


class ForecastScores(Span, ModelScores):
    """The keys that metrics.json and `evaluate` share."""

    format_version: int
    symbol: str
    kind: str
    synthetic: bool
    summary: str
    horizons: list[int | str]
    latency: str
    median_seconds: ByHorizon[float | None]
    moves: ByHorizon[int]
    baselines: dict[str, ModelScores]
    comparison: ByHorizon[BaselineComparison]
    tuned_until: str | None


class Evaluation(ForecastScores):
    seen_events: int


class ValidationScores(TypedDict):
    auc: ByHorizon[float | None]
    log_loss: ByHorizon[float]
    move_log_loss: ByHorizon[float]


class ValidationMetrics(ValidationScores):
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
    validation: ValidationMetrics
    expected_move: dict[str, ByHorizon[float]]
    factors: ByOutput
    training: ForecastTraining | None
    time_constants: list[float] | None
    gate: dict[str, float] | None
    routing: RoutingMetrics | None
    degraded: list[str]
    members: list[BlendMember] | None


class ComparedRun(HeadlineScores):
    model: str
    symbol: str
    synthetic: bool
    parameters: int
    horizons: list[int | str]
    latency: str
    median_seconds: ByHorizon[float | None]
    degraded: list[str]
    validation: ValidationMetrics
    tuned_until: str | None
    result: ByHorizon[Verdict]
    result_late: ByHorizon[Verdict]
    auc_gain: ByHorizon[float | None]  # over the logistic baseline
    baselines: dict[str, HeadlineScores]
    validation_losses: list[list[float]]  # pairs of the step, and the loss less the logistic baseline's


class RunComparison(TypedDict):
    """What `leadline compare --json` prints. The runs are keyed by their folders."""

    format_version: int
    same_data: bool
    horizons: list[str]
    runs: dict[str, ComparedRun]
