"""Builds the tile IR's values, each with its type."""

import functools
from collections.abc import Iterable, Mapping
from typing import TypeVar

from kdsl.ir import values
from kdsl.ir.values import FALSE, I32, ONE, TRUE, Named, Operand, Syntax, Type, Value, broadcast, lift, operator
from kdsl.semantics.expr import Tensor
from kdsl.semantics.printing import PRECEDENCE

K = TypeVar("K")


def _arguments(args: Iterable[Operand], keywords: dict[str, Operand]) -> tuple[Value, ...]:
    """A keyword that is None is left out."""
    return *map(lift, args), *[keyword(name, value) for name, value in keywords.items() if value is not None]


@functools.lru_cache(256)
def tensor_parameters(tensor: Tensor) -> tuple[values.Parameter, ...]:
    """Its pointer, and then its strides."""
    strides = [f"{tensor.name}_stride_{at}" for at in range(len(tensor.shape))]
    pointer = values.Parameter(Type(values.POINTER), (), f"{tensor.name}_ptr", "pointer", tensor, ())
    return pointer, *(values.Parameter(Type(I32), (), name, "stride", tensor, ()) for name in strides)


def keyword(name: str, value: Operand) -> Value:
    return Syntax(Type(), (lift(value),), f"{name}={{}}")


def call(type: Type, function: str, /, *args: Operand, **keywords: Operand) -> Value:
    return values.Call(type, _arguments(args, keywords), function)


def elementwise(function: str, *args: Operand, dtype: Value | None = None) -> Value:
    lifted = tuple(map(lift, args))
    return values.Elementwise(broadcast(lifted, dtype), lifted, function)


def apply(spelling: str, *args: Operand) -> Value:
    """An operator, or else an elementwise function."""
    return operator(spelling, *args) if spelling in PRECEDENCE else elementwise(spelling, *args)


def constexpr(function: str, *args: Operand) -> Value:
    return values.ConstexprCall(Type(), tuple(map(lift, args)), function)


def effect(function: str, *args: Operand, type: Type | None = None) -> Value:
    return values.Effect(type or Type(), tuple(map(lift, args)), function)


def read(type: Type, function: str, /, *args: Operand, **keywords: Operand) -> Value:
    """A call that reads memory."""
    return values.Load(type, _arguments(args, keywords), function)


def named(name: str, value: Operand, comment: str = "") -> Value:
    """In a local. A compile-time value gets one only under a name in capitals."""
    value = lift(value)
    if is_local(value) or not value.args or (value.is_constexpr and not name.isupper()):
        return value
    return Named(value.type, value.args if isinstance(value, Named) else (value,), name, comment, False)


def hinted(name: str, value: Value, comment: str = "") -> Value:
    """With a name for its local, should it need one."""
    if isinstance(value, (Named, values.Item)) or not value.args:
        return value
    return Named(value.type, (value,), name, comment, True)


def guarded(value: Value, guard: Value) -> Value:
    return value if guard is TRUE else values.Guarded(value.type, (value,), guard)


def is_local(value: Value) -> bool:
    return not value.is_hint if isinstance(value, Named) else isinstance(value, (values.Definition, values.Item))


def results(value: Value, parts: Iterable[tuple[str, Type]], comment: str = "") -> list[Value]:
    return [*values.Results(Type(), (value,), tuple(parts), comment).items]


def choose(condition: Value, then: Operand, otherwise: Operand) -> Value:
    """At compile time. Where the sides' extents differ, the result's are choices too."""
    a, b = _taken(lift(then), condition, 1), _taken(lift(otherwise), condition, 2)
    if a is b or condition in (TRUE, FALSE):
        return b if condition is FALSE else a
    shape = tuple(choose(condition, x, y) for x, y in zip(*values.aligned(a.shape, b.shape), strict=True))
    dtype = choose(condition, a.type.dtype, b.type.dtype) if a.is_tensor and b.is_tensor else broadcast((a, b)).dtype
    type = Type(None if dtype is values.NONE else dtype, shape, a.type.layout or b.type.layout)
    return values.Choice(type, (condition, a, b))


def _taken(value: Value, condition: Value, side: int) -> Value:
    return value.args[side] if isinstance(value, values.Choice) and value.args[0] is condition else value


def where(condition: Operand, then: Operand, otherwise: Operand) -> Value:
    args = lift(condition), lift(then), lift(otherwise)
    return values.Call(broadcast(args), args, "tl.where")


def cast(value: Operand, dtype: Value) -> Value:
    """Unlike `to`, it takes a Python number too."""
    return call(broadcast([lift(value)], dtype), "tl.cast", value, dtype)


