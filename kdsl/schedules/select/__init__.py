"""The variants of equations that have `top`, `argtop` or `cutoff`. All their launches are loop nests."""

from collections.abc import Iterator
from dataclasses import replace

from kdsl.analysis.contraction import is_matmul, streams_in
from kdsl.schedules.nest.knobs import make_variant
from kdsl.schedules.nest.selection import is_search, kept_keys
from kdsl.schedules.nest.variants import Arrangement, arrangements, fallback_arrangement
from kdsl.schedules.plan import Missed, Variant
from kdsl.schedules.select.batches import packed_rows
from kdsl.schedules.select.methods import METHODS, Filtered, Merged, Method, Radix
from kdsl.schedules.select.networks import written_out
from kdsl.schedules.select.steps import LONGEST_SORTED, Steps, has_other_rows, has_sizes
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, TRUE, Const, Expr, Index, Op, Reduce, Selection, reducers_in
from kdsl.semantics.formula import Formula, replaced
from kdsl.semantics.guards import guards_in, static_part
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.prover import Prover
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.selection import (
    Nth,
    by_halves,
    needing_positions,
    rank_axes,
    ranks_needed,
    selections_in,
    sorts_it_all,
    to_nth,
)
from kdsl.transforms.simplify import to_whole_rows

_MOST_STREAMED = 1024  # keys that a loop carries
_MOST_SEARCHES = 16


def variants(equations: Equations, rewriter: Rewriter) -> list[Variant]:
    """There are none for equations with no selection. The last serves the calls that the others may leave."""
    if not selections_in(equations):
        return []
    equations = rewriter.apply_to(selections_in(equations), equations, lambda node: written_out(node, rewriter))
    if not selections_in(equations):
        return list(map(make_variant, arrangements(equations, rewriter)))
    holding = arrangements(_with_narrow_keys(equations, rewriter), rewriter)
    held = [_held(each) for each in holding if each.name in ("row", "tokens_row", "columns")]
    long = {method: found for method in METHODS if (found := _for_long_rows(method, equations, rewriter))}
    is_sorted = _when_sorted(long[Merged], equations, rewriter.prover) if Merged in long else FALSE
    held, looping = (
        [replace(each, preferred=each.preferred & ~is_sorted) for each in searching]
        for searching in (held, _looping(equations, held, rewriter))
    )
    return [replace(each, schedule="select") for each in (*held, *long.values(), *looping)]


def _when_sorted(merged: Variant, equations: Equations, prover: Prover) -> Formula:
    """The estimate can only guess at loaded lengths, and a search for each rank of a long row takes their square."""
    loaded = (each for each in selections_in(equations) if not all(i.is_rectangular for i in (each.index, *each.reach)))
    is_needed = build.any_of(_has_many_ranks(each, prover) for each in loaded)
    return is_needed & replaced(merged.applies & merged.preferred, merged.terms)


def _has_many_ranks(node: Selection, prover: Prover) -> Formula:
    """More than one pass over the row keeps, and more than it is quick to search for one by one."""
    axes, count = rank_axes(node), ranks_needed(node, prover)
    are_many: Formula = TRUE
    if all(index.is_rectangular for index in axes):
        are_many = build.product(map(build.length, axes)) > _MOST_SEARCHES
    return are_many if count is None or sorts_it_all(node, count) else are_many & (count > _MOST_STREAMED)


def _held(arrangement: Arrangement) -> Variant:
    """A sort of too many keys spills, and takes minutes to compile."""
    reducers = (each for fusion in arrangement.fusions for each in fusion.reducers)
    sorts = [kept_keys(each) <= LONGEST_SORTED for each in reducers if isinstance(each, Nth) and not is_search(each)]
    return make_variant(replace(arrangement, applies=arrangement.applies & build.all_of(sorts)))


