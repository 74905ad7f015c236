"""Takes one stream out of a kernel that has more to it, such as a second attention or a sum of the first."""

import functools
from collections.abc import Set

from kdsl.analysis.contraction import streams_in
from kdsl.schedules.plans.coordinates import Coordinates
from kdsl.schedules.plans.stores import Cut, Stores
from kdsl.schedules.stream.roles import in_memory_order
from kdsl.semantics.accesses import guarded_children
from kdsl.semantics.expr import F32, TRUE, Expr, Index, Reduce, loads_in, reducers_in, reduces, walk
from kdsl.semantics.guards import Conditions
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import has_layout
from kdsl.transforms.segments import segments_of


def peel(equations: Equations, stores: Stores, rewriter: Rewriter) -> tuple[list[Cut], Equations] | None:
    """Cuts that leave an innermost stream's results in scratch, and the equations that load them."""
    streams, alike = set(streams_in(equations)), dict[object, set[Reduce]]()
    for reducer in reducers_in(*expressions_of(equations)):
        alike.setdefault((reducer.indices, reducer.predicate), set()).add(reducer)
    innermost = (loops for loops in alike.values() if loops & streams and streams.intersection(walk(*loops)) <= loops)
    results = _results_of(loops, equations) if (loops := next(innermost, None)) else None
    if not results or set(results) == {each.value for each in equations} or not all(map(has_layout, results.values())):
        return None
    cuts = {}
    for node, indices in results.items():
        found, name = Coordinates({index: index for index in indices}, node, TRUE), rewriter.let_name(node)
        cuts[node] = stores.cut(found, [*indices], 1, name or "attended", (), equations[0].span)
    return list(cuts.values()), rewriter.replace(equations, {node: cut.load for node, cut in cuts.items()})


def _results_of(loops: set[Reduce], equations: Equations) -> dict[Expr, tuple[Index, ...]] | None:
    """The largest values that need no reducers but the stream's own, each with its indices.

    None if one may be unused under some options, or where a loaded bound could be junk.
    """
    own, reach = set(walk(*loops)), frozenset[Index]().union(*(each.reach for each in loops))
    has_loaded_bounds = any(isinstance(node, Index) and loads_in(node) for node in own)
    cuts: dict[Expr, tuple[Index, ...]] = {}

    def can_ignore(guards: Conditions, batches: Set[Index] = frozenset()) -> bool:
        tests = (each for each in guards if each is not TRUE and not reduces(each))
        return all(each.axes and (each.axes <= batches or not has_loaded_bounds) for each in tests)

    @functools.cache
    def cut(node: Expr, indices: tuple[Index, ...], is_always_used: bool) -> bool:
        if isinstance(node, Index) or loops.isdisjoint(inside := reducers_in(node)):
            return True
        if own.issuperset(inside) and node.reach <= reach and node.types == F32:
            cuts.setdefault(node, tuple(dict.fromkeys(index for index in indices if index in node.reach)))
            return is_always_used and node.reach.issuperset(index for index in indices if not index.is_rectangular)
        indices += node.indices if isinstance(node, Reduce) else ()
        batches = {each.batch for each in map(segments_of, indices) if each is not None}
        for child, guards in guarded_children(node):
            if not cut(child, indices, is_always_used and can_ignore(guards, batches)):
                return False
        return True

    roots = ((each, can_ignore((each.predicate, each.target.condition))) for each in equations)
    return cuts if all(cut(each.value, tuple(in_memory_order(each)), is_used) for each, is_used in roots) else None
