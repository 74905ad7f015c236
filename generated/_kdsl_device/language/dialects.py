"""What Triton and Gluon spell differently, so that one helper serves both. In Gluon, all its tiles have one layout."""

from typing import Any

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma


@triton.constexpr_function
def _has(type: Any, name: str) -> bool:
    return hasattr(type, name)


@triton.constexpr_function
def _swizzled(type: Any) -> Any:
    return gl.NVMMASharedLayout.get_default_for(list(type.shape), type.element_ty)


@triton.constexpr_function
def _in_each_warp(like: Any) -> Any:
    """Each warp has all 64 steps, so its scans need no barrier."""
    return gl.BlockedLayout([2], [32], [like.warps_per_cta[0] * like.warps_per_cta[1]], [0])


@triton.jit
def square(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The numbers of its rows, as a column and as a row."""
    if _has(tile.type, "layout"):
        i = gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))
        j = gl.arange(0, tile.shape[0], gl.SliceLayout(0, tile.type.layout))
    else:
        i, j = tl.arange(0, tile.shape[0]), tl.arange(0, tile.shape[0])
    return i[:, None], j[None, :]


@triton.jit
def laid_out_as(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    return gl.convert_layout(x, like.type.layout) if _has(x.type, "layout") else x


@triton.jit
def transposed(vector: tl.tensor) -> tl.tensor:
    return laid_out_as(vector.T, vector)


@triton.jit
def for_a_scan(column: tl.tensor) -> tl.tensor:
    if _has(column.type, "layout"):
        return gl.convert_layout(tl.reshape(column, (column.shape[0],)), _in_each_warp(column.type.layout))
    else:
        return tl.reshape(column, (column.shape[0],))


@triton.jit
def as_column(vector: tl.tensor, like: tl.tensor) -> tl.tensor:
    return _along(vector, like, 1)[:, None]


@triton.jit
def as_row(vector: tl.tensor, like: tl.tensor) -> tl.tensor:
    return _along(vector, like, 0)[None, :]


@triton.jit
def _along(vector: tl.tensor, like: tl.tensor, OTHER: tl.constexpr) -> tl.tensor:
    return gl.convert_layout(vector, gl.SliceLayout(OTHER, like.type.layout)) if _has(like.type, "layout") else vector


@gluon.jit
def _in_shared_memory(x: gl.base_value) -> Any:
    return x if _has(x.type, "alloc_shape") else gl.allocate_shared_memory(x.dtype, x.shape, _swizzled(x.type), x)


@gluon.jit
def _stored_for_wgmma(x: gl.tensor) -> Any:
    shared = _in_shared_memory(x)
    fence_async_shared()
    return shared


@triton.jit
def for_several_dots(x: tl.tensor) -> Any:
    """As their right operand."""
    return _stored_for_wgmma(x) if _has(x.type, "layout") else x


@gluon.jit
def wgmma_now(a: gl.base_value, b: gl.base_value, total: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Its operands may be in registers or in shared memory. `total` may be None."""
    if LAYOUT.warps_per_cta[1] == 1 and not _has(a.type, "alloc_shape"):
        left = gl.convert_layout(a, gl.DotOperandLayout(operand_index=0, parent=LAYOUT, k_width=2))
    else:
        left = _in_shared_memory(a)
    right = _in_shared_memory(b)
    if not (_has(b.type, "alloc_shape") and (_has(a.type, "alloc_shape") or LAYOUT.warps_per_cta[1] == 1)):
        fence_async_shared()
    if total is None:
        return warpgroup_mma(left, right, gl.full([a.shape[0], b.shape[1]], 0, gl.float32, LAYOUT), use_acc=False)
    else:
        return warpgroup_mma(left, right, total)


@triton.jit
def any_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if _has(a.type, "layout"):
        LAYOUT: tl.constexpr = a.type.layout
        return wgmma_now(a, b, total, LAYOUT)
    else:
        return tl.dot(a, b, total, input_precision=PRECISION)
