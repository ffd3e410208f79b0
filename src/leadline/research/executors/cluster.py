"""Runs jobs on a Ray cluster that the user names.

Ray's driver can block for minutes, and it exits its process when the cluster goes. So it runs in a worker process,
which alone imports Ray, and this process keeps the timeouts.
"""

import math
import re
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from itertools import islice
from typing import Any, Self

from leadline.research.executors.local import Job, Markets, Outcome, SharedMarket, Worker, worker_market
from leadline.runtime.installation import require_extra
from leadline.runtime.messages import LeadlineError, note

_CONNECT_SECONDS, _JOIN_SECONDS, _POLL_SECONDS = 5, 30, 2
_QUEUED_JOBS_PER_WORKER = 4  # jobs that wait are what makes a cluster scale up
# Without these, Ray reports its usage, and finds this machine's address by a route to a public one.
_PRIVATE_ENV = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@dataclass(frozen=True)
class RayAddress:
    text: str
    host: str
    port: int

    @classmethod
    def checked(cls, text: object) -> Self:
        require_extra("cluster", "--ray", "ray")
        match = isinstance(text, str) and re.fullmatch(r"(?:ray://)?([\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", text)
        if not match or int(match[2]) > 65535:
            raise LeadlineError(
                "--ray takes a running cluster's address: HOST:PORT from one of its nodes, or ray://HOST:PORT from "
                "elsewhere. For this machine alone, use --workers."
            )
        address = cls(match[0], match[1].strip("[]"), int(match[2]))
        if error := address.connection_error():
            raise LeadlineError(f"Cannot reach the Ray cluster at {text}: {error}. Check that it runs there.")
        return address

    def connection_error(self) -> str | None:
        try:
            socket.create_connection((self.host, self.port), _CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            return str(getattr(error, "strerror", None) or error)
        return None


class RayExecutor:
    num_workers = 0  # until it has joined

    def __init__(self, market: SharedMarket, address: RayAddress) -> None:
        self._address, self._name = address, f"the Ray cluster at {address.text}"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self._driver = Worker(market, _PRIVATE_ENV, self._log)

    def join(self, device: str) -> None:
        joining = self._driver.submit(_join, self._address.text, device)
        self.num_workers, self._device = self._result(joining, deadline=time.monotonic() + _JOIN_SECONDS)
        unit = "GPU" if self._device == "cuda" else "CPU"
        note(f"Ray cluster at {self._address.text}: {self.num_workers} {unit}{'' if self.num_workers == 1 else 's'}.")

    def run(self, jobs: Iterator[tuple[int, Job[Outcome]]]) -> Iterator[tuple[int, Outcome | None]]:
        running = 0
        while True:
            new_jobs = list(islice(jobs, _QUEUED_JOBS_PER_WORKER * max(self.num_workers, 1) - running))
            running += len(new_jobs)
            if not running:
                return
            if finished := self._result(self._driver.submit(_submit_and_poll, new_jobs, self._device)):
                running -= 1
                yield finished
            else:
                self._require_reachable()

    def close(self) -> None:
        wait([self._driver.submit(_leave)], _POLL_SECONDS)  # so that the cluster drops our jobs at once
        self._driver.close()
        self._log.close()

    def _require_reachable(self) -> None:
        if self._address.connection_error() and (error := self._address.connection_error()):  # twice, to be sure
            raise LeadlineError(f"Lost {self._name}: {error}.")

    def _result(self, future: Future[Outcome], deadline: float = math.inf) -> Outcome:
        while not wait([future], _POLL_SECONDS).done:
            self._require_reachable()
            if time.monotonic() > deadline:
                raise LeadlineError(
                    f"Could not join {self._name} in {_JOIN_SECONDS} seconds. Check that this port is Ray's, and try "
                    "again. From a machine that is no node of the cluster, give ray://HOST:10001."
                )
        try:
            return future.result()
        except LeadlineError as error:
            raise LeadlineError(f"Cannot use {self._name}: {error}") from None
        except BrokenExecutor:
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise LeadlineError(f"Lost {self._name}: {last_line[-300:] or 'its driver was killed'}.") from None


# All that follows runs in the driver's process.

_job_indices: dict[Any, int] = {}  # of the running jobs, by Ray's reference to the result


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Ray, gRPC and the nodes' imports share no type of error
        last_line = str(error).strip().rpartition("\n")[2].strip() or type(error).__name__
        hint = f" Each node needs Leadline {version('leadline')}." if "leadline" in last_line.lower() else ""
        raise LeadlineError(f"{last_line.rstrip('.')}.{hint}") from None


@_plain_errors()
def _join(address: str, device: str) -> tuple[int, str]:
    """Returns how many jobs the cluster can run at once, and on which device."""
    import ray

    ray.init(address, log_to_driver=False)
    resources = ray.cluster_resources()
    if device == "cuda" and not resources.get("GPU"):
        raise LeadlineError("it has no GPU. Give --device cpu.")
    if device != "cpu" and resources.get("GPU"):
        return int(resources["GPU"]), "cuda"
    return int(resources.get("CPU", 0)), "cpu"


@cache
def _remote_runner(device: str) -> Callable[[Job[Outcome]], Any]:
    """Puts the market in Ray's object store, and returns a function that starts a job on it."""
    import ray

    driver_version = version("leadline")

    def run(job: Job[Outcome], market: Markets) -> Outcome:
        if (node_version := version("leadline")) != driver_version:
            raise ImportError(f"A node has Leadline {node_version}")
        return job.run(market, device)

    task: Any = ray.remote(num_cpus=1, num_gpus=int(device == "cuda"), max_retries=1)(run).options(name="leadline")
    market = ray.put(worker_market())
    return lambda job: task.remote(job, market)


@_plain_errors()
def _submit_and_poll(jobs: list[tuple[int, Job[Outcome]]], device: str) -> tuple[int, Outcome | None] | None:
    """Starts the jobs. Returns the index and outcome of a job that has finished, or None if none does soon."""
    import ray

    _job_indices.update({_remote_runner(device)(job): index for index, job in jobs})
    for finished in ray.wait(list(_job_indices), timeout=_POLL_SECONDS / 2)[0]:
        index = _job_indices.pop(finished)
        try:
            return index, ray.get(finished)
        except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError):
            return index, None
    return None


def _leave() -> None:
    import ray

    ray.shutdown()
