"""What a study searches: default ranges for each learner and strategy, overridden by the user's [space] section."""

import math
from collections.abc import Sequence
from typing import Any

from leadline.agents.config import AgentConfig
from leadline.data.market import MarketKind
from leadline.forecast.config import ForecastConfig
from leadline.research.experiment import SEED_SETTINGS, SPACE_PREFIX, Experiment
from leadline.runs.schemas import Choice, Range, SearchSpace
from leadline.runs.settings import Settings, as_mapping, full_name
from leadline.runtime.messages import LeadlineError
from leadline.trading.config import is_own, unused_settings
from leadline.trading.quantities import QUANTITY_SETTINGS, lots_in

_NETWORK_PREFIXES = "model.", "train.", "controllers."
_STRATEGY_PREFIXES = "strategy.", "risk."
_AGENT_PREFIXES = "agent.", "reward.", "dqn.", "ppo.", "components.", "offline."
_FIXED = *SEED_SETTINGS.values(), "risk.equity", "risk.flat_at_end", "strategy.name", "agent.algo"


def _linear(low: float, high: float) -> Range:
    return {"low": low, "high": high, "log": False}


def _log(low: float, high: float) -> Range:
    return {"low": low, "high": high, "log": True}


_AGENT: SearchSpace = {"agent.learning_rate": _log(1e-4, 5e-3), "agent.width": [128, 64, 256]}
_ONLINE: SearchSpace = {
    **_AGENT,
    "agent.discount": _linear(0.5, 0.99),
    "agent.episode": _log(64, 1024),
    "agent.mirror": [True, False],
    "reward.drawdown": [0.0, 0.01, 0.1],
    "reward.inventory": [0.0, 0.01, 0.1],
}
_OFFLINE: SearchSpace = {**_AGENT, "offline.noise": _linear(0.05, 0.6), "offline.batch": [256, 128, 512]}
_TAKER: SearchSpace = {"strategy.threshold": _log(0.01, 10.0), "strategy.exit_threshold": _linear(-1.0, 1.0)}
_SCRIPTED: SearchSpace = {"strategy.lookback": _log(2, 1000), "strategy.band": _linear(0.0, 3.0)}
_DEFAULTS: dict[str, SearchSpace] = {
    "dqn": {
        **_ONLINE,
        "dqn.atoms": [51, 21, 101],
        "dqn.explore": ["epsilon", "noisy", "thompson"],
        "dqn.epsilon": _log(0.01, 0.3),
        "dqn.n_step": _linear(1, 5),
        "dqn.batch": [256, 128, 512],
        "dqn.updates_per_step": _linear(1, 4),
        "dqn.max_age": [256, 128, 1024],
        "dqn.priority": _linear(0.0, 0.9),
        "dqn.importance": _linear(0.2, 1.0),
        "dqn.tau": _log(0.01, 0.2),
        "dqn.final_tau": _log(0.002, 0.05),
        "dqn.warm_start": _linear(0.0, 0.3),
    },
    "ppo": {
        **_ONLINE,
        "ppo.rollout": [32, 16, 64],
        "ppo.epochs": _linear(1, 4),
        "ppo.trace": _linear(0.5, 0.98),
        "ppo.clip": _linear(0.1, 0.4),
        "ppo.entropy": _log(1e-3, 0.05),
        "ppo.value_weight": _linear(0.2, 1.0),
    },
    "iql": {
        **_OFFLINE,
        "agent.discount": _linear(0.5, 0.99),
        "offline.expectile": _linear(0.6, 0.95),
        "offline.greed": _log(0.5, 10.0),
    },
    "transformer": {**_OFFLINE, "agent.history": [8, 4, 16], "offline.horizon": _linear(1, 8)},
    "network": {
        "train.learning_rate": _log(3e-4, 1e-2),
        "train.ssm_learning_rate": _log(1e-4, 5e-3),
        "train.weight_decay": _log(1e-3, 0.3),
        "train.average_steps": _log(1, 200),
        "model.head": [64, 32],
    },
    "lightgbm": {
        "lightgbm.leaves": _log(4, 64),
        "lightgbm.learning_rate": _log(0.02, 0.2),
        "lightgbm.feature_share": _linear(0.2, 1.0),
    },
    **dict.fromkeys(("taker", "ensemble"), _TAKER),
    "maker": {
        "strategy.pull": _log(0.02, 5.0),
        "strategy.skew": _linear(0.0, 4.0),
        "strategy.inventory_skew": _linear(0.0, 2.0),
    },
    **dict.fromkeys(("momentum", "mean-reversion", "vwap"), _SCRIPTED),
    "random": {"strategy.lookback": _SCRIPTED["strategy.lookback"]},
}
_DECIDE_EVERY: dict[MarketKind, list[Choice]] = {"book": [10, 1, 3, 30, 100], "bars": [1, 2, 5, 15]}


