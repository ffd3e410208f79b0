"""Errors that point to the user's line, for code that does not compile and for code that fails at an event."""

import inspect
import linecache
import re
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FunctionType

from leadline.trading.own_strategy import context
from leadline.trading.simulator.structs import ORDER_SLOT

_PLAIN_PYTHON = (
    "Numba compiles numbers, arrays, loops and calls of your own functions. With compile=False any code runs"
)
READ_ONLY = "`ctx` and its orders are only to be read. Change an order with ctx.limit or ctx.cancel"
FIXED_PARAMS = "`params` cannot change. Keep what does in `state`"
_ORDER_FIELDS = ", ".join(ORDER_SLOT.names or ()).partition(", type")[0]
_NOISE = re.compile(r"Failed in |During: |File \"|Pass |- Resolution failure|-{3}|Internal error|Enable logging|^\W*$")


def place(file: str, line: int) -> str:
    code = linecache.getline(file, line).strip()
    return f"{Path(file).name}, line {line}" + (f", at `{code}`" if code else "")


def truncation(name: str | None, *, is_flag: bool) -> str:
    """`name` is that of a field of `state`, or None for an element of an array."""
    subject = f"`{name}`" if name else "The array"
    if is_flag:
        return f"{subject} holds True or False, and gets a number. Declare it with 0.0, or assign bool(...)"
    declared = f'"{name}": 0.0' if name else "np.zeros(n)"
    return f"{subject} holds whole numbers, and gets a float. Declare it as {declared}, or assign int(...)"


def unknown_field(name: str, what: str, fields: Sequence[str]) -> str:
    if what == "order":
        return f"an order has no {name!r}. It has: {_ORDER_FIELDS}"
    return f"`{what}` has no {name!r}. The decorator declares: {', '.join(fields) or 'nothing'}"


def compile_mistake(error: Exception, functions: Sequence[FunctionType], kind: str) -> str:
    text, code = re.sub(r"\x1b\[[\d;]*m", "", str(error)), functions[0].__code__
    files = {function.__code__.co_filename for function in functions}
    where = place(*next(_places(error, text, files), (code.co_filename, code.co_firstlineno)))
    return f"{where}: the strategy does not compile. {_known_cause(error, text, kind) or _numbas_cause(text)}."


def _places(error: Exception, text: str, files: set[str]) -> Iterator[tuple[str, int]]:
    """Numba's message names the innermost place first. Where it names none, its own frames hold the place."""
    by_name = {Path(file).name: file for file in files}
    for match in re.finditer(r'File "(.+?)", line (\d+)| (?:at|from) (.+?) \((\d+)\)', text):
        if (name := Path(match[1] or match[3]).name) in by_name:
            yield by_name[name], int(match[2] or match[4])
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if (loc := getattr(frame.f_locals.get("self"), "loc", None)) and loc.filename in files:
            yield loc.filename, loc.line


def _known_cause(error: Exception, text: str, kind: str) -> str | None:
    """Returns the cause of a mistake that plain Python would refuse too."""
    if match := re.search(r"Unknown attribute '(\w+)' of type (Book|Bar)Context", text):
        return missing_field(match[1], kind)
    if match := re.search(r"^'(\w+)'$" if isinstance(error, KeyError) else r"Field '(\w+)' was not found", text):
        return (
            f"There is no field {match[1]!r}. `params` and `state` have those that the decorator declares, and an "
            f"order has: {_ORDER_FIELDS}"
        )
    if match := re.search(r">>> (\w+)\((?:Book|Bar)Context", text):
        for method in context.METHODS:
            if method.__name__ == match[1]:
                _, *arguments = inspect.signature(method).parameters.values()
                return f"It calls ctx.{match[1]} wrongly. That takes ({', '.join(map(str, arguments))})"
    match = re.search(r"_(?:Before|After)Typing'>\)\n(.+)", text)
    return match[1] if match else None


def _numbas_cause(text: str) -> str:
    lines = [line.strip() for line in text.splitlines() if not _NOISE.search(line)]
    is_call = lines and lines[0].startswith("No implementation of function")
    cause = f"Numba has no {lines[1].lstrip('> ')}" if is_call else lines[0] if lines else "Numba gave no cause"
    return f"{re.sub(r'(Book|Bar)Context[(].*', 'ctx', cause)[:200].rstrip('.: ')}. {_PLAIN_PYTHON}"


def missing_field(name: str, kind: str) -> str:
    fields = [field for field in context.CONTEXTS[kind]._fields if not field.startswith("native_")]
    return f"On {'bars' if kind == 'bars' else 'a book'}, ctx has no {name!r}. It has: {', '.join(fields)}"


def run_mistake(error: Exception, functions: Sequence[FunctionType], kind: str) -> str:
    frames, files = list(traceback.walk_tb(error.__traceback__)), {f.__code__.co_filename for f in functions}
    own = [(frame.f_code.co_filename, line) for frame, line in frames if frame.f_code.co_filename in files]
    where = place(*own[-1]) if own else Path(functions[0].__code__.co_filename).name
    cause = f"{type(error).__name__}: {str(error).rstrip('.')}".removesuffix(": ")
    if isinstance(error, AttributeError) and isinstance(error.obj, context.CONTEXTS[kind]) and error.name:
        cause = missing_field(error.name, kind)
    if isinstance(error, AttributeError) and str(error) == "can't set attribute":
        cause = READ_ONLY
    for frame, _ in frames:
        if any(frame.f_code is method.__code__ for method in context.METHODS):
            ctx, *values = (frame.f_locals[name] for name in inspect.getargs(frame.f_code).args)
            call = f"ctx.{frame.f_code.co_name}({', '.join(map(str, values[:4]))})"
            cause = f"in {call}, {str(error).rstrip('.')}" + f" of {ctx.lot_size:g}" * str(error).endswith("lots")
    return f"{where}: {cause}."
