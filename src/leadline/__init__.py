"""Order-book price forecasts on one GPU, with a baseline beside every score.

    market = leadline.read("ESH4.mbp-10.dbn.zst")
    model = leadline.train(market, out="runs/es")
    table = model.predict(market)
    result = leadline.backtest(market, model)

The names below and `leadline.plasticity` are the public interface. Other submodules are private, and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from leadline.agents.agent import Agent
    from leadline.agents.component_registry import register_component
    from leadline.agents.components.base import Encoder, ExtraLoss, ReplayTransform
    from leadline.api.forecast import blend, evaluate, load, read, train
    from leadline.api.market import Market, check_causal
    from leadline.api.research import tune, validate
    from leadline.api.trading import backtest, gym_env, log_actions, paper, train_agent
    from leadline.forecast.forecaster import Forecaster
    from leadline.forecast.own_models import register_model
    from leadline.runtime.messages import LeadlineError, LeadlineWarning
    from leadline.trading.backtest import Backtest
    from leadline.trading.own_strategy.definition import strategy
    from leadline.trading.paper import Paper

__all__ = ["LeadlineError", "LeadlineWarning", "Market", "check_causal", "read"]
__all__ += ["Forecaster", "blend", "evaluate", "load", "register_model", "train"]
__all__ += ["Backtest", "Paper", "backtest", "paper", "tune", "validate"]
__all__ += ["BUY", "SELL", "strategy"]
__all__ += ["Agent", "gym_env", "log_actions", "train_agent"]
__all__ += ["Encoder", "ExtraLoss", "ReplayTransform", "register_component"]

BUY = 1
"""The side of an order that buys, in your own strategy."""
SELL = -1
"""The side of an order that sells."""

# Each is imported on first use, so that `import leadline` and `leadline --help` stay instant.
_NAMES_BY_MODULE = {
    "leadline.agents.agent": ["Agent"],
    "leadline.agents.components.base": ["Encoder", "ExtraLoss", "ReplayTransform"],
    "leadline.agents.component_registry": ["register_component"],
    "leadline.api.forecast": ["blend", "evaluate", "load", "read", "train"],
    "leadline.api.research": ["tune", "validate"],
    "leadline.api.trading": ["backtest", "gym_env", "log_actions", "paper", "train_agent"],
    "leadline.api.market": ["Market", "check_causal"],
    "leadline.forecast.own_models": ["register_model"],
    "leadline.forecast.forecaster": ["Forecaster"],
    "leadline.runtime.messages": ["LeadlineError", "LeadlineWarning"],
    "leadline.trading.own_strategy.definition": ["strategy"],
    "leadline.trading.paper": ["Paper"],
    "leadline.trading.backtest": ["Backtest"],
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name == "plasticity":
        return import_module("leadline.plasticity")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
