"""Compiles a Triton function from a description of its arguments, with or without a GPU."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import subprocess
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.cache import get_cache_manager, triton_key
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITFunction, create_function_from_signature

from kdsl.runtime.internals import TRITON_LOCK
from kdsl.runtime.internals.assembler import safer_ptx_file
from kdsl.runtime.internals.descriptors import Box, View, for_compiling

# A launch's count of programs, the arguments that follow from the sizes, and the views of those that are boxes.
Sized = tuple[int, tuple[Any, ...], tuple[View | None, ...]]
# It takes the stream, the addresses and scalars that come first among the kernel's arguments, and the rest.
Launcher = Callable[[int, tuple[Any, ...], Sized], None]
_PARSER_LOCK = threading.Lock()
_MOST_THREADS = 16  # Triton's front end holds the GIL, so more would only wait


@dataclass(frozen=True)
class Pointer:
    """Stands in for a tensor, with just what Triton specialises on."""

    dtype: torch.dtype
    aligned: bool

    def data_ptr(self) -> int:
        return 16 if self.aligned else 1

    def ptr_range(self) -> int:
        return 2**62  # so that AMD never assumes a storage under 2 GiB, which a warm call does not check


@dataclass(frozen=True)
class Request:
    function: Any
    args: tuple[Any, ...]
    warps: int
    pdl: bool  # programmatic dependent launch: it may start before the launch ahead of it has ended
    wide: bool  # every integer is 64 bits
    options: tuple[tuple[str, Any], ...] = ()
    is_rare: bool = False  # as in `Launch`

    def key(self, target: GPUTarget) -> tuple[Any, ...]:
        """Equal for requests that one binary serves."""
        _hash_callees_first(self.function)
        specialization = _binder(self.function, target)(*for_compiling(self.function, self.args))[1]
        return self.function, target, repr(specialization), self.warps, self.pdl, self.wide, self.options

    def specialised(self) -> tuple[Any, ...]:
        """What the key takes from the numbers in it, in arithmetic that a trace can record."""
        found = [self.warps, self.pdl, self.options, *(each.block for each in self.args if isinstance(each, Box))]
        parameters = getattr(self.function, "params", ())  # under TRITON_INTERPRET it has none, and no binary
        for parameter, value in zip(parameters, self.args, strict=False):
            if parameter.is_constexpr:
                found.append(value)
            elif not (value is None or isinstance(value, Pointer | Box)):
                for number in value if isinstance(value, tuple) else (value,):
                    found.append(number // 2**31)
                    if isinstance(value, tuple) or not parameter.do_not_specialize:
                        found += number == 1, number % 16 == 0
        return tuple(found)


@dataclass(frozen=True)
class Failure:
    """Why a request has no binary. The exception itself would keep its call's tensors alive."""

    message: str
    depends_on_configuration: bool

    @staticmethod
    def of(error: Exception) -> Failure:
        return Failure("".join(traceback.format_exception(error, limit=0)).strip(), depends_on_configuration(error))


failures: dict[tuple[Any, ...], Failure] = {}  # those of this process, by the request's key


@dataclass(frozen=True)
class Resources:
    registers: int  # for a thread
    spilled_bytes: int  # by a thread
    shared_bytes: int


@dataclass(frozen=True)
class Listing:
    language: str  # ptx or amdgcn
    text: str
    binary: bytes  # an ELF file, for either vendor


def warm_up() -> None:
    """Hashes Triton's own files, which takes a second of each process's first compile."""
    triton_key()


def compile_request(request: Request, target: GPUTarget) -> Any:
    """Goes through Triton's disk cache, which another process may have warmed."""
    (outcome,) = compile_requests([request], target)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def compile_requests(
    requests: Sequence[Request], target: GPUTarget, finish: Callable[[Any], None] = lambda _: None
) -> list[Any]:
    """Each one's binary, or the compiler's error. Triton's passes and the assemblers run side by side, on threads."""

    def outcome(request: Request) -> Any:
        try:
            compiled = _compile(request, target)
        except (OSError, MemoryError, subprocess.SubprocessError):  # the machine's fault, so another would fail too
            raise
        except Exception as error:
            return error
        finish(compiled)
        return compiled

    with TRITON_LOCK, triton.knobs.compilation.scope():
        if triton.knobs.compilation.store_binary_only:  # but the PTX has to be read
            triton.knobs.compilation.store_binary_only = False
        for request in requests:
            _hash_callees_first(request.function)
        if len(requests) < 2:
            return list(map(outcome, requests))
        for function in _reached(*(request.function for request in requests)):
            function.parse = functools.partial(_parse_alone, function)
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as threads:
            return list(threads.map(outcome, requests))


