"""Proves integer inequalities, and contradictions. It is sound, and gives up rather than search for long."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator

from kdsl.semantics import expr
from kdsl.semantics.build import negate
from kdsl.semantics.dtypes import DTYPES
from kdsl.semantics.expr import CHOICE, FALSE, Cast, Const, Expr, Index, Knob, Load, Op, Select, Size, conjuncts
from kdsl.semantics.polynomial import Polynomial, polynomial, sort_key

_FACTS_PER_PROOF = 2
_STEPS_PER_PROOF = 400
_MOST_NESTING = 4
# The ways in which two values can compare. With a NaN, they are unordered.
_OUTCOMES = {"<": "<", "<=": "<=", ">": ">", ">=": ">=", "==": "=", "!=": "<>?"}
_MIRRORED = str.maketrans("<>", "><")


@expr.cached_on_node
def facts_of(condition: Expr) -> list[Polynomial]:
    """Polynomials that are at least 0 wherever the condition holds."""
    facts = []
    for part in _spread_conjuncts(condition):
        match part:
            case Op("==", (Op("%", (a, b)) as rest, Const(0))) if rest.is_integer:
                quotient = polynomial(Op("//", (a, b)))
                facts += [-polynomial(rest), polynomial(rest), quotient * polynomial(b) - polynomial(a)]
                facts.append(quotient - polynomial(Op("cdiv", (a, b))))
            case Op("<" | "<=" | ">" | ">=" | "==" as op, (a, b)) if a.is_integer and b.is_integer:
                gap = polynomial(a) - polynomial(b)
                facts += {"<": [-gap - 1], "<=": [-gap], ">": [gap - 1], ">=": [gap], "==": [gap, -gap]}[op]
            case Op("!=", (Op("%", (_, Const(2))) as parity, Const(0))) if parity.is_integer:
                facts.append(polynomial(parity) - 1)
    return facts


def _spread_conjuncts(condition: Expr) -> list[Expr]:
    """The conjuncts, with `not (a or b)` counted as two."""
    found = list(conjuncts(condition))
    for part in found:
        match part:
            case Op("not", (Op("or", alternatives),)):
                denied = dict.fromkeys(new for each in alternatives for new in conjuncts(negate(each)))
                found += [new for new in denied if new not in found]
    return found


class Prover:
    """Knows `facts`, that sizes are not negative, that each index lies within its bounds, and that no divisor is 0."""

    def __init__(self, facts: Iterable[Polynomial] = ()) -> None:
        self._facts = tuple(dict.fromkeys(facts))
        self._floors = _floors(self._facts)
        self._known: dict[Polynomial, bool] = {}
        self._narrower: dict[tuple[tuple[Expr, ...], tuple[Index, ...]], Prover] = {}
        self._tried: dict[tuple[Polynomial, int], bool] = {}
        self._steps = 0

    def assuming(self, conditions: Iterable[Expr] = (), inside: Iterable[Index] = ()) -> Prover:
        """A prover for the points where `conditions` hold, and the ranges of `inside` are not empty."""
        if (key := (tuple(conditions), tuple(inside))) not in self._narrower:  # so that its proofs are reused
            facts = [fact for condition in key[0] for fact in facts_of(condition)]
            facts += [polynomial(index.hi) - polynomial(index.lo) - 1 for index in key[1]]
            self._narrower[key] = self.knowing(facts)
        return self._narrower[key]

    def knowing(self, facts: Iterable[Polynomial]) -> Prover:
        """A prover for the points where each of `facts` is at least 0."""
        new = [each for fact in facts if fact.atoms for each in (fact, *self._positive_factors(fact))]
        return Prover((*self._facts, *new)) if new else self

    def less(self, a: Expr, b: Expr) -> bool:
        return self.nonnegative(polynomial(b) - polynomial(a) - 1)

    def equal(self, a: Expr, b: Expr) -> bool:
        gap = polynomial(a) - polynomial(b)
        return self.nonnegative(gap) and self.nonnegative(-gap)

    def nonnegative(self, claim: Polynomial | Expr) -> bool:
        """Whether an integer is surely 0 or more."""
        claim = polynomial(claim) if isinstance(claim, Expr) else claim
        if claim not in self._known:
            self._steps, self._tried = _STEPS_PER_PROOF, {}
            self._known[claim] = any(self._holds(claim, facts) for facts in range(_FACTS_PER_PROOF + 1))
        return self._known[claim]

    def _positive_factors(self, fact: Polynomial) -> list[Polynomial]:
        """Facts about a product's factors: if G * R is at least 1, so are the sizes G and R."""
        factors = [factor for monomial, factor in fact.terms.items() if monomial]
        if len(factors) != 1 or factors[0] < 0 or fact.offset >= 0:
            return []
        return [Polynomial.atom(atom) - 1 for atom in _in_order(fact.atoms) if self._is_size(atom)]

    def _is_size(self, atom: Expr) -> bool:
        return isinstance(atom, Size | Knob) or atom in self._floors

    def _holds(self, claim: Polynomial, facts_left: int) -> bool:
        """Whether the claim is above -1. Bounds bring in fractions, but what is to be proved is an integer."""
        if not claim.atoms:
            return claim.offset > -1
        if self._is_plainly_nonnegative(claim):
            return True
        if (claim, facts_left) not in self._tried:
            self._steps -= 1
            self._tried[claim, facts_left] = self._steps >= 0 and self._search(claim, facts_left)
        return self._tried[claim, facts_left]

    def _is_plainly_nonnegative(self, claim: Polynomial) -> bool:
        """Whether the claim is a sum of products of sizes, once each size is measured from its least value."""
        if not all(map(self._is_size, claim.atoms)):
            return False
        if any(factor < 0 for factor in claim.terms.values()):
            for atom in claim.atoms:
                claim = claim.shifted(atom, self._floors.get(atom, 0))
        return all(factor >= 0 for factor in claim.terms.values())

    def _search(self, claim: Polynomial, facts_left: int) -> bool:
        bounded = [atom for atom in claim.atoms if atom.children and claim.powers_of(atom) == {1}]
        # The tallest atom is eliminated first, since it is inside no other, nor in another's bounds.
        if bounded and self._eliminate(claim, max(_in_order(bounded)[::-1], key=lambda atom: atom.height), facts_left):
            return True
        return facts_left > 0 and any(self._holds(rest, facts_left - 1) for rest in self._less_a_fact(claim))

    def _is_at_least_zero(self, factor: Polynomial, facts_left: int) -> bool:
        """Whether a factor is not negative. Unlike a claim, it may be a fraction."""
        whole = factor * math.lcm(*(each.denominator for each in factor.terms.values()))
        if whole.is_integral:
            return self._holds(whole, facts_left)
        signs = all(each > 0 for each in whole.terms.values())
        return signs and all(self._holds(Polynomial.atom(atom), facts_left) for atom in _in_order(whole.atoms))

    def _eliminate(self, claim: Polynomial, atom: Expr, facts_left: int) -> bool:
        """Whether the claim holds with the atom's worst value in its place."""
        holds = functools.partial(self._holds, facts_left=facts_left)
        slope, rest = claim.split(atom)
        cases = _cases(atom)
        if cases and all(holds(slope * case + rest) for case in cases):
            return True
        if isinstance(atom, Op) and atom.op == "//" and not slope.atoms and abs(slope.offset) == 1:
            # Comparing before the division loses nothing to rounding.
            a, b = map(polynomial, atom.args)
            if holds(b) and holds(a + b * rest if slope.offset == 1 else b * (rest + 1) - 1 - a):
                return True
        for sign, upper in ((1, False), (-1, True)):
            if self._is_at_least_zero(slope * sign, facts_left):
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
                if upper and op == "//" and isinstance(a, Index):
                    yield polynomial(Op("cdiv", (a.hi, b))) - 1
                if (inverse := polynomial(b).reciprocal()) is not None:
                    slack = (polynomial(b) - 1) * ((op == "cdiv") - (not upper))
                    yield (polynomial(a) + slack) * inverse
            case Op("minimum" | "maximum" as op, args) if upper == (op == "minimum"):
                yield from map(polynomial, args)
            case Op("&", args):
                yield from (polynomial(arg) if upper else zero for arg in args if holds(polynomial(arg)))
            case Op("|" | "^", (a, b)) if holds(polynomial(a)) and holds(polynomial(b)):
                yield polynomial(a) + polynomial(b) if upper else zero
            case expr.Selection("argtop", (index,), expr.TRUE, rank=rank):
                if holds(polynomial(rank)) and holds(polynomial(index.hi - index.lo - 1 - rank)):  # so it is not -1
                    yield from self._bounds(index, upper, facts_left)
            case Op("abs") if not upper:
                yield zero
            case Op("int"):
                yield Polynomial.constant(int(upper))
            case Load(tensor) if tensor.splits is not None:
                yield polynomial(tensor.splits) if upper else zero
            case Load() | Cast():
                element = atom.tensor.element if isinstance(atom, Load) else atom.element
                if element.choices in (("u8",), ("u16",), ("u32",)):
                    yield Polynomial.constant(int(DTYPES[element.choices[0]].max) if upper else 0)

    def _less_a_fact(self, claim: Polynomial) -> Iterator[Polynomial]:
        """The claim minus each non-negative multiple of a fact that cancels one of its terms."""
        terms = [term for term in claim.summands() if term.atoms]
        for fact in (fact for fact in self._facts if not fact.atoms.isdisjoint(claim.atoms)):
            for known, term in itertools.product(fact.summands(), terms):
                if known.atoms and known.atoms <= term.atoms and (inverse := known.reciprocal()) is not None:
                    multiple = term * inverse
                    # Only an atom that is a divisor already is known not to be 0.
                    if _divisors(multiple) <= _divisors(term) and self._is_at_least_zero(multiple, 0):
                        yield claim - multiple * fact


