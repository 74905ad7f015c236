"""The mask solver: turns a reducer's predicate into intervals of its index, and conditions that are left to test."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

from kdsl.analysis.subscripts import expression_from
from kdsl.semantics import build, expr
from kdsl.semantics.expr import FALSE, ONE, TRUE, ZERO, Const, Expr, Index, Op, Select, conjuncts, walk
from kdsl.semantics.limits import MOST_WRITTEN_OUT
from kdsl.semantics.polynomial import Polynomial, polynomial
from kdsl.semantics.prover import Prover, facts_of

_MOST_INTERVALS = 3
_UNIT = Polynomial.constant(1)
NEVER = Const(1 - 2**31)


@dataclass(frozen=True)
class Bound:
    value: Expr
    when: Expr = TRUE  # the same for every row of a tile


@dataclass(frozen=True)
class Interval:
    """From the greatest of `lows` up to, but not including, the least of `highs`."""

    lows: tuple[Bound, ...] = ()
    highs: tuple[Bound, ...] = ()

    def __and__(self, other: Interval) -> Interval:
        return Interval(tuple(dict.fromkeys(self.lows + other.lows)), tuple(dict.fromkeys(self.highs + other.highs)))

    def only_if(self, condition: Expr) -> Interval:
        def guarded(bounds: tuple[Bound, ...]) -> tuple[Bound, ...]:
            return tuple(Bound(each.value, build.all_of((condition, each.when))) for each in bounds)

        return Interval(guarded(self.lows), guarded(self.highs))


Union = list[Interval]


@dataclass(frozen=True)
class Domain:
    intervals: tuple[Interval, ...]  # each starts with the index's own bounds
    left_over: tuple[Expr, ...]
    tests_rows: bool  # a condition that is left over depends on the row
    # Whether a tile of rows may loop over a column that none of them sees, and that may so hold junk.
    has_holes: bool
    certain: Interval | None  # in which the conditions that are left over hold too, as `a or b` does where `a` does


def solve_domain(column: Index, mask: Expr, rows: tuple[Index, ...], prover: Prover) -> Domain:
    """`rows` are the indices that vary within a tile. The first runs slowest."""
    solver = _Solver(column, rows, prover)
    union: Union = [Interval(_bounds_in(column.lo, "maximum", rows), _bounds_in(column.hi, "minimum", rows))]
    left_over = []
    for condition in conjuncts(mask):
        if (narrower := _both(union, solver.solve(condition))) is None:
            left_over.append(condition)
        else:
            union = narrower
    closed = [solver.without_gaps(each) for each in union]
    tests_rows = any(not each.axes.isdisjoint(rows) for each in left_over)
    has_holes = (None in closed or tests_rows) and not (rows and solver.sees_itself(mask))
    intervals = tuple(new or old for new, old in zip(closed, union, strict=True))
    certain = solver.part_of(build.all_of(left_over)) if left_over else None
    return Domain(intervals, tuple(left_over), tests_rows, has_holes, certain and intervals[0] & certain)


def _bounds_in(limit: Expr, operator: str, rows: tuple[Index, ...]) -> tuple[Bound, ...]:
    """A row's `maximum(i - w, 0)` is two bounds. Those that hold for every row come first."""
    if not isinstance(limit, Op) or limit.op != operator or limit.axes.isdisjoint(rows):
        return (Bound(limit),)
    found = (bound for part in limit.args for bound in _bounds_in(part, operator, rows))
    return tuple(sorted(found, key=lambda bound: not bound.value.axes.isdisjoint(rows)))


def sizes_that_divide(mask: Expr, column: Index, prover: Prover) -> tuple[Expr, ...]:
    """The sizes and options that divide an index or multiply the column. The solver needs them to be above 0."""
    found = []
    for node in walk(mask):
        if isinstance(node, Op) and node.is_integer and node.op in ("//", "*") and node.axes:
            others = node.args[1:] if node.op == "//" else node.args if column in node.axes else ()
            found += [each for each in others if isinstance(each, expr.Option | expr.Size)]
    return tuple(each for each in dict.fromkeys(found) if not prover.less(ZERO, each))


def varies_when(roots: tuple[Expr, ...], rows: tuple[Index, ...]) -> Expr:
    """The options under which any of the roots may differ from row to row."""
    found: dict[Expr, Expr] = {}
    for node in walk(*roots):
        match node:
            case _ if node.axes.isdisjoint(rows):
                found[node] = FALSE
            case Select(condition, then, otherwise) if condition.is_static:
                sides = ((condition, found[then]), (build.negate(condition), found[otherwise]))
                found[node] = build.any_of(map(build.all_of, sides))
            case Op("or", (a, b)) if a.is_static or b.is_static:
                found[node] = build.all_of((build.negate(a), found[b]) if a.is_static else (build.negate(b), found[a]))
            case Op() | Select():
                found[node] = build.any_of(found[child] for child in node.children)
            case _:
                found[node] = TRUE
    varies = build.any_of(found[root] for root in roots)
    return varies if varies.length <= MOST_WRITTEN_OUT else TRUE


