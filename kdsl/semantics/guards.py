"""The conditions under which a value is used."""

from collections.abc import Sequence

from kdsl.semantics import build
from kdsl.semantics.accesses import guarded_children
from kdsl.semantics.expr import Expr, conjuncts, walk
from kdsl.semantics.kernel import Equation, expressions_of


def guards_in(equations: Sequence[Equation]) -> dict[Expr, tuple[Expr, ...]]:
    """For each node, what holds wherever a result uses it."""
    guards: dict[Expr, tuple[Expr, ...]] = {}

    def note(node: Expr, conditions: tuple[Expr, ...]) -> None:
        guards[node] = tuple(each for each in guards.get(node, conditions) if each in conditions)

    for equation in equations:
        exists = conjuncts(equation.target.condition)
        note(equation.predicate, exists)
        for part in (*equation.subscripts, equation.value):
            note(part, exists + conjuncts(equation.predicate))
    for node in reversed(list(walk(*expressions_of(equations)))):
        for child, conditions in guarded_children(node):
            note(child, guards.get(node, ()) + conditions)
    return guards


def static_part(guards: tuple[Expr, ...]) -> Expr:
    """What the host can test of them."""
    return build.all_of(each for each in guards if each.is_static)
