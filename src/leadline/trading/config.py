"""Settings of a backtest. docs/settings.md explains each."""

import functools
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
from pydantic import BeforeValidator, Field, create_model

from leadline.data.config import DEFAULT_LATENCY, Multiplier, ReadConfig, SplitConfig, TunedConfig
from leadline.data.market import DAY_NS
from leadline.runs.settings import (
    Config,
    PositiveDuration,
    Section,
    Settings,
    as_list,
    as_mapping,
    duration_ns,
    override,
    parsed_by,
)
from leadline.runtime.messages import LeadlineError
from leadline.runtime.plugins import REGISTERED
from leadline.trading.contract import Contract
from leadline.trading.quantities import Quantity, as_quantity


def _require_latency(text: str) -> None:
    if duration_ns(text) > DAY_NS:
        raise ValueError("a latency must be at most a day")


def _is_off(value: object) -> bool:
    return value is False or str(value).strip().lower() in ("off", "false", "none", "0")


def _number_or_off(value: object) -> object:
    if value is True:
        raise ValueError("give a number, or off")
    return 0 if _is_off(value) else value


def _quantity_or_off(value: object) -> Quantity:
    return 0 if _is_off(value) else as_quantity(value)


def _check_queue_weight(value: object) -> object:
    if value != "log" and str(value).removesuffix(".0") not in [f"{halves / 2:g}" for halves in range(1, 17)]:
        raise ValueError("give log, or a power from 0.5 to 8 in steps of 0.5")
    return value


def events_in_lag(text: str) -> int:
    """Returns the count of a markout's lag such as `5` or `5 bars`, or 0 for a duration."""
    match = re.fullmatch(r"\s*([1-9]\d{0,8}) *(bars?|events?)?\s*", text)
    return int(match[1]) if match else 0


def _require_lag(text: str) -> None:
    if not (events_in_lag(text) or duration_ns(text)):
        raise ValueError("a lag must be above 0")


RuleName = Literal["taker", "maker", "ensemble", "random", "momentum", "mean-reversion", "vwap"]
FORECASTING = "taker", "maker", "ensemble"  # the strategies that trade on forecasts
NEEDS_A_LIMIT = "An agent's sizes are shares of risk.position_limit, so that rule cannot be off."
FEES = "maker_fee", "taker_fee", "maker_rate", "taker_rate"

Latency = Annotated[str, parsed_by(_require_latency)]
ZeroIfOff = BeforeValidator(_number_or_off)
NoneIfOff = BeforeValidator(lambda value: None if _is_off(value) else value)
Fee = Annotated[float, Field(ge=-1e9, le=1e9)]
Rate = Annotated[float, Field(gt=-1, lt=1)]
Ticks = Annotated[float, Field(ge=-1e9, le=1e9)]
NonNegative = Annotated[float, Field(ge=0, le=1e9)]
Fraction = Annotated[float, Field(ge=0, le=1), ZeroIfOff]


class CostConfig(Section):
    latency: Latency = DEFAULT_LATENCY
    response_latency: Latency | None = None
    queue: Literal["order-level", "conservative", "probabilistic"] = "order-level"
    queue_weight: Annotated[float | Literal["log"], BeforeValidator(_check_queue_weight)] = 2.0
    maker_fee: Fee = 0.0
    taker_fee: Fee = 0.0
    maker_rate: Rate = 0.0
    taker_rate: Rate = 0.0
    multiplier: Multiplier | None = None
    spread: int = Field(default=1, ge=0, le=10**6)
    slippage: float = Field(default=0.0, ge=0, le=10**6, multiple_of=0.5)
    volume_share: Fraction = 0.1
    contract: Literal["linear", "inverse"] | None = None

    @property
    def has_fees(self) -> bool:
        return any(getattr(self, name) for name in FEES)

    @property
    def states_a_fee(self) -> bool:
        """Whether any fee was given, even as zero."""
        return bool(self.model_fields_set & set(FEES))

    def states_fee_of(self, liquidity: str) -> bool:
        return bool(self.model_fields_set & {f"{liquidity}_fee", f"{liquidity}_rate"})

    def unpriced(self, volume: Mapping[str, float]) -> str | None:
        """Returns `maker` or `taker`, if such fills have no stated fee and are more than a tenth of the volume."""
        large = (kind for kind, qty in volume.items() if qty > sum(volume.values()) / 10)
        return next((kind for kind in large if not self.states_fee_of(kind)), None)

    @property
    def fees_not_given(self) -> set[str]:
        """The fees left at their default. Stored settings omit them, to tell a forgotten fee from a zero one."""
        return {f"costs.{name}" for name in FEES if name not in self.model_fields_set}


