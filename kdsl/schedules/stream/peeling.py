"""Takes one stream out of a kernel that has more to it, such as a second attention or a projection of the first."""

from dataclasses import dataclass, replace

from kdsl.analysis.contraction import streams_in
from kdsl.schedules.stream.roles import in_memory_order
from kdsl.semantics.accesses import guarded_children
from kdsl.semantics.expr import F32, TRUE, Expr, Index, Reduce, reducers_in, reduces, walk
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import Materialiser, has_layout
from kdsl.transforms.segments import segments_of


@dataclass(frozen=True)
class Peeled:
    stream: Equations  # into scratch
    rest: Equations


def peel(equations: Equations, rewriter: Rewriter) -> Peeled | None:
    streams, alike = set(streams_in(equations)), dict[object, set[Reduce]]()
    for reducer in reducers_in(*expressions_of(equations)):
        alike.setdefault((reducer.indices, reducer.predicate), set()).add(reducer)
    innermost = (loops for loops in alike.values() if loops & streams and streams.intersection(walk(*loops)) <= loops)
    if (loops := next(innermost, None)) is None:
        return None
    cutter = _Cutter(loops)
    for equation in equations:
        is_always = equation.predicate is TRUE and equation.target.condition is TRUE
        cutter.visit(equation.value, tuple(in_memory_order(equation)), is_always)
    if not cutter.cuts or not cutter.are_always_wanted or set(cutter.cuts) == {each.value for each in equations}:
        return None
    if not all(map(has_layout, cutter.cuts.values())):
        return None
    scratch, stores = Materialiser(rewriter), []
    for node, indices in cutter.cuts.items():
        store = scratch.store(node, rewriter.let_name(node) or "attended", indices, equations[0].span)
        rewriter.reserve(store.target.name)  # the rest is planned with scratch of its own
        stores.append(replace(store, indices=tuple(sorted(indices, key=lambda index: not index.is_rectangular))))
    loads = {node: store.destination for node, store in scratch.stores.items()}
    return Peeled(tuple(stores), rewriter.replace(equations, loads))


class _Cutter:
    """Finds the largest values that need no reducers but the stream's own, each with its indices."""

    def __init__(self, loops: set[Reduce]) -> None:
        self._loops, self._own = loops, set(walk(*loops))
        self._reach = frozenset[Index]().union(*(each.reach for each in loops))
        self._seen: set[tuple[Expr, tuple[Index, ...], bool]] = set()
        self.cuts: dict[Expr, tuple[Index, ...]] = {}
        self.are_always_wanted = True  # or else they could read what the spec never does

    def visit(self, node: Expr, indices: tuple[Index, ...], is_always: bool) -> None:
        if (node, indices, is_always) in self._seen or isinstance(node, Index):
            return
        self._seen.add((node, indices, is_always))
        inside = set(reducers_in(node))
        if self._loops.isdisjoint(inside):
            return
        if inside <= self._own and node.reach <= self._reach and node.types == F32:
            self.cuts.setdefault(node, tuple(dict.fromkeys(index for index in indices if index in node.reach)))
            may_be_empty = (index for index in indices if not index.is_rectangular)
            self.are_always_wanted &= is_always and node.reach.issuperset(may_be_empty)
            return
        indices += node.indices if isinstance(node, Reduce) else ()
        batches = {each.batch for each in map(segments_of, indices) if each is not None}
        for child, guards in guarded_children(node):
            limits = (guard for guard in guards if not reduces(guard))
            self.visit(child, indices, is_always and all(each.axes and each.axes <= batches for each in limits))
