"""`kdsl.checked()`: verifies what callers promise, before each launch."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from kdsl import semantics
from kdsl.gradients import with_gradients
from kdsl.package import read_manifest
from kdsl.reference.promises import broken_promise
from kdsl.runtime.kernel import Arguments, Kernel, registered
from kdsl.semantics.names import python_name


@contextmanager
def checked() -> Iterator[None]:
    """Makes every call, on any thread, verify its `splits` and `unique` promises and that its subscripts are in range.

    A call that breaks one raises ValueError and writes nothing. Calls are much slower, and wait for the GPU.
    """
    with registered(_check, Kernel.checks):
        yield


def _check(built: Kernel, arguments: Arguments) -> None:
    if any(each is not None and each.is_cuda for each in arguments[0]) and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{built.name}: kdsl.checked() reads tensors on the host, so no CUDA graph can capture it")
    spec = _spec_of(built)
    names = (each.name for group in (spec.tensors, spec.scalars, spec.options) for each in group)
    named = dict(zip(names, itertools.chain(*arguments), strict=True))
    for output in spec.outputs:
        del named[output.name]
    if (fault := broken_promise(spec, named)) is not None:
        raise ValueError(f"{built.name}: {fault}")


@functools.lru_cache(maxsize=256)
def _spec_of(built: Kernel) -> semantics.Kernel:
    manifest = read_manifest(built.folder)
    if manifest is None:
        raise RuntimeError(f"{built.folder} lacks the specs that it was built from; build it again")
    name = next(name for name in manifest.kernels if python_name(name) == built.name)
    return with_gradients(semantics.load_files([built.folder / manifest.kernels[name]["spec"]]), [name]).kernel(name)
