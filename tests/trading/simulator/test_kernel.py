"""Every backtest has a declared kernel, and the native boundary refuses what would crash it."""

import math
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from simulating import bids_market, builder_for, params_for, rough_strategy

import leadline
from leadline.native.cuda_kernels import ALL_KERNELS, SIMULATOR
from leadline.runtime.kernels.cache import KernelBuild, LinkedCode
from leadline.trading.own_strategy import compiler
from leadline.trading.own_strategy.program import Program
from leadline.trading.simulator.accounts import Accounts, CpuEngine, SimOptions
from leadline.trading.simulator.gpu import kernel_for, user_kernel_for
from leadline.trading.simulator.replay import ReplayInputs
from leadline.trading.simulator.structs import ACCOUNT, STRATEGIES


def test_kernels_that_backtests_ask_for_are_those_built_ahead_of_time():
    markets = [torch.zeros(1, width, dtype=kind) for width in (5, 40) for kind in (torch.int32, torch.int64)]
    options = (False, False), (True, False), (False, True)
    asked = {
        kernel_for(values, has_table=has_table, members=members, only_strategy=only, is_plain=is_plain)
        for values, (has_table, members), only, is_plain in product(
            markets, options, (None, *range(len(STRATEGIES))), (False, True)
        )
    }
    assert asked == {spec for spec in ALL_KERNELS if spec.source == SIMULATOR.source}


@pytest.mark.slow
def test_users_function_links_into_the_kernel(monkeypatch):
    dispatcher = pytest.importorskip("numba.cuda.dispatcher")
    pytest.importorskip("numba_cuda")
    monkeypatch.setattr(dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=(9, 0)))
    program = Program(rough_strategy, builder_for(bids_market([100]), "user").contract, 1)
    spec = user_kernel_for(torch.zeros(1, 40, dtype=torch.int32), program, keeps_journal=False)
    cubin, log = KernelBuild(spec, "sm_90", LinkedCode(program.key, program.device_code)).compile()
    assert cubin and log.count("Function properties for") == 1, log  # all of it is inlined


@pytest.mark.slow
def test_gpu_code_gets_the_guards_too(monkeypatch):
    dispatcher = pytest.importorskip("numba.cuda.dispatcher")
    pytest.importorskip("numba_cuda")
    monkeypatch.setattr(dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=(9, 0)))

    @leadline.strategy
    def careless(ctx, params, state):
        if ctx.position:
            price = math.log(ctx.mid)
        ctx.limit(0, 1, price, 1)

    jitted, jit = [], compiler._jit_for_gpu
    monkeypatch.setattr(compiler, "_jit_for_gpu", lambda function: jitted.append(function.__name__) or jit(function))
    assert Program(careless, builder_for(bids_market([100]), "user").contract, 0).device_code((9, 0))
    assert {"_require_set", "_require_positive"} <= set(jitted)


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("consumed", lambda array: array[:, :, 1:].copy(), ValueError),
        ("accounts", lambda array: array.astype(np.int32), TypeError),  # a converted copy would swallow the writes
    ],
)
def test_array_of_another_shape_or_type_is_refused(name, change, error):
    market = bids_market([100, 100])
    accounts = Accounts(CpuEngine(), params_for(market, "maker", {}), SimOptions())
    accounts.state[name] = change(accounts.state[name])
    with pytest.raises(error):
        accounts.advance(next(ReplayInputs(market).chunks([range(2)], 10)))


@pytest.mark.parametrize(
    ("field", "value"), [("working", 6), ("working", 1), ("consumed_levels", 21), ("in_segment", 1)]
)
def test_impossible_state_is_refused(field, value):
    market = bids_market([100, 100])
    accounts = Accounts(CpuEngine(), params_for(market, "maker", {}), SimOptions())
    accounts.state["accounts"].view(ACCOUNT)[field] = value
    with pytest.raises(ValueError, match=r"slots|side|levels|last event"):
        accounts.advance(next(ReplayInputs(market, np.zeros((2, 1), np.float32)).chunks([range(2)], 10)))