def make_space(
    experiment: Experiment, user_space: Settings, kind: MarketKind, resumed: SearchSpace | None = None
) -> SearchSpace:
    """Returns the space to search. It leaves out a default range whose setting the user fixed, or that is ruled out.

    A study that is resumed keeps the space that it began with in place of the defaults, which a release may change.
    """
    defaults = _default_space(experiment, kind)
    space = {
        name: domain
        for name, domain in defaults.items()
        if experiment.config.tune.default_space
        and name not in experiment.user_settings
        and not _rejection(experiment, name, [domain["low"], domain["high"]] if isinstance(domain, dict) else domain)
    }
    if resumed is not None:
        space, defaults = dict(resumed), defaults | resumed
    for name, domain in _group_by_setting(experiment, user_space, kind).items():
        if isinstance(domain, dict) and isinstance(default := defaults.get(name), dict):
            domain = {**default, **domain}
        space[name] = _checked_domain(experiment, name, domain)
    if is_own(experiment.strategy) and not space:
        raise LeadlineError(
            f"Say which parameters of {experiment.strategy} to search, in a [space] section, as in "
            "skew = {low = 0.0, high = 2.0}."
        )
    if not space:
        raise LeadlineError("Nothing is left to search. Give ranges in a [space] section, or set fewer settings.")
    return dict(sorted(space.items()))


def searched_in_lots(experiment: Experiment, user_space: Settings, kind: MarketKind) -> frozenset[str]:
    """Returns the quantities whose values are written in lots. The space holds only their counts."""
    domains = _group_by_setting(experiment, user_space, kind)
    return frozenset(name for name in _quantities(experiment) if "lot" in str(domains.get(name)).lower())


def _quantities(experiment: Experiment) -> list[str]:
    return [name for name in QUANTITY_SETTINGS if not (is_own(experiment.strategy) and name.startswith("strategy."))]


