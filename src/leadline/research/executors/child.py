"""A process that works for this one, from both ends, and the market that they share.

It is a fresh interpreter that never imports the user's script, and it ends when its parent does.
"""

import mmap
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO, Any

from leadline.data.market import Market
from leadline.runtime.errors import LeadlineError

_ALIGNMENT = 64
_START = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); from {} import main; main()"


@contextmanager
def shared(market: Market) -> Iterator[IO[bytes]]:
    """The market in a file without a name, which every child maps and no kill leaves behind."""
    buffers: list[pickle.PickleBuffer] = []
    outline, spans = pickle.dumps(market, protocol=5, buffer_callback=buffers.append), []
    with tempfile.TemporaryFile(buffering=1 << 16) as file:
        try:
            for own in buffers:
                spans.append((file.tell(), file.write(own.raw())))
                file.write(bytes(-file.tell() % _ALIGNMENT))
            index = pickle.dumps((outline, spans))
            file.write(index + len(index).to_bytes(8))
            file.flush()
        except OSError as error:
            raise LeadlineError(
                f"{tempfile.gettempdir()}: cannot write the workers' copy of the data: {error.strerror}. Set TMPDIR."
            ) from error
        yield file


class Child:
    """The parent's end."""

    def __init__(
        self,
        module: str,
        market: IO[bytes],
        arguments: list[str],
        variables: Mapping[str, str],
        log: IO[bytes] | None = None,
    ) -> None:
        self.line, theirs = Pipe()
        handles = theirs.fileno(), market.fileno()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START.format(module), *map(str, handles), *arguments],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **variables},
            pass_fds=handles,
            stdin=subprocess.DEVNULL,
            stdout=log or subprocess.DEVNULL,
            stderr=log,
        )
        theirs.close()

    def send(self, message: object) -> None:
        with suppress(OSError):  # `receive` tells of its death
            self.line.send(message)

    def receive(self) -> Any:
        """None if it has died."""
        try:
            return self.line.recv()
        except (EOFError, OSError):
            self.process.wait()
            return None

    def close(self) -> None:
        self.line.close()
        self.process.kill()
        self.process.wait()


class Parent:
    """The child's end."""

    def __init__(self) -> None:
        line, market, *self.arguments = sys.argv[1:]
        self.line: Connection[Any, Any] = Connection(int(line))
        os.set_inheritable(int(line), False)
        self.inbox: queue.Queue[Any] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()
        view = memoryview(mmap.mmap(int(market), 0, access=mmap.ACCESS_READ))
        outline, spans = pickle.loads(view[-8 - int.from_bytes(view[-8:]) : -8])
        self.market: Market = pickle.loads(outline, buffers=[view[start : start + size] for start, size in spans])

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self.inbox.put(self.line.recv_bytes())
        os._exit(0)

    def take(self, timeout: float | None = None) -> Any:
        """None if nothing came in time."""
        try:
            return pickle.loads(self.inbox.get(timeout=timeout))
        except queue.Empty:
            return None