class StrategyConfig(Section):
    name: RuleName | None = None
    size: Annotated[Quantity, BeforeValidator(as_quantity)] = "1 lot"
    horizon: str | None = None
    threshold: Ticks = 0.25
    exit_threshold: Ticks = 0.0
    pull: Annotated[NonNegative, BeforeValidator(lambda value: 1e9 if str(value).lower() == "off" else value)] = 0.25
    skew: NonNegative = 1.0
    inventory_skew: NonNegative = 0.5
    half_spread: Annotated[
        Annotated[float, Field(ge=0, le=1e5)] | None, BeforeValidator(lambda value: None if value == "touch" else value)
    ] = None
    levels: int = Field(default=1, ge=1, le=10)
    level_spacing: int = Field(default=1, ge=1, le=1000)
    requote: int = Field(default=0, ge=0, le=1000)
    lookback: int = Field(default=100, ge=2, le=10**12)
    band: NonNegative = 1.5
    seed: int = Field(default=0, ge=0, lt=2**63)


STANDARD_RISK_RULES = {"position_limit": "4 lots", "margin": 0.1, "breaker": 0.25, "kelly": True, "trailing_stop": 2.0}


class RiskConfig(Section):
    """A rule is off at 0. With `enabled`, those that are not given have their standard values."""

    enabled: bool = False
    equity: float = Field(default=100_000.0, gt=0, le=1e15)
    position_limit: Annotated[Quantity, BeforeValidator(_quantity_or_off)] = 0
    margin: Fraction = 0.0
    breaker: Fraction = 0.0
    kelly: bool = False
    trailing_stop: Annotated[float, Field(ge=0, le=1000), ZeroIfOff] = 0.0
    atr_interval: PositiveDuration = "1min"
    max_hold: Annotated[PositiveDuration | None, NoneIfOff] = None
    flat_at_end: bool = True

    def model_post_init(self, context: object, /) -> None:
        if self.enabled:  # they still count as not given, so that a stored config follows `enabled`
            vars(self).update({name: STANDARD_RISK_RULES[name] for name in self.rules_not_given})

    @property
    def rules_not_given(self) -> set[str]:
        return STANDARD_RISK_RULES.keys() - self.model_fields_set


class AgentRiskConfig(RiskConfig):
    """An agent's sizes are shares of the position limit, and it learns under all the rules."""

    enabled: bool = True


class ScopeConfig(Section):
    include_seen: bool = False
    sample: PositiveDuration = "10s"
    markouts: Annotated[tuple[Annotated[str, parsed_by(_require_lag)], ...] | None, BeforeValidator(as_list)] = None
    objective: Literal["sharpe", "net_pnl", "calmar"] = "sharpe"
    min_round_trips: int = Field(default=30, ge=0)