def is_contradictory(conditions: Iterable[Expr], prover: Prover) -> bool:
    """Whether the conditions are proved never to hold together. `prover` must already assume them."""
    known = list(dict.fromkeys(part for condition in conditions for part in _spread_conjuncts(condition)))

    def is_false(condition: Expr, depth: int) -> bool:
        if condition is FALSE or negate(condition) in known or any(_exclude(condition, other) for other in known):
            return True
        match condition:
            case Op("or", parts) if depth:
                return all(is_false(part, depth - 1) for part in parts)
            case Op("and", parts) if depth:
                return any(is_false(part, depth - 1) for part in parts)
            case Op("not", (Op("and" | "or" as op, parts),)) if depth:
                return (all if op == "and" else any)(is_false(negate(part), depth - 1) for part in parts)
            case Op("!=", (a, b)) if a.is_integer and b.is_integer:
                return prover.equal(a, b)
        return any(prover.nonnegative(-fact - 1) for fact in facts_of(condition))

    return any(is_false(condition, _MOST_NESTING) for condition in known)


def _exclude(first: Expr, second: Expr) -> bool:
    """Whether two comparisons rule each other out, even if they compare floats or choices."""
    match first, second:
        case Op("==", (a, Const(one))), Op("==", (b, Const(other))) if a is b and a.types == CHOICE:
            return one != other
        case Op(op, args), Op(other_op, other_args) if op in _OUTCOMES and other_op in _OUTCOMES:
            if args == other_args:
                return set(_OUTCOMES[op]).isdisjoint(_OUTCOMES[other_op])
            if args == other_args[::-1]:
                return set(_OUTCOMES[op]).isdisjoint(_OUTCOMES[other_op].translate(_MIRRORED))
    return False


