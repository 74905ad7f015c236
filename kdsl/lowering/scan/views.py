"""The descriptors, buffers and coordinates by which TMA moves a chunk's tiles."""

from kdsl.ir import ops
from kdsl.ir.values import Type, Value
from kdsl.lowering import warp_specialisation as ws
from kdsl.lowering.attention.keys import tma_rows
from kdsl.lowering.parameters import constant, descriptor, element_type, presence
from kdsl.lowering.scan.program import Bounds
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.body import TmaLoad
from kdsl.schedules.tma import View
from kdsl.semantics.expr import Load


def descriptor_of(view: View) -> Value:
    return descriptor(view, view.tensor.condition, guard=presence(view.tensor))[0]


def shape_of(view: View) -> tuple[Value, Value]:
    return constant("HEIGHT", view.block[-2]), constant("WIDTH", view.block[-1])


def buffer(slots: Value, view: View) -> Value:
    return ws.allocate(slots, element_type(view.tensor.element), *shape_of(view))


def rows_at(scope: Scope, load: TmaLoad, bounds: Bounds, feature: Value) -> Value:
    at = ops.call(Type(), "kl.clipped_rows", descriptor_of(load.view), *tma_rows(scope, load, *bounds), feature)
    return ops.hinted(f"{load.view.tensor.name}_at", at)


def tile_number(scope: Scope, place: Load, chunk: Value, leading: int | None = None) -> Value:
    """Among all those of a scratch tensor, so many chunks on from a place."""
    first, *others = map(scope, place.subscripts[:leading])
    number = first + chunk
    for subscript, size in zip(others, place.tensor.shape[1:], strict=False):
        number = number * scope(size) + subscript
    return ops.hinted("tile", number)
