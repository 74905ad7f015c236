"""Turns the adjoints of a tensor's loads into the equations of its gradient.

The adjoint of `x[f(i)]` is `dx[f(i)] += g`. Wherever `f` can be inverted, that becomes a sum over the other indices.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kdsl.analysis.subscripts import as_division, exact_quotient, expression_of, is_dense, linear_in
from kdsl.diagnostics import Span
from kdsl.gradients.ranges import in_range, segment_around
from kdsl.gradients.rewriting import Names, unlike
from kdsl.gradients.slices import Use, is_slice, slices_of
from kdsl.gradients.terms import Term, guarded, is_proved, is_safe_anywhere, merged, summed, with_safe_bounds
from kdsl.semantics import build
from kdsl.semantics.accesses import write_of
from kdsl.semantics.aliasing import shared_indices
from kdsl.semantics.expr import (
    ONE,
    ZERO,
    Const,
    Expr,
    Index,
    Load,
    Option,
    Select,
    Size,
    Tensor,
    axes_in_order,
    loads_in,
    substitute,
    walk,
)
from kdsl.semantics.guards import Conditions
from kdsl.semantics.kernel import Equation
from kdsl.semantics.legality import determined_indices
from kdsl.semantics.polynomial import polynomial, sort_key
from kdsl.semantics.prover import Prover
from kdsl.transforms.segments import segments_of

_FIRST_TAG = 500  # clear of those that the checker gives out
_MOST_CASES = 3  # conditions in one load's subscripts, each of which doubles its terms


class Inverter:
    def __init__(self, prover: Prover, names: Names, span: Span) -> None:
        self._prover, self._names, self._span = prover, names, span
        self.requirements: dict[Expr, None] = {}  # on the options that it has divided by

    def equations(self, target: Tensor, terms: Sequence[tuple[Load, Term]]) -> list[Equation]:
        return self._equations(target, [(load.subscripts, term) for load, term in terms])

    def _equations(self, target: Tensor, uses: Sequence[Use]) -> list[Equation]:
        direct = self._joined(target, [self._as_written(target, *use) for use in uses])
        if self._are_plain_stores(direct):
            return direct
        by_slices = [
            each.in_the_tensor(equation)
            for each in slices_of(target, uses, self._prover)
            for equation in self._equations(each.view, each.uses_among(uses, self._prover, self._names))
        ]
        if by_slices and not any(each.accumulates for each in by_slices) and self._are_plain_stores(by_slices):
            return by_slices
        cases = [case for use in uses for case in self._cases(*use, _MOST_CASES)]
        outer: dict[object, Index] = {}
        equations = self._joined(target, [self._inverted(target, *case, outer) for case in cases])
        is_plain = self._are_plain_stores(equations)
        return [replace(each, accumulates=not is_plain) for each in equations]

    def onto(self, indices: tuple[Index, ...], subscripts: tuple[Expr, ...], term: Term) -> Term:
        """A term of a state's adjoint at these subscripts, as one over the state's own indices."""
        if subscripts == indices:
            return summed(term, indices, self._prover, self._names, must_know_if_empty=False)
        solver = _Solver(term, self._prover, self._names, subscripts)
        changes: dict[Expr, Expr] = dict(zip(solver.solve_for(indices), indices, strict=True))
        return replace(self._summed(solver).substituted(changes, self._names), indices=axes_in_order(*indices))

    def _summed(self, solver: "_Solver") -> Term:
        self.requirements |= solver.requirements
        guard = tuple(each for each in solver.term.guard if not is_proved(each, self._prover))
        term = replace(solver.term, indices=(*solver.outer, *solver.term.indices), guard=guard)
        return summed(term, solver.outer, self._prover, self._names, must_know_if_empty=False)

    def _as_written(self, target: Tensor, subscripts: tuple[Expr, ...], term: Term) -> Use:
        element = Load(target, subscripts)
        is_in_range = is_safe_anywhere(element) or all(map(_stays_inside, subscripts, target.shape))
        term = summed(term, element.reach, self._prover, self._names, not is_in_range)
        safe = with_safe_bounds(term, self._names)
        changes = {old: new for old, new in zip(term.indices, safe.indices, strict=True) if old is not new}
        return self._names.substituted(element, changes).children, safe

    def _joined(self, target: Tensor, uses: Sequence[Use]) -> list[Equation]:
        """One equation for each form of subscripts."""
        equations = []
        for subscripts in dict.fromkeys(each for each, _ in uses):
            (term,) = merged(term for own, term in uses if own == subscripts)
            guard = tuple(each for each in term.guard if each is not target.condition)
            masking = _masking_conditions(Load(target, subscripts), guard)
            predicate, value = build.all_of(guard[:masking]), guarded(guard[masking:], term.value)
            equations.append(Equation(target, subscripts, value, term.indices, predicate, False, self._span))
        return equations

    def _are_plain_stores(self, equations: Sequence[Equation]) -> bool:
        if not all(determined_indices(each, self._prover).issuperset(each.indices) for each in equations):
            return False
        pairs = itertools.combinations(map(write_of, equations), 2)
        return all(shared_indices(first, second, self._prover) is None for first, second in pairs)

    def _cases(self, subscripts: tuple[Expr, ...], term: Term, depth: int) -> Iterator[Use]:
        """A use for each side of the conditions in the subscripts."""
        choice = next((each for at in subscripts for each in polynomial(at).atoms if isinstance(each, Select)), None)
        if choice is None or not depth:
            yield subscripts, term
            return
        for condition, side in ((choice.condition, choice.then), (~choice.condition, choice.otherwise)):
            chosen = tuple(build.refolded(each, {choice: side}) for each in subscripts)
            yield from self._cases(chosen, term.where(condition), depth - 1)

    def _inverted(self, target: Tensor, subscripts: tuple[Expr, ...], term: Term, outer: dict[object, Index]) -> Use:
        """`outer` has the indices of the gradient's equations, which all the uses share."""
        solver = _Solver(term, self._prover, self._names, subscripts)
        if (found := solver.solve(target.shape)) is None:
            return self._as_written(target, subscripts, term)
        term = self._summed(solver)
        changes: dict[Expr, Expr] = {}
        for index in solver.outer:
            plain = Index(index.name, substitute(index.lo, changes), substitute(index.hi, changes))
            place = (found.index(index) if index in found else None, plain.children)
            changes[index] = outer.setdefault(place, unlike(plain, *outer.values()))
        indices = tuple(each for each in changes.values() if isinstance(each, Index))
        return tuple(changes[each] for each in found), replace(term.substituted(changes, self._names), indices=indices)


