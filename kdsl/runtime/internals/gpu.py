"""The GPU: what it is, and the shortest ways to allocate on it and launch."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

from kdsl.runtime.internals.compiler import Failure, Launcher, Request, Sized, compile_requests, failures
from kdsl.runtime.internals.descriptors import Expansion, descriptors_for, tensor_maps_for
from kdsl.runtime.layout import Layout
from kdsl.runtime.targets import INTERPRETER, TILE, Target, nearest_target

# A build of PyTorch without a GPU has neither.
current_index: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", lambda _index: 0)

_TRITON = tuple(map(int, triton.__version__.split(".")[:2]))
_loaded: dict[tuple[Any, ...], Launcher] = {}


@dataclass(frozen=True)
class Device:
    name: str
    sms: int
    warp_size: int
    tile: int  # the elements in a program's usual tile; the interpreter's cost is by the tile, whatever its size
    shared_bytes: int  # the most that one program may have
    target: GPUTarget | None  # None for the interpreter

    @property
    def family(self) -> str:
        return self.name if self.target is None else f"{self.target.backend}-{self.target.arch}"

    @property
    def architecture(self) -> Target:
        return INTERPRETER if self.target is None else nearest_target(self.target.backend, self.target.arch)

    @functools.cached_property
    def values(self) -> dict[str, float]:
        capability = self.target.arch if self.target is not None and self.target.backend == "cuda" else 0
        return replace(self.architecture, card=self.name).values | {
            "gpu.sms": self.sms,
            "gpu.warp_size": self.warp_size,
            "gpu.shared_bytes": self.shared_bytes,
            "gpu.capability": capability,
            # There a loop may overwrite a factor's registers while a dot still reads them (Triton issue 9433).
            "gpu.reuses_registers": capability == 90 and _TRITON < (3, 9),
            # Triton 3.8 has no view of some rows of a buffer in shared memory whose length is not a power of two.
            "gpu.joins_tiles": _TRITON != (3, 8),
            "gpu.tile": self.tile,
        }


@functools.cache
def describe(device: torch.device) -> Device:
    if device.type == "cpu":
        return Device(INTERPRETER.name, 1, INTERPRETER.warp_size, 32768, INTERPRETER.shared_bytes, None)
    with torch.cuda.device(device):
        properties, target = torch.cuda.get_device_properties(device), triton.runtime.driver.active.get_current_target()
    shared = getattr(properties, "shared_memory_per_block_optin", 0) or properties.shared_memory_per_block
    return Device(properties.name, properties.multi_processor_count, target.warp_size, TILE, shared, target)


def typical(target: Target) -> Device:
    """The card that stands for a target, to compile for it with no GPU."""
    compiled_for = GPUTarget(target.backend, target.arch, target.warp_size)
    return Device(target.card, target.multiprocessors, target.warp_size, TILE, target.shared_bytes, compiled_for)


def allocator(layout: Layout, device: torch.device) -> Callable[[], torch.Tensor]:
    """For use while `device` is current."""
    direct = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None) if device.type == "cuda" else None
    if direct is not None:
        return functools.partial(direct, layout.shape, layout.strides, layout.dtype)
    return functools.partial(torch.empty_strided, layout.shape, layout.strides, dtype=layout.dtype, device=device)


def build_launch_stub(compiled: Any) -> None:
    """Some versions compile C for each signature. This puts it in the disk cache, without touching the GPU."""
    if torch.cuda.is_available() and (compiled.metadata.target.backend == "hip") == bool(torch.version.hip):
        triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def load(requests: Iterable[Request], device: torch.device) -> list[Exception]:
    """Compiles those that the device lacks, side by side. It gives the errors of those that cannot run."""
    target, errors = describe(device).target, []
    missing = {key: each for each in requests if (device, key := each.key(target)) not in _loaded}
    for key, outcome in zip(missing, compile_requests([*missing.values()], target, build_launch_stub), strict=True):
        try:
            if not isinstance(outcome, Exception):
                with torch.cuda.device(device):
                    _loaded.setdefault((device, key), _launcher(outcome, missing[key]))
                continue
        except OutOfResources as error:
            outcome = error
        failures[key] = Failure.of(outcome)
        errors.append(outcome)
    return errors


def launchers(requests: Sequence[Request], device: torch.device) -> list[Launcher]:
    """Nothing that a binary was specialised on is checked again."""
    if errors := load(requests, device):
        raise errors[0]
    return [_loaded[device, each.key(describe(device).target)] for each in requests]


def _launcher(compiled: Any, request: Request) -> Launcher:
    """It goes straight to the C stub where it can, past wrappers that find no scratch to allocate."""
    run = compiled.run  # reading it loads the binary, which lasts as long as `compiled`
    unhooked = (compiled.packed_metadata, None, None, None)
    is_plain = compiled.metadata.target.backend == "cuda" and not (run.global_scratch_size or run.profile_scratch_size)
    if not is_plain or _TRITON not in ((3, 6), (3, 9)) or getattr(run, "gsan_enabled", False):
        expand = descriptors_for(request.function, request.args)
        return _spreading(run, compiled, unhooked, expand)
    stub = inspect.getclosurevars(run.launch).nonlocals["launcher"] if inspect.isfunction(run.launch) else run.launch
    flags, expand = (run.launch_cooperative_grid, run.launch_pdl), tensor_maps_for(compiled, request.args)
    if _TRITON == (3, 6):
        return _spreading(stub, compiled, (*flags, None, None, *unhooked), expand)
    head = (*flags, *unhooked, None, None, run.arg_annotations, run.kernel_signature)

    def launch(stream: int, passed: tuple[Any, ...], sized: Sized) -> None:
        programs, fixed, views = sized
        stub(programs, 1, 1, stream, compiled.function, *head, passed + fixed + (views and expand(passed, views)))

    return launch


def _spreading(run: Callable[..., None], compiled: Any, head: tuple[Any, ...], expand: Expansion) -> Launcher:
    """For a function that takes the kernel's arguments one by one."""

    def launch(stream: int, passed: tuple[Any, ...], sized: Sized) -> None:
        programs, fixed, views = sized
        run(programs, 1, 1, stream, compiled.function, *head, *passed, *fixed, *(views and expand(passed, views)))

    return launch
