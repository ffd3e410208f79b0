"""Finished jobs on disk, so that a validation or a study that is stopped repeats none of them."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import safetensors
import safetensors.numpy

from leadline.research.jobs import FoldJob, FoldResult
from leadline.runs.folder import FORMAT_VERSION, RunFolder
from leadline.runtime.console import note
from leadline.runtime.files import atomic_write
from leadline.runtime.kernels.usage import record_used


class JobCache:
    def __init__(self, folder: RunFolder | None) -> None:
        self._folder = folder
        self._in_memory: dict[str, FoldResult] = {}

    def get(self, job: FoldJob) -> FoldResult | None:
        if not self._folder:
            return self._in_memory.get(job.key)
        if self._folder.holds_earlier_run or not (path := _place(self._folder, job)).exists():
            return None
        try:
            with safetensors.safe_open(path, "numpy") as file:
                ts, changes, fills, lasting = map(file.get_tensor, ("ts", "changes", "fills", "lasting"))
                facts = json.loads(file.metadata()["leadline"])["facts"]
            table = pa.ipc.open_stream(fills.tobytes()).read_all() if len(fills) else None
        except (safetensors.SafetensorError, OSError, ValueError, LookupError):
            note(f"{path} is damaged, so that job runs again.")
            return None
        return FoldResult(ts, changes, facts, table, lasting.tobytes())

    def put(self, job: FoldJob, result: FoldResult) -> None:
        if not self._folder:
            self._in_memory[job.key] = result
            return
        self._folder.take_over()
        record_used(result.facts["kernels"])  # perhaps by a worker
        self._folder.record_kernels()
        fills = pa.BufferOutputStream()
        if result.fills is not None:
            with pa.ipc.new_stream(fills, result.fills.schema) as writer:
                writer.write_table(result.fills)
        blobs = {"fills": fills.getvalue().to_pybytes(), "lasting": result.lasting}
        arrays = {name: np.frombuffer(own, np.uint8) for name, own in blobs.items()}
        metadata = {"leadline": json.dumps({"format_version": FORMAT_VERSION, "facts": result.facts})}
        with atomic_write(_place(self._folder, job)) as file:
            file.write(safetensors.numpy.save({"ts": result.ts, "changes": result.changes, **arrays}, metadata))

    def clear(self) -> None:
        self._in_memory.clear()
        if self._folder:
            for path in *self._folder.jobs.glob("*.safetensors"), *self._folder.jobs.glob(".*.partial"):
                path.unlink()
            with suppress(OSError):
                self._folder.jobs.rmdir()


def _place(folder: RunFolder, job: FoldJob) -> Path:
    return folder.jobs / f"{job.key}.safetensors"
