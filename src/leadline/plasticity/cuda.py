"""Running trials on the GPU. PyTorch lends the memory and the stream."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from leadline.native.cuda_kernels import PLASTICITY
from leadline.plasticity.batch import pack, shapes
from leadline.plasticity.result import Clock, Outputs
from leadline.plasticity.trials import Synapses, Trial
from leadline.runtime.device import choose_device
from leadline.runtime.errors import LeadlineError
from leadline.runtime.kernels.launching import load_kernel

JOB_FIELDS = (
    *("trials", "factors", "decays", "table_starts", "offsets", "spikes", "commands", "sources", "compartments"),
    *("base", "before", "tables", "snapshots", "sampled", "last", "after"),
)
_BLOCK = 256
# Pinned memory copies several times as fast. Results that are kept hold on to it, so small ones go without.
_MIN_PINNED_BYTES = 1 << 20


def compute(synapses: Synapses, trials: Sequence[Trial], clock: Clock) -> Outputs:
    with clock.timing("build"):
        device = choose_device("cuda")
        kernels = [load_kernel(device, PLASTICITY, name) for name in ("fill_tables", "trace_cells", "update_synapses")]
    stream = torch.cuda.current_stream(device)
    with clock.timing("packing"):
        inputs = pack(synapses, trials, _host_array)
        sizes, tables = shapes(inputs), len(inputs["decays"])
        outputs = Outputs(*(_host_array(sizes[name], np.float32) for name in Outputs._fields))
    with clock.timing("transfers"):
        try:
            there = {name: torch.from_numpy(own).to(device, non_blocking=True) for name, own in inputs.items()}
            there |= {name: torch.empty(shape, dtype=torch.float32, device=device) for name, shape in sizes.items()}
        except torch.OutOfMemoryError as error:
            raise LeadlineError(
                f"These {len(trials):,} trials do not fit in the GPU's memory. Run fewer at once."
            ) from error
        counts = len(trials), sizes["last"][1], len(synapses.base), tables
        job = torch.tensor([*(there[name].data_ptr() for name in JOB_FIELDS), *counts], device=device)
        stream.synchronize()
    with clock.timing("kernels"):
        for kernel, threads in zip(kernels, (tables, outputs.last.size, outputs.after.size), strict=True):
            if threads:
                kernel.launch(threads, _BLOCK, job)
        stream.synchronize()
    with clock.timing("transfers"):
        for name, own in outputs._asdict().items():
            torch.from_numpy(own).copy_(there[name], non_blocking=True)
        stream.synchronize()
    return outputs


def _host_array(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    if np.prod(shape) * np.dtype(dtype).itemsize < _MIN_PINNED_BYTES:
        return np.empty(shape, dtype)
    kind = torch.from_numpy(np.empty(0, dtype)).dtype
    return torch.empty(shape, dtype=kind, device="cpu", pin_memory=True).numpy()
