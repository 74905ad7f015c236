"""Sums of a score's adjoint that are no matmul, as those for a learned bias or temperature are.

As they stand they would work out each score on its own. Each is cut in two, so that the part that has the scores runs
on the tensor cores and leaves partial sums whose size is linear in the length.
"""

from collections.abc import Mapping
from dataclasses import replace

from kdsl.analysis.contraction import is_matmul, summand_of, widest
from kdsl.analysis.subscripts import expression_of, linear_in
from kdsl.gradients.algebra import NOTHING, factors_of, negated, plus, product, times
from kdsl.gradients.forward import Forward
from kdsl.gradients.rewriting import unlike
from kdsl.gradients.storage import Storage
from kdsl.gradients.terms import Term, summed
from kdsl.schedules.stream.factors import in_base_two
from kdsl.semantics import build
from kdsl.semantics.expr import (
    TRUE,
    ZERO,
    Const,
    Expr,
    Index,
    Load,
    Op,
    Reduce,
    Select,
    conjuncts,
    loads_in,
    reducers_in,
    substitute,
)
from kdsl.semantics.formula import cdiv, maximum, minimum
from kdsl.semantics.polynomial import polynomial
from kdsl.transforms.rewriter import Rewriter

_BLOCK = Const(64)  # the side of a block of scores; a thread holds four such tiles


def in_two_steps(
    node: Expr, term: Term, row_sums: Mapping[Expr, Expr], forward: Forward, storage: Storage
) -> tuple[Expr, Term]:
    """An operand of a score and a term of its adjoint, as they are once the first step has been stored."""
    dots = (each for each in reducers_in(term.value) if is_matmul(each) and each.reach.issubset(term.indices))
    if not (scores := list(filter(forward.is_as_large_as_scores, dots))):
        return node, term
    if node.reach and not forward.is_like_a_bias(node):
        return node, _by_heads(node, term, scores, forward, storage)
    left, right = _sides_of(scores[0])
    rows, columns = sorted((left - right, right - left), key=lambda side: max(map(term.indices.index, side)))
    lacking = next((side for side in (columns, rows) if side.isdisjoint(node.reach)), None)
    if lacking is None:
        is_plain = all(each.is_rectangular and each.lo is ZERO for each in term.indices)
        if isinstance(node, Load) and is_plain and len(rows) == len(columns) == 1:
            (row,), (column,) = rows, columns
            return _by_diagonals(node, term, row, column, forward, storage)
        return node, term
    kept = [index for index in term.indices if index.reach.isdisjoint(lacking)]
    if node.reach.issuperset(kept) and not _is_read_again(node, forward):
        return node, term
    partial = summed(term, kept, forward.prover, forward.names, must_know_if_empty=True)
    if lacking is columns:
        partial = replace(partial, value=plus(partial.value, _correction(term, kept, row_sums, forward)))
    return node, storage.staged(partial, "partial") or term


def _is_read_again(node: Expr, forward: Forward) -> bool:
    """Whether one gradient would have two loops over scores, as that of `c` in `c[i] - c[j]` does."""
    reads = (each for each in loads_in(*forward.nodes) if each.reach != node.reach)
    return isinstance(node, Load) and any(each.tensor == node.tensor for each in reads)


def _sides_of(score: Reduce) -> list[frozenset[Index]]:
    return widest(each.axes.difference(score.indices) for each in summand_of(score).factors)[:2]


def _by_heads(node: Expr, term: Term, scores: list[Reduce], forward: Forward, storage: Storage) -> Term:
    """An operand that heads share while another dot's do not, as MLA's rotary key, first gets a sum for each head."""
    heads = frozenset().union(*(frozenset.intersection(*_sides_of(each)) for each in scores)) - node.reach
    kept = [index for index in term.indices if index in node.reach | heads]
    if not heads or not term.rounding or any(each.axes.issubset(kept) for each in scores):
        return term
    partial = summed(term, kept, forward.prover, forward.names, must_know_if_empty=True)
    return storage.staged(partial, "partial") or term


