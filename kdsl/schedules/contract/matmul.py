"""Finds the sums that are matrix products, and gives each just two factors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from kdsl.analysis.intervals import is_within
from kdsl.analysis.subscripts import as_division, flattened, replaced
from kdsl.schedules.contract.exactness import exact_pieces, is_exact
from kdsl.schedules.contract.factors import element_in_dot, fits_half, unwidened
from kdsl.schedules.plan import Missed
from kdsl.semantics import build
from kdsl.semantics.accesses import guarded_children
from kdsl.semantics.dtypes import DTYPES, TYPE_CLASSES, Element
from kdsl.semantics.expr import (
    F32,
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Cast,
    Const,
    Expr,
    Index,
    Load,
    Op,
    Reduce,
    Select,
    conjuncts,
    loads_in,
    walk,
)
from kdsl.semantics.kernel import Equation
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.primitives import SUMS
from kdsl.transforms.rewriter import Rewriter, as_indices
from kdsl.transforms.simplify import inside_range

_MOST_FACTORS = 16
_MOST_OPTIONS = 2
SHORT_RUN = 32  # terms, which are too few for a dot and a rescale of their own
_BF16, _I8 = Element.fixed("bf16"), Element.fixed("i8")


@dataclass(frozen=True, eq=False)
class Matmul(Reduce):
    """A sum whose body is one factor times another, each with an axis that the other lacks."""

    fast: Expr = FALSE  # when fp8 partial sums need not reach f32

    @property
    def factors(self) -> tuple[Expr, ...]:
        return self.body.children

    def axes_of(self, part: Expr) -> frozenset[Index]:
        return _own_axes(part, self.indices)


def matmuls_in(*roots: Expr) -> list[Matmul]:
    return [node for node in walk(*roots) if isinstance(node, Matmul)]


def has_two_sides(total: Reduce) -> bool:
    """Whether two of its factors each mention an index that the other does not, whatever the ranges are."""
    summed = frozenset(total.indices)
    axes = [each.axes - summed for each in _factors(total.body) if not summed.isdisjoint(each.axes)]
    widest = {each for each in axes if not any(each < other for other in axes)}
    return len(widest) > 1


def to_matmul(node: Expr, rewriter: Rewriter) -> Expr:
    """A rule for rewriting from the leaves up."""
    if isinstance(node, Select) and node.condition.is_static:
        return _choice_of_precision(node)
    if not isinstance(node, Reduce) or node.kind not in SUMS:
        return node
    result = _Normaliser(node, rewriter).sum_of(node.body)
    for product in matmuls_in(result) if result else ():
        rewriter.moved(node, product)
    return result or replace(node, kind="sum")


def with_sum_inside(equation: Equation) -> Equation:
    """A `+=` adds up over the indices that its target does not depend on, and that part needs no atomics."""
    kept = frozenset().union(*(each.reach for each in (*equation.subscripts, equation.predicate)))
    summed = tuple(index for index in equation.indices if index not in kept)
    if not equation.accumulates or not summed or equation.value.types != F32:
        return equation
    indices = tuple(index for index in equation.indices if index in kept)
    return replace(equation, value=Reduce("sum", summed, TRUE, equation.value), indices=indices)


def _choice_of_precision(node: Select) -> Expr:
    """`fast_sum(k: p) if fast else sum(k: p)` is one product."""
    then, otherwise = matmuls_in(node.then), matmuls_in(node.otherwise)
    if len(then) != 1 or len(otherwise) != 1 or then[0].fast is otherwise[0].fast:
        return node
    either = replace(then[0], fast=build.select(node.condition, then[0].fast, otherwise[0].fast))
    if replace(otherwise[0], fast=either.fast) is not either:
        return node
    changes: dict[Expr, Expr] = dict.fromkeys([*then, *otherwise], either)
    return build.select(node.condition, replaced(node.then, changes), replaced(node.otherwise, changes))


class _Normaliser:
    def __init__(self, reducer: Reduce, rewriter: Rewriter) -> None:
        self._reducer, self._rewriter = reducer, rewriter
        self._summed = frozenset(reducer.indices)

    def sum_of(self, body: Expr) -> Expr | None:
        """None if the sum is no matrix product."""
        if isinstance(body, Op) and body.op in ("+", "-"):
            first, second = map(self.sum_of, body.args)
            return build.op(body.op, first, second) if first and second else None
        factors = _factors(body)
        if (parts := self._in_parts(factors)) is not None:
            return parts
        varying = [each for each in factors if not self._summed.isdisjoint(each.axes)]
        sides = self._sides(varying)
        if sides is None:
            return None
        conditions = conjuncts(self._reducer.predicate)
        inside = build.all_of(each for each in conditions if not self._summed.isdisjoint(each.axes))
        total = self._in_blocks(sides, inside) or self._whole(sides, inside)
        outside = [each for each in conditions if self._summed.isdisjoint(each.axes)]
        if scales := [each for each in factors if self._summed.isdisjoint(each.axes)]:
            total = _multiplied((total, *scales))
            # A scale that no term uses may be NaN.
            outside += [build.op("<", index.lo, index.hi) for index in self._reducer.indices]
            if inside is not TRUE and not all(isinstance(each, Const) for each in scales):
                outside.append(_has_terms(self._reducer.indices, self._reducer.predicate))
        total = build.select(build.all_of(outside), total, ZERO)
        return build.as_float(total) if body.types == F32 else total

    def _in_parts(self, factors: list[Expr]) -> Expr | None:
        """As two sums, where that leaves each with narrower factors."""
        varying = [each for each in factors if not self._summed.isdisjoint(each.axes)]
        for factor in varying:
            others = factors.copy()
            others.remove(factor)
            match factor:
                case Select(condition, then, otherwise) if _has_optional_scale(factor) and _are_few_options(varying):
                    scaled, plain = (self.sum_of(_multiplied([*others, side])) for side in (then, otherwise))
                    return build.select(condition, scaled, plain) if scaled and plain else None
                case Op("+" | "-" as op, (codes, zero)) if len(others) == 1 and self._has_zero_point(factor, *others):
                    main = self.sum_of(_multiplied([codes, *others]))
                    total = replace(self._reducer, kind="sum", body=others[0])
                    return main and build.op(op, main, build.op("*", zero, total))
        return None

    def _has_zero_point(self, factor: Expr, other: Expr) -> bool:
        """Whether only that keeps a product of integers from being one of i8."""
        codes, zero = factor.children
        is_outside = factor.is_integer and self._summed.isdisjoint(zero.axes) and zero.axes <= codes.axes
        return is_outside and _fits_i8(codes) and _fits_i8(other) and not _fits_i8(factor)

    def _sides(self, factors: list[Expr]) -> tuple[list[Expr], list[Expr]] | None:
        axes = {factor: _own_axes(factor, self._reducer.indices) for factor in factors}
        if all(a <= b or b <= a for a, b in itertools.combinations(axes.values(), 2)):
            return None
        if any(isinstance(part, Matmul) and self._is_rescaled(part) for part in walk(*factors)):
            return None
        widest = [each for each in dict.fromkeys(axes.values()) if not any(each < other for other in axes.values())]
        if len(widest) != 2:
            raise Missed(self._reducer, "its factors cannot be parted into one for the rows and one for the columns")
        left = [factor for factor in factors if axes[factor] <= widest[0]]
        return left, [factor for factor in factors if not axes[factor] <= widest[0]]

    def _is_rescaled(self, inner: Matmul) -> bool:
        left, right = (inner.axes_of(factor) - self._summed for factor in inner.factors)
        return not self._summed.isdisjoint(inner.reach) and bool(left - right) and bool(right - left)

    def _in_blocks(self, sides: tuple[list[Expr], list[Expr]], predicate: Expr) -> Expr | None:
        """Scales that hold for a run of terms go after the run's dot, so that its factors stay narrow."""
        if len(self._summed) > 1 or all(len(side) == 1 for side in sides):
            return None
        (index,) = self._summed
        quotients = (node for node in walk(*sides[0], *sides[1]) if (as_division(node) or ())[:2] == ("//", index))
        for quotient in quotients if index.is_rectangular and index.lo is ZERO else ():
            run = next(iter(polynomial(quotient).atoms)).children[1]
            count = Op("exact_div", (index.hi, run))
            is_whole = any(count in load.tensor.shape for load in loads_in(self._reducer) if not load.tensor.optional)
            block = Index(f"{index.name}_block", ZERO, count if is_whole else self._runs_in(index.hi, run))
            blocked = [[replaced(factor, {quotient: block}) for factor in side] for side in sides]
            left, right = ([factor for factor in side if index in factor.axes] for side in blocked)
            if (len(left), len(right)) != (1, 1) or self._sides(left + right) is None:
                continue
            if isinstance(run, Const) and int(run.value) <= SHORT_RUN and self._in_halves(sides):
                return None
            within = Index(index.name, ZERO, run)
            position = build.op("+", build.op("*", run, block), within)
            live = build.op("and", predicate, TRUE if is_whole else build.op("<", index, index.hi))
            live, first, second = (self._rewriter.substitute(each, {index: position}) for each in (live, *left, *right))
            scale = _multiplied(factor for side in blocked for factor in side if index not in factor.axes)
            # The scale of a block that has no terms may be NaN.
            conditions = [replaced(each, {quotient: block}) for each in conjuncts(predicate)]
            is_used = build.all_of(each for each in conditions if index not in each.reach)
            if any(index in each.reach for each in conditions):
                is_used = _has_terms((within,), live)
            product = self._product((within,), live, [first], [second])
            return Reduce("sum", (block,), is_used, build.op("*", scale, product))
        return None

    def _whole(self, sides: tuple[list[Expr], list[Expr]], predicate: Expr) -> Expr:
        pairs = self._in_halves(sides) or [sides]
        main, *rest = (self._product(self._reducer.indices, predicate, *pair) for pair in pairs)
        # Where the first sum is not finite the second may be NaN, and has nothing to add.
        return build.op("+", main, Op("finite_or_zero", tuple(rest))) if rest else main

    def _in_halves(self, sides: tuple[list[Expr], list[Expr]]) -> list[tuple[list[Expr], list[Expr]]]:
        """One or two products of 16-bit floats that add up to this one exactly, if a side has a scale."""
        if all(len(side) == 1 for side in sides) or any(len(side) > 2 for side in sides):
            return []
        if any(factor.types != F32 for side in sides for factor in side):
            return []
        elements = (element_in_dot(side[0]) for side in sides if len(side) == 1)
        element = next((each for each in elements if set(each.choices) <= set(TYPE_CLASSES["half"])), _BF16)
        left, right = (exact_pieces(side, element) for side in sides)
        pairs = [([a], [b]) for a in left for b in right]
        return pairs if len(pairs) <= 2 else []

    def _runs_in(self, length: Expr, run: Expr) -> Expr:
        """The host works it out even under options that skip the sum, where the run may be 0."""
        count = build.op("cdiv", length, run)
        is_defined = TRUE if self._rewriter.prover.less(ZERO, run) else build.op("!=", run, ZERO)
        return build.select(is_defined, count, ZERO)

    def _product(self, indices: tuple[Index, ...], predicate: Expr, left: list[Expr], right: list[Expr]) -> Matmul:
        first, second = _multiplied(left), _multiplied(right)
        first, second = self._narrowed(first, second), self._narrowed(second, first)
        if all(map(_fits_i8, (first, second))):
            first, second = (each if _is_i8(each) else Cast(_I8, each) for each in (first, second))
        if first.types != F32 and second.types != F32 and not all(map(_is_i8_or_float, (first, second))):
            raise Missed(self._reducer, "tensor cores multiply integers only if both are sure to fit i8")
        fast = Const(self._reducer.kind == "fast_sum")
        product = Matmul("sum", indices, predicate, Op("*", (first, second)), None, fast)
        return _in_memory_order(_over_fixed_ranges(_flattened(product, self._rewriter), self._rewriter))

    def _narrowed(self, factor: Expr, other: Expr) -> Expr:
        """A small integer, or a 4-bit float, is exact in the type of the factor beside it."""
        element = element_in_dot(other)
        is_float = set(element.choices) <= set(TYPE_CLASSES["float"]) and element.choices != ("f32",)
        if not is_float or factor.types != F32 or element_in_dot(factor).choices != ("f32",):
            return factor
        is_small = fits_half(unwidened(factor), self._rewriter.prover)
        return Cast(element, factor) if is_small or is_exact(factor, element) else factor


