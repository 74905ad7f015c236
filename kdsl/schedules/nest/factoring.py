"""A sum over several indices whose terms, but for a factor, another sum already adds up over some of them.

A gate's gradient has `sum(b, p: g[b] * e)` beside `sum(p: e)`. As `sum(b: g[b] * sum(p: e))`, it needs no pass.
"""

from collections import Counter
from collections.abc import Iterator

from kdsl.analysis.contraction import flatten_summand, product_of
from kdsl.schedules.nest.fusion import unsplit_reducers
from kdsl.semantics import build
from kdsl.semantics.expr import F32, TRUE, Const, Expr, Reduce
from kdsl.semantics.prover import Prover
from kdsl.semantics.reducers import has_points
from kdsl.transforms.rewriter import Equations, Rewriter


def with_shared_sums(equations: Equations, rewriter: Rewriter) -> Equations:
    sums = list(filter(_is_plain_sum, unsplit_reducers(equations)))
    changes = {each: new for each in sums if (new := next(_factored(each, sums, rewriter.prover), None)) is not None}
    return rewriter.replace(equations, changes)


def _is_plain_sum(node: Reduce) -> bool:
    is_dense = node.predicate is TRUE and all(index.is_rectangular for index in node.indices)
    return node.kind == "sum" and node.types == node.body.types == F32 and is_dense


def _factored(total: Reduce, sums: list[Reduce], prover: Prover) -> Iterator[Expr]:
    for part in sorted(sums, key=lambda each: len(each.indices)):
        if not set(part.indices) < set(total.indices):
            continue
        own, other = (flatten_summand(each.body, part.indices) for each in (total, part))
        if Counter(own.factors) == Counter(other.factors) and not other.scales:
            term = own.signed(other.signed(product_of([*own.scales, part])))
            rest = tuple(index for index in total.indices if index not in part.indices)
            yield build.select(has_points(part, prover), Reduce("sum", rest, TRUE, term), Const(0.0))
