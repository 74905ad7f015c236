"""Orders the sums of an einsum: `sum(k, l: a[m, k] * b[k, l] * c[l, n])` as `sum(l: sum(k: a * b) * c)`."""

from dataclasses import replace

from kdsl.analysis.contraction import product_of, summand_of
from kdsl.semantics.expr import F32, TRUE, Expr, Reduce
from kdsl.semantics.primitives import SUMS


def factorised(node: Expr) -> Expr:
    """Sums first over the factors that leave the fewest indices, if some of the result's are not among those.

    It is right only where the inner sum has terms, since an empty one would be multiplied by factors that may be NaN.
    """
    if not isinstance(node, Reduce) or node.kind not in SUMS or node.types != F32:
        return node
    summand, options = summand_of(node), list[tuple[Reduce, list[Expr]]]()
    bounding = node.predicate.axes.union(*(bound.axes for index in node.indices for bound in index.children))
    free = [index for index in node.indices if index.is_rectangular and index not in bounding]
    for index in free:
        factors = [each for each in summand.factors if index in each.axes]
        rest = [each for each in summand.factors if index not in each.axes]
        summed = tuple(each for each in free if not any(each in factor.axes for factor in rest))
        inner = Reduce(node.kind, summed, TRUE, product_of(factors))
        if factors and len(summed) < len(node.indices) and any(each.axes & node.axes - inner.axes for each in rest):
            options.append((inner, rest))
    if not options:
        return node
    inner, rest = min(options, key=lambda option: len(option[0].axes))
    body = summand.signed(product_of([factorised(inner), *rest, *summand.scales]))
    return factorised(replace(node, indices=tuple(i for i in node.indices if i not in inner.indices), body=body))
