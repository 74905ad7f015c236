"""Shares work among forked processes, which inherit the checked program. Nothing but results is pickled."""

import os
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import BinaryIO, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_FEWEST_EACH = 4  # items that are worth a process


def attempt_in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> dict[Item, Result]:
    """The results that came back. A share with a failure is left out, for the caller to try again and report."""
    count = min(len(os.sched_getaffinity(0)), len(items) // _FEWEST_EACH)
    if count < 2 or threading.active_count() > 1:
        return {}
    children = [_start(function, items[first::count]) for first in range(count)]
    results: dict[Item, Result] = {}
    for first, (process, pipe) in enumerate(children):
        with pipe:
            data = pipe.read()
        if os.waitpid(process, 0)[1] == 0:
            results |= {items[first::count][place]: result for place, result in pickle.loads(data).items()}
    return results


def _start(function: Callable[[Item], Result], share: Sequence[Item]) -> tuple[int, BinaryIO]:
    reading, writing = os.pipe()
    if process := os.fork():
        os.close(writing)
        return process, open(reading, "rb")
    try:
        with open(writing, "wb") as pipe:
            pickle.dump(dict(enumerate(map(function, share))), pipe)
        os._exit(0)
    finally:
        os._exit(1)
