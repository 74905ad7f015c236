"""Rewrites the sums that are matmuls, so that each has just two operands, as narrow as they can be."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from kdsl.analysis.contraction import UNSCALED, Summand, flatten_summand, free_indices, product_of, widest
from kdsl.analysis.intervals import is_within
from kdsl.analysis.operands import element_in_dot, unwidened
from kdsl.analysis.subscripts import as_division, count_blocks, flattened, load_along, whole_dimension
from kdsl.schedules.contract.exactness import exact_pieces, is_exact, is_small_integer
from kdsl.schedules.plan import Missed
from kdsl.semantics import build, expr
from kdsl.semantics.dtypes import DTYPES, TYPE_CLASSES, Element
from kdsl.semantics.expr import F32, TRUE, ZERO, Cast, Const, Expr, Index, Op, Reduce, Select, conjuncts, loads_in, walk
from kdsl.semantics.kernel import Equation
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.primitives import SUMS
from kdsl.transforms.rewriter import Rewriter

Sides = tuple[list[Expr], list[Expr]]  # the factors of each operand

_MOST_OPTIONS = 2  # optional scales, each of which may double the number of loops
SHORT_RUN = 32  # terms, which are too few for a dot and a rescale of their own
_BF16, _I8 = Element.fixed("bf16"), Element.fixed("i8")
_DOT_TYPES = {"i8", *TYPE_CLASSES["float"], *TYPE_CLASSES["fp8"]}


class Matmul(Reduce):
    """A sum whose body is one operand times another, each with an axis that the other lacks."""

    fast: Expr = expr.FALSE  # when fp8 partial sums need not reach f32

    @property
    def factors(self) -> tuple[Expr, ...]:
        return self.body.children

    @property
    def free(self) -> list[frozenset[Index]]:
        """Each operand's indices that are not summed. The batch indices are in both."""
        return [free_indices(each, self.indices) for each in self.factors]

    def has_rows_and_columns(self, fixed: Iterable[Index] = ()) -> bool:
        """Whether each operand has an index of its own, apart from those that are `fixed` for a whole tile."""
        left, right = (each.difference(fixed) for each in self.free)
        return bool(left - right and right - left)


def matmuls_in(*roots: Expr) -> list[Matmul]:
    return [node for node in walk(*roots) if isinstance(node, Matmul)]


def to_matmul(node: Expr, rewriter: Rewriter) -> Expr:
    """A sum in terms of matmuls, if it is one. A rule for rewriting from the leaves up."""
    if isinstance(node, Select) and node.condition.is_static:
        return _choice_of_precision(node)
    if not isinstance(node, Reduce) or node.kind not in SUMS:
        return node
    result = _MatmulBuilder(node, rewriter).sum_of(node.body)
    for matmul in matmuls_in(result) if result else ():
        rewriter.moved(node, matmul)
    return result or replace(node, kind="sum")


def with_sum_inside(equation: Equation) -> Equation:
    """Turns the indices that a `+=`'s target does not depend on into a sum, which needs no atomics."""
    kept = frozenset().union(*(each.reach for each in (*equation.subscripts, equation.predicate)))
    summed = tuple(index for index in equation.indices if index not in kept)
    if not equation.accumulates or not summed or equation.value.types != F32:
        return equation
    indices = tuple(index for index in equation.indices if index in kept)
    return replace(equation, value=Reduce("sum", summed, TRUE, equation.value), indices=indices)


def _choice_of_precision(node: Select) -> Expr:
    """`fast_sum(k: p) if fast else sum(k: p)` is one matmul."""
    then, otherwise = matmuls_in(node.then), matmuls_in(node.otherwise)
    if len(then) != 1 or len(otherwise) != 1 or then[0].fast is otherwise[0].fast:
        return node
    either = replace(then[0], fast=build.select(node.condition, then[0].fast, otherwise[0].fast))
    if replace(otherwise[0], fast=either.fast) is not either:
        return node
    changes: dict[Expr, Expr] = dict.fromkeys([*then, *otherwise], either)
    return build.select(node.condition, build.refolded(node.then, changes), build.refolded(node.otherwise, changes))


