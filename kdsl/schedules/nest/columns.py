"""Sums down the columns, in the same pass that works along each row, as a norm's backward needs."""

from dataclasses import replace

from kdsl.schedules.nest import splits
from kdsl.schedules.nest.fusion import holding, natural_grid, split_over_programs, unsplit_reducers
from kdsl.schedules.nest.hazards import reads_scratch
from kdsl.schedules.plan import Fusion
from kdsl.semantics.expr import TRUE, Expr, Index, Reduce, loads_in, reducers_in, walk
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.online import to_one_pass
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.simplify import to_whole_rows


def column_passes(
    equations: Equations, partials: splits.Partials, rewriter: Rewriter
) -> tuple[list[Fusion], Equations]:
    """A pass for each kind of row, such as the queries' and the keys', and the equations that they leave."""
    passes: list[Fusion] = []
    while (found := _next_columns(equations, rewriter)) is not None:
        whole, sums = found
        by_rows = (each for each in whole if natural_grid(each).issuperset(sums[0].indices))
        by_rows = (each for each in by_rows if not reads_scratch(each, whole))  # as the totals of a `+=` are
        along = tuple(each for each in by_rows if set(sums).isdisjoint(walk(*each.expressions)))
        if passes and not along:
            break
        earlier, rest = len(partials.parts.stores), tuple(each for each in whole if each not in along)
        equations = splits.with_merges(set(sums), rest, partials, rewriter, stores_totals=False)
        split = split_over_programs(Fusion("", along, ()), partials.parts_of(sums[0], sums), rewriter)
        passes.append(_with_partials(split, tuple(partials.parts.stores.values())[earlier:], sums[0], rewriter))
    return passes, equations


def _next_columns(equations: Equations, rewriter: Rewriter) -> tuple[Equations, list[Reduce]] | None:
    """The reducers down one kind of row, in equations that let the most of them share a pass."""
    if rows := _rows_with_no_sum(equations):
        equations = _with_row_sums(equations, rows, rewriter)
    crossing = [each for each in unsplit_reducers(equations) if _crosses_rows(each, equations)]
    along_rows = {row for each in crossing for row in reducers_in(each.body) if each.reach.issuperset(row.indices)}
    outer = (each for each in crossing if each not in along_rows)
    if (column := min(outer, key=lambda each: len(each.indices), default=None)) is None:
        return None
    # Loops are shared only if they nest alike, and a tensor may be transposed on its way, as heads are.
    orders = (each.indices for each in equations if set(each.indices).issuperset(column.indices))
    rows = tuple(sorted(column.indices, key=next(orders, column.indices).index))
    equations = _with_row_sums(equations, rows, rewriter)

    def suit(node: Expr) -> Expr:
        if isinstance(node, Reduce) and set(node.indices) == set(rows):
            return to_one_pass(replace(node, indices=rows), rewriter.prover)
        return to_whole_rows(node, rewriter) if node.reach.issuperset(rows) else node

    equations = rewriter.apply(equations, suit)
    alike = [each for each in unsplit_reducers(equations) if each.indices == rows and splits.can_split(each)]
    is_nested = any(inner in alike for each in alike for inner in walk(*each.children))
    return (equations, alike) if alike and not is_nested else None


def _with_partials(split: Fusion, stores: Equations, column: Reduce, rewriter: Rewriter) -> Fusion:
    members = split.equations + stores
    nested = reducers_in(*expressions_of(members))
    shared = set(members[0].indices).intersection(*(each.indices for each in members), *(each.reach for each in nested))
    shared -= {index for reducer in nested for index in reducer.indices}
    grid = tuple(index for index in members[0].indices if index in shared - set(split.grid) and index.is_rectangular)
    return holding(Fusion("partials", members, grid + split.grid), lambda each: each not in column.indices, rewriter)


def _rows_with_no_sum(equations: Equations) -> tuple[Index, ...]:
    """The rows that the main equation reduces along, unless some sum already runs down just those."""
    widest = max(equations, key=lambda each: len(each.indices))
    rows = natural_grid(widest) if unsplit_reducers((widest,)) else set()
    is_summed = any(rows == set(each.indices) for each in unsplit_reducers(equations))
    return () if is_summed else tuple(index for index in widest.indices if index in rows)


def _with_row_sums(equations: Equations, rows: tuple[Index, ...], rewriter: Rewriter) -> Equations:
    """A sum over rows and columns, such as a scalar's gradient, as the sum of each row's. It then shares the pass."""

    def by_rows(total: Reduce) -> Reduce:
        within = tuple(index for index in total.indices if index not in rows)
        if total.kind != "sum" or total.predicate is not TRUE or not set(rows) < set(total.indices):
            return total
        return Reduce("sum", rows, TRUE, replace(total, indices=within))

    return rewriter.apply_to(unsplit_reducers(equations), equations, by_rows)


def _crosses_rows(reducer: Reduce, equations: Equations) -> bool:
    """Whether other work is done for each of the rows that this reducer runs over."""
    if not splits.can_split(reducer) or not all(index.is_rectangular for index in reducer.indices):
        return False
    nested = [inner for inner in reducers_in(reducer.body) if inner.reach.issuperset(reducer.indices)]
    along_rows = any(not reducer.reach.isdisjoint(inner.indices) for inner in nested)
    others = (each for each in equations if reducer not in walk(*each.expressions) and reducer.reach <= {*each.indices})
    beside = any(natural_grid(each).issuperset(reducer.indices) for each in others)
    loads = [load for load in loads_in(reducer.body) if load.reach.issuperset(reducer.indices)]
    down_columns = any(load.subscripts[-1].reach & reducer.reach for load in loads if len(load.subscripts) > 1)
    return along_rows or (beside and (down_columns or not reducer.reach))
