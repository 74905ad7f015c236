"""Zeroes the elements of an output that no equation writes, by plain stores where that is possible."""

from dataclasses import replace

from kdsl.analysis.subscripts import is_dense
from kdsl.semantics import build
from kdsl.semantics.expr import TRUE, ZERO, Expr, Index, Tensor, conjuncts
from kdsl.semantics.formula import Formula
from kdsl.semantics.kernel import Equation
from kdsl.semantics.legality import determined_indices
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.reducers import points_in
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.segments import fills_segments, is_only_store, segments_of

Cleared = dict[str, Formula | None]  # for each output, when it must be cleared


def store_zeros_inline(equations: Equations, _: Rewriter) -> Equations:
    """Stores 0 outside an equation's domain, where that saves clearing the output first."""

    def fold(equation: Equation) -> Equation:
        if not is_only_store(equation, equations) or set(equation.indices) != set(equation.subscripts):
            return equation
        if not is_dense(equation.subscripts, equation.target):
            return equation
        return replace(equation, value=build.select(equation.predicate, equation.value, ZERO), predicate=TRUE)

    return tuple(map(fold, equations))


def when_to_clear(output: Tensor, equations: Equations, rewriter: Rewriter) -> Formula | None:
    """When an output must be cleared, if ever: when it has more elements than stores, since stores never collide."""
    counts = []
    for equation in (equation for equation in equations if equation.target == output):
        if any(s and s.has_tail and fills_segments(equation, s, equations) for s in map(segments_of, equation.indices)):
            return None
        if not equation.accumulates and _fills_by_blocks(equation, rewriter):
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


def for_both(first: Cleared, second: Cleared) -> Cleared:
    """What serves two plans of one kernel."""
    needed = {name: list(filter(None, (first.get(name), second.get(name)))) for name in first | second}
    return {name: build.any_of(dict.fromkeys(own)) if own else None for name, own in needed.items()}


def _fills_by_blocks(equation: Equation, rewriter: Rewriter) -> bool:
    """Whether it writes every element, with some dimensions in blocks whose last is cut short."""
    ends, used = set[Expr](), list[Index]()
    for subscript, size in zip(equation.subscripts, equation.target.shape, strict=True):
        used += (own := [each for each in equation.indices if each in subscript.axes])
        match own:
            case [index] if index is subscript and index.hi is size:
                continue
            case [block, member] if subscript is member.hi * block + member:
                if block.hi is build.op("cdiv", size, member.hi) and rewriter.prover.less(ZERO, member.hi):
                    ends.add(subscript < size)
                    continue
        return False
    is_plain = all(each.lo is ZERO for each in used) and len(used) == len(set(used)) == len(equation.indices)
    return is_plain and ends.issuperset(conjuncts(equation.predicate))
