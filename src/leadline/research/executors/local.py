"""Worker processes on this machine, shared out over its GPUs."""

import os
from collections.abc import Iterator
from multiprocessing.connection import wait
from typing import IO

from leadline.research.executors.child import Child, Parent
from leadline.research.jobs import KILLED, FoldJob, FoldOutcome, attempt
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError

_GPU_SHARE = 0.9  # that the workers on a card divide; the rest is for their contexts


class Processes:
    def __init__(self, market: IO[bytes], device: str, count: int) -> None:
        self._market, self._device, self.count = market, device, count
        self._children: dict[int, Child] = {}
        self._cards = _visible_cards() if device == "cuda" else []

    def run(self, jobs: Iterator[tuple[int, FoldJob]]) -> Iterator[tuple[int, FoldOutcome]]:
        """A job whose worker is killed gets one more try."""
        busy: dict[int, tuple[int, FoldJob]] = {}
        retried = set()
        while True:
            for slot in range(self.count):
                if slot not in busy and (work := next(jobs, None)):
                    busy[slot] = work
                    self._child(slot).send(work[1])
            if not busy:
                return
            ready = wait([self._children[slot].line for slot in busy])
            slot = next(slot for slot in busy if self._children[slot].line in ready)
            (number, job), outcome = busy[slot], self._children[slot].receive()
            if outcome is None:
                (dead := self._children.pop(slot)).close()
                if (status := dead.process.returncode) >= 0:
                    raise LeadlineError(f"A worker ended with the status {status}. What it printed above tells why.")
                if number not in retried:
                    note(f"A worker was killed by signal {-status}. Its job runs again.")
                    retried.add(number)
                    self._child(slot).send(job)
                    continue
            del busy[slot]
            yield number, outcome or KILLED

    def close(self) -> None:
        for child in self._children.values():
            child.close()

    def _child(self, slot: int) -> Child:
        if slot not in self._children:
            variables, share = {"OMP_NUM_THREADS": "1"}, 1.0
            if cards := self._cards:
                variables["CUDA_VISIBLE_DEVICES"] = cards[slot % len(cards)]
                neighbours = len(range(slot % len(cards), self.count, len(cards)))
                share = _GPU_SHARE / neighbours if neighbours > 1 else 1.0
            self._children[slot] = Child(__name__, self._market, [self._device, str(share)], variables)
        return self._children[slot]


def _visible_cards() -> list[str]:
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else list(map(str, range(count)))


def main() -> None:
    parent = Parent()
    device, share = parent.arguments
    if device == "cuda":
        import torch

        torch.cuda.set_per_process_memory_fraction(float(share))
    while True:
        parent.line.send(attempt(parent.market, parent.take(), device))
