"""The engine that runs an account on each GPU thread."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadline.runtime.nvrtc import Macros, load_kernel
from leadline.sim.codes import JOB

SOURCE = "sim/simulator.cu"
_WORTH_OWN_KERNEL = 128  # accounts; a build takes some seconds
_BLOCK = 64  # the kernel's launch bound


def macros(*, bars: bool, wide: bool, file: bool, members: bool, only_strategy: int | None) -> Macros:
    only = -1 if only_strategy is None else only_strategy
    types = ("VIEW", "Bar" if bars else "Book"), ("NUMBER", "int64_t" if wide else "int32_t")
    return *types, ("HAS_FILE", str(int(file))), ("HAS_MEMBERS", str(int(members))), ("ONLY_STRATEGY", str(only))


@dataclass(frozen=True)
class Gpu:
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
        fields = [_word(job[name]) for name in JOB.names or ()]
        bars, wide = values.shape[1] == 5, values.dtype == torch.int64
        variant = macros(
            bars=bars,
            wide=wide,
            file=job["file_orders"] > 0,
            members=group > 1,
            only_strategy=only_strategy if count >= _WORTH_OWN_KERNEL else None,
        )
        kernel = load_kernel(self.device, SOURCE, "simulate", variant)
        kernel.launch(count, _BLOCK, torch.tensor(fields, device=self.device))


def _word(value: Tensor | int) -> int:
    """An empty tensor is a null pointer."""
    return value.data_ptr() * bool(value.numel()) if isinstance(value, Tensor) else int(value)