def _multiplied(factors: Iterable[Expr]) -> Expr:
    """With no factor of 1.0, which would hide the type that a lone factor was loaded as."""
    first, *others = [*factors] or [ONE]
    return functools.reduce(lambda a, b: build.op("*", a, b), others, first)


def _has_terms(indices: tuple[Index, ...], predicate: Expr) -> Expr:
    return build.op(">", Reduce("sum", indices, predicate, ONE), ZERO)


def _own_axes(part: Expr, summed: tuple[Index, ...]) -> frozenset[Index]:
    return frozenset().union(*(index.reach for index in part.axes.difference(summed)))


def _certain_loads(root: Expr) -> list[Load]:
    """Those that are made wherever it is evaluated, so that their subscripts are in range there."""
    reached = {root}
    for node in reversed(list(walk(root))):
        if node in reached and not isinstance(node, Reduce):
            reached.update(child for child, guards in guarded_children(node) if not guards)
    return [load for load in loads_in(root) if load in reached]


def _factors(body: Expr) -> list[Expr]:
    found, pending = list[Expr](), [body]
    while pending and len(found) + len(pending) < _MOST_FACTORS:
        match node := pending.pop():
            case Op("*", (a, b)):
                pending += [b, a]
            case Op("float", (Op("*", (a, b)),)) if _is_byte(a) and _is_byte(b):
                pending += [build.as_float(b), build.as_float(a)]
            case Op("/", (a, b)) if not (isinstance(a, Const) or a.axes <= b.axes):
                pending += [build.op("/", ONE, b), a]
            case Op("neg", (a,)):
                pending += [Const(-1), a]
            case _:
                found.append(node)
    return found + pending


