"""Settings of the forecaster. docs/settings.md explains each."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from leadline.data.config import DEFAULT_LATENCY, ReadConfig, SplitConfig, TunedConfig
from leadline.features.labels import Horizon, as_horizon
from leadline.features.sets import LATEST_VERSION
from leadline.runs.settings import Duration, Section, Size, as_list

HORIZON_LADDER = 1, 3, 10, 30, 100, 300, 1000, 6000, 20_000, 60_000, 200_000  # in events
DEFAULT_HORIZON_COUNT = 5  # rungs in a row
NETWORKS = "ssm-cfc", "ssm", "cfc", "gru", "tft", "deeplob", "tlob"
BUILT_IN_MODELS = *NETWORKS, "logistic", "lightgbm"
_ENOUGH_OUTCOMES = 4000

# These keys suit one run's data or one machine, so a run that starts from another does not inherit them.
PER_RUN_SETTINGS = "steps", "lanes", "window", "validate_every", "data_memory", "init", "tensorboard", "route_at"
FIXED_BY_TRAINING = "model.", "train.", "controllers.", "lightgbm.", "split."
# These say how a run's files are written, so a command that is given the run reads its own files by them.
_NUMBERS = "fixed_point", "decimal", "max_dropped"
_TIMES = "max_gap", "hours", "day_first", "year_first", "clock", "time_unit", "timezone", "bar_stamp", "bar_interval"
FILE_FORMAT_SETTINGS = "columns.", *(f"data.{name}" for name in (*_NUMBERS, *_TIMES, "merge_quotes", "order_counts"))


Count = Annotated[int, Field(ge=1, lt=2**40)]
Rate = Annotated[float, Field(gt=0, le=1e30)]
Strength = Annotated[float, Field(ge=0, le=1e30)]
Horizons = Annotated[
    tuple[Annotated[Horizon, BeforeValidator(as_horizon)], ...], BeforeValidator(as_list), Field(min_length=1)
]
Weights = Annotated[tuple[Rate, ...], BeforeValidator(as_list)]
_DEFAULT_SIZES = {
    "cfc": {"embedding": 64},
    "gru": {"cell": 96},
    "tft": {"width": 32},
    "deeplob": {"width": 16},
    "tlob": {"width": 8},
}


class ModelConfig(Section):
    name: str = "ssm-cfc"
    width: Count = 64
    state: Count = 16
    cell: Count = 64
    head: Count = 32
    context: Count = 64
    embedding: int = Field(default=128, ge=0, lt=2**40)
    pool: bool = False
    skip: bool = True
    mirror: bool = True
    size_head: bool = True
    auxiliary: bool | None = None
    feature_version: int = Field(default=LATEST_VERSION, ge=1, le=LATEST_VERSION)

    @model_validator(mode="before")
    @classmethod
    def _default_sizes(cls, fields: Any) -> Any:
        return _DEFAULT_SIZES.get(str(fields.get("name")), {}) | fields if isinstance(fields, dict) else fields

    @model_validator(mode="after")
    def _size_head_needs_volatility(self) -> Self:
        if self.size_head and self.feature_version == 1:
            raise ValueError("the size head needs feature_version 2. Set size_head to false")
        return self


class LightGbmConfig(Section):
    trees: int = Field(default=500, ge=1, le=10_000)
    leaves: int = Field(default=15, ge=2, le=1024)
    depth: int = Field(default=6, ge=1, le=10)
    learning_rate: Rate = 0.08
    feature_share: float = Field(default=0.5, gt=0, le=1)
    min_leaf: Count | None = None
    max_events: Count = 1_000_000


class ControllerConfig(Section):
    uncertainty: bool = False
    balance: bool = False
    smoothness: bool = False
    smoothness_amplitude: Rate = 0.1
    routing: bool = False
    route_at: Count | None = None

    @model_validator(mode="after")
    def _route_at_needs_routing(self) -> Self:
        if self.route_at and not self.routing:
            raise ValueError("route_at has no effect unless routing is true")
        return self


class TrainConfig(Section):
    horizons: Horizons | None = None
    shortest_horizon: int | None = None
    horizon_weights: Weights | None = None
    seed: int = Field(default=0, ge=0, lt=2**63)
    epochs: Count = 48
    steps: Count | None = None
    lanes: Count | None = None
    window: Count | None = None
    validate_every: Count | None = None
    patience: int = Field(default=8, ge=0)
    min_steps: int = Field(default=400, ge=0)
    learning_rate: Rate = 3e-3
    ssm_learning_rate: Rate = 1e-3
    weight_decay: Strength = 0.05
    saturation_penalty: Strength = 3e-3
    average_steps: Count = 50
    data_memory: Size | None = None
    precision: Literal["bf16", "tf32", "float32"] | None = None
    init: str | None = None
    tensorboard: bool = False

    @field_validator("shortest_horizon")
    @classmethod
    def _is_on_the_ladder(cls, horizon: int | None) -> int | None:
        if horizon not in (None, *(rungs := HORIZON_LADDER[: 1 - DEFAULT_HORIZON_COUNT])):
            raise ValueError(f"it is one of {', '.join(map(str, rungs))}. For others, give train.horizons")
        return horizon

    @model_validator(mode="after")
    def _one_weight_per_horizon(self) -> Self:
        if self.horizons and len(set(self.horizons)) < len(self.horizons):
            raise ValueError("a horizon is listed twice")
        count = len(self.horizons) if self.horizons else DEFAULT_HORIZON_COUNT
        if self.horizon_weights is not None and len(self.horizon_weights) != count:
            named = f"the horizons {list(self.horizons)}" if self.horizons else f"the {count} default horizons"
            raise ValueError(f"horizon_weights needs one weight for each of {named}")
        return self

    def weights(self, spans: Mapping[Horizon, int], wanted: Sequence[Horizon], train_events: int) -> list[float]:
        """Returns each horizon's share of the loss. By default they are equal, once each has enough outcomes.

        With few independent outcomes, a long horizon offers the shared layers only noise to memorise.
        `horizon_weights` follow `wanted`, of which `spans` has those that fit the data.
        """
        if self.horizon_weights is None:
            weights = [min(train_events / span, _ENOUGH_OUTCOMES) for span in spans.values()]
        else:
            configured = dict(zip(wanted, self.horizon_weights, strict=True))
            weights = [configured[horizon] for horizon in spans]
        return [weight / sum(weights) for weight in weights]


class ScoreConfig(Section):
    latency: Duration = DEFAULT_LATENCY


class ForecastConfig(ReadConfig):
    split: SplitConfig = SplitConfig()
    tuned: TunedConfig = TunedConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    lightgbm: LightGbmConfig = LightGbmConfig()
    controllers: ControllerConfig = ControllerConfig()
    score: ScoreConfig = ScoreConfig()
