"""Split and merge: several programs each store a partial result of a reducer, and a later launch merges those."""

from collections.abc import Callable
from dataclasses import replace

from kdsl.diagnostics import Span
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, TRUE, Expr, Index, Reduce, substitute
from kdsl.semantics.primitives import ONLINE
from kdsl.semantics.reducers import UNWEIGHTED, maximum_of, over
from kdsl.transforms.scratch import Materialiser

# A reducer's result over the points of one part, and the indices that it has beside the parts'.
Partial = Callable[[Reduce], tuple[Expr, tuple[Index, ...]]]


def state_of(reducer: Reduce) -> tuple[Reduce, ...]:
    """The results that a part hands to the merge. An online reducer's is relative to the part's maximum or mean."""
    if reducer.kind == "deviations":
        return over(reducer, "count", reducer.body), over(reducer, "sum", reducer.body), reducer
    return (maximum_of(reducer), reducer) if reducer.kind in ONLINE else (reducer,)


def split_reducer(
    reducer: Reduce, parts: tuple[Index, ...], partial: Partial, scratch: Materialiser, span: Span, when: Expr = TRUE
) -> Reduce:
    """Adds the partial results to `scratch`, and returns the merge, which takes the reducer's place."""
    # A launch may merge all the parts of one reducer while it works on one part of the next.
    every = {part: replace(part, name=f"{part.name}s") for part in parts}
    loads = []
    for each in state_of(reducer):
        value, indices = partial(each)
        is_weighted = each.kind == "sum_of_exp" and each.value is not UNWEIGHTED
        name = "partial_" + ("acc" if is_weighted else each.kind.removesuffix("_of_exp"))
        loads.append(substitute(scratch.store(value, name, (*parts, *indices), span, when).destination, every))
    if reducer.kind == "deviations":
        return _merged_deviations(tuple(every.values()), *loads)
    return Reduce(reducer.kind, tuple(every.values()), TRUE, *loads)


def _merged_deviations(parts: tuple[Index, ...], count: Expr, total: Expr, squares: Expr) -> Reduce:
    """Chan's formula: each part adds its own squares, and those of its mean's distance from the mean of all."""
    whole_count, whole_total = (Reduce("sum", parts, TRUE, each) for each in (count, total))
    shift = total / build.op("maximum", count, ONE) - whole_total / build.op("maximum", whole_count, ONE)
    return Reduce("sum", parts, TRUE, squares + count * shift * shift)
