"""Compiles in other processes, which leave the results in Triton's disk cache for the workers."""

from __future__ import annotations

import functools
import os
import sys
import threading
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from kdsl.runtime.internals import gpu
from kdsl.runtime.internals.compiler import Request, compile_request, resources
from kdsl.tuning.packages import import_package
from kdsl.tuning.results import Result, Verdict, describe_failure
from kdsl.tuning.worker import follow_parent, process_context

_MOST_PROCESSES = 32
_MOST_SPILLED_BYTES = 512  # for each thread; a little spilling can still win


class CompilePool:
    """A compile's outcome is None if it is fit to run."""

    def __init__(self) -> None:
        self.size = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
        self._submitted: dict[tuple[Any, ...], Future[Result | None]] = {}
        self._executor = _start(self.size)
        self._lock = threading.Lock()

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def submit(self, request: Request, device: gpu.Device) -> Future[Result | None]:
        key = (device, request.key(device.target))
        with self._lock:
            if key not in self._submitted:
                try:
                    self._submitted[key] = _send(self._executor, request, device)
                except BrokenProcessPool:
                    self._executor = _start(self.size)
                    self._submitted[key] = _send(self._executor, request, device)
            return self._submitted[key]

    def outcome(self, request: Request, device: gpu.Device) -> Result | None:
        try:
            return self.submit(request, device).result()
        except BrokenProcessPool:
            pass
        # Some compiler errors end the process, and with it the whole pool. Alone, this one shows if it was to blame.
        with _start(1) as alone:
            retry = _send(alone, request, device)
        if isinstance(retry.exception(), BrokenProcessPool):
            retry = Future()
            retry.set_result(Result(Verdict.NO_COMPILE, detail="the compiler crashed"))
        self._submitted[device, request.key(device.target)] = retry
        return retry.result()


def _start(processes: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(processes, mp_context=process_context(), initializer=follow_parent)


def _send(executor: ProcessPoolExecutor, request: Request, device: gpu.Device) -> Future[Result | None]:
    function = request.function.fn
    path = Path(sys.modules[function.__module__].__file__ or "")
    return executor.submit(_compile, path, function.__module__, replace(request, function=function.__name__), device)


@functools.cache
def _module(path: Path, _version: str) -> ModuleType:
    module: ModuleType = getattr(import_package(path.parent), path.stem)
    return module


def _compile(path: Path, version: str, request: Request, device: gpu.Device) -> Result | None:
    try:
        compiled = compile_request(
            replace(request, function=getattr(_module(path, version), request.function)), device.target
        )
    except Exception as failure:
        return Result(Verdict.NO_COMPILE, detail=describe_failure(failure))
    shared, spilled = resources(compiled)
    if shared > device.shared_bytes:
        return Result(Verdict.TOO_LARGE, detail=f"{shared} bytes of shared memory, of {device.shared_bytes}")
    if spilled > _MOST_SPILLED_BYTES:
        return Result(Verdict.TOO_LARGE, detail=f"each thread spills {spilled} bytes")
    gpu.build_launch_stub(compiled)
    return None
