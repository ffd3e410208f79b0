"""Models and checkpoints as safetensors files, with their metadata as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import safetensors.torch
from torch import Tensor

from leadline.runs.checksum import read_checked, write_checked
from leadline.runs.versions import Document, Format
from leadline.runtime.files import parsing


@dataclass(frozen=True)
class TensorFile:
    path: Path
    tensors: dict[str, Tensor]  # on the CPU
    metadata: Document  # in the current version of its format

    def copy_into(self, targets: Mapping[str, Tensor]) -> None:
        """Copies the stored tensors into those of the same names and shapes."""
        with parsing(self.path):
            for name, target in targets.items():
                if self.tensors[name].shape != target.shape:
                    raise ValueError(f"{name} does not have the size that the run's settings give it")
                target.copy_(self.tensors[name])

    def load_weights(self, targets: Mapping[str, Tensor]) -> None:
        """Like `copy_into`, for a model's weights. A file without a checksum can show its damage only by its values."""
        self.copy_into(targets)
        with parsing(self.path):
            if name := next((name for name, target in targets.items() if not target.isfinite().all()), None):
                raise ValueError(f"{name} is not finite")


def save_tensors(path: Path, format: Format, tensors: Mapping[str, Tensor], metadata: Mapping[str, object]) -> None:
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    write_checked(path, format, metadata, partial(safetensors.torch.save, copies))


def load_tensors(path: Path, format: Format) -> TensorFile:
    with parsing(path):
        stored = format.upgrade(read_checked(path, format) | {"tensors": safetensors.torch.load_file(path)}, path)
        return TensorFile(path, stored.pop("tensors"), stored)
