"""What a trained model hands to the next one: to a run started with `--init`, or to the next fold of a walk-forward."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from leadline.data.market import Market, iso
from leadline.features.labels import Horizon
from leadline.features.splits import Split
from leadline.forecast.provenance import Provenance
from leadline.runtime.errors import LeadlineError, warn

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


def require_unseen_test(parent: Provenance, market: Market, split: Split) -> None:
    """Raises if the starting weights, which `parent` describes, learned from the new run's test part."""
    seen = parent.seen_events(market)
    if seen.stop > split.test.start:
        raise LeadlineError(
            f"The run to start from learned from events up to {iso(market.ts[seen.stop - 1])}, and the test part "
            f"starts at {iso(market.ts[split.test.start])}, so its scores would mean nothing. Give later data, or a "
            "later --test-from."
        )
    if parent.training_events(market).stop > split.validation.start:
        warn("The run to start from was trained on some of this validation part, which will favour its weights.")
    if parent.learned_until_ts > market.ts[split.test.start] and not market.synthetic:
        warn(f"The run to start from learned up to {iso(parent.learned_until_ts)}, later than this test part starts.")
