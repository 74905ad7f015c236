"""Use guards: the conditions under which a kernel's results use each value."""

import math
from collections.abc import Callable, Iterable, Sequence

from kdsl.semantics import build
from kdsl.semantics.accesses import guarded_children
from kdsl.semantics.expr import ONE, TRUE, Expr, Index, Reduce, conjuncts, walk
from kdsl.semantics.kernel import Equation, expressions_of

Conditions = tuple[Expr, ...]  # all of which hold

_LONGEST_DISJUNCTION = 512  # in nodes written out, which could double with each use of a shared value


def either(alternatives: Iterable[Conditions], longest: float = _LONGEST_DISJUNCTION) -> Conditions:
    """Conditions that hold just where one of these does. Past `longest`, it is only those that they all have."""
    distinct = list(dict.fromkeys(alternatives))
    weakest = [each for each in distinct if not any(set(other) < set(each) for other in distinct)]
    common = tuple(each for each in distinct[0] if all(each in other for other in weakest))
    if len(weakest) == 1 or not longest:
        return common
    rests = [build.all_of(each for each in one if each not in common) for one in weakest]
    some = TRUE if any(build.negate(each) in rests for each in rests) else build.any_of(rests)
    return common if some.length > longest else (*common, *conjuncts(some))


def search(index: Index, condition: Expr) -> Expr:
    """Whether the condition holds for some value of the index."""
    return Reduce("max", (index,), condition, ONE) > 0


def when_used(
    equations: Sequence[Equation],
    is_wanted: Callable[[Expr], bool],
    project: Callable[[Conditions, frozenset[Index]], Conditions] = lambda conditions, _: conditions,
    in_range: Callable[[Index], Conditions] = lambda _: (),
    longest: float = _LONGEST_DISJUNCTION,
) -> dict[Expr, Conditions]:
    """For each wanted node, and each node above one, conditions that hold wherever it is used.

    `project` rids conditions of the indices that are around a use but not in the node. `in_range` adds what is known
    inside an index's range. With no limit on `longest` and an exact `project`, the conditions hold nowhere else.
    """
    uses: dict[Expr, list[Conditions]] = {}
    for node in walk(*expressions_of(equations)):
        if is_wanted(node) or any(child in uses for child in node.children):
            uses[node] = []

    def note(node: Expr, conditions: Conditions, around: frozenset[Index]) -> None:
        if node in uses and not isinstance(node, Index):
            uses[node].append(project(conditions, around - node.reach))

    def enter(binder: Equation | Reduce, conditions: Conditions, around: frozenset[Index]) -> Conditions:
        """Notes the uses in the binder's bounds, and returns what holds inside its ranges."""
        # A spec evaluates a bound whatever the predicate is, but no result needs it where the predicate must fail.
        tests = () if longest == math.inf else conjuncts(binder.predicate)
        conditions = tuple(each for each in conditions if each.reach.isdisjoint(binder.indices))
        for place, index in enumerate(binder.indices):
            earlier = tuple(each for each in tests if each.reach.isdisjoint(binder.indices[place:]))
            for bound in index.children:
                note(bound, conditions + earlier, around.union(binder.indices[:place]))
            conditions += in_range(index)
        return conditions

    for equation in equations:
        inside = enter(equation, conjuncts(equation.target.condition), frozenset())
        note(equation.predicate, inside, frozenset(equation.indices))
        for part in (*equation.subscripts, equation.value):
            note(part, inside + conjuncts(equation.predicate), frozenset(equation.indices))
    used: dict[Expr, Conditions] = {}
    for node in filter(uses.get, reversed(uses)):
        inside = used[node] = either(uses[node], longest)
        around = node.reach
        if isinstance(node, Reduce):
            inside, around = enter(node, inside, around), around.union(node.indices)
        for child, guards in guarded_children(node):
            note(child, inside + guards, around)
    return used


def guards_in(equations: Sequence[Equation]) -> dict[Expr, Conditions]:
    """For each node, the conditions that all its uses share."""
    return when_used(equations, lambda node: bool(node.children), longest=0)


def static_part(guards: Conditions) -> Expr:
    """What the host can test of the guards."""
    return build.all_of(each for each in guards if each.is_static)
