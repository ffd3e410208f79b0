"""The GPU kernel compiles without a GPU, and the native boundary refuses what would crash it."""

import numpy as np
import pytest
import torch
from simulating import bids_market, terms_for

from leadline import LeadlineError
from leadline.runtime.nvrtc import build
from leadline.sim.accounts import Accounts, Cpu, Team
from leadline.sim.codes import ACCOUNT
from leadline.sim.gpu import SOURCE, macros
from leadline.sim.replay import Tape


@pytest.mark.parametrize(("arch", "on"), [("sm_80", True), ("sm_90", False)])
def test_kernel_compiles(arch, on):
    assert build(
        SOURCE,
        arch,
        macros(
            torch.zeros(1, 5).long() if on else torch.zeros(1, 40).int(),
            file=on,
            members=on,
            only_strategy=None if on else 1,
        ),
    ).code.startswith(b"\x7fELF")


def test_kernel_that_does_not_compile_is_an_error():
    with pytest.raises(LeadlineError, match="Cannot build the GPU kernel"):
        build(SOURCE, "sm_90", ())


@pytest.mark.parametrize(("field", "value"), [("working", 6), ("working", 1), ("used_levels", 21), ("in_segment", 1)])
def test_impossible_state_is_refused(field, value):
    market = bids_market([100, 100])
    accounts = Accounts(Cpu(), terms_for(market, "maker", {}), Team())
    accounts.state["accounts"].view(ACCOUNT)[field] = value
    with pytest.raises(ValueError, match=r"slots|side|levels|last event"):
        accounts.advance(next(Tape(market, np.zeros((2, 1), np.float32)).stretches([range(2)], 10)))
