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
    from leadline.agents.components.base import Encoder, ExtraLoss, ReplayTransform
    from leadline.agents.components.registry import register_component
    from leadline.api import (
        backtest,
        blend,
        gym_env,
        load,
        log_actions,
        paper,
        read,
        train,
        train_agent,
        tune,
        validate,
    )
    from leadline.data.market import Market
    from leadline.forecast.forecaster import Forecaster
    from leadline.runtime.errors import LeadlineError, LeadlineWarning
    from leadline.trading.paper import Paper
    from leadline.trading.result import Backtest

__all__ = [
    "Agent",
    "Backtest",
    "Encoder",
    "ExtraLoss",
    "Forecaster",
    "LeadlineError",
    "LeadlineWarning",
    "Market",
    "Paper",
    "ReplayTransform",
    "backtest",
    "blend",
    "gym_env",
    "load",
    "log_actions",
    "paper",
    "read",
    "register_component",
    "train",
    "train_agent",
    "tune",
    "validate",
]

# Imported on first use, so that `import leadline` and `leadline --help` stay instant.
_HOMES = {
    "Agent": "agents.agent",
    "Backtest": "trading.result",
    **dict.fromkeys(("Encoder", "ExtraLoss", "ReplayTransform"), "agents.components.base"),
    "register_component": "agents.components.registry",
    "Forecaster": "forecast.forecaster",
    "LeadlineError": "runtime.errors",
    "LeadlineWarning": "runtime.errors",
    "Market": "data.market",
    "Paper": "trading.paper",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name == "plasticity":
        return import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
