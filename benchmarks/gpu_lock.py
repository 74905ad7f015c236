"""Keeps other processes' work off the GPU while one of them is timing."""

import fcntl
import functools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch

_IS_HELD = ContextVar("is_held", default=False)


@contextmanager
def _locked(mode: int) -> Iterator[None]:
    """A file's lock, since a process that is killed gives that up. An inner block keeps the outer one's."""
    if _IS_HELD.get():
        yield
        return
    with (Path(tempfile.gettempdir()) / "kdsl-gpu.lock").open("a") as lock:
        fcntl.flock(lock, mode)
        token = _IS_HELD.set(True)
        try:
            yield
            if torch.cuda.is_available():
                torch.cuda.synchronize()
        finally:
            _IS_HELD.reset(token)


gpu_to_itself = functools.partial(_locked, fcntl.LOCK_EX)
gpu_shared = functools.partial(_locked, fcntl.LOCK_SH)  # for work that is not timed