def prefix_when(domain: Domain, rows: tuple[Index, ...]) -> Expr:
    """The options under which rows differ only in where their one interval ends, as in causal attention."""
    if len(domain.intervals) > 1 or domain.has_holes or domain.tests_rows:
        return FALSE
    moving = (bound for bound in domain.intervals[0].lows if not bound.value.axes.isdisjoint(rows))
    applies = (build.all_of(each for each in conjuncts(bound.when) if each.is_static) for bound in moving)
    return build.negate(build.any_of(applies))


def direction(node: Expr, rows: tuple[Index, ...], prover: Prover) -> int | None:
    """The node's monotonicity in the first row index: 1 if it never falls, -1 if it never rises, 0 if constant."""

    def joint(*found: int | None) -> int | None:
        moving = set(found) - {0}
        return None if len(moving) > 1 else next(iter(moving), 0)

    def of(part: Expr, sign: int = 1) -> int | None:
        found = direction(part, rows, prover)
        return found and found * sign

    match node:
        case _ if node.axes.isdisjoint(rows):
            return 0
        case _ if node.height > 32:
            return None
        case Index():
            return 1 if node is rows[0] else None
        case Op("+" | "minimum" | "maximum", (a, b)):
            return joint(of(a), of(b))
        case Op("-", (a, b)):
            return joint(of(a), of(b, -1))
        case Op("wide" | "saturate", (a,)):
            return of(a)
        case Op("neg", (a,)):
            return of(a, -1)
        case Op("*" | "//" | "cdiv", (a, b)) if of(b) == 0 and prover.nonnegative(b):
            return of(a)
        case Op("*", (a, b)) if of(a) == 0 and prover.nonnegative(a):
            return of(b)
        case Select(condition, a, b) if condition.axes.isdisjoint(rows):
            return joint(of(a), of(b))
    return None


def _both(a: Union | None, b: Union | None) -> Union | None:
    if a is None or b is None or len(a) * len(b) > _MOST_INTERVALS:
        return None
    return [left & right for left, right in itertools.product(a, b)]


def _either(a: Union | None, b: Union | None) -> Union | None:
    return None if a is None or b is None or len(a) + len(b) > _MOST_INTERVALS else a + b


