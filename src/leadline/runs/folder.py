"""A run's folder on disk, and the rules for writing into one. docs/runs.md describes the files."""

import io
import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import filelock

from leadline.runs import versions
from leadline.runs.settings import READ_PREFIXES, Config, Settings, as_mapping, build_config, read_toml
from leadline.runs.versions import Document
from leadline.runtime.files import as_json, atomic_write, parsing, write_text
from leadline.runtime.installation import library_versions
from leadline.runtime.kernels.receipts import KernelUsage
from leadline.runtime.messages import LeadlineError, note

RunKind = Literal["forecaster", "agent", "backtest", "validation", "study"]
Copies = Mapping[Path, bytes] | None  # further files to write as a run starts


class RunFolder:
    """The paths of a run's files, with the reading and writing that all kinds of run share."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.json"  # written last: a run is finished if and only if it is there
        self.manifest = path / "manifest.json"
        self.config = path / "config.toml"
        self.model = path / "model.safetensors"
        self.checkpoint = path / "checkpoint.safetensors"
        self.telemetry = path / "signals.jsonl"
        self.report = path / "report.html"
        self.tensorboard = path / "tensorboard"
        self.fills, self.equity, self.sweep = (path / f"{name}.parquet" for name in ("fills", "equity", "sweep"))
        self.charts = path / "charts.json"
        self.forecaster = path / "forecaster-copy"  # the run whose forecasts an agent observes
        self.jobs = path / "jobs"  # the finished folds of a validation or a study that is under way
        self.best, self.study = path / "best.toml", path / "study.db"
        self._kernels = KernelUsage()  # counts from now: a folder is named before the work on it begins
        self._pending: tuple[RunKind, dict[Path, bytes]] | None = None  # a run that is started, and its first files

    def files(self, kind: RunKind) -> list[Path]:
        """Returns every file that a run of this kind may write."""
        training = [self.model, self.checkpoint, self.telemetry, *self.tensorboard.glob("events.out.tfevents.*")]
        trading = [self.fills, self.equity, self.sweep, self.charts]
        jobs = list(self.jobs.glob("*.safetensors"))
        by_kind = {
            "forecaster": training,
            "agent": [*training, *trading, *RunFolder(self.forecaster).files_to_load],
            "backtest": trading,
            "validation": [*trading, *jobs],
            "study": [self.best, self.study, *jobs],
        }
        return [self.metrics, self.report, *by_kind[kind], self.config, self.manifest]

    @property
    def files_to_load(self) -> list[Path]:
        """The files that loading a finished model reads."""
        return [self.manifest, self.config, self.model, self.metrics]

    @property
    def kind(self) -> str | None:
        """The kind of run that the manifest names, or None if there is no readable manifest."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            return str(json.loads(self.manifest.read_bytes())["kind"])
        return None

    @property
    def has_progress(self) -> bool:
        return self.checkpoint.exists() or self.metrics.exists()

    def require_writable(self, kind: RunKind, *, resume: bool = False, force: bool = False) -> None:
        """Raises if writing a run here would overwrite something that the user did not ask to replace."""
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
        if existing := [file.name for file in self.files(kind) if file.exists()]:
            unfinished = kind != "backtest" and self.config.exists() and not self.metrics.exists()
            raise LeadlineError(
                f"{self.path} already holds a run ({existing[0]}). Choose another folder, "
                f"{'continue it with --resume, ' if unfinished else ''}or replace it with --force."
            )

    def require_finished(self) -> None:
        if not self.manifest.is_file():
            raise LeadlineError(f"{self.path}: no run here. Give a folder that a command wrote with -o.")
        self.read_manifest()
        if not self.metrics.exists():
            flag = "--force" if self.kind == "backtest" else "--resume"
            raise LeadlineError(f"{self.path}: this run is not finished. Repeat its command with {flag}.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder, and keeps other processes from writing into it."""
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

    def start(self, kind: RunKind, manifest: Mapping[str, object], config_toml: str, copies: Copies = None) -> None:
        """Begins a run, but writes nothing until `commit_start`."""
        header = {"format_version": versions.MANIFEST.version, "kind": kind}
        manifest_json = as_json({**header, **manifest, "libraries": library_versions(), "kernels": []})
        files = {self.manifest: manifest_json.encode(), self.config: config_toml.encode(errors="replace")}
        self._pending = kind, {**(copies or {}), **files}

    @property
    def start_is_pending(self) -> bool:
        return self._pending is not None

    def commit_start(self) -> None:
        """Deletes the earlier run's files and writes the new manifest and settings, unless that is already done."""
        if self._pending is None:
            return
        kind, files = self._pending
        self._pending = None
        for path in self.files(kind):
            path.unlink(missing_ok=True)
        for path, content in files.items():
            with atomic_write(path) as file:
                file.write(content)

    def record_kernels(self) -> None:
        """Adds the receipts of the GPU kernels used so far to the manifest."""
        if used := self._kernels.receipts():
            manifest = self.read_manifest()
            if new := [receipt for receipt in used if receipt not in manifest["kernels"]]:
                write_text(self.manifest, as_json(manifest | {"kernels": manifest["kernels"] + new}))

    def finish(self, report: str, metrics: Mapping[str, object]) -> None:
        self.record_kernels()
        write_text(self.report, report)
        write_text(self.metrics, as_json(metrics))

    def read_manifest(self) -> Document:
        with parsing(self.manifest):
            return versions.MANIFEST.upgrade(json.loads(self.manifest.read_bytes()), self.manifest)

    def read_metrics(self) -> Document:
        with parsing(self.metrics):
            return dict(json.loads(self.metrics.read_bytes()))

    def read_telemetry(self) -> list[Document]:
        with parsing(self.telemetry):
            return [json.loads(line) for line in self.telemetry.read_bytes().splitlines()]

    def zip(self, files: Iterable[Path]) -> bytes:
        """Returns some of the run's files as a zip archive. Equal files give equal bytes."""
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for path in files:
                with parsing(path):
                    entry = zipfile.ZipInfo(path.relative_to(self.path).as_posix())
                    archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
        return buffer.getvalue()

    def unzip(self, content: bytes) -> None:
        """Writes the files of `zip` into this folder, the metrics last, so that half a run never reads as finished."""
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            known = set(self.files("agent"))  # which include all of a forecaster's
            for name in archive.namelist():
                if self.path / name not in known:
                    raise LeadlineError(f"The stored run holds {name!r}, which is no file of a run. Upgrade Leadline.")
            for name in sorted(archive.namelist(), key=lambda name: name == self.metrics.name):
                with atomic_write(self.path / name) as file:
                    file.write(archive.read(name))


@dataclass
class RunOutput:
    """Where a command saves its run, if anywhere, and whether it resumes or replaces what is there.

    Making one checks the folder, so that a mistake is refused before any data is read.
    """

    kind: RunKind
    folder: RunFolder | None = None
    resume: bool = False
    force: bool = False
    resume_from: RunFolder | None = field(init=False)  # the folder, if it has a checkpoint or a result to go on from

    def __post_init__(self) -> None:
        if self.folder:
            self.folder.require_writable(self.kind, resume=self.resume, force=self.force)
        elif self.resume:
            raise LeadlineError("To resume a run, give its folder as `out`.")
        self.resume_from = self.folder if self.folder and self.resume and self.folder.has_progress else None

    def stored_settings(self) -> Settings:
        """Returns the settings that the run to resume began with, or none."""
        return read_toml(self.folder.config) if self.folder and self.resume and self.folder.config.exists() else {}

    def resumed_config(self, config_type: type[Config], settings: Settings) -> Config | None:
        """Returns the resumed run's configuration, or None for a new run. Raises if `settings` contradict it."""
        if not self.resume_from:
            return None
        stored = read_toml(self.resume_from.config)
        config = build_config(config_type, stored, settings)
        before = as_mapping(build_config(config_type, stored))
        for name, value in as_mapping(config).items():
            # Settings for reading are checked by their result, the events.
            if value != before[name] and not name.startswith(READ_PREFIXES):
                began = "the default" if before[name] is None else before[name]
                raise LeadlineError(
                    f"{self.resume_from.path}: cannot resume with {name} = {value}, since the run began with {began}. "
                    "Leave the setting out, or start again with --force."
                )
        return config

    def finished_run(self) -> RunFolder | None:
        """Returns the folder, and says so, if the run to resume is already finished."""
        if not (self.resume_from and self.resume_from.metrics.exists()):
            return None
        note(f"{self.resume_from.path} is already finished.")
        return self.resume_from

    @contextmanager
    def writing(self, manifest: Mapping[str, object], config_toml: str, copies: Copies = None) -> Iterator[None]:
        """Locks the folder for the block, and starts the run there unless it is resumed."""
        with self.folder.locked() if self.folder else nullcontext():
            if self.folder:
                # Another process may have used the folder while the data was being read.
                unchanged = self.folder.has_progress == bool(self.resume_from)
                self.folder.require_writable(self.kind, resume=self.resume and unchanged, force=self.force)
                if not self.resume_from:
                    if self.resume:
                        note(f"{self.folder.path} has no checkpoint, so training starts afresh.")
                    self.folder.start(self.kind, manifest, config_toml, copies)
                    if not self.folder.metrics.exists():  # a finished run stays until the new one has work to save
                        self.folder.commit_start()
            yield
