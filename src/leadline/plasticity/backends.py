"""The three back ends, which share a signature. The native and the CUDA one run `native/plasticity/plasticity.hpp`."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from leadline.native import _core
from leadline.native.cuda_kernels import PLASTICITY
from leadline.plasticity import reference
from leadline.plasticity.inputs import Floats, Synapses, Trial
from leadline.runtime.messages import LeadlineError
from leadline.runtime.threads import core_count

# A trace stops changing within this many times 1 / (1 - decay) ticks: a product that changes it takes off at least 2/3
# of 1 - decay, even rounded, and float32 ends at e^-104.
_MAX_TIME_CONSTANTS = 160
_CUDA_BLOCK = 256
# Pinned memory copies several times as fast. Results that are kept hold on to it, so small ones go without.
_MIN_PINNED_BYTES = 1 << 20


class Outputs(NamedTuple):
    sampled: Floats  # [trials, KCs]
    last: Floats  # [trials, KCs]: the traces after the last tick
    snapshots: Floats  # [all trials' commands, KCs]
    after: Floats  # [trials, synapses]: the new deltas


class Timer:
    def __init__(self) -> None:
        phases = "input_checks", "preparation", "build", "packing", "transfers", "kernels", "output_checks"
        self.seconds = dict.fromkeys(phases, 0.0)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - started


def run_reference(synapses: Synapses, trials: Sequence[Trial], timer: Timer) -> Outputs:
    with timer.phase("kernels"):
        sampled, last, snapshots, after = zip(*(reference.run_trial(synapses, trial) for trial in trials), strict=True)
    return Outputs(np.stack(sampled), np.stack(last), np.concatenate(snapshots), np.stack(after))


def run_native(synapses: Synapses, trials: Sequence[Trial], timer: Timer) -> Outputs:
    with timer.phase("packing"):
        inputs, shapes = _pack(synapses, trials, np.empty)
        outputs = {name: np.empty(shape, np.float32) for name, shape in shapes.items()}
    with timer.phase("kernels"):
        _core.plasticity(**inputs, **outputs, threads=core_count())
    return Outputs(*(outputs[name] for name in Outputs._fields))


def run_cuda(synapses: Synapses, trials: Sequence[Trial], timer: Timer) -> Outputs:
    with timer.phase("build"):
        import torch  # it provides the memory and the stream, and the other back ends go without it

        from leadline.runtime.device import choose_device
        from leadline.runtime.kernels.launching import load_kernel
        from leadline.runtime.transfers import empty_host_tensor

        device = choose_device("cuda")
        kernels = [load_kernel(device, PLASTICITY, name) for name in ("fill_tables", "trace_cells", "update_synapses")]

    def empty_on_host(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        is_small = np.prod(shape) * np.dtype(dtype).itemsize < _MIN_PINNED_BYTES
        return np.empty(shape, dtype) if is_small else empty_host_tensor(shape, dtype, pinned=True).numpy()

    stream = torch.cuda.current_stream(device)
    with timer.phase("packing"):
        inputs, shapes = _pack(synapses, trials, empty_on_host)
        outputs = Outputs(*(empty_on_host(shapes[name], np.float32) for name in Outputs._fields))
    with timer.phase("transfers"):
        try:
            tensors = {name: torch.from_numpy(array).to(device, non_blocking=True) for name, array in inputs.items()}
            tensors |= {name: torch.empty(shape, dtype=torch.float32, device=device) for name, shape in shapes.items()}
        except torch.OutOfMemoryError as error:
            message = f"These {len(trials):,} trials do not fit in the GPU's memory. Run fewer at once."
            raise LeadlineError(message) from error
        tables = len(inputs["decays"])
        counts = len(trials), shapes["last"][1], len(synapses.base), tables
        batch = torch.tensor([*(tensor.data_ptr() for tensor in tensors.values()), *counts], device=device)
        stream.synchronize()
    with timer.phase("kernels"):
        for kernel, threads in zip(kernels, (tables, outputs.last.size, outputs.after.size), strict=True):
            if threads:
                kernel.launch(threads, _CUDA_BLOCK, batch)
        stream.synchronize()
    with timer.phase("transfers"):
        for name, array in outputs._asdict().items():
            torch.from_numpy(array).copy_(tensors[name], non_blocking=True)
        stream.synchronize()
    return outputs


def _pack(
    synapses: Synapses, trials: Sequence[Trial], empty: Callable[[tuple[int, ...], Any], NDArray[Any]]
) -> tuple[dict[str, NDArray[Any]], dict[str, tuple[int, ...]]]:
    """Returns the inputs, in memory from `empty`, and the outputs' shapes. Both are in the order of the C++ `Batch`."""

    def concatenate(parts: Sequence[Any], dtype: Any) -> NDArray[Any]:
        return np.concatenate(parts, out=empty((sum(map(len, parts)), *np.shape(parts[0])[1:]), dtype))

    events, event_rows = _unique_objects([trial.events for trial in trials])
    deltas, delta_rows = _unique_objects([trial.delta_before for trial in trials])
    decays, tables = np.unique([trial.decay for trial in trials], return_inverse=True)
    table_lengths = np.zeros(len(decays), np.int64)
    np.maximum.at(table_lengths, tables, [_table_length(trial) for trial in trials])
    commands = [len(trial.events.command_steps) for trial in trials]
    columns = {  # in the order of the C++ `Trial`
        "offsets_row": event_rows,
        "first_spike": _starts([len(prepared.spike_steps) for prepared in events])[event_rows],
        "first_command": _starts([len(prepared.command_steps) for prepared in events])[event_rows],
        "commands": commands,
        "last_tick": [trial.events.steps - 1 for trial in trials],
        "table": tables,
        "first_snapshot": _starts(commands),
        "before_row": delta_rows,
        "compartment": [trial.compartment if trial.d else -1 for trial in trials],
        "frozen": [trial.frozen for trial in trials],
    }
    inputs = {
        "trials": concatenate([np.array(list(columns.values())).T], np.int64),
        "factors": concatenate([[(-trial.eta, -trial.floor) for trial in trials]], np.float32),
        "decays": concatenate([decays], np.float32),
        "table_starts": concatenate([[0], table_lengths.cumsum()], np.int64),
        "offsets": concatenate([prepared.offsets[None] for prepared in events], np.int64),
        "spikes": concatenate([prepared.spike_steps for prepared in events], np.int32),
        "commands": concatenate([prepared.command_steps for prepared in events], np.int32),
        "sources": concatenate([synapses.sources], np.int32),
        "compartments": concatenate([synapses.compartments], np.int32),
        "base": concatenate([synapses.base], np.float32),
        "before": concatenate([delta[None] for delta in deltas], np.float32),
    }
    cells = len(events[0].kc)
    return inputs, {
        "tables": (int(table_lengths.sum()),),
        "snapshots": (sum(commands), cells),
        "sampled": (len(trials), cells),
        "last": (len(trials), cells),
        "after": (len(trials), len(synapses.base)),
    }


def _table_length(trial: Trial) -> int:
    decay = float(trial.decay)
    return min(trial.events.steps, math.ceil(_MAX_TIME_CONSTANTS / (1 - decay)) if decay < 1 else 1)


def _unique_objects(items: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """Returns the items that differ by identity, and each item's index among them."""
    unique = {id(item): item for item in items}
    rows = {key: row for row, key in enumerate(unique)}
    return list(unique.values()), [rows[id(item)] for item in items]


def _starts(lengths: Sequence[int]) -> NDArray[np.int64]:
    return np.cumsum([0, *lengths[:-1]])
