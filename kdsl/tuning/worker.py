"""An executor in a process of its own, which is replaced when a candidate crashes it or outlasts its deadline."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext
from typing import Any

from kdsl.diagnostics import SpecError, error
from kdsl.runtime.configs import Config
from kdsl.runtime.internals import gpu
from kdsl.tuning.executor import Executor, Opened
from kdsl.tuning.jobs import Job
from kdsl.tuning.results import Result, Verdict, describe_failure

CANDIDATE_DEADLINE = 30.0  # seconds
_SETUP_DEADLINE = 600.0


def process_context() -> ForkServerContext:
    """A plain fork would inherit any GPU context of this process. The server has none, and imports torch once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["kdsl.tuning.executor", "kdsl.tuning.pool"])
    return context


def follow_parent() -> None:
    """For a child process. The parent decides what an interrupt means, and if it is killed this process ends too."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class Stopped(Exception):
    """The run is being ended, through no fault of the candidate in hand."""


class _Lost(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


class Worker:
    def __init__(self, make_executor: Callable[[], Executor], deadline: float = CANDIDATE_DEADLINE) -> None:
        self._make_executor = make_executor
        self._deadline = deadline
        self._job: Job | None = None
        self._running: tuple[Any, Connection] | None = None
        self._stopped = False

    def describe(self) -> gpu.Device:
        device: gpu.Device = self._essential("describe")
        return device

    def open(self, job: Job) -> Opened:
        self._job = None
        opened: Opened = self._essential("open", job)
        self._job = job
        return opened

    def measure(self, config: Config, hopeless: float) -> Result:
        self._revive()
        try:
            result: Result = self._ask(self._deadline, "measure", config, hopeless)
        except _Lost as lost:
            return lost.result
        if result.verdict == Verdict.CRASHED:
            self.close()  # after an illegal access, every call in that process fails
        return result

    def race(self, configs: Sequence[Config]) -> list[float]:
        self._revive()
        times: list[float] = self._essential("race", configs)
        return times

    def stop(self) -> None:
        """Safe from any thread. What is being asked, and all that is asked later, raises `Stopped`."""
        self._stopped = True
        if (running := self._running) is not None:
            running[0].kill()

    def close(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running[0].kill()
            running[0].join()
            running[1].close()

    def _revive(self) -> None:
        if self._running is None and self._job is not None:
            self.open(self._job)

    def _essential(self, method: str, *args: Any) -> Any:
        try:
            return self._ask(_SETUP_DEADLINE, method, *args)
        except _Lost as lost:
            hint = "if the GPU is short of memory, free some, or give the workload smaller sizes"
            raise error(f"the tuning worker {lost.result}", None, hint) from None

    def _ask(self, deadline: float, method: str, *args: Any) -> Any:
        if self._running is None:
            ours, theirs = process_context().Pipe()
            process = process_context().Process(target=_serve, args=(self._make_executor, theirs), daemon=True)
            process.start()
            theirs.close()
            self._running = process, ours
        process, pipe = self._running
        if self._stopped:
            raise Stopped
        try:
            pipe.send((method, args))
            answer = (
                pipe.recv()
                if pipe.poll(deadline)
                else _Lost(Result(Verdict.HUNG, detail=f"no answer in {deadline:g} s"))
            )
        except (EOFError, OSError):
            process.join(5)
            answer = _Lost(Result(Verdict.CRASHED, detail=f"its process ended with status {process.exitcode}"))
        if self._stopped:
            raise Stopped
        if isinstance(answer, _Lost):
            self.close()
        if isinstance(answer, _Lost | SpecError):
            raise answer
        return answer


def _serve(make_executor: Callable[[], Executor], pipe: Connection) -> None:
    follow_parent()
    executor = None
    while True:
        try:
            method, args = pipe.recv()
        except EOFError:
            return
        try:
            executor = executor or make_executor()
            pipe.send(getattr(executor, method)(*args))
        except SpecError as failure:
            pipe.send(failure)
        except Exception as failure:
            pipe.send(_Lost(Result(Verdict.CRASHED, detail=describe_failure(failure))))
