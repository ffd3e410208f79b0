"""Passes over Numba's IR, for the places where compiled code would go on in silence and Python would not.

A guard raises at the event, and is added for both devices. A refusal needs the CPU's compiler alone, which runs first.
"""

import dis
import math
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any

import numba
from numba import types
from numba.core import errors, ir

from leadline.trading.own_strategy import mistakes
from leadline.trading.simulator.structs import ORDER_SLOT

IS_PARAMS = "is params"  # a field that marks the record of the parameters


def _require_set(is_set: bool) -> None:
    if not is_set:
        raise UnboundLocalError


def _require_finite(x: float) -> None:
    if x - x != 0:
        raise ValueError


def _require_positive(x: float) -> None:
    if x <= 0:
        raise ValueError


def _require_not_negative(x: float) -> None:
    if x < 0:
        raise ValueError


def _require_finite_exp(x: float) -> None:
    if 709.782712893384 < x < math.inf:
        raise OverflowError


_GUARDS: dict[object, Callable[[float], None]] = {  # of the calls that have one argument
    **dict.fromkeys([int, round, math.floor, math.ceil, math.trunc], _require_finite),
    **dict.fromkeys([math.log, math.log2, math.log10], _require_positive),
    math.sqrt: _require_not_negative,
    math.exp: _require_finite_exp,
}


def add_guards(func_ir: Any, core: ModuleType, jit: Callable[[Any], Any]) -> None:
    """Guards the reads of locals that may be unset, and the calls in `_GUARDS`. `core` is the target's `numba.core`."""
    nodes, entry = core.ir, func_ir.blocks[min(func_ir.blocks)]
    flags = {name: entry.scope.redefine(f"{name}_is_set", entry.loc) for name in _may_be_unset(func_ir, core)}

    def set_flag(name: str, value: bool, loc: Any) -> Any:
        return nodes.Assign(nodes.Const(value, loc, use_literal_type=False), flags[name], loc)

    def call(guard: Callable[..., None], argument: Any, loc: Any) -> Iterator[Any]:
        function, result = (entry.scope.redefine("$guard", loc) for _ in range(2))
        yield nodes.Assign(nodes.Global(guard.__name__, jit(guard), loc), function, loc)
        yield nodes.Assign(nodes.Expr.call(function, [argument], (), loc), result, loc)

    def guarded(statement: Any) -> Iterator[Any]:
        is_assignment, loc = isinstance(statement, nodes.Assign), statement.loc
        source = statement.value if is_assignment else statement
        for variable in [source] if isinstance(source, nodes.Var) else getattr(source, "list_vars", list)():
            if variable.name in flags:
                yield from call(_require_set, flags[variable.name], loc)
        if getattr(source, "op", None) == "call" and len(source.args) == 1 and not source.kws:
            callee = _global_value(func_ir, source.func)
            if guard := next((guard for known, guard in _GUARDS.items() if callee is known), None):
                yield from call(guard, source.args[0], loc)
        yield statement
        if is_assignment and statement.target.name in flags:
            yield set_flag(statement.target.name, True, loc)

    for block in func_ir.blocks.values():
        block.body = [added for statement in block.body for added in guarded(statement)]
    entry.body[:0] = [set_flag(name, False, entry.loc) for name in flags]


def _may_be_unset(func_ir: Any, core: ModuleType) -> list[str]:
    """Returns the locals that are live on entry: some path reads them before any assignment."""
    blocks, code = func_ir.blocks, func_ir.func_id.code
    live, assigned = core.analysis.compute_use_defs(blocks)
    for _ in blocks:  # no path without a loop is longer
        for label, block in reversed(blocks.items()):
            for successor in block.terminator.get_targets():
                live[label] |= live[successor] - assigned[label]
    # From Python 3.12 on, a comprehension reads its variable first, to put it back afterwards.
    saved = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_FAST_AND_CLEAR"}
    return sorted(name for name in live[min(blocks)] if name.partition(".")[0] in set(code.co_varnames) - saved)


def _definition(func_ir: Any, variable: Any) -> Any:
    try:
        return func_ir.get_definition(variable)
    except KeyError:  # it has several
        return None


def _global_value(func_ir: Any, variable: Any) -> object:
    """Returns the object that a global or a module's attribute names, or None."""
    definition = _definition(func_ir, variable)
    if getattr(definition, "op", None) == "getattr":
        module = _global_value(func_ir, definition.value)
        return getattr(module, definition.attr, None) if isinstance(module, ModuleType) else None
    return definition.value if type(definition).__name__ in ("Global", "FreeVar") else None


def _stores(func_ir: Any) -> Iterator[tuple[Any, object]]:
    """Yields each assignment to an attribute or an item, with the name or the constant index, if it has one."""
    for block in func_ir.blocks.values():
        for store in block.find_insts((ir.SetAttr, ir.SetItem, ir.StaticSetItem)):
            yield store, store.attr if isinstance(store, ir.SetAttr) else store.index


def refuse_replaced_arrays(func_ir: Any, names: Collection[str]) -> None:
    """For `state.name = array`, Numba copies memory with no look at the shape or the strides. `+=` is safe."""
    for store, name in _stores(func_ir):
        if isinstance(name, str) and name in names:
            value = _definition(func_ir, store.value)
            changed = _definition(func_ir, value.lhs) if getattr(value, "op", None) == "inplace_binop" else None
            key = {"getattr": "attr", "static_getitem": "index"}.get(getattr(changed, "op", ""))
            if not (key and getattr(changed, key) == name):
                raise errors.TypingError(f"`{name}` is an array. To fill it, assign to state.{name}[:]", store.loc)


def refuse_by_types(func_ir: Any, typemap: Any) -> None:
    """Refuses what would cut a number, and changes to what the strategy may only read."""
    for store, name in _stores(func_ir):
        if problem := _store_problem(typemap[store.target.name], name, typemap[store.value.name]):
            raise errors.TypingError(problem, store.loc)
    for block in func_ir.blocks.values():
        for call in block.find_exprs("call"):
            has_float = any(isinstance(typemap[argument.name], types.Float) for argument in call.args)
            if has_float and _global_value(func_ir, call.func) is range:
                raise errors.TypingError("`range` takes whole numbers, and gets a float", call.loc)


def _store_problem(target: Any, name: object, value: Any) -> str | None:
    if isinstance(target, types.BaseNamedTuple) or numba.from_dtype(ORDER_SLOT) in (target, _element(target)):
        return mistakes.READ_ONLY
    if isinstance(target, types.Record) and IS_PARAMS in target.fields:
        return mistakes.FIXED_PARAMS
    field = None
    if isinstance(target, types.Record):
        field = list(target.fields)[name] if isinstance(name, int) else str(name)
    held, given = _element(target.typeof(field) if field else target), _element(value)
    if isinstance(held, types.Integer | types.Boolean) and isinstance(given, types.Float):
        return mistakes.truncation(field, is_flag=isinstance(held, types.Boolean))
    is_count = isinstance(given, types.Integer) and getattr(given, "literal_value", None) not in (0, 1)
    return mistakes.truncation(field, is_flag=True) if isinstance(held, types.Boolean) and is_count else None


def _element(of: Any) -> Any:
    return of.dtype if isinstance(of, types.Array | types.UniTuple | types.List) else of
