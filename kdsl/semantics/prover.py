"""Proves inequalities between integer expressions. It is sound, and gives up rather than search for long."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

from kdsl.semantics.build import negate
from kdsl.semantics.dtypes import DTYPES
from kdsl.semantics.expr import Cast, Expr, Index, Knob, Load, Op, Select, Size, conjuncts
from kdsl.semantics.polynomial import Polynomial, polynomial
from kdsl.semantics.printing import show

_FACTS_PER_PROOF = 2
_STEPS_PER_PROOF = 400


def facts_of(condition: Expr) -> list[Polynomial]:
    """Polynomials that are at least 0 wherever the condition holds."""
    facts = []
    for part in conjuncts(condition):
        match part:
            case Op("not", (Op("or", (a, b)),)):
                facts += facts_of(negate(a)) + facts_of(negate(b))
            case Op("<" | "<=" | ">" | ">=" | "==" as op, (a, b)) if a.is_integer and b.is_integer:
                gap = polynomial(a) - polynomial(b)
                facts += {"<": [-gap - 1], "<=": [-gap], ">": [gap - 1], ">=": [gap], "==": [gap, -gap]}[op]
    return facts


class Prover:
    """Knows `facts`, that sizes are not negative, and that each index lies within its bounds."""

    def __init__(self, facts: Iterable[Polynomial] = ()) -> None:
        self._facts = tuple(dict.fromkeys(facts))
        self._known: dict[Polynomial, bool] = {}
        self._steps = 0

    def assuming(self, conditions: Iterable[Expr] = (), inside: Iterable[Index] = ()) -> Prover:
        """A prover for the points where `conditions` hold, within the ranges of `inside`, which are so not empty."""
        facts = [fact for condition in conditions for fact in facts_of(condition)]
        facts += [polynomial(index.hi) - polynomial(index.lo) - 1 for index in inside]
        return Prover((*self._facts, *(fact for fact in facts if fact.atoms)))

    def less(self, a: Expr, b: Expr) -> bool:
        return self.nonnegative(polynomial(b) - polynomial(a) - 1)

    def equal(self, a: Expr, b: Expr) -> bool:
        gap = polynomial(a) - polynomial(b)
        return self.nonnegative(gap) and self.nonnegative(-gap)

    def nonnegative(self, claim: Polynomial | Expr) -> bool:
        claim = polynomial(claim) if isinstance(claim, Expr) else claim
        if claim not in self._known:
            self._steps = _STEPS_PER_PROOF
            self._known[claim] = any(self._holds(claim, facts) for facts in range(_FACTS_PER_PROOF + 1))
        return self._known[claim]

    def _holds(self, claim: Polynomial, facts_left: int) -> bool:
        open_atoms = [atom for atom in claim.atoms if not isinstance(atom, Size | Knob)]
        if not open_atoms and all(factor >= 0 for factor in claim.terms.values()):
            return True
        self._steps -= 1
        if self._steps < 0:
            return False
        bounded = [atom for atom in open_atoms if atom.children and claim.powers_of(atom) == {1}]
        if bounded and self._eliminate(claim, max(bounded, key=_elimination_order), facts_left):
            return True
        return facts_left > 0 and any(self._holds(rest, facts_left - 1) for rest in self._less_a_fact(claim))

    def _eliminate(self, claim: Polynomial, atom: Expr, facts_left: int) -> bool:
        """Puts the atom's worst value in its place."""
        holds = functools.partial(self._holds, facts_left=facts_left)
        slope, rest = claim.split(atom)
        cases = _cases(atom)
        if cases and all(holds(slope * polynomial(case) + rest) for case in cases):
            return True
        if isinstance(atom, Op) and atom.op == "//" and not slope.atoms and abs(slope.offset) == 1:
            # Comparing before the division loses nothing to rounding.
            a, b = map(polynomial, atom.args)
            if holds(b) and holds(a + b * rest if slope.offset == 1 else b * (rest + 1) - 1 - a):
                return True
        for sign, upper in ((1, False), (-1, True)):
            if holds(slope * sign):
                return any(holds(slope * bound + rest) for bound in self._bounds(atom, upper, facts_left))
        return False

    def _bounds(self, atom: Expr, upper: bool, facts_left: int) -> Iterator[Polynomial]:
        holds = functools.partial(self._holds, facts_left=facts_left)
        zero = Polynomial({})
        match atom:
            case Index(_, lo, hi):
                yield polynomial(hi) - 1 if upper else polynomial(lo)
            case Op("%", (a, b)) if holds(polynomial(b)):
                yield polynomial(b) - 1 if upper else zero
                if upper and holds(polynomial(a)):
                    yield polynomial(a)
            case Op("//" | "cdiv" as op, (a, b)) if holds(polynomial(b)):
                if not upper and holds(polynomial(a)):
                    yield zero
                if (inverse := polynomial(b).reciprocal()) is not None:
                    slack = (polynomial(b) - 1) * ((op == "cdiv") - (not upper))
                    yield (polynomial(a) + slack) * inverse
            case Op("minimum" | "maximum" as op, args) if upper == (op == "minimum"):
                yield from map(polynomial, args)
            case Op("&", args):
                yield from (polynomial(arg) if upper else zero for arg in args if holds(polynomial(arg)))
            case Op("abs") if not upper:
                yield zero
            case Op("int"):
                yield Polynomial.constant(int(upper))
            case Load() | Cast():
                element = atom.tensor.element if isinstance(atom, Load) else atom.element
                if element.choices == ("u8",):
                    yield Polynomial.constant(int(DTYPES["u8"].max) if upper else 0)

    def _less_a_fact(self, claim: Polynomial) -> Iterator[Polynomial]:
        """The claim minus each non-negative multiple of a fact that cancels one of its terms."""
        for fact in self._facts:
            if fact.atoms.isdisjoint(claim.atoms):
                continue
            for known in fact.summands():
                inverse = known.reciprocal()
                for term in claim.summands():
                    if inverse is not None and known.atoms and known.atoms <= term.atoms:
                        multiple = term * inverse
                        if self._holds(multiple, 0):
                            yield claim - multiple * fact


def _cases(atom: Expr) -> tuple[Expr, ...]:
    """Values of which the atom equals one."""
    match atom:
        case Select(_, then, otherwise):
            return then, otherwise
        case Op("minimum" | "maximum", args):
            return args
    return ()


def _elimination_order(atom: Expr) -> tuple[int, str]:
    """An atom goes before those inside it or its bounds. The text only makes builds repeatable."""
    return atom.height, show(atom, depth=4)
