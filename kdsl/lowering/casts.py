"""The types that values are computed in, and the conversions to and from those that tensors hold."""

from kdsl.ir import ops
from kdsl.ir.values import BOOL, F32, I64, Value
from kdsl.lowering.parameters import INT, element_type
from kdsl.semantics import expr
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import Expr, Op, Reduce, element_of

BITCAST = ops.keyword("bitcast", True)
_FIXED = {expr.F32: F32, expr.I64: I64, expr.BOOL: BOOL, expr.INT: INT}


def dtype_of(node: Expr) -> Value:
    """Where a type variable decides it, that is the widest of the types that the value is made from."""
    if node.types in _FIXED:
        return _FIXED[node.types]
    dtypes, pending, seen = [INT], [node], {node}
    while pending:
        part = pending.pop()
        if (element := element_of(part)) is not None or len(part.types) == 1:
            dtypes.append(_FIXED[part.types] if element is None else element_type(element))
            continue
        dtypes += [I64] * (isinstance(part, Op) and part.op == "wide")
        operands = (part.body,) if isinstance(part, Reduce) else part.children
        pending += [each for each in operands if each not in seen and each.types != expr.BOOL]
        seen.update(operands)
    return ops.constexpr("kl.widest", *dict.fromkeys(dtypes))


def converted(value: Value, dtype: Value, function: str = "kl.convert") -> Value:
    """A tile as it was loaded, rounded to another type."""
    return ops.call(value.to(dtype).type, function, value, dtype)


def narrowed(value: Value, source: Expr, element: Element) -> Value:
    """A tensor, which is the value of `source`, rounded to an element type."""
    dtype = element_type(element)
    is_plain = element.value_types == expr.F32 if source.types == expr.F32 else set(element.choices) <= {"i32", "i64"}
    if is_plain and len(source.types) == 1:
        return value if dtype is F32 else value.to(dtype)
    return converted(value, dtype, "kl.narrow")


def widened(value: Value, element: Element) -> Value:
    if element.choices in (("f32",), ("i64",), ("bool",)):
        return value
    if element.value_types in (expr.F32, expr.INT, expr.I64):
        return value.to(_FIXED[element.value_types])
    return ops.elementwise("kl.widen", value, INT, dtype=ops.constexpr("kl.widest", element_type(element), INT))
