"""The checks before training: whether the run fits in memory, and which of its settings deserve a notice."""

from collections.abc import Collection

import torch

from leadline.agents.component_registry import BUILT_IN
from leadline.agents.config import AgentConfig
from leadline.agents.env.factory import EnvFactory
from leadline.agents.env.trading_env import EpisodeData, bytes_per_env
from leadline.agents.experience.replay import row_width
from leadline.data.market import Market
from leadline.features.leaks import agent_leak_notices
from leadline.forecast.forecaster import Forecaster
from leadline.runs.settings import as_mapping
from leadline.runtime.device import usable_bytes
from leadline.runtime.messages import TrainingError, format_bytes
from leadline.trading.config import unused_settings
from leadline.trading.notices import NO_FEES, about_settings
from leadline.trading.trained_models import contract_of

_WORK_SPACE = 400 << 20  # mostly cuBLAS's, for each stream. With this, the plan covers each case of the benchmark.
# By a setting's prefix: the algorithms and components that read it.
_READ_BY = {
    "dqn.": ("dqn",),
    "ppo.": ("ppo",),
    "offline.": ("iql", "transformer"),
    **dict.fromkeys(("offline.expectile", "offline.greed"), ("iql",)),
    **dict.fromkeys(("offline.horizon", "offline.target_return"), ("transformer",)),
    "components.cvar": ("iqn",),
    **dict.fromkeys(("components.heads", "components.optimism", "components.shrink"), ("ensemble",)),
    **{f"components.{name}": (name,) for name in ("cql", "curiosity", "aux")},
    "components.expectile": ("iql",),
    "components.hidden": ("aux", "vsn", "iql"),
    "components.without": ("adaptive",),
    "components.goal": ("her",),
    "components.experts": ("moe",),
}


def needed_bytes(factory: EnvFactory, device: torch.device) -> dict[str, int]:
    """Returns each part's bytes, by the settings that decide it. State counts twice: capturing a graph copies it."""
    config, observed = factory.config, len(factory.observer.names)
    history, enabled, sizes = config.agent.history or 1, set(config.enabled), config.components
    inputs, num_envs, width = observed * history, config.num_envs(device.type), config.agent.width
    experts = sizes.experts if "moe" in enabled else 0
    # Floats that a sample holds on its way through the trunk, and the trunk's parameters.
    trunk = width * (history * (2 + 4 * len(enabled & {"ssm", "attention"})) + 2 * experts + 2 * len(enabled))
    weights = width * (inputs + width * (9 + 2 * len(enabled) + experts))
    weight_copies = 48 if "adaptive" in enabled else 16
    events = factory.split.test.start - factory.split.train.start
    needs = {
        "the data": events * EpisodeData.event_bytes(factory.market, observed),
        "agent.lanes": 2 * num_envs * bytes_per_env(inputs),
        "PyTorch's work space": _WORK_SPACE,
        "agent.width and components.experts" if experts else "agent.width": 4 * weight_copies * weights,
    }
    row, batch = 4 * row_width(inputs, 4), config.batch_size(device.type)
    if config.agent.algo == "ppo":
        ppo = config.ppo
        learned = (width * (36 if ppo.policy == "lstm" else 4) + 2 * trunk) // ppo.minibatches
        return needs | {"agent.lanes and ppo.rollout": 4 * num_envs * ppo.rollout * (3 * inputs + 100 + learned)}
    if config.is_offline:
        return needs | {
            "offline.decisions and agent.history": 2 * max(config.capacity(num_envs), num_envs) * (row + 4),
            "agent.lanes and offline.horizon": 4 * num_envs * config.offline.horizon * row,
            "offline.batch and agent.history": 4 * batch * (4 * trunk + history * (40 * width + 50 * history)),
        }
    atoms = config.dqn.atoms if config.dqn.head == "c51" else 1
    streams = sum(choices + 1 for choices in factory.observer.actions.branches)  # the advantages and the value
    outputs = streams * (atoms + sizes.heads * ("ensemble" in enabled)) + 8 * width * ("iqn" in enabled)
    projected = 24 * atoms * (4 if "adaptive" in enabled else 1)
    return needs | {
        "dqn.capacity" + " and agent.history" * (history > 1): 2 * max(config.capacity(num_envs), num_envs) * (row + 4),
        "agent.lanes and dqn.n_step": num_envs * (4 * config.dqn.n_step * row + 4 * (6 * outputs + 3 * trunk)),
        "dqn.batch and dqn.atoms": 4 * batch * (projected + 12 * outputs + 6 * trunk) + 4 * 32 * width * outputs,
    }


def require_memory(factory: EnvFactory, device: torch.device) -> None:
    needs, available = needed_bytes(factory, device), usable_bytes(device)
    if (total := sum(needs.values())) > available:
        largest = max(needs, key=lambda name: needs[name])
        raise TrainingError(
            f"Training would need about {format_bytes(total)}, and {format_bytes(max(available, 0))} can be used on "
            f"the {device.type}. The largest part is {format_bytes(needs[largest])} for {largest}: make that smaller."
        )


def unread_by(algo: str, components: Collection[str]) -> tuple[str, ...]:
    """Returns the prefixes of the settings that neither reads. `iql` names both an algorithm and a component."""
    return tuple(
        prefix
        for prefix, readers in _READ_BY.items()
        if {*readers}.isdisjoint(components if prefix.startswith("components.") else [algo])
    )


def _unused_settings(config: AgentConfig) -> list[str]:
    enabled, defaults = {config.agent.algo, *config.enabled}, as_mapping(AgentConfig())
    changed = [name for name, value in as_mapping(config).items() if value != defaults.get(name)]
    unread = unread_by(config.agent.algo, config.enabled)
    if "adaptive" in enabled:
        unread += "dqn.low", "dqn.high"
    idle = unused_settings(config.strategy.name or "agent", "book", forecasts=True)
    unread += tuple(name for name in idle if name.startswith("strategy."))
    if config.offline.logs:
        unread += ("offline.noise",)
    users_components = enabled - {config.agent.algo, *BUILT_IN, "adaptive"}
    if config.agent.history != 1 and not users_components and enabled.isdisjoint({"ssm", "attention", "transformer"}):
        unread += ("agent.history",)
    return [name for name in changed if name.startswith(unread) and not name.endswith(".batch")]


def before_training(market: Market, config: AgentConfig, forecaster: Forecaster | None) -> list[str]:
    trading = config.trading
    notices = contract_of(market, trading, [forecaster] if forecaster else [])[1]
    notices += about_settings(trading, unused_settings("agent", market.kind, forecasts=False))
    notices += agent_leak_notices(market, list(market.extra))
    if unused := _unused_settings(config):
        notices.append(f"These settings have no effect with this --algo and --with: {', '.join(unused)}.")
    return notices if trading.costs.states_a_fee else [*notices, NO_FEES]
