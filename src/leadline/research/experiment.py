"""What is validated or tuned, and its settings: a forecaster with a strategy, an agent, or a scripted strategy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BeforeValidator, Field

from leadline.agents.config import AgentConfig
from leadline.data.config import ReadConfig, SplitConfig, TunedConfig
from leadline.data.market import Market, MarketKind
from leadline.features.splits import split_by_time
from leadline.forecast.config import ForecastConfig
from leadline.forecast.horizons import shortest_horizon
from leadline.forecast.own_models import is_network
from leadline.runs.folder import RunOutput
from leadline.runs.settings import Section, Settings, as_mapping, build_config, duration_ns
from leadline.runtime.messages import LeadlineError
from leadline.runtime.plugins import REGISTERED
from leadline.trading.config import BacktestConfig, is_own, own_strategy, reads_forecasts
from leadline.trading.quantities import lots_text
from leadline.trading.sweep import SweepAxes, SweepSpec, parse_axes

Kind = Literal["forecaster", "agent", "script"]
SmallCount = Annotated[int, Field(ge=1, le=1000)]

SPACE_PREFIX = "space."  # of the settings that give a study's ranges
SEED_SETTINGS: dict[Kind, str] = {"forecaster": "train.seed", "agent": "agent.seed", "script": "strategy.seed"}
_STEPS_SETTINGS: dict[Kind, str] = {"forecaster": "train.steps", "agent": "agent.steps"}
_KIND_NAMES: dict[Kind, str] = {"forecaster": "a forecaster", "agent": "an agent", "script": "a scripted strategy"}
_DEFAULT_NUM_SEEDS = 3
_REFUSED_SETTINGS = {
    "train.init": "those weights may have seen the test folds",
    "backtest.include_seen": "only unseen events are traded",
    **dict.fromkeys(("train.tensorboard", "agent.tensorboard"), "a fold keeps no log"),
}


def _parse_embargo(value: object) -> int | str:
    if (text := str(value).strip()).isdecimal():
        return int(text)
    try:
        duration_ns(text)
    except ValueError:
        raise ValueError("give a count of events, or a duration such as 30min") from None
    return text


class WalkConfig(Section):
    folds: SmallCount = 5
    seeds: SmallCount | None = None
    window: Literal["expanding", "rolling"] = "expanding"
    embargo: Annotated[int | str, BeforeValidator(_parse_embargo)] | None = None
    warm: bool = False
    pooled: bool = False
    tried: int = Field(default=0, ge=0, le=10**12)


class TuneConfig(Section):
    trials: int = Field(default=40, ge=1, le=10**6)
    sampler: Literal["tpe", "cma-es", "swarm"] = "tpe"
    batch: SmallCount | None = None
    folds: SmallCount = 3
    seeds: SmallCount = 1
    objective: Literal["sharpe", "net_pnl", "auc"] = "sharpe"
    prune: bool = True
    default_space: bool = True

    @property
    def batch_size(self) -> int:
        return self.batch or (4 if self.sampler == "tpe" else 8)


class ResearchConfig(ReadConfig):
    split: SplitConfig = SplitConfig()
    tuned: TunedConfig = TunedConfig()
    walk: WalkConfig = WalkConfig()
    tune: TuneConfig = TuneConfig()


class _Script(ResearchConfig, BacktestConfig):
    pass


class _Forecaster(_Script, ForecastConfig):
    pass


class _Agent(ResearchConfig, AgentConfig):
    pass


class _ForecastingAgent(_Agent, ForecastConfig):
    pass


CONFIG_TYPES: dict[Kind, type[_Script | _Agent]] = {"forecaster": _Forecaster, "agent": _Agent, "script": _Script}
SECTIONS = {name for config in CONFIG_TYPES.values() for name in config.model_fields}  # of all commands


@dataclass(frozen=True)
class Experiment:
    kind: Kind
    user_settings: Settings
    searched_in_lots: frozenset[str] = frozenset()  # the quantities that a study's samplers give as counts of lots
    has_table: bool = False  # of forecasts, which a rule trades on or an agent observes
    given_seed: int = 0  # for a study's sampler, where the strategy has no setting for it
    instrument: str | None = None  # in a portfolio, whose jobs share a folder
    sweep: SweepAxes = field(default_factory=dict)  # each fold chooses among these settings

    def __getstate__(self) -> dict[str, object]:
        """The type of a user's parameters is made at run time, so a worker builds `config` again."""
        return {item.name: getattr(self, item.name) for item in fields(self)}

    @classmethod
    def of(cls, settings: Settings, steps: object = None, seed: object = None, *, has_table: bool = False) -> Self:
        """Infers the kind from the settings, and checks them. `steps` and `seed` go to that kind's own settings."""
        if has_table and "model.name" in settings:
            raise LeadlineError("A table of forecasts stands in for a model. Give only one of them.")
        if (kind := _infer_kind(settings)) == "forecaster" and has_table:
            kind = "script"
        user_settings = {str(name): value for name, value in settings.items()}
        if steps is not None:
            if kind == "script":
                raise LeadlineError("A scripted strategy learns nothing, so it takes no --steps.")
            user_settings[_STEPS_SETTINGS[kind]] = steps
        if seed is not None and not (kind == "script" and own_strategy(settings.get("strategy.name"))):
            user_settings[SEED_SETTINGS[kind]] = seed
        experiment = cls(
            kind, user_settings, has_table=has_table, given_seed=int(str(seed)) if str(seed).isdecimal() else 0
        )
        experiment.check()
        return experiment

    @cached_property
    def config(self) -> _Script | _Agent:
        return build_config(self._config_type, self.user_settings)

    @property
    def _config_type(self) -> type[_Script | _Agent]:
        return _ForecastingAgent if self.kind == "agent" and self.has_forecaster else CONFIG_TYPES[self.kind]

    @property
    def has_forecaster(self) -> bool:
        """Whether each fold trains one. An agent gets one if a model is named, or the strategy to imitate needs one."""
        if self.kind != "agent":
            return self.kind == "forecaster"
        imitated = build_config(
            BacktestConfig, {"strategy.name": self.user_settings.get("strategy.name")}
        ).strategy.name
        return "model.name" in self.user_settings or bool(imitated and reads_forecasts(imitated) and not self.has_table)

    @cached_property
    def settings(self) -> Settings:
        """Every setting, with the defaults, as JSON values."""
        return as_mapping(self.config)

    @property
    def settings_to_store(self) -> dict[str, object]:
        """The user's settings, and those from which the kind is inferred."""
        names = {*self.user_settings, "agent.algo", "model.name"}
        return {name: value for name, value in self.settings.items() if name in names and not name.startswith("cache.")}

    @property
    def learns(self) -> bool:
        return self.kind != "script"

    @property
    def uses_earlier_data(self) -> bool:
        """Whether a fold needs the events before its test part, to learn from or to sweep on."""
        return self.learns or bool(self.sweep)

    @property
    def settings_swept(self) -> int:
        return math.prod(map(len, self.sweep.values()))

    @property
    def strategy_sha256(self) -> str | None:
        return self.own_strategy.sha256 if self.own_strategy else None

    @property
    def own_strategy(self) -> Any:
        """The user's function that trades, or that an agent starts from, or None."""
        return own_strategy(self.config.strategy.name)

    @property
    def strategy(self) -> str:
        return "agent" if isinstance(self.config, _Agent) else self.config.strategy.name or "taker"

    @property
    def name(self) -> str:
        forecasts = f" on {self.config.model.name} forecasts" if isinstance(self.config, ForecastConfig) else ""
        if isinstance(self.config, _Agent):
            return f"the {self.config.agent.algo.upper()} agent{forecasts}"
        strategy = f"the strategy {self.strategy}" if is_own(self.strategy) else f"the {self.strategy} strategy"
        return f"{strategy}{' on a table of forecasts' if self.has_table else forecasts}"

    @property
    def is_stochastic(self) -> bool:
        if isinstance(self.config, _Forecaster):
            return self.config.model.name != "logistic"
        return self.strategy in ("agent", "random")

    @property
    def has_network(self) -> bool:
        return is_network(self.config.model.name) if isinstance(self.config, _Forecaster) else self.kind == "agent"

    @property
    def plugins(self) -> list[tuple[str, str, object]]:
        """The kind, name and object of each thing that it needs from what the user has registered."""
        needed = {"model": [self.settings.get("model.name")], "component": self.settings.get("agent.components") or ()}
        needed["strategy"] = [self.config.strategy.name]
        return [
            (kind, *item)
            for kind in needed
            for item in REGISTERED[kind].items()
            if item[0] in cast(list[str], needed[kind])
        ]

    @property
    def first_seed(self) -> int:
        if self.kind == "script" and is_own(self.strategy):
            return self.given_seed
        return cast(int, self.settings[SEED_SETTINGS[self.kind]])

    def seeds(self, count: int | None) -> range:
        if (count or 1) > 1 and not self.is_stochastic:
            raise LeadlineError(f"Nothing is random in {self.name}, so more seeds would repeat one result.")
        default = _DEFAULT_NUM_SEEDS if self.has_network or self.strategy == "random" else 1
        return range(self.first_seed, self.first_seed + (count or default))

    def with_settings(self, settings: Settings) -> "Experiment":
        counts = {name: settings.get(name) for name in self.searched_in_lots}
        in_lots = {name: lots_text(count) for name, count in counts.items() if count and isinstance(count, int)}
        return replace(self, user_settings={**self.user_settings, **settings, **in_lots})

    def with_sweep(self, spec: SweepSpec | None) -> "Experiment":
        axes = parse_axes(spec, self.backtest_config()) if spec else {}
        if fixed := [name for name in axes if name.startswith(("costs.", "risk.equity", "risk.flat_at_end"))]:
            raise LeadlineError(f"--sweep: a validation cannot choose {fixed[0]}, which would only pick what flatters.")
        return replace(self, sweep=axes)

    def with_read_settings(self, market: Market) -> "Experiment":
        """Returns the experiment with the settings that the market was read with."""
        read = as_mapping(market.read_with) if market.read_with else {}
        names = [name for name in read if name.startswith(("data.", "columns.")) and read[name] is not None]
        return self.with_settings({name: read[name] for name in names})

    def with_horizons_for(self, markets: Sequence[tuple[Market, int]]) -> "Experiment":
        """Chooses the default horizons once, from the events that the first fold learns from, so that all agree."""
        if not self.has_forecaster or self.settings["train.horizons"] or self.settings["train.shortest_horizon"]:
            return self
        config = build_config(ForecastConfig, self.fold_settings(ForecastConfig))
        training = [(market, split_by_time(market.ts[:events], SplitConfig()).train.stop) for market, events in markets]
        return self.with_settings({"train.shortest_horizon": shortest_horizon(config, training)})

    def with_defaults_on(self, kind: MarketKind) -> "Experiment":
        return self.with_settings(self.config.defaults_on(kind)) if isinstance(self.config, _Agent) else self

    def with_shared_latency(self) -> "Experiment":
        """Fits forecasts for the latency that they are traded at, unless the user set both latencies."""
        names = ("costs.latency", "score.latency") if self.has_forecaster else ()
        latency = next(filter(None, map(self.user_settings.get, names)), None)
        return self.with_settings({name: latency for name in names if latency and name not in self.user_settings})

    def fold_settings(self, config_type: type[Section]) -> dict[str, object]:
        """Returns the user's settings for one stage of a fold, without the split, which the fold decides."""
        sections = set(config_type.model_fields) - {"split", "tuned"}
        settings = self.with_shared_latency().user_settings
        return {name: value for name, value in settings.items() if name.split(".")[0] in sections}

    def backtest_config(self) -> BacktestConfig:
        settings = self.fold_settings(BacktestConfig)
        if self.kind == "agent":  # its strategy is only imitated
            settings = {name: value for name, value in settings.items() if not name.startswith("strategy.")}
        return build_config(BacktestConfig, {"risk.enabled": self.config.risk.enabled}, settings)

    def check(self) -> None:
        """Raises for settings that no fold could run with, whatever the data."""
        other_sections = SECTIONS - set(self._config_type.model_fields)
        if foreign := [name for name in self.user_settings if name.split(".")[0] in other_sections]:
            raise LeadlineError(f"{foreign[0]} is no setting of {_KIND_NAMES[self.kind]}. Leave it out.")
        for name, reason in _REFUSED_SETTINGS.items():
            if self.settings.get(name):
                raise LeadlineError(f"Leave out {name}: {reason}.")
        if not self.config.risk.flat_at_end:
            raise LeadlineError("Leave out risk.flat_at_end: a fold must pay for closing its position.")
        if self.config.walk.pooled and self.kind != "forecaster":
            raise LeadlineError(f"--pooled trains one forecaster for all instruments, and {self.name} has none.")
        if self.config.walk.warm and not self.has_network:
            raise LeadlineError(f"--warm carries a network's weights from fold to fold, and {self.name} has none.")
        if self.kind == "agent":
            from leadline.agents import job as agent_job

            agent_job.agent_config(self.fold_settings(AgentConfig), RunOutput("agent"))
        if self.has_forecaster:
            from leadline.forecast import job as forecast_job

            forecast_job.forecast_config(self.fold_settings(ForecastConfig), RunOutput("forecaster"))

    def problem(self) -> str | None:
        """Returns why `check` refuses these settings, or None if it takes them."""
        try:
            self.check()
        except LeadlineError as error:
            return str(error)
        return None


def _infer_kind(settings: Settings) -> Kind:
    strategy = build_config(BacktestConfig, {"strategy.name": settings.get("strategy.name")}).strategy.name
    agent_sections = set(AgentConfig.model_fields) - set(_Forecaster.model_fields)
    if "agent.algo" in settings or (not strategy and any(name.split(".")[0] in agent_sections for name in settings)):
        return "agent"
    return "script" if strategy and not reads_forecasts(strategy) else "forecaster"
