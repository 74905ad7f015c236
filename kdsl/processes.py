"""No process that kdsl starts outlives the one that started it, however that one ends."""

import multiprocessing
import os
import signal
import threading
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
