"""A strategy's code: its function, with all the helpers and constants that it reaches by name."""

import dataclasses
import hashlib
import inspect
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

_MAX_DEPTH = 6
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "numba", "scipy", "pandas", "torch"}  # Numba has its own, or none


class Source:
    """A copy of the code as it stands now, so that a later change to a global alters no result.

    `wrap` is applied to each copied function, and the copies call each other through what it returns.
    """

    def __init__(self, function: Any, wrap: Callable[[FunctionType], Any] = lambda copy: copy) -> None:
        self._wrap, self._copies = wrap, dict[object, Any]()
        self.functions: list[FunctionType] = []
        self._constants: list[tuple[str, object]] = []
        self.function = self._copied("", function, ())
        self.names = {name for function in self.functions for name in _names_in(function.__code__)}

    @property
    def reads_forecasts(self) -> bool:
        return bool(self.names & {"expected_move", "p_up"})

    @cached_property
    def sha256(self) -> str:
        """Covers the text of each function, or its bytecode if the text is gone, and the values of the constants."""
        constants = [(name, _contents(value)) for name, value in self._constants]
        return _digest([*map(_text_of, self.functions), constants])

    @cached_property
    def key(self) -> str:
        """Names the compiled code. It is unique if a constant is of a type whose changes could go unseen."""
        constants = [(name, _described(value) or uuid.uuid4().hex) for name, value in self._constants]
        return _digest([*(_bytecode(function.__code__) for function in self.functions), constants])

    @property
    def can_be_cached(self) -> bool:
        return all(_described(value) for _, value in self._constants)

    def _copied(self, name: str, value: Any, attributes: tuple[str, ...]) -> Any:
        """`attributes` are all that the function which names this value could take from it."""
        if not isinstance(value, ModuleType) and isinstance(inner := getattr(value, "py_func", None), FunctionType):
            value = inner  # one that is compiled already gets our checks too
        if isinstance(value, FunctionType) and not _is_library(value.__module__):
            copy = self._copies[value] if value in self._copies else self._copied_function(value)
            self._constants.append((name, list(self._copies).index(value)))
            return copy
        if isinstance(value, ModuleType) and not _is_library(value.__name__) and value.__name__ != "leadline":
            if (key := (value, attributes)) not in self._copies:
                self._copies[key] = module = ModuleType(f"copy of {value.__name__}")
                vars(module).update(self._copied_names(vars(value), attributes))
            return self._copies[key]
        self._constants.append((name, value))
        return value

    def _copied_names(self, namespace: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
        return {name: self._copied(name, namespace[name], names) for name in names if name in namespace}

    def _copied_function(self, function: FunctionType) -> Any:
        code, namespace = function.__code__, {"__name__": __name__}  # loading cached code imports this module
        cells = tuple(CellType() for _ in code.co_freevars)
        copy = FunctionType(code, namespace, function.__name__, function.__defaults__, cells or None)
        copy.__kwdefaults__ = function.__kwdefaults__
        self.functions.append(copy)
        self._constants.append(("", (function.__defaults__, tuple((function.__kwdefaults__ or {}).items()))))
        self._copies[function] = wrapped = self._wrap(copy)  # before its helpers, which may call it
        names = tuple(dict.fromkeys(_names_in(code)))
        namespace |= self._copied_names(function.__globals__, names)
        for name, cell, original in zip(code.co_freevars, cells, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not yet set
                cell.cell_contents = self._copied(name, original.cell_contents, names)
        return wrapped


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _bytecode(code: CodeType) -> object:
    constants = [_bytecode(value) if isinstance(value, CodeType) else _described(value) for value in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, code.co_exceptiontable, constants


def _text_of(function: FunctionType) -> object:
    try:
        return inspect.getsource(function)
    except (OSError, SyntaxError):
        return _bytecode(function.__code__)


def _described(value: Any) -> object:
    """Returns what decides a constant's meaning, or None if that cannot be told."""
    if isinstance(value, tuple | frozenset):
        items = list(map(_described, value if isinstance(value, tuple) else sorted(value, key=repr)))
        return (getattr(value, "_fields", ()), items) if all(items) else None
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if value is None or isinstance(value, int | float | complex | str | bytes | np.generic | np.dtype | np.ufunc):
        return repr(value)
    if isinstance(value, ModuleType):
        return value.__name__
    module = getattr(value, "__module__", None)
    is_known = isinstance(value, BuiltinFunctionType) or (_is_library(module) and "numba" not in str(type(value)))
    return (module, value.__qualname__) if is_known and hasattr(value, "__qualname__") else None


def _contents(value: Any, depth: int = 0) -> object:
    """Returns what can be told of a constant that plain Python alone can use, such as a dict of settings."""
    if described := _described(value):
        return described
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        value = getattr(value, "__dict__", None)
    if depth < _MAX_DEPTH and isinstance(value, dict | list | tuple):
        return [_contents(item, depth + 1) for item in (value.items() if isinstance(value, dict) else value)]
    return type(value).__name__


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
