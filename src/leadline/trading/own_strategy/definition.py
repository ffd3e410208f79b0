"""The decorator that makes a function a strategy, with its parameters, its state and its slots."""

import copy
import inspect
import keyword
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from types import FunctionType
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, create_model

from leadline.runs.settings import Section, Settings, build_config
from leadline.runtime.messages import LeadlineError
from leadline.runtime.plugins import REGISTERED, file_of, registered
from leadline.trading.config import BacktestConfig
from leadline.trading.own_strategy.source import Source

_MAX_SLOTS, _MAX_STATE_BYTES = 256, 1 << 20
_FORMATS = {bool: "?", int: "i8", float: "f8"}
_KINDS = {"b": bool, "i": int, "u": int, "f": float}


class UserStrategy:
    """A function of yours that `leadline.strategy` has made a strategy. Give it as `strategy=`.

    Examples:
        >>> @leadline.strategy(params={"size": 1.0})
        ... def bidder(ctx, params, state):
        ...     ctx.limit(0, leadline.BUY, ctx.bid_px[0], params.size)
    """

    def __init__(
        self,
        function: FunctionType,
        params: Mapping[str, object],
        state: Mapping[str, object],
        features: Sequence[str],
        slots: int,
        compiles: bool,
    ) -> None:
        self.py_func, self.features, self.slots, self.compiles = function, tuple(features), slots, compiles
        self.name = f"{file_of(function) or '__main__'}:{function.__name__}"
        self.defaults = {name: _number(f"params[{name!r}]", value) for name, value in _named("params", params)}
        self.given: Settings = {}
        self.initial_state = _state_record(state)
        self._sha256: str | None = None  # is set on a copy that has left its source files behind
        if taken := [name for name in self.defaults if name == "name" or hasattr(Section, name)]:
            raise LeadlineError(f"A parameter cannot be called {taken[0]!r}. Choose another name.")
        self.section = self._section()

    def __repr__(self) -> str:
        return f"<Strategy {self.name}({', '.join(f'{name}={value!r}' for name, value in self.defaults.items())})>"

    def __call__(self, ctx: Any, params: Any, state: Any) -> None:
        self.py_func(ctx, params, state)

    def with_params(self, **params: float) -> Self:
        """Returns the strategy with other values for some of its parameters.

        Args:
            params: The new values, by name. They win over `settings` and `config`.

        Returns:
            A copy. This one keeps its values.

        Examples:
            >>> @leadline.strategy(params={"size": 1.0})
            ... def bidder(ctx, params, state):
            ...     ctx.limit(0, leadline.BUY, ctx.bid_px[0], params.size)
            >>> twice_the_size = bidder.with_params(size=2)
        """
        if unknown := [name for name in params if name not in self.defaults]:
            known = ", ".join(self.defaults) or "none"
            raise LeadlineError(f"{self.name} has no parameter {unknown[0]!r}. Its parameters are: {known}.")
        settings = {f"strategy.{name}": np.asarray(value).tolist() for name, value in params.items()}
        with registered("strategy", self.name, self):
            checked = build_config(BacktestConfig, {"strategy.name": self.name}, settings).strategy
        other = copy.copy(self)
        other.defaults, other.given = (
            self.defaults | {name: getattr(checked, name) for name in params},
            {**self.given, **settings},
        )
        other.section = other._section()
        return other

    @property
    def reads_forecasts(self) -> bool:
        return Source(self).reads_forecasts

    @cached_property
    def sha256(self) -> str:
        """Stays as it is within one call of the API, though plain Python may change a list or a dict that it covers."""
        return self._sha256 or Source(self).sha256

    @property
    def params_dtype(self) -> np.dtype[np.void]:
        """Each parameter has a word."""
        return _record_dtype({name: (_FORMATS[type(value)], ()) for name, value in self.defaults.items()})

    def _section(self) -> type[Section]:
        """Returns the type of the settings `strategy.*`, which are this strategy's parameters."""
        types = {
            bool: bool,
            int: Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_no_fraction)],
            float: float,
        }
        fields: dict[str, Any] = {name: (types[type(value)], value) for name, value in self.defaults.items()}
        name = Annotated[str, BeforeValidator(lambda _: self.name)]
        return create_model("StrategyParams", __base__=Section, name=(name, self.name), **fields)

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __getstate__(self) -> dict[str, object]:
        """A worker gets the helpers by value, so it needs none of the user's files."""
        return vars(self) | {"py_func": Source(self).function, "_sha256": self.sha256, "section": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.section = self._section()


def strategy(
    function: Callable[..., None] | None = None,
    /,
    *,
    params: Mapping[str, float] | None = None,
    state: Mapping[str, object] | None = None,
    features: Sequence[str] = (),
    slots: int = 8,
    compile: bool = True,
) -> Any:
    """Makes a function of `(ctx, params, state)` a strategy, which is compiled and then called at every event.

    Args:
        function: The function, where the decorator is used with no arguments.
        params: Each parameter's default, which also gives its type: write `1.0` unless you mean whole numbers.
            A sweep, a study and `--set strategy.<name>=` change them.
        state: What the function remembers from event to event, with the first values: numbers, or arrays of them.
        features: The columns of `market.features()` that it reads as `ctx.features`, in that order.
        slots: How many limit orders it can keep, up to 256.
        compile: With False it runs as plain Python, for a debugger, and gets the same fills.

    Returns:
        The strategy, for `backtest`, `validate`, `tune`, `paper` and `log_actions`.

    Examples:
        >>> @leadline.strategy(params={"half_spread": 1.0, "skew": 0.5})
        ... def maker(ctx, params, state):
        ...     fair = ctx.mid - params.skew * ctx.position * ctx.tick_size
        ...     ctx.limit(0, leadline.BUY, fair - params.half_spread * ctx.tick_size, 1.0, post_only=True)
        ...     ctx.limit(1, leadline.SELL, fair + params.half_spread * ctx.tick_size, 1.0, post_only=True)
        >>> result = leadline.backtest(market, strategy=maker, maker_fee=0.5, taker_fee=1.25)
    """
    names = [features] if isinstance(features, str) else features
    if not (isinstance(names, Sequence) and all(isinstance(name, str) for name in names)):
        raise LeadlineError("`features` is a list of names, from the columns of market.features().")
    if isinstance(slots, bool) or not (isinstance(slots, int | np.integer) and 1 <= slots <= _MAX_SLOTS):
        raise LeadlineError(f"`slots` is a whole number from 1 to {_MAX_SLOTS}, not {slots!r}.")

    def decorate(function: Any) -> UserStrategy:
        function = getattr(function, "py_func", function)
        if not (isinstance(function, FunctionType) and _takes_three_arguments(function)):
            raise LeadlineError(
                "@leadline.strategy goes on a plain function of (ctx, params, state). Give its own arguments by name."
            )
        made = UserStrategy(function, params or {}, state or {}, names, int(slots), bool(compile))
        REGISTERED["strategy"][made.name] = made
        return made

    return decorate if function is None else decorate(function)


@contextmanager
def naming_strategy(strategy: object) -> Iterator[Settings]:
    """Yields the settings that a `strategy` argument stands for. A user's function goes by its name, for the block."""
    for known in strategy, *REGISTERED["strategy"].values():
        if isinstance(known, UserStrategy):
            vars(known).pop("sha256", None)
    if isinstance(strategy, str | None):
        yield {"strategy.name": strategy}
    elif isinstance(strategy, UserStrategy):
        with registered("strategy", strategy.name, strategy):
            yield {"strategy.name": strategy.name, **strategy.given}
    else:
        raise LeadlineError(f"`strategy` is a name, or a function under @leadline.strategy, not {strategy!r:.60}.")


def _no_fraction(value: object) -> object:
    if re.fullmatch(r"\s*[-+]?\d*\.\d*[1-9]\d*\s*", str(value)):
        raise ValueError("its default makes it a whole number. For fractions, declare it as a float, such as 1.0")
    return value


def _takes_three_arguments(function: FunctionType) -> bool:
    try:
        inspect.signature(function).bind(1, 2, 3)
    except TypeError:
        return False
    return not (inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function))