class _MatmulBuilder:
    def __init__(self, reducer: Reduce, rewriter: Rewriter) -> None:
        self._reducer, self._rewriter = reducer, rewriter
        self._summed = frozenset(reducer.indices)

    def sum_of(self, body: Expr) -> Expr | None:
        """The sum of this body in terms of matmuls, or None if it is no matmul."""
        if isinstance(body, Op) and body.op in ("+", "-"):
            first, second = map(self.sum_of, body.args)
            return build.op(body.op, first, second) if first and second else None
        summand = flatten_summand(body, self._summed)
        if (total := self._as_two_sums(summand) or self._scaled(summand)) is None:
            return None
        return build.as_float(summand.signed(total)) if body.types == F32 else summand.signed(total)

    def _scaled(self, summand: Summand) -> Expr | None:
        """The matmul of the factors, times the scales."""
        if (sides := self._sides(summand.factors)) is None:
            return None
        conditions = conjuncts(self._reducer.predicate)
        inside = build.all_of(each for each in conditions if not self._summed.isdisjoint(each.axes))
        outside = [each for each in conditions if self._summed.isdisjoint(each.axes)]
        if (total := self._in_blocks(sides, inside)) is None:
            pairs = self._in_16_bits(sides) or [sides]
            main, *rest = (self._matmul(self._reducer.indices, inside, *pair) for pair in pairs)
            # Where the first sum is not finite the second may be NaN, and has nothing to add.
            total = main + Op("finite_or_zero", tuple(rest)) if rest else main
        if summand.scales:  # one that no term uses may be NaN
            outside += [index.lo < index.hi for index in self._reducer.indices]
            if inside is not TRUE and not all(isinstance(each, Const) for each in summand.scales):
                outside.append(_has_terms(self._reducer.indices, self._reducer.predicate))
        return build.select(build.all_of(outside), product_of((total, *summand.scales)), ZERO)

    def _as_two_sums(self, summand: Summand) -> Expr | None:
        """Two sums, where that leaves each with narrower factors: one for each side of an option, or a zero point's."""
        optional_scales = list(filter(_has_optional_scale, walk(*summand.factors)))
        for place, factor in enumerate(summand.factors):
            others = (*summand.factors[:place], *summand.factors[place + 1 :], *summand.scales)
            match factor:
                case Select(condition, a, b) if factor in optional_scales and len(optional_scales) <= _MOST_OPTIONS:
                    scaled, plain = (self.sum_of(product_of([*others, side])) for side in (a, b))
                    return build.select(condition, scaled, plain) if scaled and plain else None
                case Op("+" | "-" as op, (codes, zero)) if len(others) == 1 and factor.is_integer:
                    is_zero_point = self._summed.isdisjoint(zero.axes) and zero.axes <= codes.axes
                    if is_zero_point and _fits_i8(codes) and _fits_i8(others[0]) and not _fits_i8(factor):
                        main = self.sum_of(codes * others[0])
                        return main and build.op(op, main, zero * replace(self._reducer, kind="sum", body=others[0]))
        return None

    def _sides(self, factors: Sequence[Expr]) -> Sides | None:
        axes = {factor: free_indices(factor, self._summed) for factor in factors}
        if all(a <= b or b <= a for a, b in itertools.combinations(axes.values(), 2)):
            return None
        inner = (each for each in matmuls_in(*factors) if not self._summed.isdisjoint(each.reach))
        if any(each.has_rows_and_columns(self._summed) for each in inner):
            return None  # this sum runs over blocks, each with a matmul of its own
        if len(sides := widest(axes.values())) != 2:
            raise Missed(self._reducer, "its factors cannot be parted into one for the rows and one for the columns")
        left = [factor for factor in factors if axes[factor] <= sides[0]]
        return left, [factor for factor in factors if factor not in left]

    def _in_blocks(self, sides: Sides, predicate: Expr) -> Expr | None:
        """A block-scaled matmul: a scale for a run of terms goes after the run's dot, whose operands stay narrow."""
        if len(self._summed) > 1 or all(len(side) == 1 for side in sides):
            return None
        (index,) = self._summed
        quotients = (node for node in walk(*sides[0], *sides[1]) if (as_division(node) or ())[:2] == ("//", index))
        for quotient in quotients if index.is_rectangular and index.lo is ZERO else ():
            run = next(iter(polynomial(quotient).atoms)).children[1]
            count, is_whole = count_blocks(index.hi, run, loads_in(self._reducer), self._rewriter.prover)
            block = Index(f"{index.name}_block", ZERO, count)
            blocked = [[build.refolded(factor, {quotient: block}) for factor in side] for side in sides]
            left, right = ([factor for factor in side if index in factor.axes] for side in blocked)
            if (len(left), len(right)) != (1, 1) or self._sides(left + right) is None:
                continue
            if isinstance(run, Const) and int(run.value) <= SHORT_RUN and self._in_16_bits(sides):
                return None
            within = Index(index.name, ZERO, run)
            position = run * block + within
            live = predicate & (TRUE if is_whole else index < index.hi)
            live, first, second = (self._rewriter.substitute(each, {index: position}) for each in (live, *left, *right))
            scale = product_of(factor for side in blocked for factor in side if index not in factor.axes)
            # The scale of a block that has no terms may be NaN.
            conditions = [build.refolded(each, {quotient: block}) for each in conjuncts(predicate)]
            is_used = build.all_of(each for each in conditions if index not in each.reach)
            if any(index in each.reach for each in conditions):
                is_used = _has_terms((within,), live)
            matmul = self._matmul((within,), live, [first], [second])
            return Reduce("sum", (block,), is_used, scale * matmul)
        return None

    def _in_16_bits(self, sides: Sides) -> list[Sides]:
        """One or two matmuls of 16-bit floats that add up to this one exactly, if a side has a scale."""
        if all(len(side) == 1 for side in sides) or any(len(side) > 2 for side in sides):
            return []
        if any(factor.types != F32 for side in sides for factor in side):
            return []
        elements = (element_in_dot(side[0]) for side in sides if len(side) == 1)
        element = next((each for each in elements if set(each.choices) <= set(TYPE_CLASSES["half"])), _BF16)
        left, right = (exact_pieces(side, element) for side in sides)
        pairs = [([a], [b]) for a in left for b in right]
        return pairs if len(pairs) <= 2 else []

    def _matmul(self, indices: tuple[Index, ...], predicate: Expr, left: list[Expr], right: list[Expr]) -> Matmul:
        first, second = product_of(left), product_of(right)
        first, second = self._narrowed(first, second), self._narrowed(second, first)
        if all(map(_fits_i8, (first, second))):
            first, second = (e if element_in_dot(e).choices == ("i8",) else Cast(_I8, e) for e in (first, second))
        types = [set(element_in_dot(each).choices) for each in (first, second)]
        if F32 not in (first.types, second.types) and any(each == {"f32"} or each - _DOT_TYPES for each in types):
            raise Missed(self._reducer, "tensor cores multiply integers only if both are sure to fit i8")
        fast = Const(self._reducer.kind == "fast_sum")
        matmul = Matmul("sum", indices, predicate, Op("*", (first, second)), None, fast)
        matmul = _over_fixed_ranges(_flattened(_unflattened(matmul, self._rewriter), self._rewriter), self._rewriter)
        # The summed indices take the order that they have in memory.
        load = max(loads_in(matmul.body), key=lambda each: len(each.axes), default=None)
        places = {index: at for at, each in enumerate(load.subscripts if load else ()) for index in each.axes}
        return replace(matmul, indices=tuple(sorted(matmul.indices, key=lambda index: places.get(index, -1))))

    def _narrowed(self, factor: Expr, other: Expr) -> Expr:
        """The operand in the other's type, where that is exact, as it is for a small integer or a 4-bit float."""
        element = element_in_dot(other)
        is_float = set(element.choices) <= set(TYPE_CLASSES["float"]) and element.choices != ("f32",)
        if not is_float or factor.types != F32 or element_in_dot(factor).choices != ("f32",):
            return factor
        is_small = is_small_integer(unwidened(factor), self._rewriter.prover)
        return Cast(element, factor) if is_small or is_exact(factor, element) else factor