def _masking_conditions(element: Load, guard: Conditions) -> int:
    """How many mask the store. Where the rest fail it stores 0, which spares clearing the gradient first."""
    if is_dense(element.subscripts, element.tensor):
        return 0
    places = zip(element.subscripts, element.tensor.shape, strict=True)
    if not all(_stays_inside(at, size) or is_slice(at, size, Prover()) for at, size in places):
        return len(guard)
    return next((at for at, each in enumerate(guard) if loads_in(each, skipping=each.axes)), len(guard))


def _stays_inside(subscript: Expr, size: Expr) -> bool:
    """Whether it is an index that needs no guard to stay in a dimension, such as a ragged batch's token."""
    if not isinstance(subscript, Index):
        return False
    known = Prover().assuming((), [subscript])
    return segments_of(subscript) is not None or (known.nonnegative(subscript) and known.less(subscript, size))


class _Solver:
    """Solves a load's subscripts for the term's indices, in terms of new ones that run over the tensor."""

    def __init__(self, term: Term, prover: Prover, names: Names, subscripts: tuple[Expr, ...]) -> None:
        self.term, self._prover, self._names = term, prover, names
        self.outer: list[Index] = []
        self.requirements: dict[Expr, None] = {}
        self._tags = itertools.count(_FIRST_TAG)
        self._subscripts = list(subscripts)  # in terms of the indices as they now are
        self._pending: list[tuple[Expr, Expr]] = []  # pairs that must be equal

    def solve(self, shape: tuple[Expr, ...]) -> list[Index] | None:
        """The new index of each dimension, or None if the load is a gather by loaded subscripts."""
        found: dict[int, Index] = {}
        # Whole subscripts go first, and then quotients, which settle the remainders that go with them.
        for place in sorted(range(len(shape)), key=lambda at: _difficulty(self._subscripts[at])):
            found[place] = self._new_outer(self._subscripts[place], shape[place])
            if not self._match(place, found[place]):
                return None
        return [found[place] for place in range(len(shape))]

    def solve_for(self, indices: tuple[Index, ...]) -> list[Index]:
        """A copy of each of these indices. A state cannot be scattered to, so a gather becomes a test of equality."""
        copies: dict[Expr, Expr] = {}
        for index in axes_in_order(*indices):
            copy = self._copy(index, copies)
            copies[index], place = copy, indices.index(index)
            before = self.term, self._subscripts
            if not self._match(place, copy):
                (self.term, self._subscripts), self._pending = before, []
                self.term = self.term.where(build.op("==", copy, self._subscripts[place]))
        return [self.outer[axes_in_order(*indices).index(each)] for each in indices]

    def _match(self, place: int, index: Index) -> bool:
        self._pending.append((self._subscripts[place], index))
        while self._pending:
            if not self._equate(*self._pending.pop(0)):
                return False
        return True

    def _new_outer(self, subscript: Expr, size: Expr) -> Index:
        name = subscript.name if isinstance(subscript, Index) else name_for(size)
        rows = segment_around(subscript, name, self.term, self._prover)
        if rows is None or (segments := segments_of(rows)) is None or segments.total is not size:
            return self._copy(Index(name, ZERO, size), {})
        if segments.batch not in self.term.indices:
            return self._copy(rows, {})
        batch: dict[Expr, Expr] = {segments.batch: self._copy(segments.batch, {})}  # the row gives its segment
        self._replace(batch)
        return self._copy(rows, batch)

    def _copy(self, index: Index, earlier: dict[Expr, Expr]) -> Index:
        """A new outer index with the same range, given the copies of those that bound it."""
        lo, hi = (substitute(each, earlier) for each in index.children)
        self.outer.append(Index(index.name, lo, hi, next(self._tags)))
        return self.outer[-1]

    def _equate(self, left: Expr, right: Expr) -> bool:
        """Only the left side has indices that are still to be solved for."""
        unknown = [index for index in self.term.indices if index in left.axes]
        if not unknown:
            self.term = self.term.where(build.op("==", right, left))
            return True
        if left in unknown:
            return self._eliminate(unknown[0], right)
        return self._divide(left, right, unknown) or self._solve_linear(left, right, unknown)

    def _solve_linear(self, left: Expr, right: Expr, unknown: list[Index]) -> bool:
        if any(not load.axes.isdisjoint(unknown) for load in loads_in(left)):
            return False
        forms = [(index, *found) for index in unknown for found in _linear_forms(left, index)]
        for _, group, step, rest in forms:
            if not rest.axes.isdisjoint(unknown) and self._is_remainder(rest, step):  # a group, and a place in it
                self.term = replace(self.term, guard=(*self._unproved(step > 0), *self.term.guard))
                self._pending += [(group, right // step), (rest, right % step)]
                self._replace({left: right}, keeping=True)
                return True
        # The outermost first, which leaves a window's few taps to be summed.
        solvable = (
            (index, step, rest) for index, atom, step, rest in forms if atom is index and index not in rest.axes
        )
        return any(self._solve_for(index, step, _less(right, rest), left, right) for index, step, rest in solvable)

    def _solve_for(self, index: Index, step: Expr, product: Expr, left: Expr, right: Expr) -> bool:
        """`step * index` is `product`."""
        if isinstance(step, Const) and abs(int(step.value)) == 1:
            return self._eliminate(index, product if step is ONE else _less(ZERO, product), {left: right})
        if not isinstance(step, Const | Option):
            return False
        self.requirements |= dict.fromkeys(self._unproved(build.op("!=", step, ZERO)))
        return self._eliminate(index, product // step, {left: right}, build.op("==", product % step, ZERO))

    def _divide(self, left: Expr, right: Expr, unknown: list[Index]) -> bool:
        """Solves a quotient or a remainder, with a new index for the part of the dividend that it leaves open."""
        atom, *others = (each for each in polynomial(left).atoms if not each.axes.isdisjoint(unknown))
        rest = expression_of(polynomial(left) - polynomial(atom))
        if others or rest is None or not rest.axes.isdisjoint(unknown) or (division := as_division(atom)) is None:
            return False
        (operator, dividend, divisor), value = division, _less(right, rest)
        self.requirements |= dict.fromkeys(self._unproved(divisor >= 0))
        known = {atom: value}
        if operator == "//":
            open_part = known[dividend % divisor] = unlike(member_of(divisor), *self.term.indices)
            whole = value * divisor + open_part
        elif len(unknown) == 1 and unknown[0].is_rectangular and (start := self._start(dividend, unknown[0])):
            self.term = self.term.where(build.all_of(in_range(value, Index("", ZERO, divisor), self._prover)))
            length = build.length(unknown[0])
            count = exact_quotient(length, divisor) or build.op("cdiv", length, divisor)
            turns = Index("turn", ZERO, count, _FIRST_TAG - 1)
            whole, open_part = value if start is ZERO else start + _less(value, start) % divisor, None
            if not is_proved(length <= divisor, self._prover):
                whole += (open_part := unlike(turns, *self.term.indices)) * divisor
        else:
            return False
        self._replace(known, keeping=True)
        self.term = replace(self.term, indices=(*self.term.indices, *filter(None, [open_part])))
        return self._solve_dividend(dividend, whole, unknown)

    def _solve_dividend(self, dividend: Expr, whole: Expr, unknown: list[Index]) -> bool:
        if dividend in unknown:
            return self._eliminate(unknown[0], whole)
        return self._divide(dividend, whole, unknown) or self._solve_linear(dividend, whole, unknown)

    def _start(self, dividend: Expr, index: Index) -> Expr | None:
        """The first value of a dividend that counts up with the index."""
        form = linear_in(dividend, index)
        return expression_of(form[1] + polynomial(index.lo)) if form and form[0] == polynomial(ONE) else None

    def _is_remainder(self, value: Expr, divisor: Expr) -> bool:
        return not in_range(value, Index("", ZERO, divisor), self._prover.assuming(self.term.guard, self.term.indices))

    def _eliminate(self, index: Index, value: Expr, known: dict[Expr, Expr] | None = None, *needed: Expr) -> bool:
        """Puts the value in the index's place, where it lies in the index's range."""
        limits = (*needed, *in_range(value, index, self._prover.assuming((), value.reach)))
        bounded = [each for each in self.term.indices if each is not index and index in each.reach]
        if bounded and (not value.reach.isdisjoint(self.term.indices) or (limits and loads_in(*bounded))):
            return False  # their bounds would be out of order, or be loaded from outside the index's range
        guard = self.term.guard
        uses = (at for at, each in enumerate(guard) if index in each.reach)
        first = 0 if all(map(is_safe_anywhere, limits)) else next(uses, len(guard))
        self.term = replace(self.term, guard=(*guard[:first], *limits, *guard[first:]))
        self._replace({**(known or {}), index: self._names.named(value, index.name)})
        return True

    def _replace(self, changes: dict[Expr, Expr], keeping: bool = False) -> None:
        """With `keeping`, the equations that are still to be solved stay as they are."""
        self.term = self.term.substituted(changes, self._names)
        self._subscripts = [self._names.substituted(each, changes) for each in self._subscripts]
        if not keeping:
            self._pending = [(self._names.substituted(left, changes), right) for left, right in self._pending]

    def _unproved(self, condition: Expr) -> tuple[Expr, ...]:
        return () if is_proved(condition, self._prover) else (condition,)


def _linear_forms(value: Expr, index: Index) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Each way to write it as `step * atom + rest`, with a static step and an atom that has the index."""
    terms = polynomial(value)
    for atom in sorted(terms.atoms, key=sort_key):
        if index in atom.axes and terms.powers_of(atom) == {1}:
            step, rest = map(expression_of, terms.split(atom))
            if step is not None and rest is not None and step.is_static:
                yield atom, step, rest


def _less(left: Expr, right: Expr) -> Expr:
    return expression_of(polynomial(left) - polynomial(right)) or left - right


def _difficulty(subscript: Expr) -> int:
    operators = {division[0] for node in walk(subscript) if (division := as_division(node))}
    return 0 if isinstance(subscript, Index) else 1 if "//" in operators else 2


def member_of(size: Expr) -> Index:
    """The index within a group. Gradients whose sums have the same one can share a loop."""
    return Index(name_for(size), ZERO, size, _FIRST_TAG - 1)


def name_for(size: Expr) -> str:
    return size.name.lower() if isinstance(size, Size) else "u"