def _default_space(experiment: Experiment, kind: MarketKind) -> SearchSpace:
    config = experiment.config
    if isinstance(config, AgentConfig):
        return {**_DEFAULTS[config.agent.algo], "agent.decide_every": _DECIDE_EVERY[kind]}
    space: SearchSpace = {}
    if (trades := config.tune.objective != "auc") and not is_own(experiment.strategy):
        space = {**_DEFAULTS[experiment.strategy], "risk.trailing_stop": [2.0, 0.0, 4.0, 8.0]}
    if isinstance(config, ForecastConfig):
        if trades and experiment.strategy in ("taker", "maker") and len(horizons := config.train.horizons or ()) > 1:
            space["strategy.horizon"] = [str(horizon) for horizon in horizons]
        if config.model.name == "lightgbm":
            space |= _DEFAULTS["lightgbm"]
        if experiment.has_network:
            space |= {**_DEFAULTS["network"], "model.width": [config.model.width, max(config.model.width // 2, 1)]}
    return space


def _searchable_settings(experiment: Experiment, kind: MarketKind) -> list[str]:
    """Returns the settings that may be searched, which are only those that can change the objective."""
    config, is_forecaster = experiment.config, experiment.kind == "forecaster"
    prefixes = _STRATEGY_PREFIXES if config.tune.objective == "auc" else tuple[str, ...]()
    if isinstance(config, AgentConfig):
        from leadline.agents.component_registry import BUILT_IN
        from leadline.agents.preflight import unread_by

        prefixes += "strategy.", "agent.actions", *unread_by(config.agent.algo, BUILT_IN)
    elif is_forecaster and not experiment.has_network:
        prefixes += _NETWORK_PREFIXES
    if experiment.settings.get("model.name") != "lightgbm":
        prefixes += ("lightgbm.",)
    unread = {name for name in experiment.settings if name.startswith(prefixes)} - {"model.name", "train.horizons"}
    excluded = {
        *_FIXED,
        *unread,
        *unused_settings(experiment.strategy, kind, forecasts=is_forecaster or experiment.has_table),
    }
    searchable = *_NETWORK_PREFIXES, *_STRATEGY_PREFIXES, *_AGENT_PREFIXES, "lightgbm."
    return [name for name in experiment.settings if name.startswith(searchable) and name not in excluded]


def _group_by_setting(experiment: Experiment, user_space: Settings, kind: MarketKind) -> dict[str, object]:
    """Gathers `section.key.low`, `.high` and `.log` into one range. A bare `section.key` holds a list of choices."""
    searchable = _searchable_settings(experiment, kind)
    domains: dict[str, Any] = {}
    for setting, value in user_space.items():
        written = setting.removeprefix(SPACE_PREFIX)
        key, _, part = written.rpartition(".")
        is_range = part in ("low", "high", "log") and key not in ("", "dqn")  # dqn.low and dqn.high are settings
        name = full_name(key if is_range else written, searchable, f"cannot be searched for {experiment.name}")
        if name in domains and is_range != isinstance(domains[name], dict):
            raise LeadlineError(f"[space] {name} has both choices and a range. Give one of them.")
        domains[name] = domains.get(name, {}) | {part: value} if is_range else value
    return domains


def _checked_domain(experiment: Experiment, name: str, domain: object) -> Range | list[Choice]:
    """Checks a user's range or choices, and converts the values as the setting does."""
    where = f"[space] {name}"
    if isinstance(domain, dict) and {"low", "high"} <= domain.keys():
        written = [domain["low"], domain["high"]]
    elif isinstance(domain, list | tuple) and domain:
        written = list(domain)
    else:
        raise LeadlineError(f"{where}: give a list of choices, or a range such as {{low = 1, high = 100, log = true}}.")
    if reason := _rejection(experiment, name, written):
        raise LeadlineError(f"{where}: {reason}")
    values = [as_mapping(experiment.with_settings({name: value}).config)[name] for value in written]
    if name in _quantities(experiment):
        if len({type(value) is str for value in values if value}) > 1:
            raise LeadlineError(f"{where}: give all its values in lots, or none.")
        if isinstance(domain, dict) and float in map(type, values):
            raise LeadlineError(f'{where}: a range of quantities takes whole steps. Give it in lots, as in "10 lots".')
        values = [lots_in(value) or value for value in values]
    if not isinstance(domain, dict):
        return list(dict.fromkeys(map(_as_choice, values)))
    (low, high), log = values, str(domain.get("log", False)).lower()
    if {type(low), type(high)} - {int, float}:
        raise LeadlineError(f"{where} is not a number, so give a list of choices.")
    if low >= high or log not in ("true", "false") or (log == "true" and low <= 0):
        raise LeadlineError(f"{where}: low must be under high, and log true or false. With log, low must be above 0.")
    return {"low": low, "high": high, "log": log == "true"}


def _as_choice(value: Any) -> Any:
    """Writes a list as text, since Optuna's choices are scalars."""
    return (",".join(map(str, value)) or "none") if isinstance(value, list) else value


def _rejection(experiment: Experiment, name: str, values: Sequence[object]) -> str | None:
    """Returns why the experiment refuses one of these values for a setting, or None if it takes them all."""
    problems = (experiment.with_settings({name: value}).problem() for value in values)
    return next(filter(None, problems), None)


def starting_point(experiment: Experiment, space: SearchSpace) -> dict[str, Choice]:
    """Returns the current settings, clipped to their ranges. One that is not among its choices takes the first."""
    point = {}
    for name, domain in space.items():
        value = _as_choice(lots_in(experiment.settings[name]) or experiment.settings[name])
        if isinstance(domain, list):
            point[name] = value if value in domain else domain[0]
        else:
            point[name] = min(max(-math.inf if value is None else value, domain["low"]), domain["high"])
    return point
