"""Dots, in the precision that their operands' types promise. Those types also pick the tensor cores' instruction."""

from typing import Any

from kdsl.analysis.operands import without_tf32
from kdsl.ir import ops
from kdsl.ir.values import F32, FALSE, I32, NONE, Choice, Parameter, Type, Value, extents
from kdsl.lowering.parameters import DTYPES, constant
from kdsl.semantics import dtypes
from kdsl.semantics.expr import Expr
from kdsl.semantics.formula import gpu, where

FP8 = {name for name in dtypes.DTYPES if name.startswith("e")}
HALVES, BYTES = {"f16", "bf16"}, {"i8", "u8"}
_MOST_IMPRECISE = 128  # terms that an fp8 dot adds up before it promotes their sum to f32


def choices(tile: Value) -> set[str]:
    """The element types that a tile may have."""
    found = set[str]()
    for dtype in extents(tile.type.dtype or NONE):
        own = dtype.choices if isinstance(dtype, Parameter) else [name for name in DTYPES if DTYPES[name] is dtype]
        found.update(own or DTYPES)
    return found


def precision(left: Expr, right: Expr) -> Value:
    """The `input_precision` of operands that reach the dot as f32."""
    is_tf32 = without_tf32(left) is not left and without_tf32(right) is not right
    return constant("PRECISION", where(gpu.capability > 0, "tf32" if is_tf32 else "tf32x3", "ieee"))


def promoted(a: Value, b: Value, names: tuple[str, str]) -> tuple[Value, Value]:
    """Two operands, in types that the tensor cores multiply."""
    kinds = choices(a) | choices(b)
    is_shared = a.type.dtype is b.type.dtype and not isinstance(a.type.dtype, Choice)
    if kinds <= FP8 or (is_shared and kinds <= FP8 | HALVES | {"f32", "i8"}):
        return a, b
    first, second = ops.results(ops.call(Type(), "kl.promote", a, b), zip(names, (a.type, b.type), strict=True))
    return first, second


def dot(a: Value, b: Value, acc: Value | None, input_precision: Value, is_fast: Value = FALSE) -> Value:
    """`acc + a @ b` of promoted operands, with the options that their types may need."""
    left, right, depth = choices(a), choices(b), a.shape[1]
    is_narrow = (left | right) <= FP8 or (a.type.dtype is b.type.dtype and left <= FP8 | HALVES | {"i8"})
    is_narrow |= any(len(x) == 1 and x <= HALVES and y <= FP8 | BYTES | x for x, y in ((left, right), (right, left)))
    options: dict[str, Any] = {"input_precision": None if is_narrow else input_precision}
    if left & FP8 and right & FP8:
        terms = ops.choose(depth < _MOST_IMPRECISE, depth, _MOST_IMPRECISE)
        options["max_num_imprecise_acc"] = ops.choose(is_fast, None, terms)
    if "i8" not in left & right:
        return ops.dot(a, b, acc, F32, **options)
    if acc is None:
        return ops.dot(a, b, acc, None, **options)
    product = ops.dot(a, b, acc, None, **options, out_dtype=acc.type.dtype or ops.dtype_of(acc))
    if acc.type.dtype is not F32 and not any(isinstance(each.type.dtype, Choice) for each in (a, b)):
        return product
    # Under some options, a sum in f32 has two operands of i8.
    tests = (ops.dtype_of(tile).eq(dtype) for tile, dtype in ((a, DTYPES["i8"]), (b, DTYPES["i8"]), (acc, F32)))
    return ops.choose(ops.both(*tests), acc + ops.dot(a, b, None, I32).to(F32), product)
