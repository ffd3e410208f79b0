"""Writing the bus's rows to `signals.jsonl`, and to TensorBoard if asked."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from leadline.runtime.errors import LeadlineError
from leadline.runtime.extras import require_extra
from leadline.runtime.files import writing
from leadline.runtime.run_folder import RunFolder


def require_tensorboard(folder: RunFolder | None) -> None:
    if folder is None:
        raise LeadlineError("TensorBoard's files go into the run's folder. Give one as `out`.")
    require_extra("tensorboard", "--tensorboard", "tensorboard")


class SignalLog:
    """The file only grows. A checkpoint notes its `size`, so that a resumed run can drop the rows after it."""

    def __init__(self, folder: RunFolder, size: int, next_step: int, labels: Sequence[str], tensorboard: bool) -> None:
        """`labels` name the items of a slot that has several. Without them, those are numbered."""
        self._path, self.size, self._labels = folder.signals, size, labels
        if size > (self._path.stat().st_size if self._path.exists() else 0):
            raise LeadlineError(f"{self._path}: shorter than at the checkpoint. Restore it, or train again.")
        with writing(self._path), self._path.open("ab") as file:
            file.truncate(size)
        self._writer: Any = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(folder.tensorboard), purge_step=next_step)

    def append(self, rows: Sequence[Mapping[str, Any]]) -> None:
        with writing(self._path), self._path.open("ab") as file:
            self.size += file.write("".join(json.dumps(row, allow_nan=False) + "\n" for row in rows).encode())
            file.flush()
            os.fsync(file.fileno())
        if self._writer:
            for row in rows:
                self._add_scalars(row)
            self._writer.flush()

    def _add_scalars(self, row: Mapping[str, Any]) -> None:
        for name, value in row.items():
            tags = [f"{name}/{own}" for own in self._labels or range(len(value))] if isinstance(value, list) else [name]
            for tag, number in zip(tags, value if isinstance(value, list) else [value], strict=True):
                if name != "step" and number is not None:
                    self._writer.add_scalar(tag, number, row["step"])

    def close(self) -> None:
        if self._writer:
            self._writer.close()