def _correction(term: Term, kept: list[Index], row_sums: Mapping[Expr, Expr], forward: Forward) -> Expr:
    """For `sum(j: ds * t)`, where `t` may be far from 0, as a slope's distances are.

    `delta` comes from a rounded output, and that sum has its error times the softmax's mean of `t`. The error is also
    what `sum(j: ds)` has beyond its exact value, so two more sums in the same loop take it out.
    """
    constant, factors = factors_of(term.value)
    weights = [each for each in factors if each in row_sums]
    spreads = [each for each in factors if forward.has_dot(each) and each not in (*weights, *forward.nodes)]
    rest = [each for each in factors if each not in (*weights, *spreads)]
    if len(weights) != 1 or len(spreads) != 1 or all(each.reach.issubset(kept) for each in rest):
        return NOTHING
    ds, mean = (
        summed(replace(term, value=each), kept, forward.prover, forward.names, must_know_if_empty=False).value
        for each in (product((*weights, *spreads)), product((*weights, *rest), constant))
    )
    return times(plus(row_sums[weights[0]], negated(ds)), mean)


def _by_diagonals(
    load: Load, term: Term, row: Index, column: Index, forward: Forward, storage: Storage
) -> tuple[Expr, Term]:
    """For a relative bias. The blocks of scores along one diagonal are added up first, element by element."""
    names, term = forward.names, storage.recalled(term)

    def index(name: str, lo: Expr, hi: Expr) -> Index:
        return unlike(Index(name, lo, hi), *term.indices, term.value)

    distance = index("distance", 1 - column.hi, row.hi)
    relative = names.substituted(load, {row: column + distance})
    if column in relative.reach:
        return load, term
    kept = tuple(each for each in term.indices if each in relative.reach)
    batch = [each for each in term.indices if each not in (*kept, row, column)]
    blocks, count = cdiv(column.hi, _BLOCK), build.product(each.hi for each in batch)
    offset = (blocks - 1) * _BLOCK  # by how much the first diagonal's columns are ahead of its rows
    diagonal = index("diagonal", ZERO, maximum(cdiv(row.hi, _BLOCK) + blocks - 1, 0))
    down, across = index("down", ZERO, _BLOCK), index("across", ZERO, _BLOCK)
    lead = names.named(diagonal * _BLOCK - offset, "lead")
    tests = (names.substituted(each, {row: column + distance}) for each in term.guard)
    ends = lead - (_BLOCK - 1), lead + (_BLOCK - 1)
    is_seen = build.all_of(_somewhere(each, distance, ends) for each in tests)
    first, stop = maximum(blocks - 1 - diagonal, 0), minimum(cdiv(row.hi, _BLOCK) + blocks - 1 - diagonal, blocks)
    step = index("n", first * count, build.select(is_seen, stop * count, ZERO))
    start = names.named(step // count * _BLOCK, "start")
    moved = {row: start + lead + down, column: start + across}
    for place, each in enumerate(batch):
        moved[each] = step // build.product(later.hi for later in batch[place + 1 :]) % each.hi
    changes: dict[Expr, Expr] = {old: names.named(new, old.name) for old, new in moved.items()}
    inside = replace(term, guard=(row >= 0, row < row.hi, column < column.hi, *term.guard)).substituted(changes, names)
    value = in_base_two(inside.value, frozenset((down, across, step)), Rewriter(forward.kernel))
    inside = replace(inside, indices=(*kept, diagonal, down, across, step), value=value)
    tile = summed(inside, inside.indices[:-1], forward.prover, names, must_know_if_empty=False)
    if (stored := storage.staged(tile, "partial")) is None:
        return load, term
    at = names.named(distance + offset + across, "at")
    element = names.substituted(stored.value, {diagonal: at // _BLOCK, down: at % _BLOCK})
    total = Reduce("sum", (across,), (at >= 0) & (at < diagonal.hi * _BLOCK), element)
    # A distance that no pair has may be outside the table.
    return relative, Term((*kept, distance), conjuncts(build.op("!=", total, ZERO)), total)


def _somewhere(condition: Expr, distance: Index, ends: tuple[Expr, Expr]) -> Expr:
    """A condition that holds if this one does at some distance between the ends."""
    match condition:
        case _ if condition.is_static:
            return condition
        case Op("and" | "or" as name, sides):
            return build.op(name, *(_somewhere(each, distance, ends) for each in sides))
        case Select(choice, then, otherwise) if choice.is_static:
            return build.select(choice, *(_somewhere(each, distance, ends) for each in (then, otherwise)))
        case Op("<" | "<=" | ">" | ">=" as name, (a, b)) if a.is_integer and b.is_integer:
            gap = expression_of(polynomial(a) - polynomial(b))
            if gap is not None and gap.axes == {distance} and linear_in(gap, distance):
                return build.any_of(build.op(name, substitute(gap, {distance: end}), ZERO) for end in ends)
    return TRUE
