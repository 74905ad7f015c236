"""An object in a process of its own, which is replaced when a call ends it or outlasts its deadline."""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext
from typing import Any

from kdsl.diagnostics import SpecError
from kdsl.processes import end_with_parent
from kdsl.tuning.results import Result, Verdict, describe_failure


class Stopped(Exception):
    """The run is being ended, through no fault of the call in hand."""


class Lost(Exception):
    """The call crashed or hung, and its process is gone."""

    def __init__(self, result: Result) -> None:
        self.result = result


def process_context() -> ForkServerContext:
    """A plain fork would inherit any GPU context of this process. The server has none, and imports torch once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["kdsl.tuning.preload"])
    return context


def start_server() -> None:
    """Returns at once, so that the server's imports run beside this process's own."""
    process_context()
    multiprocessing.forkserver.ensure_running()


class Child:
    """The process starts with the first call, and again with the first after it is lost."""

    def __init__(self, make: Callable[[], object]) -> None:
        self._make = make
        self._running: tuple[Any, Connection] | None = None
        self._stopped = False

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def call(self, deadline: float, method: str, *args: Any) -> Any:
        if self._stopped:
            raise Stopped
        process, pipe = self._running = self._running or self._start()
        answer: Any = Lost(Result(Verdict.HUNG, detail=f"no answer in {deadline:g} s"))
        try:
            pipe.send((method, args))
            if not self._stopped and pipe.poll(deadline):
                answer = pipe.recv()
        except (EOFError, OSError):
            process.join(5)
            answer = Lost(Result(Verdict.CRASHED, detail=f"its process ended with status {process.exitcode}"))
        if self._stopped:
            raise Stopped
        if isinstance(answer, Lost):
            self.close()
        if isinstance(answer, Lost | SpecError):
            raise answer
        return answer

    def stop(self) -> None:
        """Safe from any thread. The call in hand, and every later one, raises `Stopped`."""
        self._stopped = True
        if (running := self._running) is not None:
            _kill(running[0])

    def close(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            _kill(running[0])
            running[0].join()
            running[1].close()

    def _start(self) -> tuple[Any, Connection]:
        ours, theirs = process_context().Pipe()
        process = process_context().Process(target=_serve, args=(self._make, theirs), daemon=True)
        process.start()
        theirs.close()
        return process, ours


def _kill(process: Any) -> None:
    """With its group, since an assembler that it started could run on for minutes."""
    process.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _serve(make: Callable[[], object], pipe: Connection) -> None:
    os.setpgid(0, 0)  # which also leaves it to the parent to decide what an interrupt means
    end_with_parent()
    served = None
    while True:
        try:
            method, args = pipe.recv()
        except EOFError:
            return
        try:
            served = served or make()
            pipe.send(getattr(served, method)(*args))
        except SpecError as failure:
            pipe.send(failure)
        except Exception as failure:
            pipe.send(Lost(Result(Verdict.CRASHED, detail=describe_failure(failure))))