def _has_optional_scale(factor: Expr) -> bool:
    """Whether the options choose between products, whose factors a select would hide."""
    if not isinstance(factor, Select) or not factor.condition.is_static:
        return False
    return any(isinstance(side, Op) and side.op == "*" for side in factor.children[1:])


def _are_few_options(factors: list[Expr]) -> bool:
    """Each may double the number of loops."""
    return sum(map(_has_optional_scale, walk(*factors))) <= _MOST_OPTIONS


def _is_i8(factor: Expr) -> bool:
    return element_in_dot(factor).choices == _I8.choices


def _fits_i8(factor: Expr) -> bool:
    return factor.is_integer and is_within(factor, DTYPES["i8"].min, DTYPES["i8"].max)


def _is_byte(factor: Expr) -> bool:
    return all(DTYPES[choice].size == 1 for choice in element_in_dot(factor).choices)


def _is_i8_or_float(factor: Expr) -> bool:
    choices = set(element_in_dot(factor).choices)
    return choices != {"f32"} and choices <= {"i8", *TYPE_CLASSES["float"], *TYPE_CLASSES["fp8"]}


def _flattened(product: Matmul, rewriter: Rewriter) -> Matmul:
    """A sum over `i` and `j < c` that reads at `c * i + j` is a sum over that position."""
    for outer, inner in itertools.permutations(product.indices, 2):
        if not all(each.is_rectangular and each.lo is ZERO for each in (outer, inner)):
            continue
        if not any(rewriter.prover.nonnegative(each.hi) for each in (outer, inner)):
            continue  # two empty ranges could make one that is not
        whole = Index(f"{outer.name}{inner.name}", ZERO, build.op("*", outer.hi, inner.hi))
        if (body := flattened(product.body, outer, inner, whole)) is not product.body:
            parts: dict[Index, Expr] = {outer: Op("//", (whole, inner.hi)), inner: Op("%", (whole, inner.hi))}
            predicate, body = (rewriter.substitute(each, parts) for each in (product.predicate, body))
            indices = tuple(whole if each is outer else each for each in product.indices if each is not inner)
            return _flattened(replace(product, indices=indices, predicate=predicate, body=body), rewriter)
    return product