class _Solver:
    """Solves conditions as unions of intervals. None stands for a condition that it cannot solve."""

    def __init__(self, column: Index, rows: tuple[Index, ...], prover: Prover) -> None:
        self._column, self._rows, self._prover = column, rows, prover
        self.solve = functools.cache(self._solve)

    def _solve(self, condition: Expr) -> Union | None:
        match condition:
            case _ if condition is TRUE:
                return [Interval()]
            case _ if self._is_uniform(condition):
                return [Interval(highs=(Bound(NEVER, build.negate(condition)),))]
            case _ if self._column not in condition.axes:
                return [Interval(highs=(Bound(build.select(condition, self._column.hi, NEVER)),))]
            case Op("or", (a, b)) if self._is_uniform(a) or self._is_uniform(b):
                return self._pick(a, TRUE, b) if self._is_uniform(a) else self._pick(b, TRUE, a)
            case Select(choice, then, otherwise) if self._is_uniform(choice):
                return self._pick(choice, then, otherwise)
            case Op("and" | "or" as op, (a, b)):
                return (_both if op == "and" else _either)(self.solve(a), self.solve(b))
            case Op("not", (Op("and" | "or" as op, (a, b)),)):
                return self.solve(build.op("or" if op == "and" else "and", build.negate(a), build.negate(b)))
            case Op("!=", (a, b)) if a.is_integer and b.is_integer:
                return _either(self.solve(Op("<", (a, b))), self.solve(Op(">", (a, b))))
            case Op("<" | "<=" | ">" | ">=" | "==", (a, b)) if a.is_integer and b.is_integer:
                whole: Union | None = [Interval()]
                return functools.reduce(_both, map(self._at_least_zero, facts_of(condition)), whole)
        return None

    def part_of(self, condition: Expr, depth: int = 8) -> Interval | None:
        """An interval in which the condition holds, though it may hold elsewhere too."""
        if (union := self.solve(condition)) is not None:
            return union[0]
        match condition:
            case Op("and", args) if depth:
                a, b = (self.part_of(each, depth - 1) for each in args)
                return a and b and a & b
            case Op("or", args) if depth:
                by_column_first = sorted(args, key=lambda each: self._column not in each.axes)
                return next(filter(None, (self.part_of(each, depth - 1) for each in by_column_first)), None)
        return None

    def _is_uniform(self, node: Expr) -> bool:
        return node.axes.isdisjoint((self._column, *self._rows))

    def _pick(self, choice: Expr, then: Expr, otherwise: Expr) -> Union | None:
        a, b = self.solve(then), self.solve(otherwise)
        if a is None or b is None:
            return None
        count = max(len(a), len(b))
        pairs = zip((a * count)[:count], (b * count)[:count], strict=True)
        return [left.only_if(choice) & right.only_if(build.negate(choice)) for left, right in pairs]

    def _at_least_zero(self, claim: Polynomial) -> Union | None:
        moving = [atom for atom in claim.atoms if self._column in atom.axes]
        if len(moving) != 1 or not claim.is_integral or claim.powers_of(moving[0]) != {1}:
            return None
        atom = moving[0]
        slope, rest = claim.split(atom)
        rises = self._prover.nonnegative(slope - 1)
        if not all(each.is_static for each in slope.atoms) or not (rises or self._prover.nonnegative(-slope - 1)):
            return None
        step = expression_from(slope if rises else -slope, widens=False)
        # The claim is that the atom is at least this if it rises, and otherwise that it is below this.
        if step is ONE:
            limit = -rest if rises else rest + 1
        elif rises:
            limit = polynomial(build.op("cdiv", expression_from(-rest), step))
        else:
            limit = polynomial(expression_from(rest) // step) + 1

        def compared(value: Polynomial, to: Polynomial) -> Union | None:
            return self._at_least_zero(value - to if rises else to - value - 1)

        match atom:
            case Index():
                bounds = (Bound(expression_from(limit)),)
                return [Interval(lows=bounds) if rises else Interval(highs=bounds)]
            case Op("//", (value, divisor)) if divisor.is_static and self._prover.nonnegative(divisor):
                return compared(polynomial(value), limit * polynomial(divisor))
            case Op("abs", (value,)):
                join = _either if rises else _both
                return join(compared(polynomial(value), limit), compared(-polynomial(value), limit))
        return None

    def without_gaps(self, interval: Interval) -> Interval | None:
        """The interval, if some row of a tile sees each column from the tile's loosest low to its loosest high."""
        lows = [each for each in interval.lows if not self._is_uniform(each.value)]
        highs = [each for each in interval.highs if not self._is_uniform(each.value)]
        directions = {direction(each.value, self._rows, self._prover) for each in (*lows, *highs)}
        if len(lows) + len(highs) <= 1 or (directions in ({1}, {-1}) and not (lows and highs)):
            return interval
        if directions != {1}:
            return None
        for low, high in itertools.product(lows, highs):
            width, step = polynomial(high.value) - polynomial(low.value), self._step(low.value)
            if not self._prover.knowing(self._steps_of_quotients(low.value)).nonnegative(width - step):
                is_whole = step == _UNIT or (width.is_multiple_of(step) and self._prover.nonnegative(step - 1))
                if not is_whole or not all(map(self._is_uniform, width.atoms | step.atoms)):
                    return None
                # A window of a whole number of its steps leaves no gap, unless it is empty for every row.
                is_empty = expression_from(width) <= 0
                interval &= Interval(highs=(Bound(NEVER, build.all_of((low.when, high.when, is_empty))),))
        return interval

    def _step(self, node: Expr) -> Polynomial:
        """How much the node rises from one row to the next."""
        return polynomial(expr.substitute(node, {self._rows[0]: self._rows[0] + 1})) - polynomial(node)

    def _steps_of_quotients(self, root: Expr) -> list[Polynomial]:
        """Facts for the prover: a value that rises by one from row to row has a quotient that rises by no more."""
        quotients = (node for node in walk(root) if isinstance(node, Op) and node.op == "//")
        steady = (each for each in quotients if self._is_uniform(each.args[1]) and self._step(each.args[0]) == _UNIT)
        return [_UNIT - self._step(each) for each in steady]

    def sees_itself(self, mask: Expr) -> bool:
        """Whether row `j` always sees column `j`, in which case no column holds junk."""
        row, column = self._rows[0], self._column
        # Where a condition on the whole tile fails, nothing is read at all.
        uniform = [each for each in conjuncts(mask) if self._is_uniform(each)]
        hi = row.hi.then if isinstance(row.hi, Select) and row.hi.condition in uniform else row.hi
        rest = build.all_of(each for each in conjuncts(mask) if each not in uniform)
        return (row.lo, hi) == (column.lo, column.hi) and self._always(expr.substitute(rest, {column: row}))

    def _always(self, condition: Expr) -> bool:
        match condition:
            case Op("and", (a, b)) | Select(_, a, b):
                return self._always(a) and self._always(b)
            case Op("or", args):
                return any(map(self._always, args))
            case Op("<" | "<=" | ">" | ">=" | "==", (a, b)) if a.is_integer and b.is_integer:
                return all(map(self._prover.nonnegative, facts_of(condition)))
        return condition is TRUE
