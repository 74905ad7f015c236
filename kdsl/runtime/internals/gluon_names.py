"""The parts of Triton's Gluon dialect whose names differ between versions."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

from kdsl.runtime.internals.wide_wgmma import MARK


@builtin
def _tma_reduce_add(descriptor: Any, coordinates: Any, tile: Any, _semantic: Any = None) -> None:
    """Triton 3.6 has the operation, and no function for it."""
    at = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, at, tile.handle)


add_out = getattr(tma, "async_atomic_add", _tma_reduce_add)
copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_out = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
copy_lanes = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
# Whether a view of shared memory may be reinterpreted as a larger one.
VIEWS_MAY_GROW = gl.constexpr(not hasattr(gl.shared_memory_descriptor, "reinterpret"))
WIDENS = gl.constexpr(f"{MARK} $0")  # as inline assembly, which must have a result
