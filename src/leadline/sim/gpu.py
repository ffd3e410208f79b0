"""The engine that runs an account on each GPU thread."""

from collections.abc import Mapping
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
BLOCK = 64  # the kernels' launch bound


def view_macros(values: Tensor) -> Macros:
    """From a market's values, as [events, 40 or 5]."""
    number = "int64_t" if values.dtype == torch.int64 else "int32_t"
    return ("VIEW", "Bar" if values.shape[1] == 5 else "Book"), ("NUMBER", number)


def macros(values: Tensor, *, file: bool, members: bool, only_strategy: int | None) -> Macros:
    own = {"HAS_FILE": file, "HAS_MEMBERS": members, "ONLY_STRATEGY": -1 if only_strategy is None else only_strategy}
    return *view_macros(values), *((name, str(int(value))) for name, value in own.items())


def addresses(kind: np.dtype[Any], fields: Mapping[str, Any], device: torch.device) -> Tensor:
    """A structure of pointers and whole numbers, on the device. An empty tensor is a null pointer."""
    values = [fields[name] for name in kind.names or ()]
    words = [own.data_ptr() * bool(own.numel()) if isinstance(own, Tensor) else int(own) for own in values]
    return torch.tensor(words, device=device)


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
        only_strategy = only_strategy if count >= _WORTH_OWN_KERNEL else None
        variant = macros(values, file=job["file_orders"] > 0, members=group > 1, only_strategy=only_strategy)
        load_kernel(self.device, SOURCE, "simulate", variant).launch(count, BLOCK, addresses(JOB, job, self.device))
