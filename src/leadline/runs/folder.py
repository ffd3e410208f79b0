"""A run's folder on disk, and the rules for writing into one. docs/runs.md describes the files."""

import io
import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import filelock

from leadline.runs import versions
from leadline.runs.ownership import Source, is_leadlines, not_leadlines, require_unread
from leadline.runs.settings import READ_PREFIXES, Config, Settings, as_mapping, build_config, read_toml
from leadline.runs.versions import Document
from leadline.runtime.files import as_json, atomic_write, parsing, remove_partials, write_errors, write_text
from leadline.runtime.installation import library_versions
from leadline.runtime.kernels.receipts import KernelUsage
from leadline.runtime.messages import LeadlineError, note
from leadline.runtime.termination import unwinding_on_sigterm

RunKind = Literal["forecaster", "agent", "backtest", "validation", "study"]
Copies = Mapping[Path, bytes] | None  # further files to write as a run starts
TENSORBOARD_SUFFIX = ".leadline"  # the folder may be shared with other programs
TREES_FILE, ESTIMATORS_FILE = "lightgbm.json", "estimators.skops"
_JOB_NAME = r"[0-9a-f]{24}\.safetensors"


class RunFolder:
    """The paths of a run's files, with the reading and writing that all kinds of run share."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.json"  # written last: a run is finished if and only if it is there
        self.manifest = path / "manifest.json"
        self.config = path / "config.toml"
        self.model = path / "model.safetensors"
        self._model_files = [path / TREES_FILE, path / ESTIMATORS_FILE]  # whose checksums the model holds
        self.checkpoint = path / "checkpoint.safetensors"
        self.telemetry = path / "signals.jsonl"
        self.report = path / "report.html"
        self.tensorboard = path / "tensorboard"
        self.fills, self.orders = path / "fills.parquet", path / "orders.parquet"
        self.equity, self.sweep = path / "equity.parquet", path / "sweep.parquet"
        self.charts = path / "charts.json"
        self.forecaster = path / "forecaster-copy"  # the run whose forecasts an agent observes
        self.jobs = path / "jobs"  # the finished folds of a validation or a study that is under way
        self.best, self.study = path / "best.toml", path / "study.db"
        self._lock = path / ".lock"
        self._kernels = KernelUsage()  # counts from now: a folder is named before the work on it begins
        self._pending: tuple[RunKind, dict[Path, bytes]] | None = None  # a run that is started, and its first files

    @cached_property
    def replacement(self) -> "RunFolder":
        """Where --force builds a run until it is whole, while this folder keeps its finished one."""
        return RunFolder(self.path / ".leadline-replacement")

    def files(self, kind: RunKind) -> list[Path]:
        """Returns every file that a run of this kind may write, with the metrics first and the manifest last."""
        training = [self.model, *self._model_files, self.checkpoint, self.telemetry, *self._tensorboard_files]
        trading = [self.fills, self.orders, self.equity, self.sweep, self.charts]
        by_kind = {
            "forecaster": training,
            "agent": [*training, *trading, *RunFolder(self.forecaster)._loadable],
            "backtest": trading,
            "validation": [*trading, *self._job_files],
            "study": [self.best, self.study, *self._job_files],
        }
        return [self.metrics, self.report, *by_kind[kind], self.config, self.manifest]

    def _subfolders(self, kind: RunKind) -> list[Path]:
        by_kind = {"forecaster": [self.tensorboard], "agent": [self.tensorboard, self.forecaster], "backtest": []}
        return [self.replacement.path, *by_kind.get(kind, [self.jobs])]

    @property
    def _job_files(self) -> list[Path]:
        return [path for path in self.jobs.glob("*") if re.fullmatch(_JOB_NAME, path.name)]

    @property
    def _tensorboard_files(self) -> list[Path]:
        return list(self.tensorboard.glob(f"events.out.tfevents.*{TENSORBOARD_SUFFIX}"))

    @property
    def files_to_load(self) -> list[Path]:
        """The files that loading a finished model reads."""
        return [path for path in self._loadable if path not in self._model_files or path.exists()]

    @property
    def _loadable(self) -> list[Path]:
        return [self.manifest, self.config, self.model, *self._model_files, self.metrics]

    @property
    def kind(self) -> str | None:
        """The kind of run that the manifest names, or None if there is no readable manifest."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            return str(json.loads(self.manifest.read_bytes())["kind"])
        return None

    @property
    def has_progress(self) -> bool:
        return self.checkpoint.exists() or self.metrics.exists()

    @property
    def has_saved_work(self) -> bool:
        return self.checkpoint.exists() or self.study.exists() or bool(self._job_files)

    def _foreign_files(self, kind: RunKind) -> Iterator[Path]:
        """Yields the files of others that have the names of a run's. A run's manifest vouches for some."""
        has_run = is_leadlines(self.manifest) and self.manifest.stat().st_size
        vouched = [".json", ".jsonl", ".skops", TENSORBOARD_SUFFIX]
        if has_run and b'"storage": null' in self.manifest.read_bytes():  # a study that is kept in its folder
            vouched.append(".db")
        for path in filter(os.path.lexists, self.files(kind)):
            if not (has_run and (path.suffix in vouched or path.parent == self.jobs or is_leadlines(path))):
                yield path
        yield from (path for path in self._subfolders(kind) if os.path.lexists(path) and not path.is_dir())
        if self._lock.exists() and self._lock.stat().st_size:  # locking would empty it
            yield self._lock

    def require_writable(self, kind: RunKind, *, resume: bool = False, force: bool = False) -> None:
        """Raises if writing a run here would overwrite something that the user did not ask to replace."""
        if resume and force:
            raise LeadlineError("--resume continues a run and --force replaces it. Give only one of them.")
        if self.path.exists() and not self.path.is_dir():
            raise LeadlineError(f"{self.path}: this is a file, and a run needs a folder.")
        if foreign := next(self._foreign_files(kind), None):
            raise not_leadlines(foreign)
        if self.kind not in (None, kind):
            raise LeadlineError(
                f"{self.path} holds a run of the kind {self.kind}, which no {kind} replaces. Choose another folder."
            )
        if force or (resume and self.manifest.exists() and self.read_manifest()):
            return
        if existing := [file.name for file in self.files(kind) if file.exists()]:
            stopped = self.config.exists() and not self.metrics.exists()
            unfinished = kind != "backtest" and (stopped or self.replacement.has_saved_work)
            raise LeadlineError(
                f"{self.path} already holds a run ({existing[0]}). Choose another folder, "
                f"{'continue it with --resume, ' if unfinished else ''}or replace it with --force."
            )

    def require_finished(self) -> None:
        if not self.metrics.exists():
            self.recover()
        if not self.manifest.is_file():
            raise LeadlineError(f"{self.path}: no run here. Give a folder that a command wrote with -o.")
        self.read_manifest()
        if not self.metrics.exists():
            flag = "--force" if self.kind == "backtest" else "--resume"
            raise LeadlineError(f"{self.path}: this run is not finished. Repeat its command with {flag}.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder, and keeps other processes from writing into it."""
        lock = filelock.FileLock(self._lock, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout as error:
            raise LeadlineError(f"{self.path}: another process is writing into this folder.") from error
        except OSError as error:
            raise LeadlineError(f"{self.path}: cannot write there: {error.strerror}.") from error
        try:
            with unwinding_on_sigterm():
                yield
        finally:
            lock.release()

    def remove_partials(self, kind: RunKind) -> None:
        """Removes the half-written files of a process that was killed here."""
        names = "|".join([_JOB_NAME, *(re.escape(path.name) for path in self.files(kind))])
        for folder in self.path, self.jobs, self.forecaster:
            remove_partials(folder, names)

    def remove_jobs(self) -> None:
        for path in self._job_files:
            path.unlink()
        with suppress(OSError):
            self.jobs.rmdir()

    def remove_run(self, kind: RunKind) -> None:
        """Removes all but the manifest, which marks the folder's files as Leadline's until a new one replaces it."""
        for path in self.files(kind)[:-1]:
            path.unlink(missing_ok=True)

    def take_replacement(self) -> None:
        """Moves the finished replacement into this folder. If that is cut short, another call completes it."""
        new = self.replacement
        with write_errors(self.path):
            if new.manifest.exists():
                self.remove_run(new.read_manifest()["kind"])
                new.manifest.replace(self.manifest)
            for path in filter(Path.exists, reversed(new.files(self.read_manifest()["kind"]))):
                target = self.path / path.relative_to(new.path)
                target.parent.mkdir(exist_ok=True)
                shutil.move(path, target)
            shutil.rmtree(new.path)

    def recover(self) -> None:
        """Completes the move of a finished replacement whose process was stopped."""
        if self.replacement.metrics.exists():
            with self.locked():
                self.take_replacement()

    def start(self, kind: RunKind, manifest: Mapping[str, object], config_toml: str, copies: Copies = None) -> None:
        """Begins a run, but writes nothing until `commit_start`."""
        header = {"format_version": versions.MANIFEST.version, "kind": kind}
        manifest_json = as_json({**header, **manifest, "libraries": library_versions(), "kernels": []})
        files = {self.manifest: manifest_json.encode(), self.config: config_toml.encode(errors="replace")}
        self._pending = kind, {**files, **(copies or {})}

    @property
    def start_is_pending(self) -> bool:
        return self._pending is not None

    def commit_start(self) -> None:
        """Deletes the earlier run's files and writes the new manifest and settings, unless that is already done."""
        if self._pending is None:
            return
        kind, files = self._pending
        self._pending = None
        self.remove_run(kind)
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
    destination: RunFolder | None = None
    resume: bool = False
    force: bool = False
    inputs: Sequence[object] = ()  # what the command reads besides its market; the paths among them are kept
    folder: RunFolder | None = field(init=False)  # to write into: the destination, or its replacement
    resume_from: RunFolder | None = field(init=False)  # the folder, if it has a checkpoint or a result to go on from

    def __post_init__(self) -> None:
        if self.destination:
            self.destination.recover()
        elif self.resume:
            raise LeadlineError("To resume a run, give its folder as `out`.")
        self.folder, self.resume_from = self._check(self.destination) if self.destination else (None, None)

    def _check(self, destination: RunFolder, sources: Sequence[Source] = ()) -> tuple[RunFolder, RunFolder | None]:
        """Raises if the run may not be written. Returns `folder` and `resume_from` as they are now."""
        # A resumed run keeps its settings, but a study may be given more trials.
        kept = [destination.config] if self.resume and self.kind != "study" else []
        require_unread([path for path in destination.files(self.kind) if path not in kept], self.inputs, sources)
        destination.require_writable(self.kind, resume=self.resume, force=self.force)
        is_forced = self.force or (self.resume and destination.replacement.manifest.exists())
        folder = destination.replacement if is_forced and destination.metrics.exists() else destination
        return folder, folder if self.resume and folder.has_progress else None

    @property
    def is_replacing(self) -> bool:
        """Whether the destination holds a finished run, which stays until the new one is whole."""
        return self.folder is not self.destination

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
    def locked(self, sources: Sequence[Source]) -> Iterator[None]:
        """Locks the destination for the block. `sources` are the files that the market was read from."""
        if not (destination := self.destination):
            yield
            return
        replacement = destination.replacement
        with destination.locked():
            if self._check(destination, sources) != (self.folder, self.resume_from):
                raise LeadlineError(f"{destination.path}: another process wrote here while the data was being read.")
            if self.resume and self.is_replacing:
                note(f"Going on with the run that --force began. {destination.path} holds the earlier one meanwhile.")
            elif replacement.path.exists():
                shutil.rmtree(replacement.path)
            for folder in destination, replacement:
                folder.remove_partials(self.kind)
            try:
                yield
            finally:
                if replacement.metrics.exists():
                    destination.take_replacement()
                elif not replacement.has_saved_work:
                    shutil.rmtree(replacement.path, ignore_errors=True)

    @contextmanager
    def writing(
        self, sources: Sequence[Source], manifest: Mapping[str, object], config_toml: str, copies: Copies = None
    ) -> Iterator[None]:
        """Locks the destination for the block, and starts the run unless it is resumed."""
        with self.locked(sources):
            if self.folder and not self.resume_from:
                if self.resume:
                    note(f"{self.folder.path} has no checkpoint, so training starts afresh.")
                self.folder.start(self.kind, manifest, config_toml, copies)
                self.folder.commit_start()
            yield
