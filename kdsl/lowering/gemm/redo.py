"""Sums that are worked out again, because a term that their condition leaves out was multiplied by 0."""

from kdsl.ir import ops
from kdsl.ir.values import F32, Value
from kdsl.lowering.gemm import axes
from kdsl.lowering.scope import Scope
from kdsl.schedules.contract.model import Axis
from kdsl.semantics import build, expr
from kdsl.semantics.expr import Reduce

WHY_REDONE = "A NaN may come from a term that the condition leaves out, so such a tile is summed again term by term."


def without_false_nans(scope: Scope, axis: Axis, matmul: Reduce, old: Value, bounds: tuple[Value, Value]) -> Value:
    """Only the NaNs are replaced, or a row's bits would depend on the other rows of its tile."""
    builder, dtype = scope.builder, old.type.dtype or F32
    # Plain zeros would get a layout in which each thread has an address for every row.
    again = builder.variable("again", ops.where(old.ne(old), 0.0 if dtype is F32 else 0, old))
    with builder.loop(f"{axis.name}_term", *bounds, carries=[again]) as at:
        inner = scope.inner()
        point = {axis.members[0]: at} if axis.is_ragged else axes.digits(scope, axis.members, at, True)
        for index, digit in point.items():
            inner.bind(index, ops.named(index.name, digit))
        term = inner(build.select(matmul.predicate, matmul.body, expr.ZERO))
        builder.assign(again, (again + term).to(dtype))
    return ops.where(old.ne(old), again.value, old)
