"""The cores that this process may use, and sharing work among them."""

import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_STOP_WAIT_S = 5
_MAX_THREADS = 16  # each holds temporary arrays


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def chunks(rows: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def thread_map(work: Callable[[Item], Result], items: Sequence[Item], max_threads: int = _MAX_THREADS) -> list[Result]:
    """Maps on threads, keeping the order. It pays where `work` releases the GIL, as NumPy and hashlib do."""
    if len(items) < 2 or (threads := min(core_count(), max_threads)) < 2:
        return list(map(work, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


def one_ahead(items: Iterator[Item], stop: threading.Event) -> Generator[Item]:
    """Yields each item while a thread makes the next. None may be None. `stop` is set before the thread is awaited."""
    with ThreadPoolExecutor(1) as thread:
        try:
            upcoming = thread.submit(next, items, None)
            while (item := upcoming.result()) is not None:
                upcoming = thread.submit(next, items, None)
                yield item
        finally:
            stop.set()


def interruptibly(work: Callable[[], object], stop: Callable[[], object]) -> None:
    """Runs native work on a thread of its own, so that Ctrl-C is felt even if the work does not heed `stop`."""
    done = Future[object]()

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        done.result()
    finally:
        stop()
        thread.join(timeout=_STOP_WAIT_S)  # native work that returns while Python shuts down aborts the process
