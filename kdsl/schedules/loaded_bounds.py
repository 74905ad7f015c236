"""Keeps a loaded bound that the spec never reads, and so may be any number, from setting a long loop going."""

from dataclasses import replace

from kdsl.schedules.rewriter import Equations, Rewriter, as_indices, map_equation
from kdsl.schedules.simplify import load_along
from kdsl.semantics import build
from kdsl.semantics.accesses import guarded_children
from kdsl.semantics.expr import (
    ZERO,
    Expr,
    Index,
    Load,
    Reduce,
    conjuncts,
    loads_in,
    reducers_in,
    rewrite,
    walk,
)
from kdsl.semantics.kernel import Equation, expressions_of


def guard_loaded_bounds(equations: Equations, rewriter: Rewriter) -> Equations:
    return _with_ranges(_with_conditions(equations, rewriter), rewriter)


def _with_conditions(equations: Equations, rewriter: Rewriter) -> Equations:
    """Both sides of a condition are computed, so a reducer repeats the conditions around it in its predicate."""
    nodes = list(walk(*expressions_of(equations)))
    risky: set[Expr] = set()
    for node in nodes:
        if _has_loaded_bounds(node) or (not isinstance(node, Index) and not risky.isdisjoint(node.children)):
            risky.add(node)
    done: dict[tuple[Expr, tuple[Expr, ...]], Expr] = {}

    def visit(node: Expr, guards: tuple[Expr, ...]) -> Expr:
        if node not in risky:
            return node
        if isinstance(node, Reduce):
            guards = tuple(each for each in guards if each.reach.isdisjoint(node.indices))
        if (node, guards) not in done:
            conditions: dict[Expr, tuple[Expr, ...]] = {}
            for child, needed in guarded_children(node):
                # Outside a predicate, a static condition is a branch, and only one side is computed.
                unbranched = (c for c in needed if isinstance(node, Reduce) or not c.is_static)
                conditions[child] = () if child in conditions else tuple(c for c in unbranched if c not in risky)
            new = node.map_children(lambda child: visit(child, guards + conditions.get(child, ())))
            if isinstance(new, Reduce) and not all(index.is_rectangular for index in new.indices):
                own = (each for each in guards if each.reach <= node.reach)
                new = replace(new, predicate=build.all_of((*own, *conjuncts(new.predicate))))
                if any(not each.reach <= node.reach for each in guards):  # those cannot be repeated in it
                    new = _within_its_tensors(new, rewriter)
            rewriter.moved(node, new)
            done[node, guards] = new
        return done[node, guards]

    def guard(equation: Equation) -> Equation:
        inside = conjuncts(equation.predicate)
        subscripts = tuple(visit(each, inside) for each in equation.subscripts)
        value, predicate = visit(equation.value, inside), visit(equation.predicate, ())
        return replace(equation, subscripts=subscripts, value=value, predicate=predicate)

    return tuple(map(guard, equations))


def _within_its_tensors(node: Reduce, rewriter: Rewriter) -> Reduce:
    """Ends a loaded range with a dimension that it runs along, which changes no result that is used."""
    for place in range(len(node.indices)):
        index = node.indices[place]
        load = load_along(node.body, index) or load_along(node.predicate, index)
        if load is not None and any(isinstance(part, Load) for part in walk(index)):
            size = load.tensor.shape[load.subscripts.index(index)]
            lo = index.lo if index.lo.is_static else build.op("maximum", index.lo, ZERO)
            changes = {index: replace(index, lo=lo, hi=build.op("minimum", index.hi, size))}
            parts = [rewriter.substitute(part, changes) for part in node.children]
            node = Reduce(node.kind, as_indices(*parts[: len(node.indices)]), *parts[len(node.indices) :])
    return node


def _with_ranges(equations: Equations, rewriter: Rewriter) -> Equations:
    """A reducer is worked out ahead of the ranges that it does not depend on, so it tests that they are not empty."""
    roots = expressions_of(equations)
    if not (risky := list(filter(_has_loaded_bounds, reducers_in(*roots)))):
        return equations
    tensors = (*(each.target for each in equations), *(load.tensor for load in loads_in(*roots)))
    sizes, around = {size for tensor in tensors for size in tensor.shape}, _ranges_around(equations)
    tests: dict[Expr, Expr] = {}
    for reducer in risky:
        alike = [each for each in risky if each.indices == reducer.indices]  # which must keep one domain
        ahead = (i for i in around[reducer] if all(i in around[each] and _can_test(each, i) for each in alike))
        partial = (each for each in ahead if not (each.lo is ZERO and each.hi in sizes))
        tests[reducer] = build.all_of(build.op("<", each.lo, each.hi) for each in partial)

    def guard(old: Expr, new: Expr) -> Expr:
        if isinstance(new, Reduce) and old in tests:
            new = replace(new, predicate=build.op("and", tests[old], new.predicate))
        rewriter.moved(old, new)
        return new

    done: dict[Expr, Expr] = {}
    return tuple(map_equation(each, lambda part: rewrite(part, guard, done)) for each in equations)


def _can_test(reducer: Reduce, index: Index) -> bool:
    """Whether it is ahead of the index's range but not of its bounds, which are not simply its own."""
    is_own = any((each.lo, each.hi) == (index.lo, index.hi) for each in reducer.indices)
    return index.reach - reducer.reach == {index} and not is_own and not any(map(_has_loaded_bounds, walk(index)))


def _ranges_around(equations: Equations) -> dict[Expr, tuple[Index, ...]]:
    """For each node, the indices that are bound around every use of it."""
    around: dict[Expr, tuple[Index, ...]] = {}

    def note(node: Expr, indices: tuple[Index, ...]) -> None:
        around[node] = tuple(each for each in around.get(node, indices) if each in indices)

    for equation in equations:
        for part in equation.expressions:
            note(part, () if isinstance(part, Index) else equation.indices)
    for node in reversed(list(walk(*expressions_of(equations)))):
        inside = around[node] + (node.indices if isinstance(node, Reduce) else ())
        for child in node.children:
            note(child, () if isinstance(child, Index) else inside)
    return around


def _has_loaded_bounds(node: Expr) -> bool:
    return isinstance(node, Reduce) and bool(loads_in(*node.indices))
