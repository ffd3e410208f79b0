"""The components by name: registering a user's, checking which go together, and building them."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from leadline.agents.components import encoders, extra_losses, imitation, replay_transforms
from leadline.agents.components.base import Component, Context, Encoder, ExtraLoss, Lesson, ReplayTransform
from leadline.agents.config import AgentConfig
from leadline.agents.controllers import acting, losses, optimization, returns, rewards
from leadline.agents.experience.replay import Batch
from leadline.runs import settings
from leadline.runtime.messages import LeadlineError
from leadline.runtime.plugins import REGISTERED

# Those of equal `run_order` run in this order, however they were asked for.
BUILT_IN: dict[str, type[Component]] = {
    "vsn": encoders.VariableSelection,
    "ssm": encoders.StateSpaceEncoder,
    "attention": encoders.AttentionEncoder,
    "grn": encoders.GatedResidualEncoder,
    "moe": encoders.MixtureOfExperts,
    "iqn": extra_losses.ImplicitQuantiles,
    "ensemble": extra_losses.BootstrappedEnsemble,
    "cql": extra_losses.ConservativeQ,
    "iql": extra_losses.ExpectileValues,
    "curiosity": replay_transforms.Curiosity,
    "her": replay_transforms.HindsightReplay,
    "regime-gate": extra_losses.RegimeGate,
    "aux": extra_losses.AuxiliaryHeads,
    "imitation": imitation.Imitation,
}
_CONTROLLERS: dict[str, type[Component]] = {  # of `adaptive`, in the order that they run; checkpoints store the keys
    "scale": rewards.RewardNormalization,
    "polyak": returns.AdaptiveTau,
    "readiness": losses.Readiness,
    "divergence": rewards.DivergenceRewards,
    "trading": acting.TradingActivity,
    "spacing": returns.AtomSpacing,
    "support": returns.AdaptiveSupport,
    "noise": acting.ExplorationNoise,
    "levels": acting.QuantileLevels,
    "warm_up": optimization.WarmUp,
    "steps": optimization.AdaptiveAdam,
    "risk": acting.PooledRiskStatistics,
    "bounds": optimization.OutlierClipping,
    "shares": losses.LossShares,
    "balance": losses.GradientBalance,
    "homeostasis": losses.Homeostasis,
}
_REGISTERED: dict[str, type[Component]] = REGISTERED["component"]
_ADAPTIVE = "adaptive"
_ALWAYS_ON = "readiness", "support", "warm_up"  # other controllers read them
_DEFAULT_HISTORY = 8


def register_component(name: str, kind: type[Component]) -> None:
    """Makes your component available by name. Call it in each process that trains or loads a run that uses it.

    Args:
        name: The name to give in `components`: lower-case letters, digits and hyphens, and not a built-in's.
        kind: A subclass of one or more of `Encoder`, `ExtraLoss` and `ReplayTransform`.

    Examples:
        >>> class Shrink(leadline.ExtraLoss):
        ...     def loss(self, lesson):
        ...         return 1e-3 * lesson.features.square().mean()
        >>> leadline.register_component("shrink", Shrink)
        >>> agent = leadline.train_agent(market, components=["shrink"], steps=100)
    """
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9-]*", name)):
        raise LeadlineError(f"A component's name is lower-case letters, digits and hyphens, unlike {name!r}.")
    if name in (*BUILT_IN, _ADAPTIVE, "none"):
        raise LeadlineError(f"The name {name!r} is Leadline's own. Choose another.")
    if not (inspect.isclass(kind) and issubclass(kind, Encoder | ExtraLoss | ReplayTransform)):
        raise LeadlineError("A component is a subclass of leadline.Encoder, ExtraLoss or ReplayTransform.")
    if missing := getattr(kind, "__abstractmethods__", ()):
        raise LeadlineError(f"{kind.__name__} must define {' and '.join(sorted(missing))}.")
    if getattr(kind, "stage", "top") != "top":
        raise LeadlineError(f"The component {name}: `stage` is not for a component of your own. Give it another name.")
    _REGISTERED[name] = _with_shape_checks(name, kind)


def _shape(value: object) -> list[int] | str:
    return list(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _with_shape_checks(name: str, cls: Any) -> type[Component]:
    """Returns a subclass of a user's component whose errors name it. It reads only shapes, so it can be captured."""

    def check(what: str, value: Tensor, shape: list[int] | str) -> Tensor:
        if (actual := _shape(value)) != shape:
            raise LeadlineError(f"The component {name}: {what} must be a tensor of the shape {shape}, not {actual}.")
        return value

    def encode(self: Component, features: Tensor, window: Tensor) -> Tensor:
        return check("what encode gives", cls.encode(self, features, window), _shape(features))

    def loss(self: Component, lesson: Lesson) -> Tensor:
        return check("what loss gives", cls.loss(self, lesson), [])

    def transform(self: Component, batch: Batch) -> Batch:
        if not isinstance(result := cls.transform(self, batch), Batch):
            raise LeadlineError(f"The component {name}: transform must give batch._replace(...), not {_shape(result)}.")
        for field, old, new in zip(Batch._fields, batch, result, strict=True):
            check(f"the batch's {field}", new, _shape(old))
        return result

    return type(cls.__name__, (cls,), {"encode": encode, "loss": loss, "transform": transform})


