"""Writes out an index of a few points, such as a convolution's taps, so that each point has a plain tile."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from kdsl.analysis.subscripts import steps_by_one
from kdsl.analysis.tiny_matmul import MOST_POINTS, barely_reused
from kdsl.semantics import build
from kdsl.semantics.expr import F32, INT, ZERO, Const, Expr, Index, Op, Reduce, loads_in, reducers_in, walk
from kdsl.semantics.kernel import Equation
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.primitives import PRIMITIVES
from kdsl.transforms.rewriter import Equations, Rewriter

_MOST_NODES, _MOST_COORDINATES = 60, 4


def unrolled(node: Expr, rewriter: Rewriter) -> Expr:
    return _written_out(node, rewriter) if isinstance(node, Reduce) and is_written_out(node) else node


def is_written_out(node: Reduce, most_points: int = MOST_POINTS) -> bool:
    return _can_write_out(node, most_points) and not _reads_runs(node)


def without_short_dots(equations: Equations, rewriter: Rewriter) -> Equations:
    """Sums over coordinates or colours whose loads many results share. No schedule then takes one for a matmul."""

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Reduce) or node.kind != "sum" or not _can_write_out(node, _MOST_COORDINATES):
            return node
        loads = [each for each in loads_in(node.body) if not each.axes.isdisjoint(node.indices)]
        is_shared = len(loads) > 1 and not any(each.axes >= node.axes for each in loads)
        return _written_out(node, rewriter) if is_shared else node

    return rewriter.apply(equations, rule)


def without_scatter_taps(equations: Equations, rewriter: Rewriter) -> Equations:
    """A `+=` to the neighbours of a loaded place, as in the gradient of bilinear sampling, has one for each."""

    def taps(equation: Equation) -> list[Index]:
        places = (each for each in equation.subscripts if equation.accumulates and loads_in(each, skipping=each.axes))
        moving = frozenset().union(*(each.axes for each in places))
        whole = {each for load in loads_in(*equation.expressions) for each in load.subscripts}
        return [index for index in equation.indices if index in moving - whole and _points([index])]

    return tuple(each for equation in equations for each in at_each_point(equation, taps(equation), rewriter))


def at_each_point(equation: Equation, indices: Sequence[Index], rewriter: Rewriter) -> Equations:
    """An equation for each point of these indices, if those are few."""
    if not indices or not 0 < len(points := _points(indices)) <= MOST_POINTS:
        return (equation,)
    rest = replace(equation, indices=tuple(index for index in equation.indices if index not in indices))
    written = tuple(rewriter.rebind(rest, at) for at in points)
    return rewriter.apply(written, _folded)


def _folded(node: Expr) -> Expr:
    """Such as `3 // 2`, which would hide that two subscripts are neighbours."""
    if isinstance(node, Op) and node.is_integer and any(isinstance(each, Const) for each in node.args):
        return build.op(node.op, *node.args)
    return node


def _points(indices: Sequence[Index]) -> list[dict[Index, Const]]:
    """None unless the spec gives all bounds as numbers, and no more than one too many."""
    bounds = ([int(each.value) for each in index.children if isinstance(each, Const)] for index in indices)
    points = itertools.product(*(range(*each)[: MOST_POINTS + 1] if len(each) == 2 else () for each in bounds))
    return [dict(zip(indices, map(Const, each), strict=True)) for each in itertools.islice(points, MOST_POINTS + 1)]


def _is_count(node: Reduce) -> bool:
    """As of the taps that a mean has in range."""
    return node.kind == "sum" and node.types == node.body.types == INT and not loads_in(node.body)


def _can_write_out(node: Reduce, most_points: int) -> bool:
    if node.value is not None or node.kind not in PRIMITIVES or (node.types != F32 and not _is_count(node)):
        return False
    if not 1 < len(_points(node.indices)) <= most_points:
        return False
    return len(list(walk(node.predicate, node.body))) <= _MOST_NODES and not reducers_in(node.predicate, node.body)


def _written_out(node: Reduce, rewriter: Rewriter) -> Expr:
    operator, identity = PRIMITIVES[node.kind].merge, PRIMITIVES[node.kind].identity
    body, otherwise = (node.body, ZERO) if _is_count(node) else (build.as_float(node.body), Const(identity))
    term = build.select(node.predicate, body, otherwise)
    terms = (rewriter.substitute(term, at) for at in _points(node.indices))
    return functools.reduce(functools.partial(build.op, operator), terms)


def _reads_runs(reducer: Reduce) -> bool:
    """Whether the reducer's points are contiguous in the largest tensors, and so are best loaded together."""
    loads = barely_reused(reducer) or loads_in(reducer.body)
    lasts = (each.subscripts[-1] for each in loads if each.subscripts and not any(each.axes < o.axes for o in loads))
    along = (
        {index for index in last.axes if steps_by_one(last, index)} for last in lasts if not _is_pair(last, reducer)
    )
    return any(indices and indices <= set(reducer.indices) for indices in along)


def _is_pair(subscript: Expr, reducer: Reduce) -> bool:
    """Whether it is `2 * j + k` for `k < 2`. Written out, the two are still one access."""
    members = (each for each in reducer.indices if each.children == (ZERO, Const(2)))
    return any(polynomial(subscript) == polynomial(2 * j + k) for k in members for j in subscript.axes & reducer.axes)
