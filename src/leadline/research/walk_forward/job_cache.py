"""Finished jobs on disk, so that a validation or a study that is stopped repeats none of them."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import safetensors
import safetensors.numpy

from leadline.forecast.provenance import Provenance
from leadline.forecast.warm_start import WarmStart
from leadline.research.jobs import FoldJob, FoldResult
from leadline.runs import formats
from leadline.runs.folder import RunFolder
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
                names = file.keys()
                stored = json.loads(file.metadata()["leadline"]) | {
                    "arrays": {name: file.get_tensor(name) for name in names}
                }
            stored = formats.FOLD_RESULT.upgrade(stored, path)
            arrays, facts, warm_start = stored["arrays"], stored["facts"], None
            ts, changes, fills = (arrays.pop(name) for name in ("ts", "changes", "fills"))
            if info := stored["warm_start"]:
                tensors = {name.removeprefix("warm_start."): array for name, array in arrays.items()}
                provenance = info["provenance"] and Provenance.from_json(info["provenance"])
                warm_start = WarmStart(tensors, tuple(info["horizons"]), provenance)
            table = pa.ipc.open_stream(fills.tobytes()).read_all() if len(fills) else None
        except (safetensors.SafetensorError, OSError, ValueError, LookupError):
            note(f"{path} is damaged, so that job runs again.")
            return None
        return FoldResult(ts, changes, facts, table, warm_start)

    def put(self, job: FoldJob, result: FoldResult) -> None:
        if not self._folder:
            self._in_memory[job.key] = result
            return
        self._folder.replace_earlier_run()
        record_used(result.facts["kernels"])  # perhaps by a worker
        self._folder.record_kernels()
        fills = pa.BufferOutputStream()
        if result.fills is not None:
            with pa.ipc.new_stream(fills, result.fills.schema) as writer:
                writer.write_table(result.fills)
        arrays, info = {"fills": np.frombuffer(fills.getvalue().to_pybytes(), np.uint8)}, None
        if start := result.warm_start:
            arrays |= {f"warm_start.{name}": array for name, array in start.tensors.items()}
            info = {"horizons": start.horizons, "provenance": start.provenance and start.provenance.to_json()}
        header = {"format_version": formats.FOLD_RESULT.version, "facts": result.facts, "warm_start": info}
        metadata = {"leadline": json.dumps(header)}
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
