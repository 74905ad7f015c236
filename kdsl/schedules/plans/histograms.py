"""Counts by a loaded key, as `sum(t: ids[b, t] == v)`, by an atomic add for each point and not a loop for each bin."""

from collections.abc import Iterator
from dataclasses import replace

from kdsl.analysis.keys import as_binned
from kdsl.schedules.plan import Variant
from kdsl.schedules.selection import offer_for, stage_variants
from kdsl.semantics.expr import ZERO, Expr, Load, Op, Reduce, axes_in_order, reducers_in, reduces
from kdsl.semantics.guards import guards_in, static_part
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import Materialiser
from kdsl.transforms.segments import may_be_junk


def histogram_variants(equations: Equations, rewriter: Rewriter) -> Iterator[Variant]:
    """Only for integers, which add up to the same bits in any order."""
    equations = rewriter.apply(equations, _any_as_count)
    guards, scatters = guards_in(equations), dict[Expr, Equation]()
    loads: dict[Expr, Load] = {}
    for node in reducers_in(*expressions_of(equations)):
        if (binned := as_binned(node)) is None or not _is_a_count(node, guards.get(node, ())):
            continue
        key, bins = binned.key, (*(each for each in axes_in_order(node) if each is not binned.bin), binned.bin)
        name, when = rewriter.let_name(node) or "counts", static_part(guards.get(node, ()))
        store = Materialiser(rewriter).store(node, name, bins, equations[0].span, when)
        rewriter.reserve(store.target.name)
        if all(binned.bin not in each.reach for each in (binned.predicate, binned.body, *node.indices)):
            subscripts, points = (*store.subscripts[:-1], key.value), (*bins[:-1], *node.indices)
            predicate = binned.predicate & key.is_valid
            scatters[node] = Equation(store.target, subscripts, binned.body, points, predicate, True, store.span)
            loads[node] = store.destination
    if scatters:
        offer = offer_for((*scatters.values(), *rewriter.replace(equations, loads)), rewriter)
        for each in () if offer.is_slow or offer.fast else stage_variants(offer, rewriter):
            yield replace(each, name=f"histogram_{each.name}", summary=f"after atomic adds to each bin, {each.summary}")


def _any_as_count(node: Expr) -> Expr:
    match node:
        case Op(">", (Reduce("max", body=Op("int")) as greatest, bound)) if bound is ZERO:
            count = replace(greatest, kind="sum")
            return count > 0 if as_binned(count) else node
    return node


def _is_a_count(node: Reduce, guards: tuple[Expr, ...]) -> bool:
    """Its loop is run for every result, so a loaded bound must be one that the spec always reads."""
    is_boxed = all(each.is_rectangular for each in node.reach) and node.reach.isdisjoint(node.indices)
    is_bounded = all(each.is_static for each in guards) or not any(map(may_be_junk, node.indices))
    return node.kind == "sum" and node.is_integer and is_boxed and is_bounded and not any(map(reduces, node.children))
