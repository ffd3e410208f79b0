"""Runs jobs in this process, or in worker processes that are shared out over this machine's GPUs."""

import os
import re
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait

from leadline.data.market import Market
from leadline.research.executors.worker import Job, Outcome, SharedMarket, Worker, worker_market
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError

_GPU_MEMORY_SHARE = 0.9  # that the workers on a GPU divide; the rest is for their CUDA contexts


class InProcessExecutor:
    num_workers = 1

    def __init__(self, market: Market, device: str) -> None:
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