def _has_terms(indices: tuple[Index, ...], predicate: Expr) -> Expr:
    return Reduce("sum", indices, predicate, expr.ONE) > 0


def _has_optional_scale(factor: Expr) -> bool:
    """Whether the options choose between products, whose factors a select would hide."""
    if not isinstance(factor, Select) or not factor.condition.is_static:
        return False
    return factor.otherwise is UNSCALED or any(isinstance(side, Op) and side.op == "*" for side in factor.children[1:])


def _fits_i8(factor: Expr) -> bool:
    return factor.is_integer and is_within(factor, DTYPES["i8"].min, DTYPES["i8"].max)


def _flattened(matmul: Matmul, rewriter: Rewriter) -> Matmul:
    """A sum over `i` and `j < c` that reads at `c * i + j` is a sum over that position."""
    for outer, inner in itertools.permutations(matmul.indices, 2):
        if not all(each.is_rectangular and each.lo is ZERO for each in (outer, inner)):
            continue
        if not any(rewriter.prover.nonnegative(each.hi) for each in (outer, inner)):
            continue  # two empty ranges could make one that is not
        if any({outer, inner} <= set(each.subscripts) for each in loads_in(matmul.body)):
            continue  # TMA can step through two dimensions as one, but not through a quotient and a remainder
        whole = Index(f"{outer.name}{inner.name}", ZERO, outer.hi * inner.hi)
        if (body := flattened(matmul.body, outer, inner, whole)) is not matmul.body:
            parts: dict[Index, Expr] = {outer: Op("//", (whole, inner.hi)), inner: Op("%", (whole, inner.hi))}
            predicate, body = (rewriter.substitute(each, parts) for each in (matmul.predicate, body))
            indices = tuple(whole if each is outer else each for each in matmul.indices if each is not inner)
            return _flattened(replace(matmul, indices=indices, predicate=predicate, body=body), rewriter)
    return matmul


