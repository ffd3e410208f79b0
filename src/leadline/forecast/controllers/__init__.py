"""Rules that tune a network's training as it runs, behind the `Controller` interface. docs/controllers.md has them."""

from collections.abc import Sequence

from torch import Tensor

from leadline.forecast.config import ControllerConfig
from leadline.forecast.controllers.base import Controller
from leadline.forecast.controllers.horizons import Balance, Smoothness, Uncertainty
from leadline.forecast.controllers.routing import Routing
from leadline.forecast.models import Network
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError
from leadline.training.optimizer import AdamW


def check_controllers(config: ControllerConfig, network: Network, horizons: int, steps: int) -> None:
    """Raises if a chosen controller cannot work in this run, and says so if one would have no effect."""
    for name, min_horizons in ("balance", 3), ("smoothness", 2):
        if getattr(config, name) and horizons < min_horizons:
            note(f"The controller {name} has no effect with fewer than {min_horizons} horizons.")
    if config.routing and network.trunk.cfc is None:
        raise LeadlineError(f"Routing shares out a CfC's channels, and the model {network.config.name} has no CfC.")
    if config.routing and network.config.cell < horizons:
        raise LeadlineError(f"Routing needs a channel for each horizon. Set model.cell to {horizons} or more.")
    if (config.route_at or 0) >= steps:
        raise LeadlineError(f"controllers.route_at must lie before the last of the {steps:,} steps.")


def make_controllers(
    config: ControllerConfig, spans: Sequence[int], network: Network, optimizer: AdamW, averaged_weights: Tensor
) -> list[Controller]:
    """Returns the chosen controllers, in the order in which they act and their gauges are stored."""
    controllers: list[Controller] = []
    if config.uncertainty:
        controllers.append(Uncertainty(len(spans)))
    if config.balance:
        controllers.append(Balance(len(spans)))
    if config.smoothness:
        controllers.append(Smoothness(spans, config.smoothness_amplitude, averaged_weights.device))
    if config.routing:
        controllers.append(Routing(network, optimizer, averaged_weights, config.route_at))
    return controllers
