"""Where jobs run: in this process, in processes on this machine, or on a Ray cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from leadline.data.market import Market
from leadline.research.executors.child import shared
from leadline.research.executors.cluster import Address, Cluster
from leadline.research.executors.local import Processes
from leadline.research.jobs import FoldJob, FoldOutcome, attempt
from leadline.runtime.errors import LeadlineError


class Workers(Protocol):
    count: int

    def run(self, jobs: Iterator[tuple[int, FoldJob]]) -> Iterator[tuple[int, FoldOutcome]]:
        """Each outcome with its job's number, as they finish. A job is drawn only when it can start."""


class _Here:
    count = 1

    def __init__(self, market: Market, device: str) -> None:
        self._market, self._device = market, device

    def run(self, jobs: Iterator[tuple[int, FoldJob]]) -> Iterator[tuple[int, FoldOutcome]]:
        return ((number, attempt(self._market, job, self._device)) for number, job in jobs)


@dataclass(frozen=True)
class ExecutorConfig:
    device: str
    workers: int | None
    cluster: Address | None

    @classmethod
    def checked(cls, device: str, workers: object, ray: object, *, learns: bool) -> "ExecutorConfig":
        """All that can be found out before the data is read."""
        if not (workers is None or (type(workers) is int and 1 <= workers <= 1024)):
            raise LeadlineError(f"--workers is a count of processes from 1 to 1,024, not {workers!r}.")
        if device not in ("auto", "cpu", "cuda"):
            raise LeadlineError(f"Unknown device {device!r}. Use auto, cpu or cuda.")
        if not learns and device == "cuda":
            raise LeadlineError("A scripted strategy is one account, which runs on the CPU. Leave out --device cuda.")
        if ray is not None:
            if workers:
                raise LeadlineError("--workers runs jobs on this machine, and --ray on a cluster. Give only one.")
            return cls(device if learns else "cpu", None, Address.reached(ray))
        if not learns:
            return cls("cpu", workers, None)
        from leadline.runtime.device import choose_device

        return cls(choose_device(device).type, workers, None)

    @contextmanager
    def open(self, market: Market) -> Iterator[Workers]:
        if not (self.cluster or self.workers):
            yield _Here(market, self.device)
            return
        with shared(market) as file:
            pool = (
                Cluster(file, self.device, self.cluster)
                if self.cluster
                else Processes(file, self.device, self.workers or 1)
            )
            try:
                yield pool
            finally:
                pool.close()
