"""Shares work among forked processes, which inherit the checked program. Nothing but results is pickled."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any, TypeVar

from kdsl.processes import end_with_parent

Item = TypeVar("Item")
Result = TypeVar("Result")

_FEWEST_EACH = 4  # items that are worth a process
_task: tuple[Callable[[Any], Any], Sequence[Any]]  # in a worker


def attempt_in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> dict[Item, Result]:
    """The results that came back. An item that fails is left out, for the caller to try again and report."""
    count = min(len(os.sched_getaffinity(0)), len(items) // _FEWEST_EACH)
    if count < 2 or threading.active_count() > 1:
        return {}
    with (
        contextlib.suppress(BrokenExecutor, OSError),  # a worker was killed, or the system allows none
        ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _adopt, (function, items)) as pool,
    ):
        results = zip(items, pool.map(_attempt, range(len(items))), strict=True)
        return {item: result for item, result in results if result is not None}
    return {}


def _adopt(function: Callable[[Any], Any], items: Sequence[Any]) -> None:
    global _task
    _task = function, items
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt means
    end_with_parent()


def _attempt(place: int) -> Any:
    function, items = _task
    with contextlib.suppress(Exception):
        return function(items[place])
