"""Decoding the next few files on other cores while the current one is being used."""

import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO

import numpy as np

from leadline.data.vendors.rows import Rows

Stream = Callable[[], Iterator[Rows]]


def read_ahead(streams: Sequence[Stream], workers: int, scratch: Path) -> Generator[Iterator[Rows]]:
    """Each stream's chunks, in order. What is decoded early waits on disk, so memory does not grow with files."""
    if workers == 1 or len(streams) < 2:
        yield from (stream() for stream in streams)
        return
    stop = threading.Event()
    with ThreadPoolExecutor(workers) as pool:
        try:
            ahead = deque(_Spool(stream, pool, stop, scratch) for stream in streams[1:workers])
            yield streams[0]()
            for index in range(1, len(streams)):
                if index + workers - 1 < len(streams):
                    ahead.append(_Spool(streams[index + workers - 1], pool, stop, scratch))
                yield ahead.popleft().chunks()
        finally:
            stop.set()


class _Spool:
    """A stream that runs into a nameless file until its turn comes, and from then on runs directly."""

    def __init__(self, stream: Stream, pool: ThreadPoolExecutor, stop: threading.Event, scratch: Path) -> None:
        self._chunks, self._stop, self._wanted = stream(), stop, False
        self._names: list[list[str]] = []
        self._file: IO[bytes] = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._filling: Future[None] = pool.submit(self._fill)

    def __del__(self) -> None:
        self._file.close()

    def _fill(self) -> None:
        while not (self._wanted or self._stop.is_set()) and (rows := next(self._chunks, None)):
            for column in rows.values():
                np.save(self._file, column)
            self._names.append(list(rows))

    def chunks(self) -> Iterator[Rows]:
        self._wanted = True
        self._filling.result()
        self._file.seek(0)
        for names in self._names:
            yield {name: np.load(self._file) for name in names}
        self._file.close()
        yield from self._chunks
