"""Equations for one slab of an index's range, to be run for each slab in turn, and those that finish the job."""

from dataclasses import dataclass, replace

from kdsl.analysis.contraction import is_matmul
from kdsl.semantics.expr import F32, TRUE, Expr, Index, Reduce, Size, reducers_in
from kdsl.semantics.graph import descend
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
    totals = Materialiser(rewriter)
    for equation in others:
        for total in _outer_sums(equation, index):
            indices = tuple(each for each in equation.indices if each in total.reach)
            totals.store(total, f"{equation.target.name}_total", indices, equation.span, equation.target.condition)
    # Two outputs that share a total may exist under different conditions.
    shared = {each for each in totals.stores if sum(each in reducers_in(other.value) for other in others) > 1}
    stores = {
        total: replace(store, target=replace(store.target, condition=TRUE)) if total in shared else store
        for total, store in totals.stores.items()
    }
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
        return tuple(part if each is index else each.map_children(moved) for each in indices)  # type: ignore[misc]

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
        assert isinstance(total, Reduce)
        rewriter.reserve(store.target.name)
        share = Reduce(total.kind, bound(total.indices), moved(total.predicate), moved(total.body))
        repeated.append(replace(store, value=rewriter.moved(total, share), accumulates=True))
    return Slab(index, start, length, tuple(repeated), final)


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
