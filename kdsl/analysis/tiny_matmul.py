"""Tiny matmuls, which would leave the tensor cores' tiles nearly empty, as with a 4 by 4 matrix for each token."""

import math
from collections.abc import Iterable, Sequence

from kdsl.analysis.contraction import is_matmul, scores_in, streams_in
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, TRUE, Const, Expr, Index, Load, Reduce, loads_in, reducers_in, reduces
from kdsl.semantics.kernel import Equation, expressions_of

MOST_POINTS = 9


def when_tiny(equations: Sequence[Equation]) -> Expr:
    """When every reducer has a few points, and a few results for each element of some tensor."""
    reducers = reducers_in(*expressions_of(equations))
    if any(each.accumulates for each in equations):  # a += may be a matmul too, of any size
        return FALSE
    condition = build.all_of(_when_few(each.indices) & _when_few_results(each) for each in reducers)
    return condition if condition is TRUE or all(map(_has_many_matrices, reducers)) else FALSE


def has_only_thin_matmuls(equations: Sequence[Equation]) -> bool:
    """Whether each has a few rows or a few columns in every call, so that a loop nest may be the quicker."""
    matmuls = list(filter(is_matmul, reducers_in(*expressions_of(equations))))
    if streams := streams_in(equations):
        return not matmuls and all(map(_pools_its_keys, streams))
    return bool(matmuls) and all(map(barely_reused, matmuls))


def _pools_its_keys(stream: Reduce) -> bool:
    """Whether its keys are its values too, so that a loop nest that holds their rows reads them once."""
    scores = scores_in(stream)
    keys = (
        load for dot, (_, key) in scores.items() for load in loads_in(*key) if not load.axes.isdisjoint(dot.indices)
    )
    rows = {(each.tensor, each.subscripts[:-1]) for each in keys}
    return any((each.tensor, each.subscripts[:-1]) in rows for each in loads_in(*stream.children, skipping=scores))


def barely_reused(reducer: Reduce) -> list[Load]:
    """The loads that go into only a few results, whatever the sizes."""
    return [load for load in _summed(reducer) if _when_few(reducer.axes - load.axes) is TRUE]


def _when_few_results(reducer: Reduce) -> Expr:
    return build.any_of(_when_few(reducer.axes - load.axes) for load in _summed(reducer))


def _has_many_matrices(reducer: Reduce) -> bool:
    """Whether the matmul is batched. One of two plain matrices is so seldom tiny that it is not worth a variant."""
    is_dense = all(index.is_rectangular for index in reducer.axes)
    return is_dense and not reduces(reducer.body) and any(len(load.subscripts) > 2 for load in _summed(reducer))


def _summed(reducer: Reduce) -> list[Load]:
    return [load for load in loads_in(reducer.body) if not load.axes.isdisjoint(reducer.indices)]


def _when_few(indices: Iterable[Index]) -> Expr:
    ordered = sorted(indices, key=lambda index: index.name)
    lengths = list(map(build.length, ordered))
    known = math.prod(int(each.value) for each in lengths if isinstance(each, Const))
    if not 0 < known <= MOST_POINTS or not all(index.is_rectangular for index in ordered):
        return FALSE
    return build.product(lengths) <= Const(MOST_POINTS)
