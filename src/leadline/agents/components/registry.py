"""The components' names, and which of them go together."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import replace

from leadline.agents.components.attention import Attention
from leadline.agents.components.aux_heads import AuxHeads
from leadline.agents.components.base import Component, Context, Encoder, ExtraLoss, ReplayTransform
from leadline.agents.components.checked import checked
from leadline.agents.components.cql import Conservative
from leadline.agents.components.curiosity import Curiosity
from leadline.agents.components.ensemble import Ensemble
from leadline.agents.components.grn import GatedTrunk
from leadline.agents.components.her import Hindsight
from leadline.agents.components.iqn import Quantiles
from leadline.agents.components.moe import Experts
from leadline.agents.components.regime_gate import RegimeGate
from leadline.agents.components.ssm import Memory
from leadline.agents.components.vsn import GroupSelection
from leadline.agents.config import AgentConfig
from leadline.agents.controllers import CONTROLLERS
from leadline.runs import settings
from leadline.runtime.errors import LeadlineError

# Among equal ranks they act in this order, whatever the order in which they were asked for.
BUILT_IN: dict[str, type[Component]] = {
    "vsn": GroupSelection,
    "ssm": Memory,
    "attention": Attention,
    "grn": GatedTrunk,
    "moe": Experts,
    "iqn": Quantiles,
    "ensemble": Ensemble,
    "cql": Conservative,
    "curiosity": Curiosity,
    "her": Hindsight,
    "regime-gate": RegimeGate,
    "aux": AuxHeads,
}
_REGISTERED: dict[str, type[Component]] = {}
_ADAPTIVE = "adaptive"
_HISTORY = 8


def register_component(name: str, kind: type[Component]) -> None:
    """Offer a class of your own under a name, in this process.

    leadline.register_component("mine", Mine)
    agent = leadline.train_agent(market, components=["mine"])
    """
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9-]*", name)):
        raise LeadlineError(f"A component's name is lower-case letters, digits and hyphens, unlike {name!r}.")
    if name in (*BUILT_IN, _ADAPTIVE, "none"):
        raise LeadlineError(f"The name {name!r} is Leadline's own. Choose another.")
    if not (inspect.isclass(kind) and issubclass(kind, Encoder | ExtraLoss | ReplayTransform)):
        raise LeadlineError("A component is a subclass of leadline.Encoder, ExtraLoss or ReplayTransform.")
    if missing := getattr(kind, "__abstractmethods__", ()):
        raise LeadlineError(f"{kind.__name__} must define {' and '.join(sorted(missing))}.")
    _REGISTERED[name] = checked(name, kind)


def _kinds(name: str) -> dict[str, type[Component]]:
    if name == _ADAPTIVE:
        return {f"{name}_{own}": kind for own, kind in CONTROLLERS.items()}
    if name not in (known := BUILT_IN | _REGISTERED):
        raise LeadlineError(
            f"Unknown component {name!r}. The known ones are {', '.join([*known, _ADAPTIVE])}. One of your own "
            "needs leadline.register_component in each process that trains or loads its run."
        )
    return {name: known[name]}


def settled(config: AgentConfig) -> AgentConfig:
    """With the settings that follow from the algorithm and the components. A mix that makes no sense is refused."""
    algo, looking_back = config.agent.algo, ["the transformer"] * (config.agent.algo == "transformer")
    for name in config.agent.components:
        for kind in _kinds(name).values():
            if algo == "transformer":
                raise LeadlineError(f"The transformer is a network of its own, and takes no component such as {name}.")
            if algo != "dqn" and (not issubclass(kind, Encoder) or issubclass(kind, ExtraLoss | ReplayTransform)):
                raise LeadlineError(
                    f"{name} works on the DQN's loss or replay. {algo.upper()} takes only components that are just "
                    "encoders: vsn, grn, attention and ssm."
                )
            looking_back += [name] * (issubclass(kind, Encoder) and kind.stage == "time")
            for key, (value, reason) in kind.needs.items():
                config = _insisting(config, key, value, f"{name} needs {key} = {value}, since {reason}.")
    history = config.agent.history or (_HISTORY if looking_back else 1)
    if looking_back and history == 1:
        raise LeadlineError(f"With agent.history = 1, {looking_back[0]} has nothing to look back on.")
    return settings.override(config, {"agent.history": history})


def _insisting(config: AgentConfig, key: str, value: object, refusal: str) -> AgentConfig:
    section, name = key.split(".")
    if name in (own := getattr(config, section)).model_fields_set and getattr(own, name) != value:
        raise LeadlineError(refusal)
    return settings.override(config, {key: value})


def assemble(
    names: Sequence[str], branches: tuple[int, ...], config: AgentConfig, divergence: float = 0.0
) -> tuple[Context, dict[str, Component]]:
    """The context, with any inputs that the components add, and the components in the order in which they act."""
    context = Context(tuple(names), branches, settled(config), divergence)
    order = [*BUILT_IN, *sorted(_REGISTERED), _ADAPTIVE]
    kinds = [pair for name in sorted(config.agent.components, key=order.index) for pair in _kinds(name).items()]
    kinds = sorted((pair for pair in kinds if pair[1].applies(context)), key=lambda pair: pair[1].rank)
    context = replace(context, names=(*names, *(name for _, kind in kinds for name in kind.added_names(context))))
    return context, {name: kind(context) for name, kind in kinds}
