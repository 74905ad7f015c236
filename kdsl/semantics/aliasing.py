"""Alias analysis: proves that two accesses never touch one element, or that some indices are equal where they do.

The second access is given primed copies of its indices, so that the two can stand at different points.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from kdsl.semantics import build
from kdsl.semantics.accesses import Access
from kdsl.semantics.expr import (
    Expr,
    Index,
    Load,
    Op,
    Reduce,
    Select,
    Selection,
    conjuncts,
    rewrite,
    substitute,
    walk,
)
from kdsl.semantics.polynomial import Polynomial, polynomial, sort_key
from kdsl.semantics.prover import Prover, is_contradictory

_FIRST_PRIMED_TAG = 1_000_000
_MOST_CASE_SPLITS = 6
_Guards = tuple[Expr, ...]
_Pairs = tuple[tuple[Expr, Expr], ...]


def shared_indices(a: Access, b: Access, prover: Prover) -> frozenset[Index] | None:
    """The indices that are equal wherever `a` and `b` touch one element, or None if they never do.

    Where a reducer around the access binds an index again, the result holds the reducer's index.
    """
    identical = (a.subscripts, a.guards) == (b.subscripts, b.guards)
    if identical and {*a.indices, *b.indices} <= set(a.subscripts):
        return frozenset(a.indices)
    primes: dict[Index, Index] = {}
    for tag, index in enumerate(b.indices, _FIRST_PRIMED_TAG):
        primes[index] = Index(index.name, substitute(index.lo, primes), substitute(index.hi, primes), tag)
    guards = a.guards + tuple(substitute(guard, primes) for guard in b.guards)
    # Both points pass a shared guard `p == q`, so they agree on p - q as they do on a subscript.
    equalities = [each.args for each in a.guards if each in b.guards and isinstance(each, Op) and each.op == "=="]
    gaps = [p - q for p, q in equalities if p.is_integer and q.is_integer]
    pairs = zip((*a.subscripts, *gaps), (substitute(part, primes) for part in (*b.subscripts, *gaps)), strict=True)
    prover = prover.knowing(polynomial(size) - 1 for size in a.tensor.shape)
    results = []
    for chosen, case in _cases(tuple(pairs), _MOST_CASE_SPLITS):
        overlap = _Overlap(a, primes, guards + chosen, prover, case)
        # Identical accesses overlap at every point, so there is no use in trying to show that they do not.
        if (identical and not chosen) or not overlap.is_impossible():
            results.append({index for index, primed in overlap.matched if primes.get(index) is primed})
    return frozenset(set.intersection(*results)) if results else None


def _cases(pairs: _Pairs, splits_left: int) -> Iterator[tuple[_Guards, _Pairs]]:
    """The subscripts on each side of the conditions in them, with those conditions."""
    condition = _first_condition([part for pair in pairs for part in pair]) if splits_left else None
    if condition is None:
        yield (), pairs
        return
    for taken in (True, False):
        picked = tuple((_decide(a, condition, taken), _decide(b, condition, taken)) for a, b in pairs)
        for chosen, rest in _cases(picked, splits_left - 1):
            yield (*conjuncts(condition if taken else build.negate(condition)), *chosen), rest


def _first_condition(pending: list[Expr]) -> Expr | None:
    seen = set(pending)
    for node in pending:
        if isinstance(node, Select):
            return node.condition
        if not isinstance(node, Index | Reduce):
            pending += dict.fromkeys(child for child in node.children if child not in seen)
            seen.update(node.children)
    return None


def _decide(root: Expr, condition: Expr, taken: bool) -> Expr:
    def pick(old: Expr, new: Expr) -> Expr:
        if isinstance(old, Select) and isinstance(new, Select) and old.condition is condition:
            return new.then if taken else new.otherwise
        return old if isinstance(old, Index | Reduce) else new

    return rewrite(root, pick)


class _Overlap:
    """Two points at which each pair of subscripts is assumed equal, and the facts that follow."""

    def __init__(self, first: Access, primes: dict[Index, Index], guards: _Guards, prover: Prover, pairs: _Pairs):
        self.matched: list[tuple[Index, Index]] = []
        self._indices = (*first.indices, *primes.values())
        self._primes = primes
        self._guards = guards
        self._base = prover
        self._merged: dict[Index, Expr] = {}
        self._update_prover()
        self._equal: dict[tuple[Expr, Expr], None] = {}
        self._zeros: dict[Polynomial, None] = {}
        for a, b in pairs:
            self._learn(a, b)
        progress = -1
        while progress != (progress := self._facts()):
            for zero in list(self._zeros):
                self._separate_digits(zero.map_atoms(self._merge))
            for a, b in list(self._equal):
                self._invert(a, b)
                self._locate_in_splits(a, b)
            if progress == self._facts():
                self._separate_ranges()

    def _facts(self) -> int:
        return len(self._equal) + len(self._zeros) + len(self._merged)

    def is_impossible(self) -> bool:
        zeros = [merged for zero in self._zeros if (merged := zero.map_atoms(self._merge)).terms]
        if any(map(_is_indivisible, zeros)):
            return True
        prover = self._prover.knowing(self._order_of_splits())
        if any(prover.nonnegative(zero * sign - 1) for zero in zeros for sign in (1, -1)):
            return True
        guards = [self._merge(guard) for guard in self._guards]
        # Where one side is a bare index, its guards can be put to the other side's subscript.
        pairs = [(self._merge(a), self._merge(b)) for a, b in self._equal]
        for index, value in (*pairs, *(pair[::-1] for pair in pairs)):
            if isinstance(index, Index) and index not in value.reach:
                guards += [substitute(guard, {index: value}) for guard in guards if index in guard.axes]
        return is_contradictory(guards, prover.assuming(guards))

    def _update_prover(self) -> None:
        self._prover = self._base.assuming(map(self._merge, self._guards), self._indices)

    def _merge(self, node: Expr) -> Expr:
        """The node with each matched primed index replaced by its match."""
        return substitute(node, self._merged)

    def _learn(self, a: Expr, b: Expr) -> None:
        self._equal[a, b] = None
        self._zeros[polynomial(a) - polynomial(b)] = None

    def _match(self, a: Expr, b: Expr) -> None:
        if isinstance(a, Index) and isinstance(b, Index):
            # Merging an index has rebuilt the primed ones whose bounds use it, so find this one as it was.
            primed = next((each for each in self._indices if each.tag == b.tag), b)
            self.matched.append((a, primed))
            self._merged[primed] = a
            if (a.lo, a.hi) != (b.lo, b.hi):
                self._guards += (primed.lo <= a, a < primed.hi)
            self._update_prover()
            b = primed
        self._equal[a, b] = None

    def _separate_digits(self, zero: Polynomial) -> None:
        """If c * (x - y) + rest = 0 and rest is smaller than c, then x = y and rest = 0."""
        linear = sorted((atom for atom in zero.atoms if atom.axes and zero.powers_of(atom) == {1}), key=sort_key)
        for x, y in itertools.permutations(linear, 2):
            if _is_primed(x) or not _is_primed(y):
                continue
            scale, others = zero.split(x)
            opposite, rest = others.split(y)
            if scale == -opposite and any(self._within(rest, scale * sign) for sign in (1, -1)):
                self._match(x, y)
                self._zeros[rest] = None
                return

    def _separate_ranges(self) -> None:
        """Matches an index if the guards allow it to be neither less nor greater than its primed copy.

        So an equal n in g * 4..g * 4 + 4 makes g equal.
        """
        guards = [self._merge(guard) for guard in self._guards]
        tied = [guard for guard in guards if not guard.axes.isdisjoint(self._merged.values())]
        for index, primed in self._primes.items():
            other = self._merge(primed)
            if index not in self._indices or primed in self._merged or not any(other in each.axes for each in tied):
                continue
            if all(is_contradictory(guards, self._prover.assuming([each])) for each in (index < other, index > other)):
                self._match(index, other)
                return

    def _within(self, value: Polynomial, limit: Polynomial) -> bool:
        if not value.terms and not limit.atoms:
            return limit.offset > 0
        return self._prover.nonnegative(limit - 1 - value) and self._prover.nonnegative(limit - 1 + value)

    def _invert(self, a: Expr, b: Expr) -> None:
        """Learns x = y from f(x) = f(y), where f is injective."""
        match self._merge(a), self._merge(b):
            case Load(tensor, left), Load(other, right) if tensor.unique and tensor == other:
                for x, y in zip(left, right, strict=True):
                    self._learn(x, y)
            case Selection("argtop") as x, Selection("argtop") as y if _is_same_row(x, y):
                if all(map(self._prover.nonnegative, (x, y))):  # all ranks past the end give -1
                    self._learn(x.rank, y.rank)
            case Op("^", left), Op("^", right):
                for key in (0, 1):
                    if left[key] is right[key]:
                        self._learn(left[1 - key], right[1 - key])
            case Op("|", left), Op("|", right) if all(map(self._has_separate_bits, (left, right))):
                self._learn(Op("+", left), Op("+", right))
            case Op("%", (x, divisor)), Op("%", (y, other_divisor)) if divisor is other_divisor:
                near = self._within(polynomial(x) - polynomial(y), polynomial(divisor))
                if near or self._have_equal_quotients(x, y, divisor):
                    self._learn(x, y)
                self._invert_middle_digit(x, y, divisor)

    def _has_separate_bits(self, operands: tuple[Expr, ...]) -> bool:
        """Whether `|` is a sum, as in g << 2 | i with i < 4."""
        for high, low in (map(polynomial, order) for order in (operands, operands[::-1])):
            if high.is_integral and high.terms:
                step = math.gcd(*map(int, high.terms.values()))
                if self._prover.nonnegative(low) and self._prover.nonnegative(-low + ((step & -step) - 1)):
                    return True
        return False

    def _invert_middle_digit(self, x: Expr, y: Expr, divisor: Expr) -> None:
        """With x % b equal, an equal x % (a * b) // b makes x % (a * b) equal."""
        for left, right in self._equal_quotients(polynomial(divisor)):
            match left, right:
                case Op("%", (u, outer)), Op("%", (v, other)) if (u, v, outer) == (x, y, other):
                    if polynomial(outer).is_multiple_of(polynomial(divisor)):
                        self._learn(left, right)

    def _have_equal_quotients(self, x: Expr, y: Expr, divisor: Expr) -> bool:
        wanted = polynomial(divisor)
        while True:
            found = [(polynomial(u), polynomial(v)) for u, v in self._equal_quotients(wanted)]
            if (polynomial(x), polynomial(y)) in found:
                return True
            match _as_atom(x), _as_atom(y):  # x // a // b is x // (a * b)
                case Op("//", (u, inner)), Op("//", (v, other)) if inner is other and self._prover.nonnegative(wanted):
                    x, y, wanted = u, v, wanted * polynomial(inner)
                case _:
                    return False

    def _equal_quotients(self, divisor: Polynomial) -> Iterator[tuple[Expr, Expr]]:
        for a, b in list(self._equal):
            match _as_atom(self._merge(a)), _as_atom(self._merge(b)):
                case Op("//", (x, c)), Op("//", (y, d)) if polynomial(c) == polynomial(d) == divisor:
                    yield x, y

    def _locate_in_splits(self, a: Expr, b: Expr) -> None:
        """Learns that segments are equal, since a position lies in just one interval cu[s]..cu[s + 1]."""
        positions = dict.fromkeys(map(self._merge, (a, b)))
        intervals = [
            (start, end)
            for start, end in itertools.permutations(self._offsets(a, b), 2)
            if start.tensor == end.tensor and polynomial(end.subscripts[0]) == polynomial(start.subscripts[0]) + 1
        ]
        if len(intervals) < 2 or not self._merge(a).axes:
            return
        holding = [start for start, end in intervals if any(self._lies_between(at, start, end) for at in positions)]
        for start, other in itertools.combinations(holding, 2):
            if start.tensor == other.tensor:
                self._learn(start.subscripts[0], other.subscripts[0])

    def _lies_between(self, position: Expr, start: Expr, end: Expr) -> bool:
        return self._prover.nonnegative(position - start) and self._prover.less(position, end)

    def _offsets(self, *roots: Expr) -> list[Load]:
        """The entries of `splits` tensors that the roots or the guards use."""
        nodes = walk(*map(self._merge, (*roots, *self._guards)))
        return [node for node in nodes if isinstance(node, Load) and node.tensor.splits is not None]

    def _order_of_splits(self) -> Iterator[Polynomial]:
        for early, late in itertools.permutations(self._offsets(*itertools.chain(*self._equal)), 2):
            gap = polynomial(late.subscripts[0]) - polynomial(early.subscripts[0])
            if early.tensor == late.tensor and self._prover.nonnegative(gap):
                yield polynomial(late) - polynomial(early)


def _is_same_row(a: Selection, b: Selection) -> bool:
    return replace(a, rank=b.rank) is b


def _as_atom(node: Expr) -> Expr:
    """Turns a shift or a mask into the // or % that it stands for."""
    atoms = list(polynomial(node).atoms)
    return atoms[0] if atoms and polynomial(node) == Polynomial.atom(atoms[0]) else node


def _is_indivisible(zero: Polynomial) -> bool:
    """Whether a common factor keeps the polynomial from 0, as with 2 * i - 2 * j + 1."""
    factors = [int(factor) for monomial, factor in zero.terms.items() if monomial]
    return zero.is_integral and bool(factors) and zero.offset % math.gcd(*factors) != 0


def _is_primed(node: Expr) -> bool:
    return any(axis.tag >= _FIRST_PRIMED_TAG for axis in node.axes)
