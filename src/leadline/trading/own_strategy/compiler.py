"""Compiling a strategy with Numba: into a C function for the CPU, and into code that is linked with the GPU's kernel.

On both, every index is checked and a division by zero raises. An exception leaves the account's `failed` set.
"""

import functools
import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any
from unittest import mock

import numba
import numpy as np
from numba import types
from numba.core import compiler, compiler_machinery, errors, typed_passes, untyped_passes

from leadline.native import _core
from leadline.runtime.files import cache_folder, write_text
from leadline.runtime.messages import LeadlineError
from leadline.trading.own_strategy import checks, context
from leadline.trading.own_strategy.definition import UserStrategy
from leadline.trading.own_strategy.mistakes import compile_mistake
from leadline.trading.own_strategy.source import Source
from leadline.trading.simulator.structs import ORDER_SLOT, TAKER_ORDER, USER_ACCOUNT, USER_LAYOUT

_SIGNATURE = types.int64(types.int64, types.float64, *[types.voidptr] * 7)
_MAX_TAKERS = _core.MAX_TAKERS
_INLINED: Any = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_COMPILED: dict[str, Any] = {}  # by key. It keeps the machine code alive.
# Numba caches beside a function's file, and does not notice a change to a helper. So each key gets a file.
_ENTRY = """def entry_{key}(ts, pnl, row, layout, account, slots, takers, params, state):
    try:
        call(ts, pnl, row, layout, account, slots, takers, params, state)
    except Exception:
        pass
    return 0
"""


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _BeforeTyping(compiler_machinery.FunctionPass):
    _name = "leadline_before_typing"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        checks.refuse_replaced_arrays(state.func_ir, state.pipeline.array_fields)
        checks.add_guards(state.func_ir, numba.core, _jit_plainly)
        return True


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=True)
class _AfterTyping(compiler_machinery.AnalysisPass):
    _name = "leadline_after_typing"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        checks.refuse_by_types(state.func_ir, state.typemap)
        return False


def _checking_compiler(strategy: UserStrategy) -> type:
    fields = strategy.initial_state.dtype

    class CheckingCompiler(compiler.CompilerBase):
        array_fields = frozenset(name for name in fields.names or () if fields[name].shape)

        def define_pipelines(self) -> list[Any]:
            passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
            passes.add_pass_after(_BeforeTyping, untyped_passes.LiteralUnroll)  # the last pass before SSA
            passes.add_pass_after(_AfterTyping, typed_passes.NopythonTypeInference)
            passes.finalize()
            return [passes]

    return CheckingCompiler


