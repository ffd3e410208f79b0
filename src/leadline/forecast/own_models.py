"""A user's models by name: scikit-learn estimators, and factories of torch modules."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from leadline.forecast.config import BUILT_IN_MODELS, NETWORKS
from leadline.runtime.messages import LeadlineError
from leadline.runtime.plugins import REGISTERED, registered

_MODELS = REGISTERED["model"]


def register_model(name: str, factory: Any) -> None:
    """Makes your model available by name, to `train`, `validate` and `tune`, and to load the runs of a module.

    Args:
        name: The name to give as `model`: letters, digits, hyphens and underscores, and not a built-in's.
        factory: A function of the number of features that gives a torch module, or else a scikit-learn estimator.
            The module takes `(inputs, state)` and returns `(hidden, state)`. Both `inputs` and `hidden` are
            [batch, steps, width], and `state` is None at a segment's start.

    Examples:
        >>> import torch
        >>> leadline.register_model("lstm", lambda n_features: torch.nn.LSTM(n_features, 32, batch_first=True))
        >>> model = leadline.train(market, model="lstm")
    """
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]*", name)):
        raise LeadlineError(f"A model's name is letters, digits, hyphens and underscores, unlike {name!r}.")
    if name in (*BUILT_IN_MODELS, "blend", "table"):
        raise LeadlineError(f"The name {name!r} is Leadline's own. Choose another.")
    is_module = hasattr(factory, "named_parameters") and not isinstance(factory, type)
    if is_module or not (_is_estimator(factory) or _takes_one_argument(factory)):
        raise LeadlineError(
            "Register a function of the number of features that makes a torch module, or an estimator such as Ridge()."
        )
    _MODELS[name] = factory


@contextmanager
def naming(model: object) -> Iterator[str | None]:
    """Yields the name of a `model` argument. An estimator goes by its class's name, for the block."""
    if isinstance(model, str | None):
        yield model
    elif _is_estimator(model):
        with registered("model", type(model).__name__, model):
            yield type(model).__name__
    else:
        raise LeadlineError(
            f"`model` is a name, or a scikit-learn regressor or classifier such as Ridge(), not {model!r:.60}. "
            "A torch module gets its name from leadline.register_model."
        )


def estimator_named(name: str) -> Any:
    """Returns None if the name is not an estimator's."""
    return _MODELS[name] if _is_estimator(_MODELS.get(name)) else None


def is_network(name: str) -> bool:
    return name in NETWORKS or (name in _MODELS and estimator_named(name) is None)


def require_known_model(name: str) -> None:
    if name not in (known := [*BUILT_IN_MODELS, *_MODELS]):
        raise LeadlineError(
            f"Setting model.name = {name!r}: the models are {', '.join(known)}. One of your own needs "
            "leadline.register_model, or --plugin with its file. Give an estimator as `model` again."
        )


def _is_estimator(thing: object) -> bool:
    predicts = hasattr(thing, "predict") or hasattr(thing, "final_estimator")  # a stack does only once it is fitted
    return predicts and hasattr(thing, "fit") and hasattr(thing, "get_params") and not isinstance(thing, type)


def _takes_one_argument(factory: Any) -> bool:
    try:
        inspect.signature(factory).bind(1)
    except (TypeError, ValueError):
        return False
    return not hasattr(factory, "fit")
