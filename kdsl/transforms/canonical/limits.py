"""The limits of an index, whether its range or a predicate states them, and their moves between the two."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import reduce

from kdsl.analysis.subscripts import expression_from, expression_of, linear_in
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, Const, Expr, Index, Op, Reduce, conjuncts, reducers_in, reduces, walk
from kdsl.semantics.ops import DIVISIONS
from kdsl.semantics.polynomial import Polynomial, polynomial, sort_key
from kdsl.semantics.primitives import PICKS, POSITIONS
from kdsl.semantics.prover import Prover, facts_of
from kdsl.semantics.reducers import points_in
from kdsl.transforms.canonical.binders import Binder, parts_of, reindexed, subscripts_in
from kdsl.transforms.rewriter import B, Rewriter

Range = tuple[Expr, Expr]

_NOTHING, _UNIT = Polynomial.constant(0), Polynomial.constant(1)
_MOST_NESTING = 3
_MAY_RAISE = (*DIVISIONS, "<<", ">>", "**")  # on the host, which works out every static range


@dataclass(frozen=True)
class Limit:
    """The index is at least `value`, or is below it."""

    value: Expr
    is_low: bool
    written: Expr | None = field(default=None, compare=False)  # the conjunct that states it, unless the range does

    def implies(self, other: "Limit", prover: Prover) -> bool:
        gap = polynomial(self.value) - polynomial(other.value)
        return self.is_low == other.is_low and prover.nonnegative(gap if self.is_low else -gap)

    def on(self, index: Index, subscripts: Iterable[Expr]) -> Expr:
        """As a condition. A convolution's padding is put as one on its subscript, which the load's mask can share."""
        for subscript in subscripts if not self.value.is_static else ():
            slope, rest = linear_in(subscript, index) or (_NOTHING, _NOTHING)
            edge = slope * polynomial(self.value) + rest
            if slope in (_UNIT, -_UNIT) and edge.is_integral and all(atom.is_static for atom in edge.atoms):
                bound = expression_from(edge if slope == _UNIT else edge + 1, widens=False)
                return subscript >= bound if self.is_low == (slope == _UNIT) else subscript < bound
        return index >= self.value if self.is_low else index < self.value


def _of_range(index: Index) -> list[Limit]:
    return [*_taken_apart(Limit(index.lo, True)), *_taken_apart(Limit(index.hi, False))]


def limits_of(binder: Binder, index: Index) -> list[Limit]:
    found, unknown = _of_range(index), binder.indices[binder.indices.index(index) :]
    for condition in conditions_of(binder.predicate):
        solved = [part for each in _solved(condition, index) for part in _taken_apart(each)]
        found += solved if all(_can_be_a_bound(each.value, unknown) for each in solved) else []
    return found


def conditions_of(predicate: Expr) -> list[Expr]:
    """Its conjuncts, with `not (a or b)` as two."""
    found: list[Expr] = []
    for condition in conjuncts(predicate):
        match condition:
            case Op("not", (Op("or", alternatives),)):
                found += [each for part in alternatives for each in conditions_of(~part)]
            case _:
                found.append(condition)
    return found


def _taken_apart(limit: Limit, depth: int = _MOST_NESTING) -> list[Limit]:
    """`j < minimum(a, b) + 1` as `j < a + 1` and `j < b + 1`."""
    terms = polynomial(limit.value)
    for atom in sorted(terms.atoms, key=sort_key) if depth and terms.is_integral else ():
        if isinstance(atom, Op) and atom.op in ("minimum", "maximum") and not atom.is_static:
            slope, rest = terms.split(atom)
            if terms.powers_of(atom) == {1} and slope == (_UNIT if (atom.op == "maximum") == limit.is_low else -_UNIT):
                is_alone = limit.value is atom  # a size then stays the node that a shape has
                parts = (each if is_alone else expression_of(slope * polynomial(each) + rest) for each in atom.args)
                if all(values := list(parts)):
                    limits = (replace(limit, value=value) for value in filter(None, values))
                    return list(dict.fromkeys(each for part in limits for each in _taken_apart(part, depth - 1)))
    return [limit]


def _solved(condition: Expr, index: Index) -> list[Limit]:
    """The limits that say just what the condition does, if there are any."""
    match condition:
        case Op("<" | "<=" | ">" | ">=" | "==", (left, right)) if left.is_integer and right.is_integer:
            linear = linear_in(left - right, index)
            if linear is not None and not linear[0].atoms and abs(linear[0].offset) == 1 and linear[1].is_integral:
                splits = (fact.split(index) for fact in facts_of(condition))
                bounds = ((-rest, True) if slope.offset > 0 else (rest + 1, False) for slope, rest in splits)
                return [Limit(expression_from(value, widens=False), is_low, condition) for value, is_low in bounds]
    return []


def _can_be_a_bound(value: Expr, unknown: Iterable[Index]) -> bool:
    static = (node for node in walk(value) if isinstance(node, Op) and node.is_static)
    may_raise = any(node.op in _MAY_RAISE and not isinstance(node.args[1], Const) for node in static)
    return value.reach.isdisjoint(unknown) and not reduces(value) and not may_raise


def tightest(limits: Iterable[Limit], prover: Prover) -> Range | None:
    """The range within all the limits. None if they leave a side open."""
    kept: list[Limit] = []
    for limit in limits:
        if not any(each.implies(limit, prover) for each in kept):
            kept = [*(each for each in kept if not limit.implies(each, prover)), limit]
    kept.sort(key=lambda each: not each.value.is_static)
    lows, highs = ([each.value for each in kept if each.is_low == side] for side in (True, False))
    if not lows or not highs:
        return None
    return reduce(lambda a, b: build.op("maximum", a, b), lows), reduce(lambda a, b: build.op("minimum", a, b), highs)


def counted(node: Expr, prover: Prover) -> Expr:
    """`sum(j if j <= i: 1)` as a difference of limits, where they are all that the predicate says of its last index."""
    if not isinstance(node, Reduce) or node.kind != "sum" or node.body is not ONE:
        return node
    *outer, index = node.indices
    conditions = conditions_of(node.predicate)
    own = [each for each in conditions if index in each.reach or not outer]
    points = _points_where(index, own, prover)
    if points is None or points.types != node.types:
        return node
    others = build.all_of(each for each in conditions if each not in own)
    return Reduce("sum", tuple(outer), others, points) if outer else points


def _points_where(index: Index, conditions: list[Expr], prover: Prover) -> Expr | None:
    """A limit that an option lifts, as in `j <= i or not causal`, gives a count for each setting."""
    for condition in (each for each in conditions if isinstance(each, Op) and each.op == "or"):
        if lifts := [each for each in condition.args if each.is_static]:
            rest = [each for each in conditions if each is not condition]
            limit = build.any_of(each for each in condition.args if each not in lifts)
            lifted, limited = (_points_where(index, each, prover) for each in (rest, rest + conditions_of(limit)))
            return None if lifted is None or limited is None else build.select(build.any_of(lifts), lifted, limited)
    limits = limits_of(Reduce("sum", (index,), build.all_of(conditions), ONE), index)
    bounds = tightest(limits, prover)
    if bounds is None or not {each.written for each in limits}.issuperset(conditions):
        return None
    return points_in(Index("points", *bounds), prover)


def loosened(limit: Limit, is_wanted: Callable[[Limit], bool]) -> Limit | None:
    """A wanted limit that holds for all values of the indices in this one, as `j < N` does for `j <= i`."""
    while not is_wanted(limit):
        terms = polynomial(limit.value)
        inner = max((each for each in terms.atoms if isinstance(each, Index)), key=_innermost, default=None)
        linear = None if inner is None else linear_in(limit.value, inner)
        if inner is None or linear is None or linear[0].atoms:
            return None
        slope, rest = linear
        end = polynomial(inner.lo) if (slope.offset > 0) == limit.is_low else polynomial(inner.hi) - 1
        if not (terms := slope * end + rest).is_integral:
            return None
        limit = Limit(expression_from(terms, widens=False), limit.is_low)
    return limit


def _innermost(index: Index) -> tuple[int, str]:
    return index.height, index.name


def static_window(limits: list[Limit]) -> Range | None:
    """Two limits that move together, as in `j in i - 3..i + 1`."""
    moving = [each for each in limits if not each.value.is_static]
    pairs = ((low.value, high.value) for low in moving for high in moving if low.is_low and not high.is_low)
    return next((pair for pair in pairs if all(atom.is_static for atom in length_of(pair).atoms)), None)


def length_of(bounds: Range) -> Polynomial:
    return polynomial(bounds[1]) - polynomial(bounds[0])


def with_range(binder: B, index: Index, bounds: Range, rewriter: Rewriter) -> B:
    """Runs the index over a range that holds its domain. The predicate tests the limits that the range does not."""
    new = replace(index, lo=bounds[0], hi=bounds[1])
    ranged, limits = _of_range(new), limits_of(binder, index)
    tested = [each for each in limits if not any(own.implies(each, rewriter.prover) for own in ranged)]
    solved, subscripts = {each.written for each in limits}, subscripts_in(binder)
    others = (each for each in conditions_of(binder.predicate) if each not in solved)
    predicate = build.all_of((*(each.on(index, subscripts) for each in tested), *others))
    if new is index:
        return replace(binder, predicate=predicate) if solved != {None} else binder
    moved = reindexed(replace(binder, predicate=predicate), index, new, new, rewriter)
    return binder if moved is None else moved


def shifted(binder: B, index: Index, offset: Polynomial, rewriter: Rewriter) -> B:
    """Counts the index from `offset`: its new values are less by that much."""
    bounds = [polynomial(bound) - offset for bound in (index.lo, index.hi)]
    # An index is the result of an argmax, and its width is that of an empty max.
    shown = (each for each in (*reducers_in(*parts_of(binder)), binder) if isinstance(each, Reduce) and each.is_integer)
    if any(each.kind in (*PICKS, *POSITIONS) for each in shown) or not all(e.is_integral for e in (*bounds, offset)):
        return binder
    new = replace(index, lo=expression_from(bounds[0], widens=False), hi=expression_from(bounds[1], widens=False))
    value = expression_from(polynomial(new) + offset, widens=False)
    moved = reindexed(binder, index, new, value, rewriter)
    return binder if moved is None else moved
