"""Compiles in other processes, which leave the results in Triton's disk cache for this one."""

from __future__ import annotations

import functools
import multiprocessing
import os
import sys
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from kdsl.runtime.internals import gpu
from kdsl.runtime.internals.compiler import Request
from kdsl.tuning.checking import describe_failure
from kdsl.tuning.packages import import_package

_MOST_WORKERS = 32


class CompilePool:
    def __init__(self, target: Any) -> None:
        self._target = target
        self._submitted: dict[tuple[Any, ...], Future[str | None]] = {}
        self._executor = _start(min(len(os.sched_getaffinity(0)), _MOST_WORKERS))

    def __enter__(self) -> CompilePool:
        return self

    def __exit__(self, kind: type | None, failure: BaseException | None, trace: TracebackType | None) -> None:
        self._executor.shutdown(cancel_futures=True)

    def submit(self, request: Request) -> Future[str | None]:
        key = request.key(self._target)
        if key not in self._submitted:
            try:
                self._submitted[key] = self._send(self._executor, request)
            except BrokenProcessPool:
                self._executor = _start(min(len(os.sched_getaffinity(0)), _MOST_WORKERS))
                self._submitted[key] = self._send(self._executor, request)
        return self._submitted[key]

    def fault(self, request: Request) -> str | None:
        """Waits for the compile, and says why it failed if it did."""
        try:
            return self.submit(request).result()
        except BrokenProcessPool:
            pass
        # Some compiler errors end the process, and with it the whole pool. Alone, this one shows if it was to blame.
        with _start(1) as alone:
            try:
                return self._send(alone, request).result()
            except BrokenProcessPool:
                return "the compiler crashed"

    def _send(self, executor: ProcessPoolExecutor, request: Request) -> Future[str | None]:
        function = request.function.fn
        path = Path(sys.modules[function.__module__].__file__ or "")
        return executor.submit(_compile, path, replace(request, function=function.__name__), self._target)


def _start(workers: int) -> ProcessPoolExecutor:
    # A fork of this process would inherit its GPU context. The server has none, and imports torch just once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    return ProcessPoolExecutor(workers, mp_context=context)


@functools.cache
def _module(path: Path) -> ModuleType:
    module: ModuleType = getattr(import_package(path.parent), path.stem)
    return module


def _compile(path: Path, request: Request, target: Any) -> str | None:
    try:
        gpu.warm_disk_cache(replace(request, function=getattr(_module(path), request.function)), target)
    except Exception as failure:
        return describe_failure(failure)
    return None
