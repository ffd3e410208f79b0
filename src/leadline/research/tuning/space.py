"""What a study searches: each learner's default ranges, under the user's."""

import math
from collections.abc import Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from leadline.data.market import MarketKind
from leadline.research.experiment import SEEDS, Experiment
from leadline.runs.settings import full_name
from leadline.runtime.errors import LeadlineError
from leadline.trading.config import unused_settings

Range = dict[str, Any] | list[Any]  # low, high and log; or the choices
Space = dict[str, Range]

_SEARCHABLE = (
    "model.",
    "train.",
    "controllers.",
    "strategy.",
    "risk.",
    "agent.",
    "reward.",
    "dqn.",
    "ppo.",
    "components.",
    "offline.",
)
_FIXED = *SEEDS.values(), "risk.equity", "risk.flat_at_end", "strategy.name", "agent.algo"


def _linear(low: float, high: float) -> Range:
    return {"low": low, "high": high, "log": False}


def _log(low: float, high: float) -> Range:
    return {"low": low, "high": high, "log": True}


_AGENT = {"agent.learning_rate": _log(1e-4, 5e-3), "agent.width": [128, 64, 256]}
_ACTING = _AGENT | {
    "agent.discount": _linear(0.5, 0.99),
    "agent.episode": _log(64, 1024),
    "agent.mirror": [True, False],
    "reward.drawdown": [0.0, 0.01, 0.1],
    "reward.inventory": [0.0, 0.01, 0.1],
}
_OFFLINE = _AGENT | {"offline.noise": _linear(0.05, 0.6), "offline.batch": [256, 128, 512]}
_CROSSING = {"strategy.threshold": _log(0.01, 10.0), "strategy.exit_threshold": _linear(-1.0, 1.0)}
_SCRIPTED = {"strategy.lookback": _log(2, 1000), "strategy.band": _linear(0.0, 3.0)}
_DEFAULTS: dict[str, Space] = {
    "dqn": _ACTING
    | {
        "dqn.atoms": [51, 21, 101],
        "dqn.explore": ["epsilon", "noisy", "thompson"],
        "dqn.epsilon": _log(0.01, 0.3),
        "dqn.n_step": _linear(1, 5),
        "dqn.batch": [256, 128, 512],
        "dqn.updates_per_step": _linear(1, 4),
        "dqn.capacity": [1 << 18, 1 << 16],
        "dqn.priority": _linear(0.0, 0.9),
        "dqn.importance": _linear(0.2, 1.0),
        "dqn.tau": _log(0.01, 0.2),
        "dqn.final_tau": _log(0.002, 0.05),
        "dqn.warm_start": _linear(0.0, 0.3),
    },
    "ppo": _ACTING
    | {
        "ppo.rollout": [32, 16, 64],
        "ppo.epochs": _linear(1, 4),
        "ppo.trace": _linear(0.5, 0.98),
        "ppo.clip": _linear(0.1, 0.4),
        "ppo.entropy": _log(1e-3, 0.05),
        "ppo.value_weight": _linear(0.2, 1.0),
    },
    "iql": _OFFLINE
    | {"agent.discount": _linear(0.5, 0.99), "offline.expectile": _linear(0.6, 0.95), "offline.greed": _log(0.5, 10.0)},
    "transformer": _OFFLINE | {"agent.history": [8, 4, 16], "offline.horizon": _linear(1, 8)},
    "network": {
        "train.learning_rate": _log(3e-4, 1e-2),
        "train.ssm_learning_rate": _log(1e-4, 5e-3),
        "train.weight_decay": _log(1e-3, 0.3),
        "train.average_steps": _log(1, 200),
        "model.head": [64, 32],
    },
    **dict.fromkeys(("taker", "ensemble"), _CROSSING),
    "maker": {
        "strategy.pull": _log(0.02, 5.0),
        "strategy.skew": _linear(0.0, 4.0),
        "strategy.inventory_skew": _linear(0.0, 2.0),
    },
    **dict.fromkeys(("momentum", "mean-reversion", "vwap"), _SCRIPTED),
    "random": {"strategy.lookback": _SCRIPTED["strategy.lookback"]},
}
_DECIDE_EVERY = {"book": [10, 3, 30, 100], "bars": [1, 2, 5, 15]}


def make_space(subject: Experiment, given: Mapping[str, Any], kind: MarketKind) -> Space:
    """A default range is left out if the user set that setting, or if the other settings rule it out."""
    defaults = _defaults(subject, kind)
    space = {
        name: own
        for name, own in defaults.items()
        if subject.config.tune.default_space and name not in subject.given and not _problem(subject, name, own)
    }
    for name, own in _gathered(subject, given, kind).items():
        usual = defaults.get(name)
        space[name] = _checked(subject, name, usual | own if isinstance(own, dict) and isinstance(usual, dict) else own)
    if not space:
        raise LeadlineError("Nothing is left to search. Give ranges in a [space] section, or set fewer settings.")
    return dict(sorted(space.items()))


