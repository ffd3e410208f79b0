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


def unread_by(on: set[str]) -> tuple[str, ...]:
    """How the names of the settings start that none of these learners and components reads."""
    return tuple(start for start, readers in _READ_BY.items() if on.isdisjoint(readers))


def _idle_settings(config: AgentConfig) -> list[str]:
    on, usual = {config.agent.algo, *config.agent.components}, as_mapping(AgentConfig())
    given = [name for name, value in as_mapping(config).items() if value != usual[name] and not name.endswith(".batch")]
    overruled = ("dqn.low", "dqn.high") * ("adaptive" in on) + ("offline.noise",) * bool(config.offline.logs)
    unread = unread_by(on)
    looks_back = (
        config.agent.history == 1
        or on & {"ssm", "attention", "transformer"}
        or on - {config.agent.algo, *BUILT_IN, "adaptive"}
    )
    return [name for name in given if name.startswith(unread + overruled + ("agent.history",) * (not looks_back))]


def before_training(market: Market, config: AgentConfig, forecaster: Forecaster | None) -> list[str]:
    trading = config.trading
    notices = contract_of(market, trading, [forecaster] if forecaster else [])[1]
    notices += about_settings(trading, unused_settings("agent", market.kind, forecasts=False))
    if idle := _idle_settings(config):
        notices.append(f"These settings have no effect with this --algo and --with: {', '.join(idle)}.")
    return notices + [NO_FEES] * (not trading.costs.has_fees)
