"""The engine that runs an account on each GPU thread."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadline.native.cuda_kernels import ANY_STRATEGY, SIMULATOR, STRATEGY_KERNELS, KernelSpec
from leadline.runtime.kernels.launching import load_kernel
from leadline.trading.simulator.structs import SIM_BATCH, STRATEGIES

_WORTH_OWN_KERNEL = 128  # accounts; a build takes some seconds
_LARGEST_BLOCK, _WARPS_A_PROCESSOR = 64, 8  # from the kernels' launch bounds


def block_size(accounts: int, device: torch.device) -> int:
    """Threads of a warp that take different branches wait for each other, so few accounts get a warp each."""
    warps = _WARPS_A_PROCESSOR * torch.cuda.get_device_properties(device).multi_processor_count
    return share if (share := -(-accounts // warps)) < 32 else _LARGEST_BLOCK


def view_macros(values: Tensor) -> dict[str, str]:
    """From a market's values, as [events, 40 or 5]."""
    number = "int64_t" if values.dtype == torch.int64 else "int32_t"
    return {"VIEW": "Bar" if values.shape[1] == 5 else "Book", "NUMBER": number}


def recipe_for(values: Tensor, *, file: bool, members: bool, only_strategy: int | None) -> KernelSpec:
    plain = only_strategy is None or file or members
    only = ANY_STRATEGY if plain else STRATEGY_KERNELS.get(STRATEGIES[only_strategy or 0], ANY_STRATEGY)
    return SIMULATOR.variant(**view_macros(values), HAS_FILE=int(file), HAS_MEMBERS=int(members), ONLY_STRATEGY=only)


def addresses(kind: np.dtype[Any], fields: Mapping[str, Any], device: torch.device) -> Tensor:
    """A structure of pointers and whole numbers, on the device. An empty tensor is a null pointer."""
    values = [fields[name] for name in kind.names or ()]
    words = [own.data_ptr() * bool(own.numel()) if isinstance(own, Tensor) else int(own) for own in values]
    return torch.tensor(words, device=device)


@dataclass(frozen=True)
class GpuEngine:
    device: torch.device
    threads: int = 1  # of the host

    def put(self, array: Any) -> Tensor:
        if isinstance(array, Tensor):
            return array.to(self.device).contiguous()
        return torch.tensor(np.ascontiguousarray(array), device=self.device)

    def get(self, array: Tensor) -> NDArray[Any]:
        return array.cpu().numpy()

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int64, device=self.device)

    def copy(self, array: Tensor) -> Tensor:
        return array.clone()

    def simulate(self, only_strategy: int | None, **job: Any) -> None:
        (count, group, slots, _), values = job["orders"].shape, job["values"]
        job |= {"rows": len(values), "trades": len(job["trade_event"]), "columns": job["moves"].shape[1]}
        job |= {"file_orders": len(job["file"]), "count": count, "members": group - 1, "slots": slots}
        job["journal_capacity"] = job["journal"].shape[1]
        only_strategy = only_strategy if count >= _WORTH_OWN_KERNEL else None
        recipe = recipe_for(values, file=job["file_orders"] > 0, members=group > 1, only_strategy=only_strategy)
        kernel = load_kernel(self.device, recipe, "simulate")
        kernel.launch(count, block_size(count, self.device), addresses(SIM_BATCH, job, self.device))
