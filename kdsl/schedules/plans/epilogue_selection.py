"""A few best of each row of a matmul, selected in the epilogue of a GEMM whose tiles have whole rows.

The ranks take the places of the first columns, so that the results have the tile's own layout.
"""

from dataclasses import replace
from typing import cast

from kdsl.cost.model import coefficients_in, fitted, in_microseconds
from kdsl.schedules.contract.epilogue_reduction import TileReduce
from kdsl.schedules.nest.selection import MOST_EXTRACTED
from kdsl.schedules.plan import Launch, Variant
from kdsl.schedules.select import dots_in
from kdsl.schedules.select.steps import rows_of
from kdsl.schedules.selection import offer_for
from kdsl.semantics import build
from kdsl.semantics.expr import ZERO, Expr, Index, Op, Reduce, Selection, reducers_in, walk
from kdsl.semantics.formula import Formula, equal, gpu, largest
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import B, Equations, Rewriter
from kdsl.transforms.selection import NO_KEY, Packed, can_pack, ranks_needed, selections_in


def selecting_variants(equations: Equations, rewriter: Rewriter) -> list[Variant]:
    selections = selections_in(equations)
    counts = [ranks_needed(each, rewriter.prover) for each in selections]
    if not selections or None in counts or not dots_in(equations) or not _suit_one_tile(selections, equations):
        return []
    column, count = selections[0].index, largest(filter(None, counts))
    equations = rewriter.apply_to(selections, equations, lambda node: _from_tile(node, count))
    for rank in {each.rank for each in selections if each.has_own_ranks}:
        equations = _along_columns(equations, cast(Index, rank), column, rewriter)
    whole = (each for each in offer_for(equations, rewriter).fast if all(map(_has_whole_rows, each.launches)))
    applies = (count >= 1) & (count <= MOST_EXTRACTED) & (count <= column.hi)
    keys = build.product(map(build.length, (column, *rows_of(selections[0]))))
    extraction = in_microseconds(count * (fitted.select_epilogue_cycles + keys * fitted.select_epilogue_key / gpu.sms))
    return [_selecting(each, applies, extraction) for each in whole]


def _selecting(gemm: Variant, applies: Formula, microseconds: Formula) -> Variant:
    return replace(
        gemm,
        summary="each tile has whole rows of the product, and selects from them",
        applies=gemm.applies & applies,
        terms={**gemm.terms, **coefficients_in([microseconds])},
        estimate=gemm.estimate and gemm.estimate + microseconds,
    )


def _suit_one_tile(selections: list[Selection], equations: Equations) -> bool:
    """Whether all are along one index, and their ranks are at most one other, which no value has beside it."""
    column, ranks = selections[0].index, {each.rank for each in selections if each.has_own_ranks}
    spans = [*(each.reach for each in walk(*expressions_of(equations))), *(set(each.indices) for each in equations)]
    is_apart = len(ranks) <= 1 and not any({column, rank} <= span for rank in ranks for span in spans)
    are_plain = all(isinstance(each, Index) and each.lo is ZERO and each.is_rectangular for each in (column, *ranks))
    are_plain &= all(index.is_rectangular for each in selections for index in each.row_reach)
    return is_apart and are_plain and all(each.index is column and can_pack(each) for each in selections)


def _from_tile(node: Selection, count: Formula) -> Expr:
    packed, column = Packed(node), node.index
    keys = build.select(node.predicate, packed.key, NO_KEY)
    in_order = Op("best_first", (keys, Reduce("max", (column,), node.predicate, packed.key), column, count))
    at_rank = Reduce("max", (column,), equal(column, node.rank), in_order)
    return packed.result(in_order if node.has_own_ranks else at_rank)


def _along_columns(equations: Equations, rank: Index, column: Index, rewriter: Rewriter) -> Equations:
    def widened(binder: B) -> B:
        return rewriter.widen_range(binder, rank, column) if rank in binder.indices else binder

    return tuple(map(widened, rewriter.apply_to(reducers_in(*expressions_of(equations)), equations, widened)))


def _has_whole_rows(launch: Launch) -> bool:
    """Wherever it selects, as the row's maximum shows."""
    maxima = (each.args[1] for each in launch.fusion.nodes if isinstance(each, Op) and each.op == "best_first")
    return all(launch.body is not None and isinstance(each, TileReduce) and not each.tiles for each in maxima)