def _defaults(subject: Experiment, kind: MarketKind) -> Space:
    settings = subject.settings
    if subject.kind == "agent":
        return _DEFAULTS[settings["agent.algo"]] | {"agent.decide_every": _DECIDE_EVERY[kind]}
    space: Space = {}
    if subject.config.tune.objective != "auc":
        space |= _DEFAULTS[subject.strategy] | {"risk.trailing_stop": [2.0, 0.0, 4.0, 8.0]}
        if subject.strategy in ("taker", "maker") and len(horizons := settings["train.horizons"] or ()) > 1:
            space["strategy.horizon"] = list(map(str, horizons))
    if subject.kind == "forecaster" and subject.is_random:
        space |= _DEFAULTS["network"] | {"model.width": [width := settings["model.width"], max(width // 2, 1)]}
    return space


def _idle(subject: Experiment, kind: MarketKind) -> set[str]:
    """The settings that cannot change the objective."""
    starts = ("strategy.", "risk.") * (subject.config.tune.objective == "auc")
    if subject.kind == "agent":
        from leadline.agents.components.registry import BUILT_IN
        from leadline.agents.notices import unread_by

        starts += unread_by({subject.settings["agent.algo"], *BUILT_IN})
    idle = {name for name in subject.settings if name.startswith(starts)}
    if subject.kind == "forecaster" and not subject.is_random:
        of_networks = {name for name in subject.settings if name.startswith(("model.", "train.", "controllers."))}
        idle |= of_networks - {"model.name", "train.horizons"}
    return idle | unused_settings(subject.strategy, kind, forecasts=subject.kind == "forecaster")


def _gathered(subject: Experiment, given: Mapping[str, Any], kind: MarketKind) -> dict[str, Any]:
    """From `section.key` for a list, and `section.key.low` and so on for a range."""
    idle = {*_FIXED, *_idle(subject, kind)}
    known = [name for name in subject.settings if name.startswith(_SEARCHABLE) and name not in idle]
    ranges: dict[str, Any] = {}
    for written, value in given.items():
        key, _, part = written.rpartition(".")
        is_range = part in ("low", "high", "log") and key not in ("", "dqn")
        name = full_name(key if is_range else written, known, f"cannot be searched for {subject.name}")
        if name in ranges and is_range != isinstance(ranges[name], dict):
            raise LeadlineError(f"[space] {name} has both choices and a range. Give one of them.")
        ranges[name] = ranges.get(name, {}) | {part: value} if is_range else value
    return ranges


def _checked(subject: Experiment, name: str, given: Any) -> Range:
    """With its values as the setting reads them."""
    where, is_range = f"[space] {name}", isinstance(given, dict)
    if not ({"low", "high"} <= given.keys() if is_range else isinstance(given, list | tuple) and given):
        raise LeadlineError(f"{where}: give a list of choices, or a range such as {{low = 1, high = 100, log = true}}.")
    if problem := _problem(subject, name, given):
        raise LeadlineError(f"{where}: {problem}")
    values = [subject.changed({name: own}).settings[name] for own in _tried(given)]
    if not is_range:
        return list(dict.fromkeys(map(_as_choice, values)))
    (low, high), log = values, str(given.get("log", False)).lower()
    if {type(low), type(high)} - {int, float}:
        raise LeadlineError(f"{where} is not a number, so give a list of choices.")
    if low >= high or log not in ("true", "false") or (log == "true" and low <= 0):
        raise LeadlineError(f"{where}: low must be under high, and log true or false. With log, low must be above 0.")
    return {"low": low, "high": high, "log": log == "true"}


def _as_choice(value: Any) -> Any:
    return ",".join(map(str, value)) or "none" if isinstance(value, list) else value


def _tried(own: Range) -> list[Any]:
    return [own["low"], own["high"]] if isinstance(own, dict) else list(own)


def _problem(subject: Experiment, name: str, own: Range) -> str | None:
    try:
        for value in _tried(own):
            subject.changed({name: value}).check()
    except LeadlineError as error:
        return str(error)
    return None


def distributions(space: Space) -> dict[str, BaseDistribution]:
    return {
        name: CategoricalDistribution(own)
        if isinstance(own, list)
        else (IntDistribution if isinstance(own["low"], int) else FloatDistribution)(
            own["low"], own["high"], own["log"]
        )
        for name, own in space.items()
    }


def starting_point(subject: Experiment, space: Space) -> dict[str, Any]:
    """The settings as they stand, brought into the ranges. One that is not among its choices takes the first."""
    point = {}
    for name, own in space.items():
        value = _as_choice(subject.settings[name])
        if isinstance(own, list):
            point[name] = value if value in own else own[0]
        else:
            point[name] = min(max(-math.inf if value is None else value, own["low"]), own["high"])
    return point