def _floors(facts: Iterable[Polynomial]) -> dict[Expr, int]:
    """The least value of each variable that a fact alone keeps at or above 0."""
    floors: dict[Expr, int] = {}
    for fact in (fact for fact in facts if len(fact.atoms) == 1):
        (atom,) = fact.atoms
        least = math.ceil(-fact.offset)
        if isinstance(atom, expr.Variable) and least >= 0 and fact + least == Polynomial.atom(atom):
            floors[atom] = max(floors.get(atom, 0), least)
    return floors


def _divisors(term: Polynomial) -> set[Expr]:
    return {atom for monomial in term.terms for atom, power in monomial if power < 0}


def _cases(atom: Expr) -> tuple[Polynomial, ...]:
    """Values of which the atom equals one."""
    match atom:
        case Select(_, then, otherwise):
            return polynomial(then), polynomial(otherwise)
        case Op("minimum" | "maximum", args):
            return tuple(map(polynomial, args))
        case Op("abs", (value,)):
            return polynomial(value), -polynomial(value)
        case Op("%", (a, Const(int(divisor)))) if divisor > 0:
            varying = polynomial(a) - Polynomial.constant(polynomial(a).offset)
            if polynomial(a).is_integral and varying.is_multiple_of(Polynomial.constant(divisor)):
                return (Polynomial.constant(polynomial(a).offset % divisor),)
    return ()


def _in_order(atoms: Collection[Expr]) -> list[Expr]:
    """The atoms in a fixed order. A set's follows their addresses, and would make builds differ."""
    return list(atoms) if len(atoms) == 1 else sorted(atoms, key=sort_key)