def code_key(strategy: UserStrategy, source: Source, kind: str) -> str:
    """Covers all that decides the compiled code."""
    dtypes = strategy.params_dtype, strategy.initial_state.dtype, USER_LAYOUT, USER_ACCOUNT, ORDER_SLOT, TAKER_ORDER
    own_code = [Path(file).read_bytes() for file in (__file__, checks.__file__, context.__file__)]
    parts = (
        source.key,
        kind,
        strategy.slots,
        len(strategy.features),
        dtypes,
        own_code,
        numba.__version__,
        np.__version__,
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def compile_for_cpu(strategy: UserStrategy, source: Source, kind: str) -> int:
    """Returns the address of a `UserFunction`, as native/sim/state.hpp declares it."""
    if (key := code_key(strategy, source, kind)) not in _COMPILED:
        pipeline = _checking_compiler(strategy)

        def jit(function: FunctionType) -> Any:
            function.__qualname__ += f"_{key}"  # cached code from several processes meets under these names
            return numba.njit(function, boundscheck=True, **_INLINED, pipeline_class=pipeline)

        path, text = cache_folder() / "strategies" / f"{key}.py", _ENTRY.format(key=key)
        namespace = {"__name__": __name__, "call": _caller(strategy, source, kind, jit, _cpu_extensions())}
        exec(compile(text, path, "exec"), namespace)
        try:
            if source.can_be_cached and not path.exists():
                write_text(path, text)
            with warnings.catch_warnings(action="ignore", category=errors.NumbaWarning):
                _COMPILED[key] = numba.cfunc(_SIGNATURE, cache=source.can_be_cached)(namespace[f"entry_{key}"])
        except OSError as error:
            raise LeadlineError(
                f"{path.parent}: cannot keep compiled strategies there: {error.strerror}. Set LEADLINE_CACHE_DIR."
            ) from error
        except Exception as error:  # Numba's errors share no type
            raise LeadlineError(compile_mistake(error, source.functions, kind)) from error
    return int(_COMPILED[key].address)


def compile_for_gpu(strategy: UserStrategy, source: Source, kind: str, capability: tuple[int, int]) -> bytes:
    """Returns the LTO-IR of the device function `user_strategy`."""
    from numba import cuda
    from numba.cuda.core import callconv
    from numba.cuda.core.untyped_passes import ReconstructSSA
    from numba.cuda.target import CUDATargetContext

    call = _caller(strategy, source, kind, _jit_for_gpu, _gpu_extensions())

    def user_strategy(
        ts: int, pnl: float, row: Any, layout: Any, account: Any, slots: Any, takers: Any, params: Any, state: Any
    ) -> int:
        call(ts, pnl, row, layout, account, slots, takers, params, state)  # the C ABI drops an exception
        return 0

    own_code, reconstruct_ssa = {function.__code__ for function in source.functions}, ReconstructSSA.run_pass
    jit_guard = functools.cache(_jit_for_gpu)

    def guard_first(self: Any, state: Any) -> Any:
        if state.func_ir.func_id.code in own_code:
            checks.add_guards(state.func_ir, cuda.core, jit_guard)
        return reconstruct_ssa(self, state)

    # numba-cuda has no option for checked indices or for a pass of ours, and checks divisions only in a debug build.
    with (
        mock.patch.object(ReconstructSSA, "run_pass", guard_first),
        mock.patch.object(CUDATargetContext, "enable_boundscheck", True),
        mock.patch.dict(callconv.error_models, numpy=callconv.error_models["python"]),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            options = {"device": True, "abi": "c", "output": "ltoir", "forceinline": True}
            return bytes(cuda.compile(user_strategy, _SIGNATURE, cc=capability, **options)[0])
        except Exception as error:
            mistake = compile_mistake(error, source.functions, kind).partition(". Numba compiles")[0].rstrip(".")
            raise LeadlineError(
                f"{mistake.replace('does not compile', 'compiles for the CPU but not for the GPU')}. There it can make "
                "no array and call few NumPy functions. Use loops and `math`, or --device cpu."
            ) from error


@functools.cache
def _jit_plainly(function: FunctionType) -> Any:
    return numba.njit(function, **_INLINED)


def _jit_for_gpu(function: FunctionType) -> Any:
    from numba import cuda

    return cuda.jit(function, device=True, forceinline=True)


@functools.cache
def _cpu_extensions() -> Any:
    return _extend(numba.extending, _jit_plainly)


@functools.cache
def _gpu_extensions() -> Any:
    from numba.cuda import extending

    return _extend(extending, _jit_for_gpu)


def _extend(extending: ModuleType, jit: Callable[[FunctionType], Any]) -> Any:
    """Teaches one of Numba's targets the methods of `ctx`. Returns its function that views memory as an array."""
    for method in context.METHODS:
        implementation = Source(method, jit).function.py_func

        def choose(ctx: Any, *arguments: Any, implementation: Any = implementation, **keywords: Any) -> Any:
            return implementation if ctx.instance_class in context.CONTEXTS.values() else None

        overload = extending.overload_method(types.NamedTuple, method.__name__, jit_options={"forceinline": True})
        overload(functools.wraps(implementation)(choose))

    @extending.intrinsic
    def array_at(typing_context: Any, pointer: Any, start: Any, length: Any, array_type: Any) -> Any:
        def generate(target: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            array = target.make_array(signature.return_type)(target, builder)
            size = target.get_constant(types.intp, target.get_abi_sizeof(array.data.type.pointee))
            data = builder.gep(builder.bitcast(arguments[0], array.data.type), [arguments[1]], inbounds=True)
            target.populate_array(array, data=data, shape=[arguments[2]], strides=[size], itemsize=size, meminfo=None)
            return array._getvalue()

        return array_type.instance_type(pointer, types.intp, types.intp, array_type), generate

    return array_at


def _caller(
    strategy: UserStrategy, source: Source, kind: str, jit: Callable[[FunctionType], Any], array_at: Any
) -> Any:
    """Returns a compiled function that makes `ctx`, `params` and `state` from addresses, and calls the strategy."""
    function, make_context = (Source(code, jit).function for code in (source.function, context.CONTEXT_MAKERS[kind]))
    params_record = numba.from_dtype(strategy.params_dtype)
    fields = [(name, field._asdict()) for name, field in params_record.fields.items()]
    params_record = types.Record(
        [*fields, (checks.IS_PARAMS, {"type": types.int8, "offset": 0})], params_record.size, True
    )
    records = map(numba.from_dtype, (USER_LAYOUT, USER_ACCOUNT, ORDER_SLOT, TAKER_ORDER, strategy.initial_state.dtype))
    layouts, accounts, slot_array, taker_array, states, params_array = (
        types.Array(record, 1, "C") for record in (*records, params_record)
    )
    numbers, slot_count = types.Array(types.float64, 1, "C", readonly=True), strategy.slots
    start, feature_count = context.SIGNALS_START[kind], len(strategy.features)

    def call(
        ts: int, pnl: float, row: Any, layout: Any, account: Any, slots: Any, takers: Any, params: Any, state: Any
    ) -> None:
        shapes, known = array_at(layout, 0, 1, layouts), array_at(account, 0, 1, accounts)
        orders, requests = array_at(slots, 0, slot_count, slot_array), array_at(takers, 0, _MAX_TAKERS, taker_array)
        horizons = shapes[0].horizons
        signals = (
            array_at(row, start, horizons, numbers),
            array_at(row, start + horizons, horizons, numbers),
            array_at(row, start + 2 * horizons, feature_count, numbers),
        )
        ctx = make_context(ts, pnl, array_at(row, 0, start, numbers), signals, shapes, known, orders, requests)
        function(ctx, array_at(params, 0, 1, params_array)[0], array_at(state, 0, 1, states)[0])
        known[0].failed = 0

    return jit(call)  # type: ignore[arg-type]
