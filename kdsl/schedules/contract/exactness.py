"""Which values a 16-bit float holds exactly."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from kdsl.analysis.intervals import limits
from kdsl.analysis.lookup_tables import LookupTable, as_table
from kdsl.analysis.operands import DualLoad, element_in_dot, unwidened
from kdsl.schedules.contract.packing import BitFields, Repeat
from kdsl.semantics import build
from kdsl.semantics.dtypes import DTYPES, TYPE_CLASSES, Element
from kdsl.semantics.expr import Cast, Const, Expr, Load, Op
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.prover import Prover

# Significant bits, and the exponent of the least subnormal number.
_FP8_FORMATS = {"e4m3": (4, -9), "e5m2": (3, -16), "e4m3fnuz": (4, -10), "e5m2fnuz": (3, -17)}
_FORMATS = {"f32": (24, -149), "f16": (11, -24), "bf16": (8, -133), **_FP8_FORMATS}
_EXACT_IN_HALF = 256  # bf16 holds every integer up to this
_BEYOND_F32 = 128  # 2 to this is infinite


@dataclass(frozen=True)
class Digits:
    """Every finite value is an integer up to `most` times a power of two, which is at least 2 ** `finest`."""

    most: float
    finest: float
    largest: float

    def __mul__(self, other: Digits) -> Digits:
        return Digits(self.most * other.most, self.finest + other.finest, self.largest * other.largest)

    def fit(self, name: str) -> bool:
        bits, finest = _FORMATS[name]
        return self.most <= 2**bits and self.finest >= finest and self.largest <= DTYPES[name].max


class RoundingError(Cast):
    """What a product of two 16-bit floats loses when it is rounded. The value is `a * b - rounded`."""


def exact_pieces(factors: list[Expr], element: Element) -> list[Expr]:
    """At most two values of a 16-bit type that add up to the product of one or two factors, or else none.

    bf16 has the range of f32, so only its digits are counted.
    """
    if not all(is_exact(each, element) for each in factors):
        return []
    if len(factors) == 1:
        return factors if _own_element(factors[0]) else [Cast(element, build.as_float(factors[0]))]
    product = build.op("*", *map(build.as_float, factors))
    rounded, needed = Cast(element, product), digits(factors[0]) * digits(factors[1])
    if all(needed.fit(name) or (name == "bf16" and needed.most <= _EXACT_IN_HALF) for name in element.choices):
        return [rounded]
    return [rounded, RoundingError(element, product - rounded)] if element.choices == ("bf16",) else []


def half_factors(node: Cast) -> tuple[Expr, ...] | None:
    """The one or two values whose product the cast rounds, if 16-bit arithmetic on them gives the same bits."""
    element, value = node.element, unwidened(node.value.children[0] if isinstance(node, RoundingError) else node.value)
    if element.choices == ("f32",) or not set(element.choices) <= set(TYPE_CLASSES["float"]):
        return None
    factors = tuple(map(unwidened, value.args)) if isinstance(value, Op) and value.op == "*" else (value,)
    is_narrow = isinstance(value, LookupTable) or all(each.axes and is_exact(each, element) for each in factors)
    return factors if is_narrow else None


def is_exact(node: Expr, element: Element) -> bool:
    """Whether rounding to a floating type never changes the node."""
    if isinstance(node, Op) and node.op in ("maximum", "minimum", "abs", "neg") and not node.is_integer:
        return all(is_exact(each, element) for each in node.args)
    return _own_element(node) == element or all(map(digits(node).fit, element.choices))


def digits(node: Expr) -> Digits:
    node = unwidened(node)
    if (element := _own_element(node)) is not None and not node.is_integer:
        return _widest(map(_of_type, element.choices))
    match node:
        case Repeat(value) if not isinstance(node, BitFields):
            return digits(value)
        case Const(number) if math.isfinite(size := abs(float(number))):
            numerator, denominator = size.as_integer_ratio()
            return Digits(numerator // (numerator & -numerator or 1), 1 - denominator.bit_length(), size)
        case _ if node.is_integer:
            most = max(map(abs, limits(node)))
            return Digits(most, 0, most)
        case _ if table := (node if isinstance(node, LookupTable) else as_table(node)):
            return _widest(map(digits, table.entries))
        case Op("exp2", (Op("float", (exponent,)),)) if exponent.is_integer:
            least, greatest = limits(exponent)
            return Digits(1, least, 2.0 ** max(min(greatest, _BEYOND_F32 - 1), 0))
    return Digits(math.inf, -math.inf, math.inf)


def _of_type(name: str) -> Digits:
    if name not in _FORMATS:
        most = max(-DTYPES[name].min, DTYPES[name].max)
        return Digits(most, 0, most)
    bits, finest = _FORMATS[name]
    return Digits(2**bits - 1, finest, DTYPES[name].max)


def _own_element(node: Expr) -> Element | None:
    match node := unwidened(node):
        case Cast(element):
            return element
        case Load(tensor) | DualLoad(_, Load(tensor)) | LookupTable(_, (Load(tensor), *_)):
            return tensor.element
        case Repeat(value) if not isinstance(node, BitFields):
            return _own_element(value)
    return None


def _widest(kinds: Iterable[Digits]) -> Digits:
    most, finest, largest = zip(*((each.most, each.finest, each.largest) for each in kinds), strict=True)
    return Digits(max(most), min(finest), max(largest))


def is_small_integer(node: Expr, prover: Prover) -> bool:
    """Whether the node is an integer that every floating type of 16 bits or more holds exactly."""
    if not node.is_integer:
        return False
    if isinstance(node, Load | Cast):
        return all(DTYPES[choice].size == 1 for choice in element_in_dot(node).choices)
    return all(prover.nonnegative(polynomial(node) * sign + _EXACT_IN_HALF) for sign in (1, -1))