def minimum(a: Operand, b: Operand) -> Value:
    return elementwise("tl.minimum", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    return elementwise("tl.maximum", a, b)


def all_of(masks: Iterable[Value]) -> Value:
    return functools.reduce(Value.__and__, dict.fromkeys(masks), TRUE)


def both(*conditions: Value) -> Value:
    """Python's `and`, which stops at a compile-time condition that fails."""
    left = [each for each in conditions if each is not TRUE]
    return FALSE if FALSE in left else functools.reduce(functools.partial(operator, "and"), left) if left else TRUE


def either(a: Value, b: Value) -> Value:
    return b if a is FALSE else a if b is FALSE else operator("or", a, b)


def negated(condition: Value) -> Value:
    """Python's `not`, for a compile-time condition."""
    if isinstance(condition, values.Operator) and condition.op == "not":
        return condition.args[0]
    return {TRUE: FALSE, FALSE: TRUE}.get(condition) or operator("not", condition)


def full(shape: tuple[Value, ...], value: Operand, dtype: Value, layout: Value | None = None) -> Value:
    type, dialect = Type(dtype, shape, layout), "gl" if layout else "tl"
    if isinstance(value, int | float) and value == 0:
        return call(type, f"{dialect}.zeros", shape, dtype, *filter(None, [layout]))
    return call(type, f"{dialect}.full", shape, value, dtype, *filter(None, [layout]))


PROGRAM, PROGRAMS = (call(Type(I32), each, 0) for each in ("tl.program_id", "tl.num_programs"))


def program_id(dtype: Value) -> Value:
    return PROGRAM.to(dtype)


def lanes(count: Value, dtype: Value, dimension: int = 0, rank: int = 1, layout: Value | None = None) -> Value:
    """0, 1, ... along one dimension of a tile."""
    if layout is None:
        return expand(call(Type(I32, (count,)), "tl.arange", 0, count).to(dtype), dimension, rank)
    shape = tuple(count if each == dimension else ONE for each in range(rank))
    if rank == 1:
        return call(Type(I32, shape, layout), "gl.arange", 0, count, layout).to(dtype)
    return call(Type(dtype, shape, layout), "hopper.lanes", count, dimension, layout, dtype)


def expand(vector: Value, dimension: int, rank: int = 2) -> Value:
    """Lays a vector along one dimension of a tile."""
    if rank == 1:
        return vector
    shape = tuple(vector.shape[0] if each == dimension else ONE for each in range(rank))
    slices = ", ".join(":" if each == dimension else "None" for each in range(rank))
    return Syntax(Type(vector.type.dtype, shape), (vector,), f"{{}}[{slices}]")


def broadcast_to(value: Value, shape: tuple[Value, ...]) -> Value:
    """Unless it has those extents under every setting of the options."""
    if all(wanted in (own, ONE) for own, wanted in zip(*values.aligned(value.shape, shape), strict=True)):
        return value
    return call(Type(value.type.dtype, shape, value.type.layout), "tl.broadcast_to", value, shape)


def transposed(tile: Value) -> Value:
    return Syntax(Type(tile.type.dtype, tile.shape[::-1]), (tile,), "{}.T")


def item(parts: Value, at: Operand, type: Type) -> Value:
    """Of a tuple."""
    return Syntax(type, (parts, lift(at)), "{}[{}]")


def retyped(value: Value, type: Type) -> Value:
    """Where its extents are known to equal others."""
    return Syntax(type, (value,), "{}")


def dtype_of(value: Value) -> Value:
    """As Triton finds it."""
    return Syntax(Type(), (value,), "{}.dtype")


def reduce(function: str, tile: Value, dimension: int | None = None, keep: bool = False) -> Value:
    """Along one dimension, or else all."""
    if dimension is None:
        return call(Type(tile.type.dtype), function, tile)
    shape = (*tile.shape[:dimension], *[ONE] * keep, *tile.shape[dimension + 1 :])
    return call(Type(tile.type.dtype, shape), function, tile, dimension, keep_dims=keep or None)


def any(flags: Value) -> Value:
    return reduce("kl.any", flags)


def unravel(position: Value, counts: Mapping[K, Value]) -> dict[K, Value]:
    """A position's digits, the last running fastest. The first one's count goes unused."""
    digits, keys = {}, list(counts)
    for key in reversed(keys[1:]):
        digits[key], position = position % counts[key], position // counts[key]
    return {key: digits.get(key, position) for key in keys}


def load(pointers: Value, mask: Value, dtype: Value, **keywords: Operand) -> Value:
    if mask is TRUE:
        return read(broadcast([pointers], dtype), "tl.load", pointers, **keywords | {"other": None})
    return read(broadcast([pointers, mask], dtype), "tl.load", pointers, mask, **keywords)


def dot(
    a: Value, b: Value, acc: Value | None, dtype: Value | None, function: str = "tl.dot", **keywords: Operand
) -> Value:
    args = _arguments(filter(None, (a, b, acc)), keywords)
    return values.Dot(acc.type if acc else Type(dtype, (a.shape[0], b.shape[-1])), args, function)
