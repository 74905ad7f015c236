"""Which rows want a reducer's result. One that does not sees nothing, so what it would have read may be anything."""

from collections.abc import Collection

from kdsl.semantics import build
from kdsl.semantics.accesses import guarded_children
from kdsl.semantics.expr import Expr, Index, Reduce, conjuncts, reduces
from kdsl.transforms.rewriter import Equations

_Ways = list[tuple[Expr, ...]]  # wanted if all the conditions of any one hold
_MOST_WAYS = 8


def wanted_when(equations: Equations, reducers: Collection[Reduce], outer: Collection[Index]) -> Expr:
    found: dict[Expr, _Ways] = {}

    def under(conditions: tuple[Expr, ...], ways: _Ways) -> _Ways:
        plain = (each for each in conditions if each.reach <= set(outer) and not reduces(each))
        known = tuple(plain) if ways else ()
        return [tuple(dict.fromkeys(known + way)) for way in ways]

    def ways_in(node: Expr) -> _Ways:
        if node not in found:
            guarded = (way for child, guards in guarded_children(node) for way in under(guards, ways_in(child)))
            found[node] = [()] if node in reducers else _fewest(list(guarded))
        return found[node]

    ways = []
    for each in equations:
        exists = conjuncts(each.target.condition)
        ways += under(exists, ways_in(each.predicate))
        ways += [
            way
            for part in (*each.subscripts, each.value)
            for way in under(exists + conjuncts(each.predicate), ways_in(part))
        ]
    return build.any_of(map(build.all_of, _fewest(ways)))


def _fewest(ways: _Ways) -> _Ways:
    """Drops each that implies another. Of too many, only what they share is kept."""
    kept = [way for way in dict.fromkeys(ways) if not any(set(other) < set(way) for other in ways)]
    if len(kept) > _MOST_WAYS:
        return [tuple(each for each in kept[0] if all(each in way for way in kept))]
    return kept
