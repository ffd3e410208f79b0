"""A quick check, for `leadline doctor`, that the GPU's simulator builds and equals the CPU's."""

import torch

from leadline.data.synthetic import synthetic_market
from leadline.runtime.errors import LeadlineError
from leadline.trading.config import BacktestConfig
from leadline.trading.contract import Contract
from leadline.trading.simulator.accounts import Cpu, Team
from leadline.trading.simulator.gpu import Gpu
from leadline.trading.simulator.params import Setup
from leadline.trading.simulator.replay import Tape, replay


def simulator_problem(device: torch.device) -> str | None:
    market = synthetic_market(2000)
    terms = Setup("maker", Contract.of(market, 1.0)).terms(BacktestConfig())
    try:
        ends = [replay(own, Tape(market), [range(len(market))], terms, Team()) for own in (Cpu(), Gpu(device))]
    except LeadlineError as error:
        return str(error)
    return None if ends[0].accounts.tobytes() == ends[1].accounts.tobytes() else "the simulator differs from the CPU's"
