"""Features from the number of orders at each level, which `data.order_counts` adds to a market as extra ones."""

from collections.abc import Iterable, Iterator

import numpy as np

from leadline.data.events import Updates
from leadline.data.market import SIGNED, UNSIGNED, ExtraFeature, Float32Array, Ints
from leadline.runtime.messages import LeadlineError

_DEPTHS = 1, 3, 10
SIGN_BY_NAME = {**{f"count_imbalance_{depth}": SIGNED for depth in _DEPTHS}, "top_count": UNSIGNED}


def no_order_counts(where: str) -> LeadlineError:
    return LeadlineError(
        f"{where}: it gives no counts of orders. Databento's MBO does, and its MBP and BBO where the venue sends them. "
        "Leave out data.order_counts."
    )


class OrderCounts:
    """Takes note of each update's features as the updates pass, and then gives each event the latest."""

    def __init__(self, where: str) -> None:
        self._where, self._ts, self._values = where, list[Ints](), list[Float32Array]()

    def noting(self, batches: Iterable[Updates]) -> Iterator[Updates]:
        for updates in batches:
            if updates.order_counts is None:
                raise no_order_counts(self._where)
            bids, asks = updates.order_counts.cumsum(1, dtype=np.float32)[:, np.subtract(_DEPTHS, 1)].transpose(2, 0, 1)
            self._ts.append(updates.ts)
            self._values.append(np.hstack([(bids - asks) / np.maximum(bids + asks, 1), np.log1p(bids + asks)[:, :1]]))
            yield updates

    def at(self, ts: Ints) -> Float32Array:
        """Returns [events, features]. Of events at one time, only the last surely follows that time's updates."""
        values = np.concatenate([np.full((1, len(SIGN_BY_NAME)), np.nan, np.float32), *self._values])
        if not values[1:].any():
            raise no_order_counts(self._where)
        has_later_twin = np.append(np.diff(ts) == 0, False)
        return np.asarray(values[np.searchsorted(np.concatenate(self._ts), ts - has_later_twin, "right")])


def as_features(values: Float32Array) -> dict[str, ExtraFeature]:
    return {
        name: ExtraFeature(column, sign) for (name, sign), column in zip(SIGN_BY_NAME.items(), values.T, strict=True)
    }
