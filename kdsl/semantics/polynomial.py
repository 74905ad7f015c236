"""Integer expressions as sums of products, so that equal ones compare equal.

Whatever is not a sum or a product is an atom. A shape's exact `/` gives negative powers and fractions.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction

from kdsl.semantics.expr import Const, Expr, Load, Op, cached_on_node

Monomial = frozenset[tuple[Expr, int]]
_UNIT: Monomial = frozenset()
# A product that would pass these stays an atom.
_MOST_TERMS = 64
_LARGEST_FACTOR = 2**64
_HIGHEST_POWER = 4


class Polynomial:
    __slots__ = ("_atoms", "_hash", "terms")

    def __init__(self, terms: Mapping[Monomial, Fraction | int]) -> None:
        self.terms = {monomial: factor for monomial, factor in terms.items() if factor}
        self._atoms: frozenset[Expr] | None = None
        self._hash = 0

    @staticmethod
    def constant(value: Fraction | int) -> Polynomial:
        return Polynomial({_UNIT: value})

    @staticmethod
    def atom(node: Expr) -> Polynomial:
        return Polynomial({frozenset({(node, 1)}): 1})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        self._hash = self._hash or hash(frozenset(self.terms.items()))
        return self._hash

    def __add__(self, other: Polynomial | int, sign: int = 1) -> Polynomial:
        terms = dict(self.terms)
        for monomial, factor in other.terms.items() if isinstance(other, Polynomial) else ((_UNIT, other),):
            terms[monomial] = terms.get(monomial, 0) + sign * factor
        return Polynomial(terms)

    def __neg__(self) -> Polynomial:
        return self * -1

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        return self.__add__(other, -1)

    def __mul__(self, other: Polynomial | int) -> Polynomial:
        if isinstance(other, int):
            return Polynomial({monomial: factor * other for monomial, factor in self.terms.items()})
        terms: dict[Monomial, Fraction | int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = _multiply(left, right) if left and right else left or right
                terms[monomial] = terms.get(monomial, 0) + a * b
        return Polynomial(terms)

    @property
    def atoms(self) -> frozenset[Expr]:
        if self._atoms is None:
            self._atoms = frozenset(atom for monomial in self.terms for atom, _ in monomial)
        return self._atoms

    @property
    def is_integral(self) -> bool:
        """Whether it has no fractions or negative powers, and so is an integer whatever its atoms are."""
        whole_factors = all(factor.denominator == 1 for factor in self.terms.values())
        return whole_factors and all(power > 0 for monomial in self.terms for _, power in monomial)

    @property
    def offset(self) -> Fraction | int:
        return self.terms.get(_UNIT, 0)

    def summands(self) -> list[Polynomial]:
        return [Polynomial({monomial: factor}) for monomial, factor in self.terms.items()]

    def reciprocal(self) -> Polynomial | None:
        """1 / self, if that is one term."""
        if len(self.terms) != 1:
            return None
        ((monomial, factor),) = self.terms.items()
        inverse = factor if abs(factor) == 1 else 1 / Fraction(factor)
        return Polynomial({frozenset((atom, -power) for atom, power in monomial): inverse})

    def is_multiple_of(self, divisor: Polynomial) -> bool:
        inverse = divisor.reciprocal()
        return self == divisor or (inverse is not None and (self * inverse).is_integral)

    def powers_of(self, atom: Expr) -> set[int]:
        return {power for monomial in self.terms for each, power in monomial if each is atom}

    def split(self, atom: Expr) -> tuple[Polynomial, Polynomial]:
        """(a, b) such that this is a * atom + b. The atom must appear to the first power only."""
        factor = (atom, 1)
        slope = {monomial - {factor}: value for monomial, value in self.terms.items() if factor in monomial}
        return Polynomial(slope), Polynomial({m: value for m, value in self.terms.items() if factor not in m})

    def shifted(self, atom: Expr, amount: int) -> Polynomial:
        """This with `atom + amount` in place of the atom, unless the atom's power is negative or high."""
        if not amount or not all(0 < power <= _HIGHEST_POWER for power in self.powers_of(atom)):
            return self
        terms: dict[Monomial, Fraction | int] = {}
        for monomial, factor in self.terms.items():
            power = dict(monomial).get(atom, 0)
            for lost in range(power + 1):
                lower = _multiply(monomial, [(atom, -lost)])
                terms[lower] = terms.get(lower, 0) + factor * math.comb(power, lost) * amount**lost
        return Polynomial(terms) if len(terms) <= 4 * _MOST_TERMS else self

    def map_atoms(self, change: Callable[[Expr], Expr]) -> Polynomial:
        result = Polynomial({})
        for monomial, factor in self.terms.items():
            result += Polynomial({_multiply(_UNIT, ((change(atom), power) for atom, power in monomial)): factor})
        return result


@cached_on_node
def sort_key(atom: Expr) -> str:
    """Text to order nodes by, which is the same in every process."""
    label = [getattr(atom, name, None) for name in ("name", "op", "kind", "tag", "element")]
    label += [atom.value] if isinstance(atom, Const) else [atom.tensor.name] if isinstance(atom, Load) else []
    text = repr((type(atom).__name__, label, [sort_key(child) for child in atom.children]))
    return f"{label[0]}/{zlib.crc32(text.encode()):08x}"


@cached_on_node
def polynomial(node: Expr) -> Polynomial:
    match node:
        case Const(int(value)):
            return Polynomial.constant(value)
        case Op("+", (a, b)):
            return polynomial(a) + polynomial(b)
        case Op("-", (a, b)):
            return polynomial(a) - polynomial(b)
        case Op("wide" | "saturate", (a,)):
            return polynomial(a)
        case Op("neg", (a,)):
            return -polynomial(a)
        case Op("*", (a, b)) if _is_small_product(polynomial(a), polynomial(b)):
            return polynomial(a) * polynomial(b)
        case Op("**", (a, Const(int(power)))) if 1 <= power <= _HIGHEST_POWER:
            return polynomial(functools.reduce(lambda product, _: Op("*", (product, a)), range(power - 1), a))
        case Op("exact_div", (a, b)) if (inverse := polynomial(b).reciprocal()) is not None:
            return polynomial(a) * inverse
        case Op("<<", (a, Const(int(bits)))) if 0 <= bits < 63:
            return polynomial(a) * (1 << bits)
        case Op(">>", (a, Const(int(bits)))) if 0 <= bits < 63:
            return Polynomial.atom(Op("//", (a, Const(2**bits))))
        case Op("&", (a, Const(int(mask)))) if mask >= 0 and mask & (mask + 1) == 0:
            return Polynomial.atom(Op("%", (a, Const(mask + 1))))
    return Polynomial.atom(node)


def _is_small_product(a: Polynomial, b: Polynomial) -> bool:
    factors = (*a.terms.values(), *b.terms.values())
    return len(a.terms) * len(b.terms) <= _MOST_TERMS and all(abs(f.numerator) <= _LARGEST_FACTOR for f in factors)


def _multiply(left: Monomial, right: Iterable[tuple[Expr, int]]) -> Monomial:
    powers = dict(left)
    for atom, power in right:
        powers[atom] = powers.get(atom, 0) + power
    return frozenset((atom, power) for atom, power in powers.items() if power)
