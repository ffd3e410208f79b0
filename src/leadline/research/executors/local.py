"""Runs jobs in this process, or in local workers that share the GPUs and one memory-mapped copy of the market.

Each worker is a loky executor of its own, so that it has its own environment and its death fails no other's job. It
is a fresh interpreter that never imports the user's script, and it ends when its parent does.
"""

import mmap
import os
import pickle
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import ExitStack, contextmanager
from multiprocessing import Pipe, reduction, resource_tracker
from multiprocessing.connection import Connection
from operator import methodcaller
from typing import IO, Any, NamedTuple, Protocol, TypeVar

import loky

from leadline.data.market import Market
from leadline.runtime.messages import LeadlineError, note

Outcome = TypeVar("Outcome", covariant=True)
_ALIGNMENT_BYTES = 64
_GPU_MEMORY_SHARE = 0.9  # that the workers on a GPU divide; the rest is for their CUDA contexts
Markets = Market | Sequence[Market]  # what every job of an executor runs on
_market: Markets  # set in a worker as it starts


class Job(Protocol[Outcome]):
    def run(self, market: Any, /, device: str) -> Outcome: ...


class _InheritedFd(int):
    """A file descriptor that stays open in the process that is started with it."""

    def __reduce__(self) -> tuple[object, ...]:
        return methodcaller("detach"), (reduction.DupFd(int(self)),)


class SharedMarket(NamedTuple):
    fd: int  # of the file that holds the arrays
    spans: list[slice]  # each array's bytes in it
    pickled: bytes  # the market without its arrays


@contextmanager
def share_market(market: Markets) -> Iterator[SharedMarket]:
    """Writes the market's arrays to a file that has no name, so that no kill can leave it behind."""
    buffers: list[pickle.PickleBuffer] = []
    pickled, spans = pickle.dumps(market, protocol=5, buffer_callback=buffers.append), []
    with tempfile.TemporaryFile(buffering=1 << 16) as file:
        try:
            for buffer in buffers:
                start = file.tell()
                spans.append(slice(start, start + file.write(buffer.raw())))
                file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
            file.flush()
        except OSError as error:
            raise LeadlineError(
                f"{tempfile.gettempdir()}: cannot write the workers' copy of the data: {error.strerror}. Set TMPDIR."
            ) from error
        yield SharedMarket(_InheritedFd(file.fileno()), spans, pickled)


class Worker:
    def __init__(self, market: SharedMarket, env: Mapping[str, str], stderr: IO[bytes] | None = None) -> None:
        self._lifeline = Pipe(duplex=False)  # only this process holds the writing end
        arguments = market, self._lifeline[0], stderr and _InheritedFd(stderr.fileno())
        # Touching the mapped market grows a worker, which loky would take for a leak, and restart it.
        env = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18", "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **env}
        with ExitStack() as stack:
            if "PYTHONSAFEPATH" not in os.environ:  # or loky's processes would import a user's ./signal.py
                os.environ["PYTHONSAFEPATH"] = "1"
                stack.callback(os.environ.pop, "PYTHONSAFEPATH")
            # Ctrl-C is for this process to handle, so the worker inherits a mask that blocks it from its start.
            resource_tracker.ensure_running()  # first, since starting that clears the mask
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            self._pool = loky.ProcessPoolExecutor(1, initializer=_initialize, initargs=arguments, env=env)
            self._pool.submit(os.getpid)  # the first call starts the process

    def submit(self, function: Callable[..., Outcome], *arguments: object) -> Future[Outcome]:
        """Calls the function in the worker. If the worker dies, the future holds a `BrokenProcessPool`."""
        try:
            future: Future[Outcome] = self._pool.submit(function, *arguments)
        except loky.BrokenProcessPool as error:  # it died while it was waiting
            future = Future()
            future.set_exception(error)
        return future

    def close(self) -> None:
        self._pool.shutdown(kill_workers=True)
        for end in self._lifeline:
            end.close()


