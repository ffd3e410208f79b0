"""A quick check, for `leadline doctor`, that the GPU's simulator builds and equals the CPU's."""

import torch

from leadline.data.synthetic import synthetic_market
from leadline.runtime.errors import LeadlineError
from leadline.trading.config import BacktestConfig
from leadline.trading.contract import Contract
from leadline.trading.simulator.accounts import CpuEngine, SimOptions
from leadline.trading.simulator.gpu import GpuEngine
from leadline.trading.simulator.params import ParamsBuilder
from leadline.trading.simulator.replay import ReplayInputs, replay


def simulator_problem(device: torch.device) -> str | None:
    market = synthetic_market(2000)
    terms = ParamsBuilder("maker", Contract.of(market, 1.0)).terms(BacktestConfig())
    try:
        ends = [
            replay(own, ReplayInputs(market), [range(len(market))], terms, SimOptions())
            for own in (CpuEngine(), GpuEngine(device))
        ]
    except LeadlineError as error:
        return str(error)
    return None if ends[0].accounts.tobytes() == ends[1].accounts.tobytes() else "the simulator differs from the CPU's"
