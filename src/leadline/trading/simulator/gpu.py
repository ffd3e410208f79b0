"""The engine that runs an account on each GPU thread."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadline.data.synthetic import synthetic_market
from leadline.native import _core
from leadline.native.cuda_kernels import ANY_STRATEGY, SIMULATOR, STRATEGY_KERNELS, KernelSpec
from leadline.runtime.kernels.cache import LinkedCode
from leadline.runtime.kernels.launching import load_kernel
from leadline.runtime.messages import LeadlineError
from leadline.trading.config import BacktestConfig
from leadline.trading.contract import Contract
from leadline.trading.simulator.accounts import CpuEngine, SimOptions
from leadline.trading.simulator.replay import ReplayInputs, replay
from leadline.trading.simulator.structs import SIM_BATCH, STRATEGIES, ParamsBuilder
from leadline.trading.simulator.user_accounts import UserProgram, order_capacity

_MIN_ACCOUNTS_TO_SPECIALISE = 128  # building a kernel for one strategy takes some seconds
_MAX_LOCAL_ORDERS = 65  # the driver reserves a thread's own memory for a full card
_MAX_BLOCK, _WARPS_PER_SM = 64, 8  # from the kernels' launch bounds


def block_size(accounts: int, device: torch.device) -> int:
    """Threads of a warp that take different branches wait for each other, so few accounts get a warp each."""
    warps = _WARPS_PER_SM * torch.cuda.get_device_properties(device).multi_processor_count
    return per_warp if (per_warp := -(-accounts // warps)) < 32 else _MAX_BLOCK


def view_macros(values: Tensor) -> dict[str, str]:
    """Returns the macros that select a kernel for a market's values, given as [events, 40 or 5]."""
    number = "int64_t" if values.dtype == torch.int64 else "int32_t"
    return {"VIEW": "Bar" if values.shape[1] == 5 else "Book", "NUMBER": number}


def kernel_for(
    values: Tensor, *, has_table: bool, members: bool, only_strategy: int | None, is_plain: bool = False
) -> KernelSpec:
    only = ANY_STRATEGY
    if only_strategy is not None and not (has_table or members):
        only = STRATEGY_KERNELS.get(STRATEGIES[only_strategy], ANY_STRATEGY)
    macros = view_macros(values)
    if is_plain and only == "kMaker" and macros["VIEW"] == "Book":
        macros["IS_PLAIN"] = "1"
    return SIMULATOR.variant(**macros, HAS_TABLE=int(has_table), HAS_MEMBERS=int(members), ONLY_STRATEGY=only)


def user_kernel_for(values: Tensor, program: UserProgram, *, keeps_journal: bool, is_plain: bool = False) -> KernelSpec:
    layout, capacity = program.layout[0], order_capacity(program)
    return SIMULATOR.with_macros(
        **view_macros(values),
        **({"IS_PLAIN": 1} if is_plain else {}),
        HAS_TABLE=int(capacity > _MAX_LOCAL_ORDERS),
        HAS_MEMBERS=0,
        ONLY_STRATEGY=ANY_STRATEGY if keeps_journal else "kUser",
        USER_SLOTS=layout["slots"],
        USER_ORDERS=capacity,
        READS_QUEUE=layout["reads_queue"],
        PARAM_WORDS=layout["param_words"],
        STATE_WORDS=layout["state_words"],
    )


def device_struct(dtype: np.dtype[Any], fields: Mapping[str, Any], device: torch.device) -> Tensor:
    """Returns a struct of pointers and integers, on the device. An empty tensor is a null pointer."""
    values = [fields[name] for name in dtype.names or ()]
    words = [value.data_ptr() * bool(value.numel()) if isinstance(value, Tensor) else int(value) for value in values]
    return torch.tensor(words, device=device)


@dataclass(frozen=True)
class GpuEngine:
    device: torch.device
    threads: int = 1  # of the host

    def to_device(self, array: Any) -> Tensor:
        if isinstance(array, Tensor):
            return array.to(self.device).contiguous()
        return torch.tensor(np.ascontiguousarray(array), device=self.device)

    def to_host(self, array: Tensor) -> NDArray[Any]:
        return array.cpu().numpy()

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int64, device=self.device)

    def copy(self, array: Tensor) -> Tensor:
        return array.clone()

    def simulate(self, only_strategy: int | None, is_plain: bool, program: UserProgram | None, **batch: Any) -> None:
        (count, group, slots, _), values = batch["orders"].shape, batch["values"]
        batch |= {"rows": len(values), "print_count": len(batch["prints"]), "columns": batch["moves"].shape[1]}
        batch |= {"table_rows": len(batch["order_table"]), "count": count, "members": group - 1}
        batch |= {"slots": slots - 2 * batch["parked_slots"], "journal_capacity": batch["journal"].shape[1]}
        if program:
            spec = user_kernel_for(values, program, keeps_journal=only_strategy is None, is_plain=is_plain)
            kernel = load_kernel(self.device, spec, "simulate", LinkedCode(program.key, program.device_code))
        else:
            only = only_strategy if count >= _MIN_ACCOUNTS_TO_SPECIALISE else None
            is_deep = slots > _core.STRATEGY_SLOTS and only != STRATEGIES.index("maker")  # its orders stay where stored
            has_table = batch["table_rows"] > 0 or is_deep
            spec = kernel_for(values, has_table=has_table, members=group > 1, only_strategy=only, is_plain=is_plain)
            kernel = load_kernel(self.device, spec, "simulate")
        fields = dict.fromkeys(SIM_BATCH.names or (), 0) | batch | batch["user"]
        kernel.launch(count, block_size(count, self.device), device_struct(SIM_BATCH, fields, self.device))


def simulator_problem(device: torch.device) -> str | None:
    """Checks, for `leadline doctor`, that the GPU's simulator builds and equals the CPU's. Returns what is wrong."""
    market = synthetic_market(2000)
    params = ParamsBuilder("maker", Contract.of(market, 1.0)).build(BacktestConfig())
    try:
        on_cpu = replay(CpuEngine(), ReplayInputs(market), [range(len(market))], params, SimOptions()).accounts
        on_gpu = replay(GpuEngine(device), ReplayInputs(market), [range(len(market))], params, SimOptions()).accounts
    except LeadlineError as error:
        return str(error)
    return None if on_cpu.tobytes() == on_gpu.tobytes() else "the simulator differs from the CPU's"
