"""A quick check, for `leadline doctor`, that the GPU's simulator builds and equals the CPU's."""

import torch

from leadline.data.synthetic import synthetic_market
from leadline.runtime.errors import LeadlineError
from leadline.sim.accounts import Cpu, Team
from leadline.sim.config import BacktestConfig
from leadline.sim.contract import Contract
from leadline.sim.gpu import Gpu
from leadline.sim.replay import Tape, replay
from leadline.sim.terms import Setup


def simulator_problem(device: torch.device) -> str | None:
    market = synthetic_market(2000)
    terms = Setup("maker", Contract.of(market, 1.0)).terms(BacktestConfig())
    try:
        ends = [replay(own, Tape(market), [range(len(market))], terms, Team()) for own in (Cpu(), Gpu(device))]
    except LeadlineError as error:
        return str(error)
    return None if ends[0].accounts.tobytes() == ends[1].accounts.tobytes() else "the simulator differs from the CPU's"
