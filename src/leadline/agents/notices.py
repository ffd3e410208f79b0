"""What a user should hear before training, while it is still cheap to stop."""

from leadline.agents.components.registry import BUILT_IN
from leadline.agents.config import AgentConfig
from leadline.data.market import Market
from leadline.forecast.forecaster import Forecaster
from leadline.runs.settings import as_mapping
from leadline.trading.config import unused_settings
from leadline.trading.notices import NO_FEES, about_settings
from leadline.trading.trained_models import contract_of

_READ_BY = {
    "dqn.": ("dqn",),
    "ppo.": ("ppo",),
    "offline.": ("iql", "transformer"),
    **dict.fromkeys(("offline.expectile", "offline.greed"), ("iql",)),
    **dict.fromkeys(("offline.horizon", "offline.target_return"), ("transformer",)),
    "components.cvar": ("iqn",),
    **dict.fromkeys(("components.heads", "components.optimism", "components.shrink"), ("ensemble",)),
    **{f"components.{name}": (name,) for name in ("cql", "curiosity", "aux")},
    "components.goal": ("her",),
    "components.experts": ("moe",),
}


def unread_by(enabled: set[str]) -> tuple[str, ...]:
    """Returns the prefixes of the settings that none of these algorithms and components reads."""
    return tuple(prefix for prefix, readers in _READ_BY.items() if enabled.isdisjoint(readers))


def _unused_settings(config: AgentConfig) -> list[str]:
    enabled, defaults = {config.agent.algo, *config.agent.components}, as_mapping(AgentConfig())
    changed = [
        name for name, value in as_mapping(config).items() if value != defaults[name] and not name.endswith(".batch")
    ]
    overruled = ("dqn.low", "dqn.high") * ("adaptive" in enabled) + ("offline.noise",) * bool(config.offline.logs)
    unread = unread_by(enabled)
    uses_history = (
        config.agent.history == 1
        or enabled & {"ssm", "attention", "transformer"}
        or enabled - {config.agent.algo, *BUILT_IN, "adaptive"}
    )
    return [name for name in changed if name.startswith(unread + overruled + ("agent.history",) * (not uses_history))]


def before_training(market: Market, config: AgentConfig, forecaster: Forecaster | None) -> list[str]:
    trading = config.trading
    notices = contract_of(market, trading, [forecaster] if forecaster else [])[1]
    notices += about_settings(trading, unused_settings("agent", market.kind, forecasts=False))
    if unused := _unused_settings(config):
        notices.append(f"These settings have no effect with this --algo and --with: {', '.join(unused)}.")
    return notices + [NO_FEES] * (not trading.costs.has_fees)