def _named(argument: str, values: Mapping[str, object]) -> list[tuple[str, object]]:
    if not isinstance(values, Mapping):
        raise LeadlineError(f'`{argument}` maps names to numbers, as in {{"skew": 0.5}}.')
    for name in values:
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name) or name.startswith("_"):
            raise LeadlineError(f"`{argument}`: {name!r} must be a Python name that starts with a letter.")
    return list(values.items())


def _number(what: str, value: object) -> float:
    if (array := _as_array(value)) is None or array.ndim or not np.isfinite(array):
        raise LeadlineError(f"{what} must be a finite number, True or False, not {value!r:.60}.")
    return _KINDS[array.dtype.kind](array)  # type: ignore[no-any-return]


def _as_array(value: object) -> np.ndarray | None:
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    if array.dtype.kind not in _KINDS or not array.size:
        return None
    return array.astype(float) if isinstance(value, list | tuple) else array  # [0] * 10 is seldom meant to truncate


def _state_record(state: Mapping[str, object]) -> np.ndarray:
    arrays = {}
    for name, value in _named("state", state):
        if (array := _as_array(value)) is None:
            raise LeadlineError(f"state[{name!r}] must be a number, or an array of a fixed size, not {value!r:.60}.")
        arrays[name] = array
    dtype = _record_dtype({name: (_FORMATS[_KINDS[array.dtype.kind]], array.shape) for name, array in arrays.items()})
    if dtype.itemsize > _MAX_STATE_BYTES:
        raise LeadlineError("`state` can hold a megabyte. An array that never changes can be a global.")
    record = np.zeros(1, dtype)
    for name, array in arrays.items():
        record[name] = array
    return record


def _record_dtype(fields: Mapping[str, tuple[str, tuple[int, ...]]]) -> np.dtype[np.void]:
    """Each field starts at a word, and there is at least one word."""
    formats = [np.dtype(field) for field in fields.values()]
    offsets = np.cumsum([0, *(-(-field.itemsize // 8) * 8 for field in formats)]).tolist()
    layout: Any = {"names": list(fields), "formats": formats, "offsets": offsets[:-1], "itemsize": max(offsets[-1], 8)}
    dtype: np.dtype[np.void] = np.dtype(layout, align=True)
    return dtype
