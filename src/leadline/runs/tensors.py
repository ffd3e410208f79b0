"""Models and checkpoints as safetensors files, with their metadata as JSON."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from leadline.runs.versions import Document, Format
from leadline.runtime.files import atomic_write, parsing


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


def save_tensors(path: Path, format: Format, tensors: Mapping[str, Tensor], metadata: Mapping[str, object]) -> None:
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    # One metadata key: safetensors orders several at random, and equal runs should be equal files.
    header = {"leadline": json.dumps({"format_version": format.version, **metadata})}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(copies, header))


def load_tensors(path: Path, format: Format) -> TensorFile:
    with parsing(path):
        try:
            with safetensors.safe_open(path, "pt") as file:
                names, metadata = file.keys(), json.loads(file.metadata()["leadline"])
                return TensorFile(path, {name: file.get_tensor(name) for name in names}, format.upgrade(metadata, path))
        except safetensors.SafetensorError as error:
            raise ValueError(error) from error
