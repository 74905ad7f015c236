"""Unwritten elements, in terms of plain stores where that is possible."""

from dataclasses import replace

from kdsl.analysis.subscripts import inside_range, is_dense
from kdsl.semantics import build
from kdsl.semantics.expr import TRUE, ZERO, Index, Reduce, Tensor, walk
from kdsl.semantics.formula import Formula
from kdsl.semantics.kernel import Equation
from kdsl.semantics.legality import determined_indices
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.reducers import points_in
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.segments import fills_segments, segments_of


def store_zeros_inline(equations: Equations, rewriter: Rewriter) -> Equations:
    """Where its domain is all that leaves an output's elements out, storing 0 there saves clearing it first."""

    def fold(equation: Equation) -> Equation:
        alone = sum(other.target == equation.target for other in equations) == 1
        if not alone or equation.target.role != "output" or equation.accumulates:
            return equation
        if set(equation.indices) != set(equation.subscripts):
            return equation
        whole = _over_whole_rows(equation, rewriter)
        if not is_dense(whole.subscripts, whole.target):
            return equation
        return replace(whole, value=build.select(whole.predicate, whole.value, ZERO), predicate=TRUE)

    return tuple(map(fold, equations))


def _over_whole_rows(equation: Equation, rewriter: Rewriter) -> Equation:
    """`for n < lens[m]` as `for n < N if n < lens[m]`, unless that would add reductions."""
    index = equation.indices[-1] if equation.indices else None
    if index is None or index.is_rectangular:
        return equation
    whole = Index(index.name, ZERO, equation.target.shape[equation.subscripts.index(index)])
    reduces = any(isinstance(node, Reduce) and index in node.reach for node in walk(*equation.expressions))
    if reduces or whole in equation.indices:
        return equation
    widened = rewriter.rebind(equation, {index: whole})
    return replace(widened, predicate=build.all_of((*inside_range(whole, index), widened.predicate)))


def when_to_clear(output: Tensor, equations: Equations, rewriter: Rewriter) -> Formula | None:
    """Stores never collide, so they cover an output just when there are as many of them as it has elements."""
    counts = []
    for equation in (equation for equation in equations if equation.target == output):
        if any(s and s.has_tail and fills_segments(equation, s, equations) for s in map(segments_of, equation.indices)):
            return None
        if equation.accumulates or equation.predicate is not TRUE:
            return TRUE
        if not is_dense(equation.subscripts, output) or set(equation.indices) != set(equation.subscripts):
            rectangular = all(index.is_rectangular for index in equation.indices)
            if not rectangular or len(determined_indices(equation, rewriter.prover)) < len(equation.indices):
                return TRUE
        counts.append(build.product(points_in(index, rewriter.prover) for index in equation.indices))
    stores, elements = build.total(counts), build.product(output.shape)
    return None if polynomial(stores) == polynomial(elements) else build.op("!=", stores, elements)