def _initialize(shared: SharedMarket, lifeline: "Connection[None, None]", stderr_fd: int | None) -> None:
    global _market

    def exit_with_parent() -> None:
        lifeline.poll(None)
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    os.dup2(stderr_fd or os.open(os.devnull, os.O_WRONLY), 1)  # the parent's stdout is for results
    os.dup2(stderr_fd or 2, 2)
    memory = memoryview(mmap.mmap(shared.fd, 0, access=mmap.ACCESS_READ))
    _market = pickle.loads(shared.pickled, buffers=[memory[span] for span in shared.spans])


def worker_market() -> Markets:
    return _market


class InProcessExecutor:
    num_workers = 1

    def __init__(self, market: Markets, device: str) -> None:
        self._market, self._device = market, device

    def run(self, jobs: Iterator[tuple[int, Job[Outcome]]]) -> Iterator[tuple[int, Outcome]]:
        return ((index, job.run(self._market, self._device)) for index, job in jobs)


class ProcessExecutor:
    def __init__(self, market: SharedMarket, device: str, num_workers: int) -> None:
        self._market, self._device, self.num_workers = market, device, num_workers
        self._workers: dict[int, Worker] = {}  # by slot, each started by its first job
        self._gpus = _visible_gpus() if device == "cuda" else []

    def run(self, jobs: Iterator[tuple[int, Job[Outcome]]]) -> Iterator[tuple[int, Outcome | None]]:
        running: dict[Future[Outcome], tuple[int, int, Job[Outcome]]] = {}
        free_slots, retried = list(range(self.num_workers)), set()
        while True:
            while free_slots and (work := next(jobs, None)):
                slot = free_slots.pop(0)
                running[self._submit(slot, work[1])] = slot, *work
            if not running:
                return
            future = wait(running, return_when=FIRST_COMPLETED).done.pop()
            slot, index, job = running.pop(future)
            try:
                outcome = future.result()
            except BrokenExecutor as error:
                self._workers.pop(slot).close()
                outcome, signal_name = None, _fatal_signal(error)
                if index not in retried:
                    note(f"A worker was killed by {signal_name}. Its job runs again.")
                    retried.add(index)
                    running[self._submit(slot, job)] = slot, index, job
                    continue
            free_slots.insert(0, slot)
            yield index, outcome

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def _submit(self, slot: int, job: Job[Outcome]) -> Future[Outcome]:
        env, memory_share = {"OMP_NUM_THREADS": "1"}, 1.0
        if gpus := self._gpus:
            env["CUDA_VISIBLE_DEVICES"] = gpus[slot % len(gpus)]
            workers_on_gpu = len(range(slot % len(gpus), self.num_workers, len(gpus)))
            memory_share = _GPU_MEMORY_SHARE / workers_on_gpu if workers_on_gpu > 1 else 1.0
        if slot not in self._workers:
            self._workers[slot] = Worker(self._market, env)
        return self._workers[slot].submit(_run_in_worker, job, self._device, memory_share)


def _run_in_worker(job: Job[Outcome], device: str, memory_share: float) -> Outcome:
    if device == "cuda":
        import torch

        torch.cuda.set_per_process_memory_fraction(memory_share)
    return job.run(worker_market(), device)


def _fatal_signal(error: BrokenExecutor) -> str:
    """Names the signal that killed a worker, or raises if it exited by itself. loky tells which only in its message."""
    if status := re.search(r"\{\w+\((\d+)\)\}", str(error)):
        raise LeadlineError(f"A worker ended with the status {status[1]}. What it printed above tells why.") from error
    if error.__cause__:  # a job or a result could not be unpickled
        raise error
    return name[0] if (name := re.search(r"SIG\w+", str(error))) else "a signal"


def _visible_gpus() -> list[str]:
    import torch

    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else list(map(str, range(count)))
