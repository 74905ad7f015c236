"""Writes out a reducer over a few points, such as a convolution's taps, so that each point loads a plain tile."""

import functools
import itertools
import math

from kdsl.analysis.subscripts import steps_by_one
from kdsl.analysis.tiny_matmul import MOST_POINTS, barely_reused
from kdsl.semantics import build
from kdsl.semantics.expr import F32, ONE, ZERO, Const, Expr, Reduce, loads_in, reducers_in, walk
from kdsl.semantics.primitives import PRIMITIVES
from kdsl.transforms.rewriter import Rewriter

_MOST_NODES = 60


def unrolled(node: Expr, rewriter: Rewriter) -> Expr:
    if not isinstance(node, Reduce) or node.value is not None or node.kind not in PRIMITIVES:
        return node
    is_count = node.kind == "sum" and node.body is ONE  # as of the taps that a mean has in range
    if node.types != F32 and not is_count:
        return node
    bounds = [[int(each.value) for each in index.children if isinstance(each, Const)] for index in node.indices]
    ranges = [range(*each) if len(each) == 2 else () for each in bounds]  # only if the spec gives both as numbers
    parts = list(walk(node.predicate, node.body))
    if not 1 < math.prod(map(len, ranges)) <= MOST_POINTS or len(parts) > _MOST_NODES:
        return node
    if reducers_in(node.predicate, node.body) or _reads_runs(node):
        return node
    operator, identity = PRIMITIVES[node.kind].merge, PRIMITIVES[node.kind].identity
    body, otherwise = (ONE, ZERO) if is_count else (build.as_float(node.body), Const(identity))
    term = build.select(node.predicate, body, otherwise)
    points = (dict(zip(node.indices, map(Const, point), strict=True)) for point in itertools.product(*ranges))
    return functools.reduce(functools.partial(build.op, operator), (rewriter.substitute(term, at) for at in points))


def _reads_runs(reducer: Reduce) -> bool:
    """Whether the reducer's points are contiguous in the largest tensors, and so are best loaded together."""
    loads = barely_reused(reducer) or loads_in(reducer.body)
    lasts = (each.subscripts[-1] for each in loads if each.subscripts and not any(each.axes < o.axes for o in loads))
    along = ({index for index in last.axes if steps_by_one(last, index)} for last in lasts)
    return any(indices and indices <= set(reducer.indices) for indices in along)
