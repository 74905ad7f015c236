"""Equations for one slab of an index's range, to be run for each slab in turn, and those that finish the job."""

from dataclasses import dataclass, replace

from kdsl.analysis.contraction import is_matmul
from kdsl.semantics import build
from kdsl.semantics.expr import F32, Expr, Index, Reduce, Size, reducers_in, reduces
from kdsl.semantics.graph import descend
from kdsl.semantics.guards import guards_in
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.semantics.primitives import SUMS
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import Materialiser


@dataclass(frozen=True)
class Slab:
    index: Index  # over the whole range
    start: Size
    length: Size
    repeated: Equations  # those that have the index, and those that add a slab's share to each sum over it
    final: Equations

    @property
    def has_totals(self) -> bool:
        return any(each.accumulates for each in self.repeated)


def in_slabs(equations: Equations, index: Index, rewriter: Rewriter) -> Slab | None:
    """None if a slab would need the index's whole range, as it does for a softmax over it."""
    own = [each for each in equations if index in each.indices]
    others = tuple(each for each in equations if each not in own)
    stores = _totals(others, index, rewriter)
    inside = reducers_in(*expressions_of(own), *(part for total in stores for part in total.children))
    final = rewriter.replace(others, {total: store.destination for total, store in stores.items()})
    if any(index in each.indices for each in inside) or any(map(is_matmul, _binding(index, final))):
        return None
    start, length = (Size(rewriter.reserve(f"{index.name}_slab_{part}")) for part in ("start", "length"))
    rewriter.prover = rewriter.prover.assuming([start + length <= index.hi])
    part = replace(index, hi=length)

    def moved(node: Expr) -> Expr:
        return rewriter.substitute(node, {index: start + part})

    def bound(indices: tuple[Index, ...]) -> tuple[Index, ...]:
        return tuple(part if each is index else replace(each, lo=moved(each.lo), hi=moved(each.hi)) for each in indices)

    repeated = [
        replace(
            each,
            subscripts=tuple(map(moved, each.subscripts)),
            value=moved(each.value),
            indices=bound(each.indices),
            predicate=moved(each.predicate),
        )
        for each in own
    ]
    for total, store in stores.items():
        rewriter.reserve(store.target.name)
        share = Reduce(total.kind, bound(total.indices), moved(total.predicate), moved(total.body))
        repeated.append(replace(store, value=rewriter.moved(total, share), accumulates=True))
    return Slab(index, start, length, tuple(repeated), final)


def _totals(equations: Equations, index: Index, rewriter: Rewriter) -> dict[Reduce, Equation]:
    """For each sum over the index, the equation that stores it in scratch, where and when any of its users needs it."""
    users: dict[Reduce, list[Equation]] = {}
    for equation in equations:
        for total in _outer_sums(equation, index):
            users.setdefault(total, []).append(equation)
    scratch, guards = Materialiser(rewriter), guards_in(equations)

    def store(total: Reduce, first: Equation) -> Equation:
        indices = tuple(each for each in first.indices if each in total.reach)
        when = build.any_of(each.target.condition for each in users[total])
        used = (each for each in guards[total] if each.axes and each.axes <= total.axes and not reduces(each))
        stored = scratch.store(total, f"{first.target.name}_total", indices, first.span, when)
        return replace(stored, predicate=build.all_of(used))

    return {total: store(total, first) for total, (first, *_) in users.items()}


def _outer_sums(equation: Equation, index: Index) -> list[Reduce]:
    """The float sums over the index that no other reducer holds, if scratch can have a place for each."""
    if not all(each.is_rectangular for each in equation.indices):
        return []
    outer = descend([equation.value], lambda node: () if isinstance(node, Reduce) else node.children)
    sums = (each for each in outer if isinstance(each, Reduce) and each.kind in SUMS and each.types == F32)
    return [each for each in sums if index in each.indices and all(own.is_rectangular for own in each.indices)]


def _binding(index: Index, equations: Equations) -> list[Reduce]:
    """The reducers over the index, and those inside them."""
    return reducers_in(*(each for each in reducers_in(*expressions_of(equations)) if index in each.indices))
