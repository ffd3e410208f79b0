"""The training loop of forecasters and agents alike: step, log, validate, stop early, checkpoint and resume."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from leadline.runs import versions
from leadline.runs.folder import RunFolder
from leadline.runs.tensors import TensorFile, save_tensors
from leadline.runtime.device import random_state, set_random_state
from leadline.runtime.files import parsing
from leadline.runtime.messages import LeadlineError, TrainingError, note, progress
from leadline.training.telemetry import TelemetryBuffer, TelemetryLog, TelemetryRow

CHECKPOINT_SECONDS = 30
MAX_NONFINITE_STEPS = 20  # in a row, at which training is given up
_STEPS_PER_SYNC = {"cpu": 1, "cuda": 20}  # queued on the device before the host reads their telemetry


@dataclass
class TrainerState:
    """The progress that a checkpoint stores beside its tensors. Each trainer adds fields of its own."""

    steps_key: ClassVar[str]  # what the checkpoint calls `steps`

    steps: int = 0
    skipped: int = 0  # updates whose loss or gradient was not finite
    log_bytes: int = 0  # the telemetry log's size, to which a resumed run truncates it


@dataclass(frozen=True)
class LoopOptions:
    total_steps: int
    validate_every: int
    rate_settings: str  # those to lower if training diverges
    tensorboard: bool
    monitor_every: int | None = None
    updates_per_step: int = 1  # the optimiser's updates, which progress and the log count
    labels: Sequence[str] = ()  # of the items of vector gauges in TensorBoard; by default their numbers


State = TypeVar("State", bound=TrainerState)


class Trainer(ABC, Generic[State]):
    """Runs the loop. A subclass supplies the step, the validation, and the tensors to checkpoint."""

    def __init__(
        self,
        state: State,
        options: LoopOptions,
        telemetry: TelemetryBuffer,
        device: torch.device,
        folder: RunFolder | None,
    ) -> None:
        """`telemetry` numbers its rows by step, and carries the optimiser's skipped count and longest streak."""
        self.state, self.options, self.device = state, options, device
        self._telemetry, self._folder = telemetry, folder
        self._unlogged: list[TelemetryRow] = []
        self._log: TelemetryLog | None = None
        self._saved_at = time.monotonic()
        self._saved_steps: int | None = None

    @abstractmethod
    def captured_step(self) -> AbstractContextManager[Callable[[], None]]:
        """Yields the function that queues one step on the device."""

    @abstractmethod
    def validate(self) -> Mapping[str, float | None]:
        """Scores the weights on the validation part, and keeps them if they are the best. Returns values to log."""

    @abstractmethod
    def restore_best(self) -> None:
        """Leaves the model with the weights that did best on validation."""

    @abstractmethod
    def checkpoint_tensors(self) -> dict[str, Tensor]:
        """Returns every tensor that a resumed run needs. They are restored in place."""

    @abstractmethod
    def status(self) -> str:
        """Returns the text beside the progress bar."""

    def checkpoint_metadata(self) -> dict[str, object]:
        return {}

    def monitor(self) -> Mapping[str, float | None]:
        """Called every `monitor_every` steps. Returns values to log."""
        return {}

    def should_stop_early(self) -> bool:
        return False

    @property
    def updates(self) -> int:
        return self.state.steps * self.options.updates_per_step

    def resume(self, checkpoint: TensorFile) -> None:
        targets = self.checkpoint_tensors()
        if checkpoint.metadata.get("lacks_gauges"):
            new = {name for name in targets.keys() - checkpoint.tensors.keys() if name.startswith("signals.")}
            targets = {name: tensor for name, tensor in targets.items() if name not in new}
        checkpoint.copy_into(targets)
        with parsing(checkpoint.path):
            history = dict(checkpoint.metadata["history"])
            self.state = type(self.state)(steps=history.pop(self.state.steps_key), **history)
            if checkpoint.metadata["device"] == self.device.type:
                set_random_state(checkpoint.tensors["random"], self.device)
        self._telemetry.drained = self.state.steps
        note(f"Resuming from update {self.updates:,}.")

    def validate_start(self) -> None:
        """Validates the starting weights, so that they are kept unless training beats them."""
        self._unlogged.append({"step": 0, **self.validate()})

    def run(self) -> None:
        """Trains, and leaves the model with its best weights."""
        try:
            with self.captured_step() as step:
                self._loop(step)
            if self._saved_steps != self.state.steps:
                self._save_checkpoint()
        except KeyboardInterrupt:
            if self._folder and self._saved_steps:
                update = self._saved_steps * self.options.updates_per_step
                note(f"Stopped. Repeat the command with --resume, and no --force, to go on from update {update:,}.")
            raise
        except LeadlineError:
            if self._folder and self._unlogged:
                self._write_log()  # it shows how training went wrong
            raise
        finally:
            if self._log:
                self._log.close()
        self.restore_best()

    def diverged(self, symptom: str) -> TrainingError:
        return TrainingError(
            f"Training stopped at update {self.updates:,}: {symptom}. "
            f"Lower {self.options.rate_settings}, and start again with --force."
        )

    def _loop(self, step: Callable[[], None]) -> None:
        state, options = self.state, self.options
        in_flight = 0  # steps that are queued on the device, and not yet counted in `state.steps`
        with progress("Training", options.total_steps * options.updates_per_step, self.updates) as show:
            while state.steps < options.total_steps and not self.should_stop_early():
                validate_at = min(_next_multiple(state.steps, options.validate_every), options.total_steps)
                monitor_at = _next_multiple(state.steps, options.monitor_every or options.total_steps + 1)
                remaining = min(validate_at, monitor_at) - state.steps - in_flight
                count = min(remaining, _STEPS_PER_SYNC[self.device.type])
                for _ in range(count):
                    step()
                checkpoint_due = time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
                in_flight = 0 if checkpoint_due or count == remaining else count
                self._drain_telemetry(wait=not in_flight)

                if state.steps == monitor_at:
                    self._unlogged[-1] |= self.monitor()
                if validating := state.steps == validate_at:
                    self._unlogged[-1] |= self.validate()
                if checkpoint_due or (validating and validate_at <= options.validate_every):
                    self._save_checkpoint()
                elif validating:
                    self._write_log()
                show(self.updates, self.status())

    def _drain_telemetry(self, *, wait: bool) -> None:
        if drained := self._telemetry.drain(wait=wait):
            rows, (self.state.skipped, longest_streak) = drained
            self._unlogged += [row | {"step": row["step"] * self.options.updates_per_step} for row in rows]
            self.state.steps = self._telemetry.drained
            if longest_streak >= MAX_NONFINITE_STEPS:
                raise self.diverged(f"{MAX_NONFINITE_STEPS} steps in a row had a loss or gradient that was not finite")

    def _write_log(self) -> None:
        rows, self._unlogged = self._unlogged, []
        if self._folder:
            if not self._log:
                first_step = rows[0]["step"] if rows else self.updates + 1
                self._log = TelemetryLog(
                    self._folder, self.state.log_bytes, first_step, self.options.labels, self.options.tensorboard
                )
            self._log.append(rows)
            self.state.log_bytes = self._log.size

    def _save_checkpoint(self) -> None:
        self._saved_at = time.monotonic()
        self._write_log()
        if self._folder:
            self._folder.record_kernels()
            tensors = self.checkpoint_tensors() | {"random": random_state(self.device)}
            fields = asdict(self.state)
            history = {self.state.steps_key: fields.pop("steps"), **fields}
            metadata = self.checkpoint_metadata() | {"history": history, "device": self.device.type}
            save_tensors(self._folder.checkpoint, versions.CHECKPOINT, tensors, metadata)
        self._saved_steps = self.state.steps


def _next_multiple(count: int, interval: int) -> int:
    return (count // interval + 1) * interval
