"""Turns as many of a kernel's sums as possible into matmuls, grouped GEMMs included.

Where rows share a matrix in blocks, as in `w[expert[p // 64], n, k]`, that takes making the quotient a batch index.
"""

from contextlib import suppress
from functools import partial

from kdsl.analysis.contraction import is_matmul
from kdsl.analysis.subscripts import as_division
from kdsl.schedules.contract.distances import with_distances
from kdsl.schedules.contract.matmul import matmuls_in, to_matmul
from kdsl.schedules.plan import Missed
from kdsl.semantics.expr import ZERO, Const, Index, Reduce, reducers_in, walk
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.canonical.groups import split_into_blocks
from kdsl.transforms.rewriter import Equations, Rewriter

_FEWEST_ROWS = 4  # of a block that is worth a tile of 16


def with_matmuls(equations: Equations, rewriter: Rewriter) -> Equations:
    """The equations with matmuls. An index is split into block and member if that makes one more sum a matmul."""
    plain = _as_matmuls(equations, rewriter)
    others = _other_sums(plain)
    divisions = (as_division(node) for node in walk(*others))
    for _, index, run in dict.fromkeys(each for each in divisions if each and each[0] == "//"):
        is_short = isinstance(run, Const) and int(run.value) < _FEWEST_ROWS
        if isinstance(index, Index) and index.is_rectangular and index.lo is ZERO and not is_short:
            with suppress(Missed):
                split = tuple(split_into_blocks(each, index, run, rewriter) for each in equations)
                if len(_other_sums(grouped := _as_matmuls(split, rewriter))) < len(others):
                    return grouped
    return plain


def missed_matmuls(equations: Equations) -> list[Reduce]:
    """The sums that look like matmuls, and are not taken as such."""
    return list(filter(is_matmul, _other_sums(equations)))


def _as_matmuls(equations: Equations, rewriter: Rewriter) -> Equations:
    rule = partial(to_matmul, rewriter=rewriter)
    equations = rewriter.apply(equations, rule)
    # A matmul widens a range such as `j <= i`, and only then has a sum in its factor rows and columns of its own.
    return with_distances(rewriter.apply_to(missed_matmuls(equations), equations, rule), rewriter)


def _other_sums(equations: Equations) -> list[Reduce]:
    return [each for each in reducers_in(*expressions_of(equations)) if each.kind == "sum" and not matmuls_in(each)]
