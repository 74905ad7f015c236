"""Rewrites of the expression graph that keep each value's name, so that the backward reads like the forward."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from kdsl.analysis.subscripts import expression_of
from kdsl.semantics import build
from kdsl.semantics.expr import F32, Expr, Index, Op, Reduce, Select, rewrite, walk
from kdsl.semantics.polynomial import polynomial


class Names(dict[Expr, str]):
    """The `let` that each value should get."""

    def moved(self, old: Expr, new: Expr) -> Expr:
        if old in self:
            self.setdefault(new, self[old])
        return new

    def named(self, node: Expr, name: str) -> Expr:
        self.setdefault(node, name)
        return node

    def rewritten(self, root: Expr, rule: Callable[[Expr, Expr], Expr]) -> Expr:
        """As `expr.rewrite`."""
        return rewrite(root, lambda old, new: self.moved(old, rule(old, new)))

    def substituted(self, root: Expr, changes: Mapping[Any, Expr]) -> Expr:
        """Replaces free indices, or expressions of them. A reducer that would capture an index gets a new one."""
        used = frozenset().union(*(key.axes for key in changes))
        done: dict[Expr, Expr] = {}

        def visit(node: Expr) -> Expr:
            if node in changes:
                return changes[node]
            if node not in done and not node.reach.isdisjoint(used):
                inside = self._in_reducer(node, changes) if isinstance(node, Reduce) else None
                done[node] = self.moved(node, inside or _tidied(node.map_children(visit)))
            return done.get(node, node)

        return visit(root)

    def _in_reducer(self, node: Reduce, changes: Mapping[Any, Expr]) -> Expr | None:
        """None if the reducer's own indices need no care."""
        free = {key: value for key, value in changes.items() if key.axes <= node.reach}
        brought = frozenset().union(*(value.reach for value in free.values()))
        bounded = frozenset().union(*(index.reach for index in node.indices))
        if brought.isdisjoint(node.indices) and all(key.axes.isdisjoint(bounded) for key in changes):
            return None
        for index in node.indices:
            moved = replace(index, lo=self.substituted(index.lo, free), hi=self.substituted(index.hi, free))
            free[index] = unlike(moved, *brought, node) if moved in brought | node.reach else moved
        return node.map_children(lambda child: self.substituted(child, free))


def unlike(index: Index, *others: Expr) -> Index:
    """The index, with a tag that sets it apart from all those under the others."""
    taken = set(walk(*others))
    while index in taken:
        index = replace(index, tag=index.tag + 1)
    return index


def _tidied(node: Expr) -> Expr:
    """Integer arithmetic without the terms that a substitution has made cancel."""
    if isinstance(node, Select):
        return build.select(*node.children)
    if not isinstance(node, Op) or node.types >= F32:
        return node
    node = build.op(node.op, *node.args)
    shorter = expression_of(polynomial(node)) if node.is_integer else None
    return shorter if shorter is not None and shorter.length < node.length else node
