"""Jobs on a Ray cluster that the user names.

Ray's driver runs in a child process. It can wait for minutes, and ends its process when the cluster goes, so the
parent keeps the clock.
"""

import re
import socket
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

from leadline.research.executors.child import Child
from leadline.research.jobs import FoldJob, FoldOutcome
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError
from leadline.runtime.installation import require_extra

_REACH_SECONDS, _JOIN_SECONDS, _LOOK_SECONDS = 5, 30, 2
LEAVE = "leave"
# Otherwise Ray reports its use, and finds this machine's address by a route to a public one.
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@dataclass(frozen=True)
class Address:
    text: str
    host: str
    port: int

    @classmethod
    def reached(cls, text: object) -> "Address":
        require_extra("cluster", "--ray", "ray")
        match = (
            re.fullmatch(r"(?:ray://)?([\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", text) if isinstance(text, str) else None
        )
        if not match or int(match[2]) > 65535:
            raise LeadlineError(
                "--ray takes a running cluster's address: HOST:PORT from one of its nodes, or ray://HOST:PORT from "
                "elsewhere. For this machine alone, use --workers."
            )
        address = cls(match[0], match[1].strip("[]"), int(match[2]))
        if problem := address.problem():
            raise LeadlineError(f"Cannot reach the Ray cluster at {text}: {problem}. Check that it runs there.")
        return address

    def problem(self) -> str | None:
        try:
            socket.create_connection((self.host, self.port), _REACH_SECONDS).close()
        except (OSError, UnicodeError) as error:
            return str(getattr(error, "strerror", None) or error)
        return None


class Cluster:
    def __init__(self, market: IO[bytes], device: str, address: Address) -> None:
        self._address, self._log = address, tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self._relay = Child("leadline.research.executors.relay", market, [address.text, device], _PRIVATE, self._log)
        try:
            self.count, device = self._receive(time.monotonic() + _JOIN_SECONDS)
        except BaseException:
            self.close()
            raise
        unit = "GPU" if device == "cuda" else "CPU"
        note(f"Ray cluster at {address.text}: {self.count} {unit}{'s' * (self.count != 1)}.")

    def run(self, jobs: Iterator[tuple[int, FoldJob]]) -> Iterator[tuple[int, FoldOutcome]]:
        running = 0
        while True:
            # Jobs that wait are what makes a cluster grow.
            for work in islice(jobs, 4 * max(self.count, 1) - running):
                self._relay.send(work)
                running += 1
            if not running:
                return
            yield self._receive()
            running -= 1

    def close(self) -> None:
        self._relay.send(LEAVE)  # so that the cluster drops our jobs at once
        self._relay.line.poll(_LOOK_SECONDS)
        self._relay.close()
        self._log.close()

    def _receive(self, deadline: float = float("inf")) -> Any:
        where = f"the Ray cluster at {self._address.text}"
        while not self._relay.line.poll(_LOOK_SECONDS):
            if self._address.problem() and (problem := self._address.problem()):
                raise LeadlineError(f"Lost {where}: {problem}.")
            if time.monotonic() > deadline:
                raise LeadlineError(
                    f"Could not join {where} in {_JOIN_SECONDS} seconds. Check that this port is Ray's, and try again. "
                    "From a machine that is no node of the cluster, give ray://HOST:10001."
                )
        if (message := self._relay.receive()) is None:
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise LeadlineError(f"Lost {where}: {last[-300:] or 'its driver was killed'}.")
        if isinstance(message, str):
            raise LeadlineError(f"Cannot use {where}: {message}")
        return message
