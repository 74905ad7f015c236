"""Integer expressions as sums of products, so that equal ones compare equal.

Whatever is not a sum or a product is an atom. A shape's exact `/` gives negative powers and fractions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction

from kdsl.semantics.expr import Const, Expr, Op

Monomial = frozenset[tuple[Expr, int]]
_UNIT: Monomial = frozenset()
_MOST_TERMS = 64  # a larger product stays an atom


class Polynomial:
    def __init__(self, terms: Mapping[Monomial, Fraction | int]) -> None:
        self.terms = {monomial: factor for monomial, factor in terms.items() if factor}

    @staticmethod
    def constant(value: Fraction | int) -> Polynomial:
        return Polynomial({_UNIT: value})

    @staticmethod
    def atom(node: Expr) -> Polynomial:
        return Polynomial({frozenset({(node, 1)}): 1})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __add__(self, other: Polynomial | int) -> Polynomial:
        terms = dict(self.terms)
        for monomial, factor in _lift(other).terms.items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return Polynomial(terms)

    def __neg__(self) -> Polynomial:
        return Polynomial({monomial: -factor for monomial, factor in self.terms.items()})

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial | int) -> Polynomial:
        terms: dict[Monomial, Fraction | int] = {}
        for left, a in self.terms.items():
            for right, b in _lift(other).terms.items():
                monomial = _multiply(left, right)
                terms[monomial] = terms.get(monomial, 0) + a * b
        return Polynomial(terms)

    @property
    def atoms(self) -> set[Expr]:
        return {atom for monomial in self.terms for atom, _ in monomial}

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
        return Polynomial({frozenset((atom, -power) for atom, power in monomial): 1 / Fraction(factor)})

    def powers_of(self, atom: Expr) -> set[int]:
        return {power for monomial in self.terms for each, power in monomial if each is atom}

    def split(self, atom: Expr) -> tuple[Polynomial, Polynomial]:
        """(a, b) such that this is a * atom + b. The atom must appear to the first power only."""
        factor = (atom, 1)
        slope = {monomial - {factor}: value for monomial, value in self.terms.items() if factor in monomial}
        return Polynomial(slope), Polynomial({m: value for m, value in self.terms.items() if factor not in m})

    def map_atoms(self, change: Callable[[Expr], Expr]) -> Polynomial:
        result = Polynomial({})
        for monomial, factor in self.terms.items():
            result += Polynomial({_multiply(_UNIT, ((change(atom), power) for atom, power in monomial)): factor})
        return result


def polynomial(node: Expr) -> Polynomial:
    cached: Polynomial | None = vars(node).get("_polynomial")
    if cached is None:
        cached = vars(node)["_polynomial"] = _expand(node)
    return cached


def _expand(node: Expr) -> Polynomial:
    match node:
        case Const(int(value)):
            return Polynomial.constant(value)
        case Op("+", (a, b)):
            return polynomial(a) + polynomial(b)
        case Op("-", (a, b)):
            return polynomial(a) - polynomial(b)
        case Op("neg", (a,)):
            return -polynomial(a)
        case Op("*", (a, b)) if len(polynomial(a).terms) * len(polynomial(b).terms) <= _MOST_TERMS:
            return polynomial(a) * polynomial(b)
        case Op("exact_div", (a, b)) if (inverse := polynomial(b).reciprocal()) is not None:
            return polynomial(a) * inverse
        case Op("<<", (a, Const(int(bits)))) if 0 <= bits < 63:
            return polynomial(a) * 2**bits
        case Op(">>", (a, Const(int(bits)))) if 0 <= bits < 63:
            return Polynomial.atom(Op("//", (a, Const(2**bits))))
        case Op("&", (a, Const(int(mask)))) if mask >= 0 and mask & (mask + 1) == 0:
            return Polynomial.atom(Op("%", (a, Const(mask + 1))))
    return Polynomial.atom(node)


def _lift(value: Polynomial | int) -> Polynomial:
    return value if isinstance(value, Polynomial) else Polynomial.constant(value)


def _multiply(left: Monomial, right: Iterable[tuple[Expr, int]]) -> Monomial:
    powers = dict(left)
    for atom, power in right:
        powers[atom] = powers.get(atom, 0) + power
    return frozenset((atom, power) for atom, power in powers.items() if power)
