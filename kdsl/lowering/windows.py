"""Loads that go an element at a time: gathers, and windows along a row, which are clamped and have no mask.

A mask takes three instructions for each load of a window. A clamp is shared by all those of a row or a column.
"""

from collections.abc import Collection

from kdsl.ir import ops
from kdsl.ir.values import TRUE, Value
from kdsl.lowering import memory
from kdsl.lowering.parameters import constant, pointer, presence
from kdsl.lowering.scope import Rule, Scope
from kdsl.schedules.nest.alignment import lanes_along
from kdsl.semantics import build, expr
from kdsl.semantics.expr import ZERO, Expr, Index, Load, loads_in
from kdsl.semantics.formula import gpu, where
from kdsl.transforms.flattening import Flat

_RUN = constant("CLAIMED_RUN", where(gpu.capability > 0, 2, 1))  # AMD's passes take pointers apart, and their hints


def lower_clamped(loads: Collection[Load], otherwise: Rule, scope: Scope, node: Expr) -> Value:
    if node not in loads or not isinstance(node, Load):
        return otherwise(scope, node)
    tensor = node.tensor
    pointers = ops.hinted(f"{tensor.name}_ptrs", scope.spanning(_pointers(scope, node), node.reach))
    if any(scope.launch.tiling.dimensions.get(each) == len(pointers.shape) - 1 for each in node.subscripts[-1].axes):
        pointers = _along_rows(pointers)
    has_elements = constant(f"{tensor.name.upper()}_HAS_ELEMENTS", build.all_of(each > 0 for each in tensor.shape))
    value = ops.choose(presence(tensor), memory.load_from(scope, node, pointers, has_elements), 0.0)
    return ops.named(scope.name(node, memory.name_of(scope, node)), value, scope.comment(node))


def lower_gather(otherwise: Rule, scope: Scope, node: Expr) -> Value:
    """A load whose lanes are neighbours along no axis takes the layout of the tile's rows, as its subscripts have."""
    launch = scope.launch
    if not isinstance(node, Load) or not node.subscripts or not loads_in(node.subscripts[-1], skipping=node.axes):
        return otherwise(scope, node)
    dimensions = {launch.tiling.dimensions.get(each) for each in node.reach} - {None}
    has_runs = any(lanes_along(each, launch) for each in node.subscripts)
    if has_runs or len(dimensions) < 2 or launch.tiling.rank - 1 not in dimensions or node.tensor.optional:
        return otherwise(scope, node)
    pointers, mask = memory.access(scope, node, (), scope.live_rows.get(node, expr.TRUE))
    value = memory.load_from(scope, node, _along_rows(pointers), mask)
    return ops.named(scope.name(node, memory.name_of(scope, node)), value, scope.comment(node))


def _pointers(scope: Scope, load: Load) -> Value:
    """A thread keeps one pointer for each row of its window, which all its planes and columns share."""
    rows, rest = list[Value](), list[Value]()
    for dimension, (subscript, size) in enumerate(zip(load.subscripts, load.tensor.shape, strict=True)):
        is_row = dimension < len(load.subscripts) - 1 and not isinstance(subscript, Index)
        (rows if is_row else rest).append(memory.offset_at(_clamped(scope, subscript, size), load.tensor, dimension))
    return sum(rows, pointer(load.tensor)) + sum(rest[:-1], rest[-1])


def _along_rows(pointers: Value) -> Value:
    """Where no axis is contiguous, Triton 3.6 lays a warp's threads along the first, and no load is coalesced.

    So it is told of runs along the last. Told too that they are aligned only to a byte, it still loads one by one.
    """
    ones = (1,) * len(pointers.shape)
    unaligned = ops.call(pointers.type, "tl.multiple_of", pointers, ones)
    hinted = ops.call(pointers.type, "tl.max_contiguous", unaligned, (*ones[1:], _RUN))
    return ops.choose(pointers.shape[-1] > 1, hinted, pointers)  # a tile of one becomes a scalar, which the hints break


def _clamped(scope: Scope, subscript: Expr, size: Expr) -> Value:
    if subscript is ZERO:
        return scope(subscript)
    if isinstance(subscript, Index) and subscript.lo is ZERO and (subscript.hi is size or isinstance(subscript, Flat)):
        mask = scope.masks[subscript]
        return scope(subscript) if mask is TRUE else ops.where(mask, scope(subscript), 0)
    return ops.apply("tl.minimum", ops.apply("tl.maximum", scope.tensor(subscript), 0), scope(size) - 1)
