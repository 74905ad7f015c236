"""Compiles in other processes, which leave the results in Triton's disk cache for the workers."""

import contextlib
import functools
import importlib
import io
import os
import queue
import sys
import tempfile
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from kdsl.runtime.internals import gpu
from kdsl.runtime.internals.compiler import Request, compile_request, resources
from kdsl.tuning.child import Child, Lost
from kdsl.tuning.packages import import_package
from kdsl.tuning.results import Result, Verdict, describe_failure

# Seconds. A compile that takes this long spills badly. A default gets longer, since an untuned call would wait for it.
COMPILE_DEADLINE, DEFAULT_DEADLINE = 15.0, 60.0
_MOST_PROCESSES = 32
_MOST_SPILLED_BYTES = 512  # for each thread; a little spilling can still win


@dataclass(frozen=True)
class Order:
    """A request in a form that can be sent to another process."""

    path: Path  # of the generated module
    version: str  # changes when the module does
    request: Request  # with the function's name in its place
    device: gpu.Device
    deadline: float


class CompilePool:
    """A compile's outcome is None if it is fit to run. One that crashes or overruns costs only itself."""

    def __init__(self, cores: int | None = None) -> None:
        self.size = min(cores or len(os.sched_getaffinity(0)), _MOST_PROCESSES)
        self._submitted: dict[tuple[Any, ...], Future[Result | None]] = {}
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(self.size)
        self._litter = tempfile.TemporaryDirectory(prefix="kdsl-", ignore_cleanup_errors=True)
        self._children = [Child(functools.partial(_Compiler, self._litter.name)) for _ in range(self.size)]
        self._idle: queue.LifoQueue[Child] = queue.LifoQueue()
        for child in self._children:
            self._idle.put(child)

    def close(self) -> None:
        """Compiles in hand are killed, not waited for."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for child in self._children:
            child.stop()
        self._threads.shutdown()
        for child in self._children:
            child.close()
        self._litter.cleanup()

    def submit(self, request: Request, device: gpu.Device, deadline: float = COMPILE_DEADLINE) -> Future[Result | None]:
        """Cancel the future if it is no longer wanted. Whoever still wants it submits again."""
        key = (device, request.key(device.target))
        with self._lock:
            if key not in self._submitted or self._submitted[key].cancelled():
                function = request.function.fn
                path = Path(sys.modules[function.__module__].__file__ or "")
                named = replace(request, function=function.__name__)
                order = Order(path, function.__module__, named, device, deadline)
                self._submitted[key] = self._threads.submit(self.carry_out, order)
            return self._submitted[key]

    def outcome(self, request: Request, device: gpu.Device, deadline: float = COMPILE_DEADLINE) -> Result | None:
        while True:
            with contextlib.suppress(CancelledError):
                return self.submit(request, device, deadline).result()

    def carry_out(self, order: Order) -> Result | None:
        child = self._idle.get()
        try:
            outcome: Result | None = child.call(order.deadline, "compile", order)
            return outcome
        except Lost as lost:  # some compiler errors end the process
            is_late = lost.result.verdict == Verdict.HUNG
            detail = f"the compiler took over {order.deadline:g} s" if is_late else f"the compiler {lost.result}"
            return Result(Verdict.NO_COMPILE, detail=detail)
        finally:
            self._idle.put(child)


class _Compiler:
    def __init__(self, litter: str) -> None:
        os.nice(3)  # behind the search and the timing, but not so far that a busy machine makes it miss its deadline
        tempfile.tempdir = litter  # a compile that is killed leaves its files

    def compile(self, order: Order) -> Result | None:
        device = order.device
        try:
            function = getattr(_module(order.path, order.version), order.request.function)
            with contextlib.redirect_stdout(io.StringIO()):  # Triton prints all the assembly that ptxas refuses
                compiled = compile_request(replace(order.request, function=function), device.target)
        except Exception as failure:
            return Result(Verdict.NO_COMPILE, detail=describe_failure(failure))
        used = resources(compiled)
        shared, spilled = used.shared_bytes, used.spilled_bytes
        if shared > device.shared_bytes:
            return Result(Verdict.TOO_LARGE, detail=f"{shared} bytes of shared memory, of {device.shared_bytes}")
        if spilled > _MOST_SPILLED_BYTES and not order.request.is_rare:
            return Result(Verdict.TOO_LARGE, detail=f"each thread spills {spilled} bytes")
        gpu.build_launch_stub(compiled)
        return None


@functools.cache
def _module(path: Path, _version: str) -> ModuleType:
    return importlib.import_module(f".{path.stem}", import_package(path.parent).__name__)
