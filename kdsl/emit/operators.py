"""The language's operators, literals and casts as Triton text."""

import functools
import math
from collections.abc import Callable

from kdsl.semantics import printing
from kdsl.semantics.dtypes import DTYPES, Element
from kdsl.semantics.expr import F32, I64, INT, ZERO, Const, Expr, Op
from kdsl.semantics.ops import OPS
from kdsl.semantics.printing import Text, call
from kdsl.semantics.prover import Prover

ATOM = printing.PRECEDENCE["atom"]
_SMALLEST_NORMAL = 2.0**-126
_LONGEST_WRITTEN_POWER = 4


def literal(node: Const) -> Text:
    """Triton would make an f64 or a u32 of a number that is outside the usual range."""
    value = node.value
    if isinstance(value, float):
        if math.isnan(value) or abs(value) > DTYPES["f32"].max * (1 + 2**-25):
            return Text(f'float("{value * math.inf}")')
        value = math.copysign(min(abs(value), DTYPES["f32"].max), value)
        if 0 < abs(value) < _SMALLEST_NORMAL:
            return call("tl.full", "()", repr(value), "tl.float32")
    if node.types == I64:
        return call("tl.full", "()", repr(value), "tl.int64")
    return Text(f'"{value}"') if isinstance(value, str) else printing.literal(repr(value))


def method(value: Text, name: str, *args: str) -> Text:
    return call(f"{value.at_least(ATOM)}.{name}", *args)


def both(conditions: list[Text]) -> Text | None:
    distinct = list(dict.fromkeys(conditions))
    return functools.reduce(lambda a, b: printing.apply("&", a, b), distinct) if distinct else None


def narrowed(value: Text, source: Expr, element: Element, dtype: str) -> Text:
    """A tensor rounded to an element type."""
    plain = element.value_types == F32 if source.types == F32 else set(element.choices) <= {"i32", "i64"}
    if plain and len(source.types) == 1:
        return value if element.name == "f32" and element.is_fixed else method(value, "to", dtype)
    return call("kl.narrow", value, dtype)


def widened(value: Text, element: Element, int_type: str) -> Text:
    if element.choices in (("f32",), ("i64",), ("bool",)):
        return value
    if (dtype := {F32: "tl.float32", INT: int_type, I64: "tl.int64"}.get(element.value_types)) is not None:
        return method(value, "to", dtype)
    return call("kl.widen", value, int_type)


def operation(node: Op, text: Callable[[Expr], Text], tensor: Callable[[Expr], Text], prover: Prover) -> Text:
    """`text` may give a Python number. `tensor` never does."""
    name, first, last = node.op, node.args[0], node.args[-1]
    plain = OPS[name].triton or name
    match name:
        case "not":
            return printing.apply("~", tensor(first))
        case "tf32":
            return text(first)
        # Python would raise on these, even in a branch that the options do not take.
        case "<<" | ">>" if node.is_static and not prover.nonnegative(last):
            return printing.apply(name, tensor(first), tensor(last))
        case "//" | "%" | "cdiv" if node.is_static and node.is_integer and not prover.less(ZERO, last):
            return call(plain, tensor(first), text(last))
        case "//" | "%" | "cdiv" if node.is_integer and prover.nonnegative(first) and _is_plain_divisor(last, prover):
            return printing.apply("tl.cdiv" if name == "cdiv" else name, text(first), text(last))
        case "//" | "%" | "cdiv":
            return call(plain, tensor(first), text(last))
        case "maximum" | "minimum":
            return call(f"{'tl' if node.is_integer else 'kl'}.{name}", text(first), text(last))
        case "floor" | "ceil" | "round" if node.types != F32:
            return call("kl.whole", tensor(first), f'"{name}"')
        case "**" if (times := written_out_power(node)) is not None:
            power = functools.reduce(lambda a, b: printing.apply("*", a, b), [tensor(first)] * abs(times))
            return power if times > 0 else printing.apply("/", Text("1.0"), power)
        case "div_rn" if last.reach < first.reach:
            return call("kl.divide", tensor(first), tensor(last))
        case "/" if first.is_static and last.is_static:  # Python would raise on a zero
            return printing.apply("/", text(first), tensor(last))
    return printing.apply(plain, *map(text if plain in printing.PRECEDENCE else tensor, node.args))


def _is_plain_divisor(divisor: Expr, prover: Prover) -> bool:
    """Not negative, and never a 0 that only turns up at run time. Sizes that divide are compile-time constants."""
    return prover.nonnegative(divisor) if divisor.is_static else prover.less(ZERO, divisor)


def written_out_power(node: Op) -> int | None:
    exponent = node.args[-1]
    if (
        node.op == "**"
        and isinstance(exponent, Const)
        and exponent.value in range(-_LONGEST_WRITTEN_POWER, 1 + _LONGEST_WRITTEN_POWER)
    ):
        return int(exponent.value) or None
    return None
