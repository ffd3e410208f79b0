"""Cleaning up after SIGTERM, with which schedulers, containers and `kill` stop a process."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def unwinding_on_sigterm(end: Callable[[], object] = lambda: signal.raise_signal(signal.SIGTERM)) -> Iterator[None]:
    """Lets SIGTERM stop the block as Ctrl-C would, and only then ends the process. A program's own handler stays."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = False

    def interrupt(*_: object) -> None:
        nonlocal received
        if not received:  # a second one must not stop the cleaning up
            received = True
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            end()
