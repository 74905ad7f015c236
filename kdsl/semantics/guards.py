"""The conditions under which a value is used."""

from collections.abc import Iterable, Sequence

from kdsl.semantics import build
from kdsl.semantics.accesses import guarded_children
from kdsl.semantics.expr import ONE, TRUE, ZERO, Expr, Index, Reduce, conjuncts, walk
from kdsl.semantics.kernel import Equation, expressions_of

Conditions = tuple[Expr, ...]  # all of which hold

_LONGEST_ALTERNATIVES = 512  # in nodes written out, which could double with each use of a shared value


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


def search(index: Index, condition: Expr) -> Expr:
    """Whether the condition holds for some value of the index."""
    return build.op(">", Reduce("max", (index,), condition, ONE), ZERO)


def either(alternatives: Iterable[Conditions]) -> Conditions:
    """Conditions that hold wherever any of these do."""
    first, *others = alternatives
    common = tuple(each for each in first if all(each in other for other in others))
    rests = [build.all_of(each for each in one if each not in common) for one in (first, *others)]
    some = TRUE if any(build.negate(each) in rests for each in rests) else build.any_of(rests)
    return common if some.length > _LONGEST_ALTERNATIVES else (*common, *conjuncts(some))
