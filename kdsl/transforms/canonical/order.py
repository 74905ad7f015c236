"""Canonical orders: indices as they lie in memory, and equations as the signature has their targets."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kdsl.analysis.contraction import streams_in
from kdsl.analysis.subscripts import steps_by_one
from kdsl.semantics.expr import Expr, Index, Load, Op, Reduce, axes_in_order, loads_in, reducers_in, reduces
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.semantics.primitives import SUMS
from kdsl.semantics.printing import show
from kdsl.transforms.rewriter import Equations, Rewriter


def by_parameter(value: Expr, rewriter: Rewriter) -> tuple[int, list[int], str]:
    """A key that puts first the values with most axes, and then those of the earliest tensors."""
    return -len(value.axes), sorted(rewriter.position_of(each.tensor) for each in loads_in(value)), show(value)


def order_indices(equations: Equations, rewriter: Rewriter) -> Equations:
    """Each reducer's, by the largest load of any reducer over the same indices."""
    reducers = [each for each in reducers_in(*expressions_of(equations)) if len(each.indices) > 1]
    orders: dict[Expr, list[int]] = {}
    for reducer in reducers:
        alike = (each for each in reducers if set(each.indices) == set(reducer.indices))
        loads = sorted(loads_in(*alike), key=lambda load: by_parameter(load, rewriter))
        load = max(loads, key=lambda each: len(each.axes.intersection(reducer.indices)), default=None)
        ordered = _sorted(reducer.indices, _place_in(load))
        if reducer in streams_in(equations):  # only a stream's first index may have a range that varies
            ordered = _sorted(ordered, lambda index: (index.is_rectangular,))
        if ordered != reducer.indices:
            orders[reducer] = list(map(reducer.indices.index, ordered))

    def rule(old: Expr, new: Expr) -> Expr:
        if old in orders and isinstance(new, Reduce):
            return replace(new, indices=tuple(new.indices[at] for at in orders[old]))
        return new

    return rewriter.rewrite(equations, rule) if orders else equations


def order_terms(equations: Equations, rewriter: Rewriter) -> Equations:
    """Two terms that each have a sum go as the signature has their tensors, since plans take sums in turn."""

    def tensors_summed(term: Expr) -> list[int]:
        sums = (each for each in reducers_in(term) if each.kind in SUMS)
        return sorted({rewriter.position_of(each.tensor) for each in loads_in(*sums)})

    def rule(node: Expr) -> Expr:
        if isinstance(node, Op) and node.op == "+" and all(map(reduces, node.args)):
            return Op("+", tuple(sorted(node.args, key=tensors_summed)))
        return node

    return rewriter.apply(equations, rule)


def order_equations(equations: Equations, rewriter: Rewriter) -> Equations:
    """Those that wait for no reducer come first, so that their stores overlap the others' work."""

    def place(equation: Equation) -> tuple[bool, int, list[tuple[int, str]]]:
        parts = (*equation.subscripts, *(bound for index in equation.indices for bound in index.children))
        return (
            reduces(equation.value),
            rewriter.position_of(equation.target),
            [(each.length, show(each)) for each in parts],
        )

    return tuple(sorted(map(_with_ordered_indices, equations), key=place))


def with_segments_first(equation: Equation) -> Equation:
    """An index's limits may use only those before it, and a token's are its segment's offsets."""
    offsets = (each for each in loads_in(equation.predicate) if each.tensor.splits is not None)
    segments, place = {index for each in offsets for index in each.axes}, _place_in(equation.destination)
    return replace(equation, indices=_sorted(equation.indices, lambda index: (index not in segments, *place(index))))


def _with_ordered_indices(equation: Equation) -> Equation:
    """Ragged indices come last, with those that pick their ranges."""
    ragged = {each for index in equation.indices if not index.is_rectangular for each in index.reach}
    place = _place_in(equation.destination)
    return replace(equation, indices=_sorted(equation.indices, lambda index: (index in ragged, *place(index))))


def _place_in(load: Load | None) -> Callable[[Index], tuple[object, ...]]:
    places = {
        index: (at, steps_by_one(subscript, index), _depth_in(subscript, index))
        for at, subscript in enumerate(load.subscripts if load else ())
        for index in subscript.axes
    }
    return lambda index: (places.get(index, (-1,)), index.name, index.tag)


def _depth_in(subscript: Expr, index: Index) -> int:
    """The indices of `table[b, w]` go by their places in it."""
    loads = (load for load in loads_in(subscript, skipping=subscript.axes) if index in load.subscripts)
    return next((load.subscripts.index(index) for load in loads), 0)


def _sorted(indices: Sequence[Index], key: Callable[[Index], tuple[object, ...]]) -> tuple[Index, ...]:
    """Each stays after those that its bounds use."""
    return tuple(index for index in axes_in_order(*sorted(indices, key=key)) if index in indices)
