"""Turns as many of a kernel's sums as possible into matmuls, grouped GEMMs included.

Where rows share a matrix in blocks, as in `w[expert[p // 64], n, k]`, that takes making the quotient a batch index.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from kdsl.analysis.contraction import is_matmul
from kdsl.analysis.subscripts import as_division, count_blocks
from kdsl.schedules.contract.matmul import matmuls_in, to_matmul
from kdsl.schedules.plan import Missed
from kdsl.semantics.build import refolded
from kdsl.semantics.expr import TRUE, ZERO, Const, Expr, Index, Reduce, loads_in, reducers_in, walk
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter, map_equation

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
                split = tuple(_split_into_blocks(each, index, run, rewriter) for each in equations)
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
    return rewriter.apply_to(missed_matmuls(equations), equations, rule)


def _other_sums(equations: Equations) -> list[Reduce]:
    return [each for each in reducers_in(*expressions_of(equations)) if each.kind == "sum" and not matmuls_in(each)]


def _split_into_blocks(equation: Equation, index: Index, run: Expr, rewriter: Rewriter) -> Equation:
    nodes = list(walk(*equation.expressions))
    if index not in equation.indices or any(isinstance(node, Reduce) and index in node.indices for node in nodes):
        return equation
    count, is_whole = count_blocks(index.hi, run, loads_in(*equation.expressions), rewriter.prover)
    block, member = Index(f"{index.name}_block", ZERO, count), Index(index.name, ZERO, run, index.tag + 1)
    position = run * block + member
    parts = {("//", index, run): block, ("%", index, run): member}
    changes: dict[Expr, Expr] = {node: parts[found] for node in nodes if (found := as_division(node)) in parts}
    indices = tuple(new for old in equation.indices for new in ((block, member) if old is index else (old,)))
    predicate = (TRUE if is_whole else index < index.hi) & equation.predicate
    parted = replace(equation, indices=indices, predicate=predicate)
    return map_equation(parted, lambda part: rewriter.substitute(refolded(part, changes), {index: position}))
