"""Where jobs run: in this process, in worker processes on this machine, or on a Ray cluster."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Protocol, Self

from leadline.research.executors.cluster import RayAddress, RayExecutor
from leadline.research.executors.local import InProcessExecutor, Job, Markets, Outcome, ProcessExecutor, share_market
from leadline.runtime.messages import LeadlineError


class Executor(Protocol):
    num_workers: int

    def run(self, jobs: Iterator[tuple[int, Job[Outcome]]]) -> Iterator[tuple[int, Outcome | None]]:
        """Yields each job's index and outcome as it finishes. A job is drawn only when it can start.

        A job whose worker is killed runs once more. If that worker is killed too, the outcome is None.
        """


@dataclass(frozen=True)
class ExecutorConfig:
    device: str
    workers: int | None
    cluster: RayAddress | None

    @classmethod
    def checked(cls, device: str, workers: object, ray: object, *, learns: bool) -> Self:
        if not (workers is None or (type(workers) is int and 1 <= workers <= 1024)):
            raise LeadlineError(f"--workers is a count of processes from 1 to 1,024, not {workers!r}.")
        if device not in ("auto", "cpu", "cuda"):
            raise LeadlineError(f"Unknown device {device!r}. Use auto, cpu or cuda.")
        if not learns and device == "cuda":
            raise LeadlineError("A scripted strategy is one account, which runs on the CPU. Leave out --device cuda.")
        if ray is not None:
            if workers:
                raise LeadlineError("--workers runs jobs on this machine, and --ray on a cluster. Give only one.")
            return cls(device if learns else "cpu", None, RayAddress.checked(ray))
        if not learns:
            return cls("cpu", workers, None)
        from leadline.runtime.device import choose_device

        return cls(choose_device(device).type, workers, None)

    @contextmanager
    def open(self, market: Markets) -> Iterator[Executor]:
        if self.cluster:
            with share_market(market) as shared, closing(RayExecutor(shared, self.cluster)) as cluster:
                cluster.join(self.device)
                yield cluster
        elif self.workers:
            with share_market(market) as shared, closing(ProcessExecutor(shared, self.device, self.workers)) as pool:
                yield pool
        else:
            yield InProcessExecutor(market, self.device)
