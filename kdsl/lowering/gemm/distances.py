"""Squared distances, from a GEMM's sums and those of its operands' squares."""

from kdsl.ir import ops
from kdsl.ir.values import F32, ONE, Type, Value, lift
from kdsl.lowering.gemm import axes
from kdsl.lowering.gemm.scheduler import Tile
from kdsl.lowering.scope import Scope
from kdsl.schedules.contract.distances import Distance
from kdsl.schedules.contract.model import Axis, Contraction

_TERMS = lift(16)  # at a time. More would take registers from the whole kernel.


class Squares:
    """The sums of the squares of each row of both operands, which a K loop carries."""

    def __init__(self, scope: Scope, tile: Tile) -> None:
        sides = {"row_squares": tile.height, "column_squares": tile.width}
        self.sums = [scope.builder.variable(name, ops.full((size,), 0, F32)) for name, size in sides.items()]

    def add(self, scope: Scope, *operands: Value) -> None:
        for total, tile in zip(self.sums, operands, strict=True):
            scope.builder.assign(total, total + ops.call(total.value.type, "kl.sum_of_squares", tile))


def distances(
    scope: Scope, body: Contraction, tile: Tile, node: Distance, products: Value, squares: Squares, *bounds: Value
) -> Value:
    """A tile's distances over a range of terms. Each turn sums one lane of each row again, while any needs that."""
    builder, summed = scope.builder, Axis(node.indices)
    in_range = scope.mask(body.rows.members + body.columns.members)
    total = builder.variable("distance", ops.call(products.type, "kl.distances", products, *squares.sums, in_range))
    with builder.loop_while(lambda: ops.any(total < 0), [total]):
        inner, lanes = scope.inner(), axes.lanes(tile.column, tile.width, 1)
        unknown = ops.where(total < 0, lanes, scope(body.columns.length))
        column = builder.let("column", ops.reduce("tl.min", unknown, 1, keep=True))
        axes.bind_axis(inner, body.columns, column, suffix="_again")
        again = builder.variable("again", ops.full((tile.height, _TERMS), 0, F32))
        with builder.loop(f"{summed.name}_again", *bounds, _TERMS, carries=[again]) as start:
            terms = inner.inner()
            axes.bind_axis(terms, summed, axes.lanes(start, _TERMS, 1), suffix="_term", is_summed=True)
            builder.assign(again, again + ops.where(terms.mask(summed.members), terms(node.body), 0.0))
        exact = ops.call(Type(F32, (tile.height, ONE)), "tl.sum", again, 1, keep_dims=True)
        builder.assign(total, ops.where(lanes.eq(column), exact, total))
    return total.value