def _over_fixed_ranges(product: Matmul, rewriter: Rewriter) -> Matmul:
    """A range that differs within a tile, as `k <= m` does, becomes a condition on a whole dimension."""
    for index in product.indices:
        bounded_by = index.reach - {index}
        left, right = (product.axes_of(factor) - bounded_by for factor in product.factors)
        if index.is_rectangular or (len(product.indices) == 1 and left - right and right - left):
            continue
        load = next((each for each in _certain_loads(product.body) if index in each.subscripts), None)
        if load is None:
            raise Missed(product, f"the range of '{index.name}' differs within a tile, and no dimension bounds it")
        whole = Index(index.name, ZERO, load.tensor.shape[load.subscripts.index(index)], index.tag)
        predicate = build.all_of((*inside_range(whole, index), product.predicate))
        predicate, body, *indices = (
            rewriter.substitute(each, {index: whole}) for each in (predicate, product.body, *product.indices)
        )
        widened = replace(product, indices=as_indices(*indices), predicate=predicate, body=body)
        return _over_fixed_ranges(widened, rewriter)
    return product


def _in_memory_order(product: Matmul) -> Matmul:
    if len(product.indices) == 1:
        return product
    load = max(loads_in(product.body), key=lambda each: len(each.axes), default=None)
    places = {index: at for at, each in enumerate(load.subscripts if load else ()) for index in each.axes}
    return replace(product, indices=tuple(sorted(product.indices, key=lambda index: places.get(index, -1))))
