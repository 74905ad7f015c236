"""Weights by values of 8 bits, which a few rows' dot would otherwise take from shared memory one byte at a time."""

from kdsl.analysis.operands import stored_operand, without_tf32
from kdsl.ir import ops
from kdsl.ir.values import ZERO, Type, Value
from kdsl.lowering.attention.operands import weighted_sum
from kdsl.lowering.casts import converted
from kdsl.lowering.memory import access
from kdsl.lowering.parameters import constant, element_type
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.body import Stream, Sum, Weights
from kdsl.semantics.expr import Cast


def weighted_pairs(outer: Scope, stream: Stream, weights: Weights, total: Sum, p: Value, acc: Value) -> Value:
    """`acc + p @ values`, by one dot for the even features and one for the odd."""
    assert total.value is not None and total.feature is not None
    scope, feature, value, load = outer.inner(), total.feature, without_tf32(total.value), stored_operand(total.value)
    assert load is not None
    scope.bind(feature, ZERO)
    block, name = scope.block(feature), load.tensor.name
    is_even = constant(f"EVEN_{feature.name.upper()}", scope.launch.tiles[feature] <= feature.hi)
    loaded = ops.read(
        Type(),
        "kl.load_even_and_odd",
        *access(scope, load, [stream.key], stream.live),
        scope(feature.hi),
        block,
        is_even,
    )
    half = Type(element_type(load.tensor.element), (scope.block(stream.key), block // 2))
    values = ops.results(loaded, [(f"{name}_even", half), (f"{name}_odd", half)])
    if isinstance(value, Cast):
        values = [converted(each, element_type(value.element)) for each in values]
    half = Type(acc.type.dtype, (acc.shape[0], block // 2))
    sums = ops.results(ops.call(Type(), "kl.even_and_odd", acc), [("acc_even", half), ("acc_odd", half)])
    products = (weighted_sum(weights, total, p, *each) for each in zip(values, sums, strict=True))
    return ops.call(acc.type, "tl.interleave", *products)
