"""What follows if two accesses touch one element: that they cannot, or that some of their indices are equal."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from kdsl.semantics import build
from kdsl.semantics.accesses import Access
from kdsl.semantics.expr import ONE, Expr, Index, Load, Op, Select, Size, rewrite, substitute, walk
from kdsl.semantics.polynomial import Polynomial, polynomial
from kdsl.semantics.prover import Prover, facts_of

_TWIN_TAG = 1_000_000
_MOST_CASE_SPLITS = 6


def shared_indices(a: Access, b: Access, prover: Prover) -> frozenset[Index] | None:
    """The indices that are equal wherever `a` and `b` touch one element, or None if they never do."""
    twins: dict[Index, Expr] = {}
    for index in b.indices:
        lo, hi = (substitute(bound, twins) for bound in (index.lo, index.hi))
        twins[index] = Index(index.name, lo, hi, index.tag + _TWIN_TAG)
    originals = {twin: index for index, twin in twins.items()}
    left = a.subscripts
    right = tuple(substitute(subscript, twins) for subscript in b.subscripts)
    guards = a.guards + tuple(substitute(guard, twins) for guard in b.guards)
    indices = (*a.indices, *(twin for twin in originals if isinstance(twin, Index)))
    results = []
    for chosen, pairs in _static_cases(tuple(zip(left, right, strict=True)), _MOST_CASE_SPLITS):
        meeting = _Meeting(indices, guards + chosen, prover)
        if meeting.is_possible(pairs):
            results.append({index for index, twin in meeting.matched if originals.get(twin) is index})
    return frozenset(set.intersection(*results)) if results else None


_Pairs = tuple[tuple[Expr, Expr], ...]


def _static_cases(pairs: _Pairs, splits_left: int) -> Iterator[tuple[tuple[Expr, ...], _Pairs]]:
    """The subscripts under each setting of the options that they depend on."""
    nodes = walk(*itertools.chain(*pairs))
    choice = next((node for node in nodes if isinstance(node, Select) and node.condition.is_static), None)
    if choice is None or splits_left == 0:
        yield (), pairs
        return
    for taken in (True, False):

        def pick(old: Expr, new: Expr, taken: bool = taken) -> Expr:
            if isinstance(new, Select) and new.condition is choice.condition:
                return new.then if taken else new.otherwise
            return old if isinstance(old, Index) else new

        picked = tuple((rewrite(a, pick), rewrite(b, pick)) for a, b in pairs)
        for chosen, rest in _static_cases(picked, splits_left - 1):
            yield (choice.condition if taken else build.negate(choice.condition), *chosen), rest


class _Meeting:
    """Two points, one with twinned indices, that are supposed to touch one element."""

    def __init__(self, indices: tuple[Index, ...], guards: tuple[Expr, ...], prover: Prover) -> None:
        self.matched: list[tuple[Index, Index]] = []
        self._indices = indices
        self._guards = guards
        self._base = prover
        self._prover = prover.assuming(guards, indices)
        self._merged: dict[Index, Expr] = {}
        self._equal: dict[tuple[Expr, Expr], None] = {}
        self._zeros: dict[Polynomial, None] = {}

    def is_possible(self, pairs: _Pairs) -> bool:
        for a, b in pairs:
            self._learn(a, b)
        progress = -1
        while progress != (progress := len(self._equal) + len(self._zeros)):
            for zero in list(self._zeros):
                zero = zero.map_atoms(self._merge)
                if self._is_never_zero(zero):
                    return False
                self._separate_digits(zero)
            for a, b in list(self._equal):
                self._invert(a, b)
                self._locate_in_splits(a, b)
        return not self._guards_conflict()

    def _merge(self, node: Expr) -> Expr:
        """The node with each matched twin replaced by its match."""
        return substitute(node, self._merged)

    def _learn(self, a: Expr, b: Expr) -> None:
        self._equal[a, b] = None
        self._zeros[polynomial(a) - polynomial(b)] = None

    def _match(self, a: Expr, b: Expr) -> None:
        if isinstance(a, Index) and isinstance(b, Index) and a.tag < _TWIN_TAG <= b.tag:
            # Merging an index has rebuilt the twins whose bounds use it, so find this one as it was.
            twin = next((each for each in self._indices if self._merge(each) is b), b)
            self.matched.append((a, twin))
            self._merged[twin] = a
            inside = build.all_of((build.op("<=", twin.lo, a), build.op("<", a, twin.hi)))
            self._guards += (inside,)
            self._prover = self._base.assuming(map(self._merge, self._guards), self._indices)
            b = twin
        self._equal[a, b] = None

    def _is_never_zero(self, zero: Polynomial) -> bool:
        factors = [factor for monomial, factor in zero.terms.items() if monomial]
        whole = all(power > 0 for monomial in zero.terms for _, power in monomial)
        if factors and whole and all(factor == int(factor) for factor in factors):
            if zero.offset % math.gcd(*map(int, factors)):
                return True
        return self._prover.nonnegative(zero - 1) or self._prover.nonnegative(-zero - 1)

    def _separate_digits(self, zero: Polynomial) -> None:
        """If c * (x - y) + rest = 0 and rest is smaller than c, then x = y and rest = 0."""
        linear = [atom for atom in zero.atoms if atom.axes and zero.powers_of(atom) == {1}]
        for x, y in itertools.permutations(sorted(linear, key=lambda atom: atom.height), 2):
            scale, others = zero.split(x)
            opposite, rest = others.split(y)
            if _is_twinned(x) or not _is_twinned(y) or scale != -opposite:
                continue
            if not rest.terms and len(scale.terms) == 1 and all(isinstance(atom, Size) for atom in scale.atoms):
                self._match(x, y)  # a size of 0 leaves nothing to write to
                return
            if any(self._within(rest, scale * sign) for sign in (1, -1)):
                self._match(x, y)
                self._zeros[rest] = None
                return

    def _within(self, value: Polynomial, limit: Polynomial) -> bool:
        return self._prover.nonnegative(limit - 1 - value) and self._prover.nonnegative(limit - 1 + value)

    def _invert(self, a: Expr, b: Expr) -> None:
        """From f(x) = f(y) to x = y, where that holds."""
        match self._merge(a), self._merge(b):
            case Load(tensor, left), Load(other, right) if tensor.unique and tensor == other:
                for x, y in zip(left, right, strict=True):
                    self._learn(x, y)
            case Op("^", (x, key)), Op("^", (y, other_key)) if key is other_key:
                self._learn(x, y)
            case Op("%", (x, divisor)), Op("%", (y, other_divisor)) if divisor is other_divisor:
                near = self._within(polynomial(x) - polynomial(y), polynomial(divisor))
                if near or self._have_equal_quotients(x, y, divisor):
                    self._learn(x, y)
                self._invert_middle_digit(x, y, divisor)

    def _invert_middle_digit(self, x: Expr, y: Expr, divisor: Expr) -> None:
        """With x % b equal, an equal x % (a * b) // b makes x % (a * b) equal."""
        for left, right in self._equal_quotients(polynomial(divisor)):
            match left, right:
                case Op("%", (u, outer)), Op("%", (v, other)) if (u, v, outer) == (x, y, other):
                    if isinstance(outer, Op) and outer.op == "*" and divisor in outer.args:
                        self._learn(left, right)

    def _have_equal_quotients(self, x: Expr, y: Expr, divisor: Expr) -> bool:
        wanted = polynomial(divisor)
        while True:
            found = [(polynomial(u), polynomial(v)) for u, v in self._equal_quotients(wanted)]
            if (polynomial(x), polynomial(y)) in found:
                return True
            match x, y:  # x // a // b is x // (a * b)
                case Op("//", (u, inner)), Op("//", (v, other)) if inner is other and self._prover.nonnegative(wanted):
                    x, y, wanted = u, v, wanted * polynomial(inner)
                case _:
                    return False

    def _equal_quotients(self, divisor: Polynomial) -> Iterator[tuple[Expr, Expr]]:
        for a, b in list(self._equal):
            match self._merge(a), self._merge(b):
                case Op("//", (x, c)), Op("//", (y, d)) if polynomial(c) == polynomial(d) == divisor:
                    yield x, y

    def _locate_in_splits(self, a: Expr, b: Expr) -> None:
        """A position lies in just one of the intervals cu[s]..cu[s + 1]."""
        for start, other in itertools.product(self._interval_starts(a), self._interval_starts(b)):
            if start.tensor == other.tensor:
                self._learn(start.subscripts[0], other.subscripts[0])

    def _interval_starts(self, position: Expr) -> Iterator[Load]:
        for node in walk(position):
            if isinstance(node, Load) and node.tensor.splits is not None:
                end = Load(node.tensor, (build.op("+", node.subscripts[0], ONE),))
                if self._prover.nonnegative(build.op("-", position, node)) and self._prover.less(position, end):
                    yield node

    def _guards_conflict(self) -> bool:
        guards = [self._merge(guard) for guard in self._guards]
        if any(build.negate(guard) in guards for guard in guards):
            return True
        return any(self._prover.nonnegative(-fact - 1) for guard in guards for fact in facts_of(guard))


def _is_twinned(node: Expr) -> bool:
    return any(axis.tag >= _TWIN_TAG for axis in node.axes)
