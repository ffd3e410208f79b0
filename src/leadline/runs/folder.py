"""A run on disk. docs/runs.md describes the files."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from leadline.runtime.errors import LeadlineError
from leadline.runtime.files import as_json, atomic_write, write_text
from leadline.runtime.installation import library_versions
from leadline.runtime.kernels.usage import KernelUsage

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.json"  # written last: a run is finished if and only if it is there
        self.manifest = path / "manifest.json"
        self.config = path / "config.toml"
        self.model = path / "model.safetensors"
        self.checkpoint = path / "checkpoint.safetensors"
        self.signals = path / "signals.jsonl"
        self.report = path / "report.html"
        self.tensorboard = path / "tensorboard"
        self.fills, self.equity, self.sweep = (path / f"{name}.parquet" for name in ("fills", "equity", "sweep"))
        self.charts = path / "charts.json"
        self.forecaster = path / "forecaster-copy"  # of the run whose forecasts an agent sees
        self.jobs = path / "jobs"  # the finished ones of a validation or a study that is under way
        self.best, self.study = path / "best.toml", path / "study.db"
        self._kernels = KernelUsage()  # a folder is named before the work on it begins
        self._beginning: tuple[Mapping[str, Any], str, Mapping[Path, bytes]] | None = None

    def files(self, kind: str) -> list[Path]:
        own = [self.model, self.checkpoint, self.signals, *self.tensorboard.glob("events.out.tfevents.*")]
        traded = [self.fills, self.equity, self.sweep, self.charts]
        if kind == "backtest":
            own = traded
        if kind == "validation":
            own = [*traded, *self.jobs.glob("*.safetensors")]
        if kind == "study":
            own = [self.best, self.study, *self.jobs.glob("*.safetensors")]
        if kind == "agent":
            own += [*traded, *RunFolder(self.forecaster).essentials]
        return [self.metrics, self.report, *own, self.config, self.manifest]

    @property
    def essentials(self) -> list[Path]:
        """What loading a finished run reads."""
        return [self.manifest, self.config, self.model, self.metrics]

    @property
    def kind(self) -> str | None:
        """What the manifest says that the folder holds, if it can be read."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            return str(json.loads(self.manifest.read_bytes())["kind"])
        return None

    def require_free(self, *, resume: bool, force: bool, kind: str = "forecaster") -> None:
        """Refuse to write here if that would overwrite what the user did not ask to."""
        if resume and force:
            raise LeadlineError("--resume continues a run and --force replaces it. Give only one of them.")
        if self.path.exists() and not self.path.is_dir():
            raise LeadlineError(f"{self.path}: this is a file, and a run needs a folder.")
        if self.kind not in (None, kind):
            raise LeadlineError(
                f"{self.path} holds a run of the kind {self.kind}, which no {kind} replaces. Choose another folder."
            )
        if force or (resume and self.manifest.exists() and self.read_manifest()):
            return
        if taken := [file.name for file in self.files(kind) if file.exists()]:
            unfinished = kind != "backtest" and self.config.exists() and not self.metrics.exists()
            raise LeadlineError(
                f"{self.path} already holds a run ({taken[0]}). Choose another folder, "
                f"{'continue it with --resume, ' if unfinished else ''}or replace it with --force."
            )

    def require_finished(self) -> None:
        if not self.manifest.is_file():
            raise LeadlineError(f"{self.path}: no run here. Give a folder that a command wrote with -o.")
        self.read_manifest()
        if not self.metrics.exists():
            cure = "--force" if self.kind == "backtest" else "--resume"
            raise LeadlineError(f"{self.path}: this run is not finished. Repeat its command with {cure}.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder, and keep other processes from training into it."""
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout as error:
            raise LeadlineError(f"{self.path}: another process is writing into this folder.") from error
        except OSError as error:
            raise LeadlineError(f"{self.path}: cannot write there: {error.strerror}.") from error
        try:
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink()
            yield
        finally:
            lock.release()

    def start(
        self,
        manifest: Mapping[str, Any],
        config_toml: str,
        copies: Mapping[Path, bytes] | None = None,
        *,
        at_once: bool = True,
    ) -> None:
        """Begin a run. A finished one in its place stays until the new one has something to save.

        Unless `at_once`, so does an empty folder or an unfinished run.
        """
        self._beginning = manifest, config_toml, copies or {}
        if at_once and not self.metrics.exists():
            self.take_over()

    @property
    def holds_earlier_run(self) -> bool:
        return self._beginning is not None

    def take_over(self) -> None:
        """Remove the earlier run, if that is still to do. Other files in the folder stay."""
        if self._beginning is None:
            return
        (manifest, config_toml, copies), self._beginning = self._beginning, None
        for file in self.files(manifest["kind"]):
            file.unlink(missing_ok=True)
        for path, content in copies.items():
            with atomic_write(path) as copy:
                copy.write(content)
        whole = {"format_version": FORMAT_VERSION, **manifest, "libraries": library_versions(), "kernels": []}
        write_text(self.manifest, as_json(whole))
        write_text(self.config, config_toml)

    def record_kernels(self) -> None:
        """Add the receipts of those that the work has used so far to the manifest."""
        if used := self._kernels.receipts():
            manifest = self.read_manifest()
            if new := [own for own in used if own not in manifest["kernels"]]:
                write_text(self.manifest, as_json(manifest | {"kernels": manifest["kernels"] + new}))

    def finish(self, report: str, metrics: Mapping[str, Any]) -> None:
        self.record_kernels()
        write_text(self.report, report)
        write_text(self.metrics, as_json(metrics))

    def read_manifest(self) -> dict[str, Any]:
        with parsing(self.manifest):
            manifest: dict[str, Any] = json.loads(self.manifest.read_bytes())
            version = manifest["format_version"]
        if version != FORMAT_VERSION:
            raise LeadlineError(
                f"{self.path}: the run has format version {version}, and this Leadline reads {FORMAT_VERSION}. "
                "Upgrade Leadline."
            )
        return manifest

    def read_metrics(self) -> dict[str, Any]:
        with parsing(self.metrics):
            return dict(json.loads(self.metrics.read_bytes()))

    def read_signals(self) -> list[dict[str, Any]]:
        with parsing(self.signals):
            return [json.loads(line) for line in self.signals.read_bytes().splitlines()]


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Report any failure to make sense of a stored file as damage to that file."""
    try:
        yield
    except LeadlineError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise LeadlineError(
            f"{path}: missing or damaged ({type(error).__name__}: {error}). Restore it, or make it again."
        ) from error


def save_tensors(path: Path, tensors: Mapping[str, "Tensor"], facts: Mapping[str, Any]) -> None:
    import safetensors.torch

    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    # One metadata key: safetensors orders several at random, and equal runs should be equal files.
    metadata = {"leadline": json.dumps({"format_version": FORMAT_VERSION, **facts})}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(copies, metadata))


def load_tensors(path: Path) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    import safetensors

    with parsing(path):
        try:
            with safetensors.safe_open(path, "pt") as file:
                names = file.keys()
                return {name: file.get_tensor(name) for name in names}, json.loads(file.metadata()["leadline"])
        except safetensors.SafetensorError as error:
            raise ValueError(error) from error


def restore_tensors(path: Path, tensors: Mapping[str, "Tensor"], stored: Mapping[str, "Tensor"]) -> None:
    """Copy what was stored at `path` into tensors of the same names and shapes."""
    with parsing(path):
        for name, tensor in tensors.items():
            if stored[name].shape != tensor.shape:
                raise ValueError(f"{name} does not have the size that the run's settings give it")
            tensor.copy_(stored[name])
