"""The interface between the training step and its controllers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from leadline.forecast.predictor import State
from leadline.nn.heads import ForwardOptions
from leadline.runs.schemas import FitDetails
from leadline.training.telemetry import Gauge, Telemetry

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
