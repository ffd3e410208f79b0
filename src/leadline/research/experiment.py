"""What is validated or tuned: a forecaster with a strategy, an agent, or a scripted strategy."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from leadline.agents.config import AgentConfig
from leadline.data.market import Market
from leadline.forecast.config import ForecastConfig
from leadline.research.config import ResearchConfig
from leadline.runs.settings import Config, as_mapping, build_config
from leadline.runtime.errors import LeadlineError
from leadline.trading.config import FORECASTING, BacktestConfig

Kind = Literal["forecaster", "agent", "script"]

SEEDS: dict[Kind, str] = {"forecaster": "train.seed", "agent": "agent.seed", "script": "strategy.seed"}
_STEPS: dict[Kind, str] = {"forecaster": "train.steps", "agent": "agent.steps"}
_DEFAULT_SEEDS = 3
_REFUSED = {
    "train.init": "those weights may have seen the test folds",
    "backtest.include_seen": "only unseen events are traded",
    **dict.fromkeys(("train.tensorboard", "agent.tensorboard"), "a fold keeps no log"),
}


class _Script(ResearchConfig, BacktestConfig):
    pass


class _Forecaster(_Script, ForecastConfig):
    pass


class _Agent(ResearchConfig, AgentConfig):
    pass


_CONFIGS: dict[Kind, type[ResearchConfig]] = {"forecaster": _Forecaster, "agent": _Agent, "script": _Script}
SECTIONS = {name for config in _CONFIGS.values() for name in config.model_fields}  # of all commands
_NAMES: dict[Kind, str] = {"forecaster": "a forecaster", "agent": "an agent", "script": "a scripted strategy"}


@dataclass(frozen=True)
class Experiment:
    kind: Kind
    given: Mapping[str, Any]  # as `section.key`

    @classmethod
    def of(cls, given: Mapping[str, Any], steps: object = None, seed: object = None) -> "Experiment":
        """The settings tell the kind. `steps` and `seed` go to whichever learns."""
        named, kind = {str(name): value for name, value in given.items()}, _kind_of(given)
        if steps is not None and kind not in _STEPS:
            raise LeadlineError("A scripted strategy learns nothing, so it takes no --steps.")
        flags = {_STEPS.get(kind, ""): steps, SEEDS[kind]: seed}
        subject = cls(kind, named | {name: value for name, value in flags.items() if value is not None})
        subject.check()
        return subject

    @cached_property
    def config(self) -> ResearchConfig:
        return build_config(_CONFIGS[self.kind], self.given)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All of them, with the defaults."""
        return as_mapping(self.config)

    @property
    def chosen(self) -> dict[str, Any]:
        """Those that were given, and those that tell the kind, as a file stores them."""
        telling = "agent.algo", "model.name"
        kept = (name for name in self.settings if name in (*self.given, *telling) and not name.startswith("cache."))
        return {name: self.settings[name] for name in kept}

    @property
    def strategy(self) -> str:
        return "agent" if self.kind == "agent" else self.settings["strategy.name"] or "taker"

    @property
    def name(self) -> str:
        if self.kind == "agent":
            return f"the {self.settings['agent.algo'].upper()} agent"
        forecasts = f" on {self.settings['model.name']} forecasts" if self.kind == "forecaster" else ""
        return f"the {self.strategy} strategy{forecasts}"

    @property
    def is_random(self) -> bool:
        return self.strategy == "random" if self.kind == "script" else self.settings.get("model.name") != "logistic"

    def seeds(self, count: int | None) -> range:
        if (count or 1) > 1 and not self.is_random:
            raise LeadlineError(f"Nothing is random in {self.name}, so more seeds would repeat one result.")
        first = self.settings[SEEDS[self.kind]]
        return range(first, first + (count or (_DEFAULT_SEEDS if self.is_random else 1)))

    def changed(self, values: Mapping[str, Any]) -> "Experiment":
        return Experiment(self.kind, {**self.given, **values})

    def on(self, market: Market) -> "Experiment":
        """With the settings that the market was read with."""
        if not (read := market.read_with):
            return self
        values = as_mapping(read)
        return self.changed(
            {name: own for name, own in values.items() if name.startswith(("data.", "columns.")) and own is not None}
        )

    def part(self, kind: type[Config], values: Mapping[str, Any] | None = None) -> Config:
        return build_config(kind, self.sections_of(kind), values or {})

    def sections_of(self, kind: type[Config]) -> dict[str, Any]:
        """For one fold, which places its own parts."""
        sections = set(kind.model_fields) - {"split", "tuned"}
        return {name: value for name, value in self.with_latency().given.items() if name.split(".")[0] in sections}

    def with_latency(self) -> "Experiment":
        """Forecasts are fitted for the latency that they are traded at, unless each has its own."""
        names = ("costs.latency", "score.latency") * (self.kind == "forecaster")
        latency = next(filter(None, map(self.given.get, names)), None)
        return self.changed({name: latency for name in names if latency and name not in self.given})

    def check(self) -> None:
        others = {name for own in _CONFIGS.values() for name in own.model_fields} - set(
            _CONFIGS[self.kind].model_fields
        )
        if foreign := [name for name in self.given if name.split(".")[0] in others]:
            raise LeadlineError(f"{foreign[0]} is no setting of {_NAMES[self.kind]}. Leave it out.")
        for name, reason in _REFUSED.items():
            if self.settings.get(name):
                raise LeadlineError(f"Leave out {name}: {reason}.")
        if not self.settings["risk.flat_at_end"]:
            raise LeadlineError("Leave out risk.flat_at_end: a fold must pay for closing its position.")
        if self.config.walk.warm and (self.kind == "script" or not self.is_random):
            raise LeadlineError(f"--warm carries a network's weights from fold to fold, and {self.name} has none.")
        if self.kind != "script":
            from leadline.research.learning import check

            check(self)


def _kind_of(given: Mapping[str, Any]) -> Kind:
    if strategy := build_config(BacktestConfig, {"strategy.name": given.get("strategy.name")}).strategy.name:
        return "forecaster" if strategy in FORECASTING else "script"
    agents = set(AgentConfig.model_fields) - set(_Forecaster.model_fields)
    return "agent" if any(name.split(".")[0] in agents for name in given) else "forecaster"