def _looping(equations: Equations, held: list[Variant], rewriter: Rewriter) -> Iterator[Variant]:
    """The general schedule's loops. They keep the best keys in registers if those are few, and else search."""
    is_short = ~build.any_of(_when_unheld(each.index) for each in selections_in(equations))
    is_needed = ~(is_short & build.any_of(each.applies & each.preferred for each in held))
    wanted = ["split"] * has_other_rows(equations) + ["tokens"]
    equations = to_nth(equations, rewriter)
    searches = filter(is_search, selections_in(equations))
    few = {each: each.count for each in searches if each.count is not None and not sorts_it_all(each, each.count)}
    streaming = rewriter.apply_to(few, equations, lambda node: replace(node, kind="best"))
    are_few = build.all_of(each <= _MOST_STREAMED for each in few.values())
    for each in arrangements(streaming, rewriter):
        if each.name in wanted:
            yield make_variant(replace(each, applies=are_few))
    if few:
        summary = "each program reads its rows once, keeping their best keys in registers"
        streamed = replace(fallback_arrangement(streaming, rewriter), name="streamed", summary=summary, applies=are_few)
        yield replace(make_variant(streamed), preferred=is_needed)
    if (applies := ~are_few if few else TRUE) is not FALSE:
        general = replace(fallback_arrangement(equations, rewriter), applies=applies)
        yield replace(make_variant(general), preferred=is_needed)


def _when_unheld(index: Index) -> Formula:
    return build.length(index) > LONGEST_SORTED if index.is_rectangular else TRUE


def _for_long_rows(method: type[Method], equations: Equations, rewriter: Rewriter) -> Variant | None:
    """None if the method suits no selection. One that it does not suit takes the first general method that does."""
    equations = rewriter.apply_to(selections_in(equations), equations, lambda node: to_whole_rows(node, rewriter))
    steps, placed = Steps(equations, rewriter), needing_positions(equations)
    rows = {each: steps.on_plain_rows(each) for each in selections_in(equations)}
    long = {each: row for each, row in rows.items() if _may_be_long(row, rewriter.prover)}
    if not any(method.takes(each, rewriter.prover) for each in long.values()):
        return None
    methods = [method(steps), Filtered(steps), Radix(steps), Merged(steps)]

    guards = guards_in(equations)

    def needed(node: Expr) -> Formula:
        return static_part(guards.get(node, ()))

    def rule(old: Expr, new: Expr) -> Expr:
        if isinstance(new, Reduce):
            steps.needed[new] = needed(old)
        if old not in long or not isinstance(old, Selection) or not isinstance(new, Selection):
            return new
        # Those from one row share their launches.
        steps.when = build.any_of(needed(each) for each in long if each.body is old.body)
        found = next((each for each in methods if each.takes(steps.on_plain_rows(new), rewriter.prover)), None)
        return new if found is None else steps.selected(new, lambda row: found.select(row, old in placed))

    is_long = build.any_of(_when_long(each, method, steps) for each in long.values())
    rest = rewriter.apply(rewriter.rewrite(equations, rule), methods[0].shortened)
    return steps.variant(method.name, method.summary, rest, is_long)


def _when_long(node: Selection, method: type[Method], steps: Steps) -> Formula:
    if node.index.is_rectangular:
        return steps.length(node) > method.shortest
    if segments := packed_rows(node.index):
        return segments.total > method.shortest
    return (steps.largest_argument > method.shortest) & _has_many_ranks(node, steps.prover)


def _may_be_long(node: Selection, prover: Prover) -> bool:
    """Not so for a row that only options decide, or one of a number of groups. Scratch needs plain rows."""
    if not all(index.is_rectangular for index in node.row_reach):
        return False
    length = build.length(node.index)
    is_group = isinstance(length, Op) and length.op == "exact_div"
    is_open = has_sizes(node.index) or not node.index.has_static_range
    return is_open and not is_group and not prover.less(length, Const(LONGEST_SORTED + 1))


def _with_narrow_keys(equations: Equations, rewriter: Rewriter) -> Equations:
    return rewriter.apply_to(selections_in(equations), equations, lambda node: by_halves(node) or node)


def dots_in(equations: Equations) -> list[Reduce]:
    return [*filter(is_matmul, reducers_in(*expressions_of(equations))), *streams_in(equations)]


def missed_dots(equations: Equations) -> Missed | None:
    dots = dots_in(equations) if selections_in(equations) else []
    return Missed(dots[0], "it shares a launch with a selection, which no plan could store apart") if dots else None
