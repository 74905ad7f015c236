"""Loads of windows along a row, which go an element at a time. Their subscripts are clamped, and they have no mask.

A mask takes three instructions for each such load. A clamp is shared by all the loads of a row or a column.
"""

from collections.abc import Collection

from kdsl.ir import ops
from kdsl.ir.values import TRUE, Value
from kdsl.lowering import memory
from kdsl.lowering.parameters import constant, pointer, presence
from kdsl.lowering.scope import Rule, Scope
from kdsl.semantics import build
from kdsl.semantics.expr import ZERO, Expr, Index, Load
from kdsl.transforms.flattening import Flat


def lower_clamped(loads: Collection[Load], otherwise: Rule, scope: Scope, node: Expr) -> Value:
    if node not in loads or not isinstance(node, Load):
        return otherwise(scope, node)
    tensor = node.tensor
    pointers = ops.hinted(f"{tensor.name}_ptrs", scope.spanning(_pointers(scope, node), node.reach))
    if any(scope.launch.tiling.dimensions.get(each) == len(pointers.shape) - 1 for each in node.subscripts[-1].axes):
        pointers = memory.along_rows(pointers)
    has_elements = constant(f"{tensor.name.upper()}_HAS_ELEMENTS", build.all_of(each > 0 for each in tensor.shape))
    value = ops.choose(presence(tensor), memory.load_from(scope, node, pointers, has_elements), 0.0)
    return ops.named(scope.name(node, memory.name_of(scope, node)), value, scope.comment(node))


def _pointers(scope: Scope, load: Load) -> Value:
    """A thread keeps one pointer for each row of its window, which all its planes and columns share."""
    rows, rest = list[Value](), list[Value]()
    for dimension, (subscript, size) in enumerate(zip(load.subscripts, load.tensor.shape, strict=True)):
        is_row = dimension < len(load.subscripts) - 1 and not isinstance(subscript, Index)
        (rows if is_row else rest).append(memory.offset_at(_clamped(scope, subscript, size), load.tensor, dimension))
    return sum(rows, pointer(load.tensor)) + sum(rest[:-1], rest[-1])


def _clamped(scope: Scope, subscript: Expr, size: Expr) -> Value:
    if subscript is ZERO:
        return scope(subscript)
    if isinstance(subscript, Index) and subscript.lo is ZERO and (subscript.hi is size or isinstance(subscript, Flat)):
        mask = scope.masks[subscript]
        return scope(subscript) if mask is TRUE else ops.where(mask, scope(subscript), 0)
    return ops.apply("tl.minimum", ops.apply("tl.maximum", scope.tensor(subscript), 0), scope(size) - 1)
