"""Changes of variable in an equation or a reducer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from kdsl.semantics.expr import Expr, Index, Reduce, loads_in, reducers_in, rewrite, walk
from kdsl.semantics.kernel import Equation, expressions_of, map_equation
from kdsl.transforms.canonical.arithmetic import cancelled, without_cancelling_terms
from kdsl.transforms.rewriter import B, Equations, Rewriter

Binder = Equation | Reduce


def parts_of(binder: Binder) -> tuple[Expr, ...]:
    return binder.expressions if isinstance(binder, Equation) else binder.children


def subscripts_in(*binders: Binder) -> list[Expr]:
    written = [each.destination for each in binders if isinstance(each, Equation)]
    loads = loads_in(*written, *(part for each in binders for part in parts_of(each)))
    return [subscript for load in loads for subscript in load.subscripts]


def by_domain(equations: Equations) -> list[list[Reduce]]:
    """The reducers that can share a loop. A rewrite should leave each group with one domain."""
    groups: dict[object, list[Reduce]] = {}
    for reducer in reducers_in(*expressions_of(equations)):
        groups.setdefault((reducer.indices, reducer.predicate), []).append(reducer)
    return list(groups.values())


def tag_namesakes(equations: Equations, rewriter: Rewriter) -> Equations:
    """Tags each index that only its range tells from an outer one, so that either range may change."""
    return rewriter.apply(equations, lambda node: _tagged(node, rewriter))


def _tagged(node: Expr, rewriter: Rewriter) -> Expr:
    if not isinstance(node, Reduce):
        return node
    outer = {(each.name, each.tag) for each in node.reach}
    for position, index in enumerate(node.indices):
        if (index.name, index.tag) in outer:
            tag = 1 + max(each.tag for each in walk(node) if isinstance(each, Index) and each.name == index.name)
            node = rewriter.rebind(node, {node.indices[position]: replace(node.indices[position], tag=tag)})
    return node


def captures(binder: Binder, old: Index, value: Expr) -> bool:
    """Whether a reducer inside would bind one of the value's indices, if the value took the place of `old`."""
    inner = (each for each in reducers_in(*parts_of(binder)) if old in each.reach)
    return any(not value.reach.isdisjoint(each.indices) for each in inner)


def reindexed(binder: B, old: Index, new: Index, value: Expr, rewriter: Rewriter) -> B | None:
    """The binder over `new` in place of `old`, which is `value` in its terms. None if indices would be confused."""
    others = set(binder.indices).union(binder.reach if isinstance(binder, Reduce) else ()) - {old}
    if captures(binder, old, value) or new in others:
        return None
    indices = tuple(new if each is old else each for each in binder.indices)
    return substituted(replace(binder, indices=indices), {old: value}, rewriter)


def substituted(binder: B, changes: Mapping[Index, Expr], rewriter: Rewriter) -> B:
    """With the terms that then cancel left out."""
    done: dict[Expr, Expr] = {}

    def change(part: Expr) -> Expr:
        moved = rewriter.substitute(part, changes)
        return rewrite(moved, lambda old, new: rewriter.moved(old, without_cancelling_terms(new)), done)

    if isinstance(binder, Reduce):
        return cast(B, binder.map_children(change))
    moved = map_equation(cast(Equation, binder), change)
    return cast(B, replace(moved, subscripts=tuple(map(cancelled, moved.subscripts))))
