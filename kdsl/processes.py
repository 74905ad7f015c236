"""No process that kdsl starts outlives the one that started it, however that one ends."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait


def end_with_parent() -> None:
    """For a child of `multiprocessing`."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    end_when_closed(parent.sentinel)


def end_when_closed(pipe: int) -> None:
    """Kills this process when the pipe loses its writer, and with it any group that it leads."""

    def watch() -> None:
        wait([pipe])
        os.kill(0 if os.getpgrp() == os.getpid() else os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def ending_if_orphaned() -> Iterator[None]:
    """For a process that has no pipe to watch yet. It leaves no thread behind, so the process may then fork."""
    parent, done = os.getppid(), threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            if os.getppid() != parent:
                os._exit(1)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
