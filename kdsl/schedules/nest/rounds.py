"""A sum whose terms are linear in the result of another, so that it need not wait for a pass of its own.

A norm's backward has `sum(a - s * d)` with `s = sum(a * d)`. As `sum(a) - s * sum(d)`, all three share one pass.
"""

from kdsl.semantics import build
from kdsl.semantics.expr import F32, TRUE, Const, Expr, Op, Reduce, reducers_in
from kdsl.semantics.prover import Prover
from kdsl.semantics.reducers import has_points, over

_MOST_SUMS = 3


def distributed(node: Expr, prover: Prover) -> Expr:
    if not isinstance(node, Reduce) or node.kind != "sum" or node.types != F32 or node.predicate is not TRUE:
        return node
    if not all(index.is_rectangular for index in node.indices):
        return node
    value = _summed(node.body, node)
    sums = [each for each in reducers_in(value) if each not in reducers_in(node)]
    if not 1 < len(sums) <= _MOST_SUMS or max(map(_rounds, sums)) >= _rounds(node):
        return node
    return build.select(has_points(node, prover), value, Const(0.0))


def _rounds(reducer: Reduce) -> int:
    return 1 + max(map(_rounds, reducers_in(*reducer.children)), default=0)


def _summed(term: Expr, total: Reduce) -> Expr:
    """The sum of the term over the total's points. Only what hides one of the latest reducers is taken apart."""

    def varies(each: Expr) -> bool:
        return not each.reach.isdisjoint(total.indices)

    if any(_rounds(each) + 1 == _rounds(total) for each in reducers_in(term)):
        match term:
            case Op("+" | "-" | "neg" as op, parts) if all(map(varies, parts)):
                return build.op(op, *(_summed(each, total) for each in parts))
            case Op("*", (a, b)) if varies(a) != varies(b):
                return _summed(a, total) * b if varies(a) else a * _summed(b, total)
    return over(total, "sum", term)
