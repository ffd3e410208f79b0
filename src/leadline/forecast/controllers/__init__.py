"""Rules that tune a network's training as it runs, behind the `Controller` interface. docs/controllers.md has them.

The interface is here, with the three that set the horizons against each other. `routing` is the fourth.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from leadline.forecast.config import ControllerConfig
from leadline.forecast.models import Network
from leadline.forecast.predictor import State
from leadline.nn.layers import ForwardOptions
from leadline.runs.schemas import FitDetails
from leadline.runtime.messages import LeadlineError, note
from leadline.training.telemetry import SLOW_SMOOTHING, Gauge, Telemetry

_MIN_SMOOTHNESS = 1e-4
_EPSILON = 1e-12

Snapshot = Mapping[str, Tensor]  # a copy of the gauges, by name


@dataclass
class Batch:
    """What controllers see of a step's batch, after the forward pass."""

    labels: Tensor  # [batch, steps, horizons]
    resets: Tensor  # [batch, steps]
    state: State  # the network's, after the last step
    has_outcomes: Tensor  # [horizons]: whether both outputs had any
    jitter: Tensor | None = None  # [horizons]: that of `p_up`, if a controller reads it

    @cached_property
    def neighbours(self) -> Tensor:
        """[batch, steps - 1, 1]: whether each event and the next lie in one segment."""
        return ~self.resets[:, 1:, None]


class Controller:
    """Acts on what earlier steps measured, and then takes in this one. Every hook does nothing by default.

    The first four hooks run inside the captured step, so they never branch on a tensor or read one on the host.
    """

    gauges: list[Gauge]
    reads_jitter = False
    has_second_phase = False  # if so, early stopping waits for that phase, and starts again with it

    def adjust_forward(self, options: ForwardOptions, gauges: Snapshot) -> ForwardOptions:
        return options

    def adjust_losses(self, losses: Tensor, gauges: Snapshot, batch: Batch) -> Tensor:
        return losses

    def before_optimizer_step(self, telemetry: Telemetry) -> None:
        pass

    def update(self, telemetry: Telemetry, batch: Batch, finite: Tensor) -> None:
        """Called after the optimiser's step. Unless that was `finite`, the step puts the gauges back afterwards."""

    def in_second_phase(self, telemetry: Telemetry) -> bool:
        return False

    def on_plateau(self, telemetry: Telemetry) -> None:
        """Called after a validation that did not beat the best one."""

    def describe(self, gauges: Snapshot, horizons: Sequence[str]) -> FitDetails:
        """Returns the controller's entries in metrics.json, from the gauges as they stood with the kept weights."""
        return FitDetails()


def jitter(values: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean squared change of [batch, steps, horizons] over the chosen pairs, and whether there are any."""
    count = pairs.sum(1).sum(0)
    return (values.diff(dim=1).square() * pairs).sum(1).sum(0) / count.clamp(min=1), count > 0


class Uncertainty(Controller):
    """Weighs a horizon by `1 / (2 · its loss)`: where a learned uncertainty would settle, with nothing to learn."""

    def __init__(self, horizons: int) -> None:
        self.gauges = [Gauge("loss_weight", "uncertainty", (horizons,), initial=1.0)]

    def adjust_losses(self, losses: Tensor, gauges: Snapshot, batch: Batch) -> Tensor:
        return losses * gauges["loss_weight"]

    def update(self, telemetry: Telemetry, batch: Batch, finite: Tensor) -> None:
        telemetry.put("loss_weight", 0.5 / telemetry["horizon_loss"].clamp(min=1e-3), batch.has_outcomes)


class Balance(Controller):
    """Scales up, by at most 2, the gradient that horizons with higher losses send into the shared trunk."""

    def __init__(self, horizons: int) -> None:
        self.gauges = [
            Gauge("trunk_gain", "balance", (horizons,), initial=1.0),
            Gauge("loss_spread", "balance", smoothing=SLOW_SMOOTHING),
        ]

    def adjust_forward(self, options: ForwardOptions, gauges: Snapshot) -> ForwardOptions:
        return options._replace(trunk_gain=gauges["trunk_gain"])

    def update(self, telemetry: Telemetry, batch: Batch, finite: Tensor) -> None:
        losses, count = telemetry["horizon_loss"], batch.has_outcomes.sum()
        deviations = (losses - (losses * batch.has_outcomes).sum() / count.clamp(min=1)) * batch.has_outcomes
        z = deviations * (deviations.square().sum() / count.clamp(min=1) + _EPSILON).rsqrt() * (count >= 3)
        telemetry.observe("loss_spread", z.abs().amax(), count >= 3)
        telemetry["trunk_gain"].copy_((1 + z / telemetry["loss_spread"].clamp(min=1e-3)).clamp(1, 2))


class Smoothness(Controller):
    """Penalises a long horizon's forecast for jumping more than the shortest one's does, scaled to its length."""

    reads_jitter = True

    def __init__(self, spans: Sequence[int], amplitude: float, device: torch.device) -> None:
        self._target_ratios = torch.tensor([spans[0] / span for span in spans], device=device)
        self._amplitude = amplitude
        self.gauges = [Gauge("smoothness", "smoothness", (len(spans),), initial=_MIN_SMOOTHNESS)]

    def adjust_losses(self, losses: Tensor, gauges: Snapshot, batch: Batch) -> Tensor:
        assert batch.jitter is not None
        return losses + gauges["smoothness"] * batch.jitter

    def update(self, telemetry: Telemetry, batch: Batch, finite: Tensor) -> None:
        target = (telemetry["jitter"][0] * self._target_ratios).clamp(min=_EPSILON)
        telemetry["smoothness"].copy_((self._amplitude * (telemetry["jitter"] / target - 1)).clamp(_MIN_SMOOTHNESS, 1))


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