def _look_up(name: str, config: AgentConfig) -> dict[str, type[Component]]:
    """Returns the classes that a name stands for: one, or all the controllers for `adaptive`."""
    if name == _ADAPTIVE:
        optional = [controller for controller in _CONTROLLERS if controller not in _ALWAYS_ON]
        if unknown := set(without := config.components.without) - {*optional}:
            raise LeadlineError(f"components.without takes {', '.join(optional)}, and not {min(unknown)!r}.")
        return {f"{name}_{controller}": cls for controller, cls in _CONTROLLERS.items() if controller not in without}
    if name not in (known := BUILT_IN | _REGISTERED):
        raise LeadlineError(
            f"Unknown component {name!r}. The known ones are {', '.join([*known, _ADAPTIVE])}. One of your own "
            "needs leadline.register_component, or --plugin with its file, to train or load its run."
        )
    return {name: known[name]}


def resolve_config(config: AgentConfig) -> AgentConfig:
    """Adds the settings that follow from the algorithm and the components, and refuses those that conflict."""
    algo = config.agent.algo
    need_history = ["the transformer"] if algo == "transformer" else []
    if config.strategy.name and config.is_offline:
        raise LeadlineError("An offline learner starts from a strategy's log: see `leadline agent log`, and --log.")
    for name in config.enabled:
        for cls in _look_up(name, config).values():
            if algo == "transformer":
                raise LeadlineError(f"The transformer is a network of its own, and takes no component such as {name}.")
            only_encodes = issubclass(cls, Encoder) and not issubclass(cls, ExtraLoss | ReplayTransform)
            if not (algo == "dqn" or only_encodes or (algo == "ppo" and cls.on_policy)):
                raise LeadlineError(
                    f"{name} works on the DQN's loss or replay. {algo.upper()} takes components that are just "
                    f"encoders: vsn, grn, attention and ssm{'; and aux and curiosity' * (algo == 'ppo')}."
                )
            if issubclass(cls, Encoder) and cls.stage == "time":
                need_history.append(name)
            for key, (value, reason) in cls.required_settings.items():
                section, setting = key.split(".")
                if getattr(config, section).model_dump(exclude_unset=True).get(setting, value) != value:
                    raise LeadlineError(f"{name} needs {key} = {value}, since {reason}.")
                config = settings.override(config, {key: value})
    history = config.agent.history or (_DEFAULT_HISTORY if need_history else 1)
    if need_history and history == 1:
        raise LeadlineError(f"With agent.history = 1, {need_history[0]} has nothing to look back on.")
    return settings.override(config, {"agent.history": history, "agent.components": config.enabled})


def build_components(
    names: Sequence[str], branches: tuple[int, ...], config: AgentConfig
) -> tuple[Context, dict[str, Component]]:
    """Builds the context, with any inputs that the components add, and the components in the order that they run."""
    context = Context(tuple(names), branches, resolve_config(config))
    order = [*BUILT_IN, *sorted(_REGISTERED), _ADAPTIVE]
    requested = [item for name in sorted(config.enabled, key=order.index) for item in _look_up(name, config).items()]
    requested.sort(key=lambda item: item[1].run_order)
    classes = {name: cls for name, cls in requested if cls.is_applicable(context)}
    extra_names = [name for cls in classes.values() for name in cls.extra_input_names(context)]
    context = replace(context, names=(*names, *extra_names))
    return context, {name: cls(context) for name, cls in classes.items()}
