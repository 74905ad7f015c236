"""A scatter of outer products as a sum for each key, which sorted rows make a GEMM."""

import itertools
from dataclasses import replace

from kdsl.analysis.contraction import summand_of
from kdsl.analysis.keys import keys_of
from kdsl.semantics import build
from kdsl.semantics.accesses import write_of
from kdsl.semantics.aliasing import shared_indices
from kdsl.semantics.expr import F32, TRUE, Reduce, axes_in_order
from kdsl.semantics.kernel import Equation
from kdsl.semantics.legality import determined_indices
from kdsl.transforms.rewriter import Equations, Rewriter


def with_scatters_as_sums(equations: Equations, rewriter: Rewriter) -> Equations:
    """`dw[ids[m], n, k] += dy[m, n] * x[m, k]` as a sum for each `e`, in equations as they were written."""
    result = list(equations)
    for target in dict.fromkeys(each.target for each in equations if each.target.role == "output"):
        own = [each for each in equations if each.target == target]
        sums = list(filter(None, (_as_sum(each, rewriter) for each in own)))
        pairs = itertools.combinations(map(write_of, sums), 2)
        if len(sums) == len(own) and all(shared_indices(*pair, rewriter.prover) is None for pair in pairs):
            result = [*(each for each in result if each not in own), *sums]
    return tuple(result)


def _as_sum(equation: Equation, rewriter: Rewriter) -> Equation | None:
    """If it adds outer products, of which atomic adds would take one for each term of a GEMM."""
    keys = keys_of(equation.destination)
    if not equation.accumulates or len(keys) != 1 or equation.value.types != F32:
        return None
    (key,) = keys
    group = key.group
    subscripts = tuple(group if each is key.value else each for each in equation.subscripts)
    kept = axes_in_order(*subscripts)
    summed = tuple(each for each in equation.indices if each not in kept)
    total = Reduce("sum", summed, build.op("==", key.value, group) & equation.predicate, equation.value)
    store = replace(equation, subscripts=subscripts, value=total, indices=kept, predicate=TRUE, accumulates=False)
    is_plain = set(key.indices) <= set(summed) and all(each.is_rectangular for each in equation.indices)
    is_apart = is_plain and determined_indices(store, rewriter.prover).issuperset(kept)
    return store if is_apart and summand_of(total).is_matmul() else None