def _unflattened(matmul: Matmul, rewriter: Rewriter) -> Matmul:
    """A sum over `k` that reads `x[m, k // D, k % D]` is a sum over those two dimensions."""
    index, *others = matmul.indices
    if others or (sizes := _dimensions_along(index, matmul)) is None:
        return matmul
    count, run = sizes
    outer, inner = Index(f"{index.name}_block", ZERO, count), Index(index.name, ZERO, run, index.tag)
    if not {outer, inner}.isdisjoint(walk(matmul)):
        return matmul
    parts = {("//", index, run): outer, ("%", index, run): inner}
    changes = {node: parts[found] for node in walk(matmul) if (found := as_division(node)) in parts}
    folded = (build.refolded(each, changes) for each in (matmul.predicate, matmul.body))
    predicate, body = (rewriter.substitute(each, {index: run * outer + inner}) for each in folded)
    return replace(matmul, indices=(outer, inner), predicate=predicate, body=body)


def _dimensions_along(index: Index, matmul: Matmul) -> tuple[Expr, Expr] | None:
    """The sizes of two dimensions that its quotient and its remainder run through."""
    for load in loads_in(matmul.body) if index.lo is ZERO else ():
        dimensions = zip(map(as_division, load.subscripts), load.tensor.shape, strict=True)
        for (quotient, count), (remainder, run) in itertools.permutations(dimensions, 2):
            is_split = (quotient, remainder) == (("//", index, run), ("%", index, run))
            if is_split and polynomial(index.hi) == polynomial(count * run):
                return count, run
    return None


def _over_fixed_ranges(matmul: Matmul, rewriter: Rewriter) -> Matmul:
    """A range that differs within a tile, as `k <= m` does, becomes a condition on a whole dimension."""
    for index in matmul.indices:
        if index.is_rectangular or (len(matmul.indices) == 1 and matmul.has_rows_and_columns(index.reach)):
            continue
        if (load := load_along(matmul.body, index)) is None:
            raise Missed(matmul, f"the range of '{index.name}' differs within a tile, and no dimension bounds it")
        widened = rewriter.widen_range(matmul, index, whole_dimension(index, load, index.tag))
        return _over_fixed_ranges(widened, rewriter)
    return matmul