class BacktestConfig(ReadConfig):
    split: SplitConfig = SplitConfig()
    tuned: TunedConfig = TunedConfig()
    costs: CostConfig = CostConfig()
    strategy: StrategyConfig = StrategyConfig()
    risk: RiskConfig = RiskConfig()
    backtest: ScopeConfig = ScopeConfig()

    @classmethod
    def for_settings(cls, settings: Settings) -> type[Self]:
        """With a user's strategy, the section `strategy` holds its parameters in place of the built-in ones'."""
        own = own_strategy(settings.get("strategy.name"))
        return _with_strategy_section(cls, own.section) if own else cls

    @property
    def not_given(self) -> set[str]:
        """The fees and risk rules that were left out. Stored settings omit them too."""
        return self.costs.fees_not_given | {f"risk.{name}" for name in self.risk.rules_not_given}

    def stated(self) -> Settings:
        """Returns the settings that differ from their defaults, and the fees and risk rules that were given at all."""
        default = BacktestConfig.for_settings({"strategy.name": self.strategy.name})()
        default_values, optional, not_given = as_mapping(default), default.not_given, self.not_given
        return {
            name: value
            for name, value in as_mapping(self).items()
            if (name not in not_given if name in optional else value != default_values[name])
        }


@functools.lru_cache(64)
def _with_strategy_section(config_type: type[Config], section: type[Section]) -> type[Config]:
    return create_model(config_type.__name__, __base__=config_type, strategy=(section, section()))


def is_own(strategy: str) -> bool:
    """A user's strategy is named FILE:FUNCTION."""
    return ":" in strategy


def own_strategy(name: object) -> Any:
    """Returns the user's strategy of this name, which may leave out the file, or None for any other name."""
    if not isinstance(name, str) or name in get_args(RuleName):
        return None
    found = [made for known, made in REGISTERED["strategy"].items() if name in (known, known.rpartition(":")[2])]
    if len(found) > 1:
        raise LeadlineError(f"Several strategies are called {name}. Say which: {', '.join(s.name for s in found)}.")
    if not found and is_own(name):
        raise LeadlineError(
            f"The strategy {name} is not known here. Give its function as `strategy`, or its file as --strategy "
            f"{name} or with --plugin."
        )
    return found[0] if found else None


def reads_forecasts(strategy: str) -> bool:
    return bool(own_strategy(strategy).reads_forecasts) if is_own(strategy) else strategy in FORECASTING


NO_RISK = RiskConfig(flat_at_end=False)

_READ_BY = {  # the settings in `strategy` that each strategy reads
    "taker": ("size", "horizon", "threshold", "exit_threshold"),
    "maker": ("size", "horizon", "pull", "skew", "inventory_skew", "half_spread", "levels", "level_spacing", "requote"),
    "ensemble": ("size", "threshold", "exit_threshold"),
    "random": ("size", "lookback", "seed"),
    **dict.fromkeys(("momentum", "mean-reversion", "vwap"), ("size", "lookback", "band")),
}
_UNUSED_ON = {
    "book": ("costs.spread", "costs.slippage", "costs.volume_share"),
    "bars": ("costs.latency", "costs.response_latency", "costs.queue", "costs.queue_weight", "risk.atr_interval"),
}


def with_default_equity(config: Config, contract: Contract, mid_half_ticks: int) -> Config:
    """An inverse contract's equity is in the coin. Unless it is given, it is what the default buys at this price."""
    risk: RiskConfig = dict(config)["risk"]
    if not contract.is_inverse or "equity" in risk.model_fields_set:
        return config
    return override(config, {"risk.equity": float(f"{risk.equity / contract.prices(np.array(mid_half_ticks)):.3g}")})


def risk_rules(strategy: str, config: BacktestConfig) -> RiskConfig:
    """Returns the risk rules that apply: none to a table of orders, which is sent as it is."""
    return NO_RISK if strategy == "orders" else config.risk


def unused_settings(strategy: str, kind: str, *, forecasts: bool) -> set[str]:
    """Returns the settings that have no effect on this strategy and kind of market."""
    read = {"name", *_READ_BY.get(strategy, ())} - (set() if forecasts else {"horizon", "pull", "skew"})
    keys = () if is_own(strategy) else StrategyConfig.model_fields
    unused = {f"strategy.{key}" for key in keys if key not in read} | set(_UNUSED_ON[kind])
    if strategy == "orders":
        unused |= {"costs.response_latency", *(f"risk.{key}" for key in RiskConfig.model_fields if key != "equity")}
    return unused
