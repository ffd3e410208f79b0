"""Checking what a user's component gives, so that a mistake is told by its name. Only shapes are read."""

from typing import Any

from torch import Tensor

from leadline.agents.components.base import Component
from leadline.agents.replay import Batch
from leadline.runtime.errors import LeadlineError


def _shape(value: object) -> object:
    return list(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"


def checked(name: str, kind: Any) -> type[Component]:
    def require(what: str, given: object, wanted: object) -> None:
        if _shape(given) != wanted:
            raise LeadlineError(
                f"The component {name}: {what} must be a tensor of the shape {wanted}, not {_shape(given)}."
            )

    def encode(self: Component, features: Tensor, window: Tensor) -> Any:
        require("what encode gives", result := kind.encode(self, features, window), _shape(features))
        return result

    def loss(self: Component, lesson: object) -> Any:
        require("what loss gives", result := kind.loss(self, lesson), [])
        return result

    def transform(self: Component, batch: Batch) -> Batch:
        if not isinstance(result := kind.transform(self, batch), Batch):
            raise LeadlineError(f"The component {name}: transform must give batch._replace(...), not {_shape(result)}.")
        for field, old, new in zip(Batch._fields, batch, result, strict=True):
            require(f"the batch's {field}", new, _shape(old))
        return result

    if getattr(kind, "stage", "top") != "top":
        raise LeadlineError(f"The component {name}: `stage` is not for a component of your own. Give it another name.")
    return type(kind.__name__, (kind,), {own.__name__: own for own in (encode, loss, transform)})
