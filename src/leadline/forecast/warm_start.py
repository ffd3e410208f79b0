"""What a trained model hands to the next one: to a run started with `--init`, or to the next fold of a walk-forward."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from leadline.features.labels import Horizon
from leadline.forecast.provenance import Provenance

TELEMETRY_PREFIX = "signals."  # before the gauges' names among a forecaster's stored tensors


@dataclass(frozen=True)
class WarmStart:
    """A model's weights as NumPy arrays, so that a process can pass them on without importing PyTorch."""

    tensors: Mapping[str, NDArray[Any]]  # weights and telemetry, by the names under which the model stores them
    horizons: tuple[Horizon, ...] = ()  # a forecaster's
    provenance: Provenance | None = None  # a forecaster's

    def under(self, prefix: str) -> dict[str, NDArray[Any]]:
        """Returns the tensors whose names start with the prefix, without it."""
        return {name.removeprefix(prefix): array for name, array in self.tensors.items() if name.startswith(prefix)}