def _compile(request: Request, target: GPUTarget) -> Any:
    function, backend = request.function, _backend(target)
    options = {
        "num_warps": request.warps,
        "enable_fp_fusion": True,
        "debug": triton.knobs.runtime.debug,
        "instrumentation_mode": triton.knobs.compilation.instrumentation_mode,
        **dict(request.options),
    }
    if request.pdl:  # another vendor's backend refuses the option
        options["launch_pdl"] = True
    bound, specialization, _ = _binder(function, target)(*for_compiling(function, request.args))
    parsed, signature, constants, attributes = function._pack_args(backend, options, bound, specialization, options)
    if request.wide:
        signature = {name: _widened(kind) for name, kind in signature.items()}
    attributes = {path: value for path, value in attributes.items() if path not in constants}
    source = (GluonASTSource if function.is_gluon() else ASTSource)(function, signature, constants, attributes)
    compiled = triton.compile(source, target=target, options=vars(parsed))
    safer = safer_ptx_file(compiled)
    return _assembled_again(compiled, Path(safer), parsed) if safer else compiled


def _assembled_again(compiled: Any, ptx: Path, options: Any) -> Any:
    """From other PTX. Triton's own `ir_override` would run its front end and all its passes a second time."""
    key = hashlib.sha256(f"{compiled.hash}{ptx}".encode()).hexdigest()
    cache, name, stages = get_cache_manager(key), "safer.cubin", dict[str, Any]()
    if (cubin := cache.get_file(name)) is None:
        _backend(compiled.metadata.target).add_stages(stages, options, compiled.src.language)
        cubin = cache.put(stages["cubin"](ptx.read_text(), compiled.metadata._asdict()), name, binary=True)
    replaced = {".ptx": str(ptx), ".cubin": cubin}
    files = {own: replaced.get(Path(own).suffix, path) for own, path in compiled.metadata_group.items()}
    return CompiledKernel(compiled.src, files, key)


def depends_on_configuration(failure: Exception) -> bool:
    """Whether other tiles may do: these are too large, or one of Triton's passes or the assembler broke on them."""
    is_broken_pass = isinstance(failure, RuntimeError) and "PassManager::run failed" in str(failure)
    return is_broken_pass or isinstance(failure, OutOfResources | PTXASError)


def resources(compiled: Any) -> Resources:
    if "cubin" in compiled.asm:
        path = next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    else:
        usage, patterns = compiled.asm["amdgcn"], (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
    registers, spilled = (int(found[1]) if (found := re.search(each, usage)) else 0 for each in patterns)
    return Resources(registers, spilled, compiled.metadata.shared)


def listing(compiled: Any) -> Listing:
    language = "ptx" if "ptx" in compiled.asm else "amdgcn"
    return Listing(language, compiled.asm[language], compiled.kernel)


def multiplies_matrices(function: Any) -> bool:
    """Whether it has a dot, or reaches a function that does."""
    return any("dot" in each.fn.__code__.co_names for each in _reached(function))


def _reached(*functions: Any) -> list[Any]:
    reached = list({id(each): each for each in functions}.values())
    for caller in reached:
        reached += [callee for callee in _callees(caller) if not any(callee is each for each in reached)]
    return reached


def _parse_alone(function: Any) -> Any:
    """Some releases of Python 3.11 raise SystemError if two threads are in `ast.parse` at once."""
    with _PARSER_LOCK:
        return type(function).parse(function)


def _callees(function: Any) -> list[Any]:
    """The Triton functions that it names, directly or as members of a module."""
    names = function.fn.__code__.co_names
    used = [function.fn.__globals__.get(name) for name in names]
    used += [vars(each).get(name) for each in used if isinstance(each, ModuleType) for name in names]
    return [each for each in used if isinstance(each, JITFunction)]


def _hash_callees_first(function: Any, callers: tuple[int, ...] = ()) -> None:
    """A function's cache key has a callee's constants only if the callee was hashed before it.

    So it would depend on what else the process had compiled, and one process would miss another's binaries.
    """
    if function.hash is not None or id(function) in callers:
        return
    with TRITON_LOCK:
        for callee in _callees(function):
            _hash_callees_first(callee, (*callers, id(function)))
        hash(function)


def _widened(kind: Any) -> Any:
    return tuple(map(_widened, kind)) if isinstance(kind, tuple) else "i64" if kind == "i32" else kind


@functools.cache
def _backend(target: GPUTarget) -> Any:
    return make_backend(target)


@functools.cache
def _binder(function: Any, target: GPUTarget) -> Any:
    return create_function_from_signature(function.signature, function.params, _backend(target))
