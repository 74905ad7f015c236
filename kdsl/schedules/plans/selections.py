"""Cuts that keep selections in stages of their own, apart from dots and from other work that needs tiles of its own."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from kdsl.analysis.contraction import streams_in
from kdsl.schedules.contract.epilogue_reduction import topmost
from kdsl.schedules.plans.coordinates import coordinates_of
from kdsl.schedules.plans.layouts import in_source_order
from kdsl.schedules.plans.stores import Cut, Stores
from kdsl.schedules.plans.streams import is_attention
from kdsl.schedules.select import dots_in
from kdsl.semantics.expr import Cast, Expr, Index, Reduce, Selection, loads_in, reducers_in, walk
from kdsl.semantics.graph import descend
from kdsl.semantics.guards import guards_in
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import scratch_element
from kdsl.transforms.selection import selections_in


def cuts_around_selections(
    equations: Equations, stores: Stores, rewriter: Rewriter
) -> tuple[list[Cut], Equations] | None:
    """First the reducers that selections need, and then the selections themselves, if other work is left."""
    selections = selections_in(equations)
    dots = {each for each in dots_in(equations) if not isinstance(each, Selection)} if selections else set()
    shared = {node: each.index for each in selections for node in _shared_by_keys(each, rewriter)}
    if not dots and not shared and not _has_other_work(equations, selections):
        return ([], equations) if selections else None  # the variants for long rows store what they need
    # Keys that are also used outside, as in `p >= top(e: p, k)`, must round alike in both stages.
    outside = set(walk(*expressions_of(equations), skipping=selections))
    inside = {
        _with_its_cast(node, selection): selection.index
        for selection in selections
        for node in topmost(*selection.children)
        if (selection.body in outside or not dots.isdisjoint(reducers_in(node))) and not isinstance(node, Selection)
    }
    # A statistic of the keys, such as a softmax's total, can then read them from scratch too.
    keys = {node: index for node, index in inside.items() if index in node.axes}
    outermost = descend(expressions_of(equations), lambda node: () if isinstance(node, Selection) else node.children)
    guards, cuts = guards_in(equations), dict[Expr, Cut]()
    for wanted in (shared, keys, inside, filter(selections.__contains__, outermost)):
        for node in () if cuts else wanted:
            if (found := coordinates_of(node, rewriter)) is not None and scratch_element(node) is not None:
                order = sorted(in_source_order(node, found.indices), key=lambda each: _is_last(each, node, keys))
                name = rewriter.let_name(node) or ("selected" if node in selections else "keys")
                cuts[node] = stores.cut(found, order, int(node in keys), name, guards.get(node, ()), equations[0].span)
    rest = _loading(equations, {node: cut.load for node, cut in cuts.items()}, rewriter)
    used = {load.tensor for load in loads_in(*expressions_of(rest))}
    return ([cut for cut in cuts.values() if cut.store.target in used], rest) if cuts else None


def _shared_by_keys(selection: Selection, rewriter: Rewriter) -> Iterator[Expr]:
    """The reducers that have one value for each run of keys, such as a beam's logsumexp at `n // V`."""
    for node in (each for each in topmost(*selection.children) if selection.index in each.axes):
        is_plain = not any(isinstance(each, Selection) for each in reducers_in(node))
        if is_plain and (found := coordinates_of(node, rewriter)) is not None and found.has_reuse:
            yield node


def _has_other_work(equations: Equations, selections: list[Selection]) -> bool:
    """Whether what is selected is used along a further index, as where whole rows are gathered by it.

    So it is in a sum over the rows, such as a router's balance loss, which would leave few programs to select.
    """
    for total in (each for each in reducers_in(*expressions_of(equations)) if not isinstance(each, Selection)):
        if any(each in selections and not each.row_reach.isdisjoint(total.indices) for each in reducers_in(total)):
            return True
    own = frozenset[Index]().union(*(each.reach | {each.index} for each in selections))
    users = tuple(each for each in equations if selections_in((each,)))
    keys = {load.tensor for load in loads_in(*selections)}
    accesses = (*loads_in(*expressions_of(users), skipping=selections), *(each.destination for each in users))
    return any(each.tensor not in keys and not each.axes <= own for each in accesses)


def _loading(equations: Equations, loads: dict[Expr, Expr], rewriter: Rewriter) -> Equations:
    """Attention keeps its own scores, and so the tensor cores. Its mask still compares the keys in scratch."""
    scores = (each.body for each in streams_in(equations) if each.kind == "sum_of_exp" and is_attention(each))
    kept = {each for each in scores if not any(isinstance(node, Selection) for node in walk(each))}

    def rule(old: Expr, new: Expr) -> Expr:
        if isinstance(old, Reduce) and old.kind == "sum_of_exp" and old.body in kept:
            return replace(cast(Reduce, new), body=old.body)
        return loads.get(old, new)

    return rewriter.rewrite(equations, rule)


def _is_last(coordinate: Expr, node: Expr, keys: dict[Expr, Index]) -> bool:
    """A row that is selected from lies along memory, and so do a selection's ranks."""
    along = node.reach - node.row_reach if isinstance(node, Selection) else {keys.get(node)}
    return not coordinate.axes.isdisjoint(along)


def _with_its_cast(node: Expr, selection: Selection) -> Expr:
    """A dot that is rounded at once takes less scratch that way."""
    return next((each for each in walk(selection) if isinstance(each, Cast) and each.value is node), node)
