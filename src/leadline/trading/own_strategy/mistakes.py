"""Errors that point to the user's line, for code that does not compile and for code that fails at an event."""

import inspect
import linecache
import re
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import FunctionType

from leadline.trading.own_strategy import context

_PLAIN_PYTHON = (
    "Numba compiles numbers, arrays, loops and calls of your own functions. With compile=False any code runs."
)
_NOISE = re.compile(r"Failed in |During: |File \"|Pass |- Resolution failure|-{3}|Internal error|Enable logging|^\W*$")


def place(file: str, line: int) -> str:
    code = linecache.getline(file, line).strip()
    return f"{Path(file).name}, line {line}" + (f", at `{code}`" if code else "")


def compile_mistake(error: Exception, functions: Sequence[FunctionType], kind: str) -> str:
    """Numba's message names the innermost place first, among pages on the calls that led there."""
    text, files = re.sub(r"\x1b\[[\d;]*m", "", str(error)), {f.__code__.co_filename for f in functions}
    by_name = {Path(file).name: file for file in files}
    places = [
        (by_name[name], int(match[2] or match[4]))
        for match in re.finditer(r'File "(.+?)", line (\d+)| at (.+?) \((\d+)\)', text)
        if (name := Path(match[1] or match[3]).name) in by_name
    ]
    code = functions[0].__code__
    where = place(*next(iter(places), (code.co_filename, code.co_firstlineno)))
    return f"{where}: the strategy does not compile. {_cause(text, kind)}. {_PLAIN_PYTHON}"


def _cause(text: str, kind: str) -> str:
    if match := re.search(r"Unknown attribute '(\w+)' of type (Book|Bar)Context", text):
        return missing_field(match[1], kind)
    if match := re.search(r"Field '(\w+)' was not found in record with fields \((.*)\)", text):
        return f"There is no field {match[1]!r}. A name of `params` or `state` must be given to the decorator"
    if match := re.search(r"\((?:Book|Bar)Context.*\)\.(\w+)|Cannot resolve setattr", text):
        return f"It calls ctx.{match[1]} with the wrong arguments" if match[1] else "It assigns to what cannot change"
    lines = [line.strip() for line in text.splitlines() if not _NOISE.search(line)]
    is_call = lines and lines[0].startswith("No implementation of function")
    cause = f"Numba has no {lines[1].lstrip('> ')}" if is_call else lines[0] if lines else "Numba gave no cause"
    return re.sub(r"(Book|Bar)Context\(.*", "ctx", cause)[:200].rstrip(".: ")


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
    for frame, _ in frames:
        if any(frame.f_code is method.__code__ for method in context.METHODS):
            ctx, *values = (frame.f_locals[name] for name in inspect.getargs(frame.f_code).args)
            call = f"ctx.{frame.f_code.co_name}({', '.join(map(str, values[:4]))})"
            cause = f"in {call}, {str(error).rstrip('.')}" + f" of {ctx.lot_size:g}" * str(error).endswith("lots")
    return f"{where}: {cause}."
