"""The conditions by which a tile can tell, before it loads an operand, that it has less to do or nothing."""

from collections.abc import Iterable, Iterator, Sequence

from kdsl.schedules.contract.matmul import Matmul
from kdsl.schedules.contract.roles import Roles
from kdsl.semantics import build
from kdsl.semantics.expr import Expr, Op, conjuncts, loads_in, reduces
from kdsl.semantics.kernel import Equation


def testable(conditions: Iterable[Expr], roles: Roles) -> list[Expr]:
    """Those that a tile can test ahead of its sums. One that loads an element for each lane would cost too much."""

    def loads_a_tile(condition: Expr) -> bool:
        subscripts = (set(load.subscripts) for load in loads_in(condition))
        return any(each.intersection(roles.rows) and each.intersection(roles.columns) for each in subscripts)

    return [e for e in conditions if e.reach <= set(roles.indices) and not reduces(e) and not loads_a_tile(e)]


def stored_where(equations: Sequence[Equation], roles: Roles) -> Expr:
    """What the predicates of all the equations ask of a lane."""
    shared = _shared(equation.predicate for equation in equations)
    return build.all_of(each for each in testable(shared, roles) if not each.is_static)


def term_bounds(matmuls: Sequence[Matmul], operator: str, roles: Roles) -> tuple[Expr, ...]:
    """The bounds that the sums' conditions put on their one index, such as `m + 1` in `k < m + 1`."""
    tests = (each for each in _shared(matmul.predicate for matmul in matmuls) if isinstance(each, Op))
    index, *others = matmuls[0].indices
    if others or not index.is_rectangular:
        return ()
    bounds = (each.args[1] - index.lo for each in tests if each.op == operator and each.args[0] is index)
    return tuple(testable((each for each in bounds if each.is_integer and not each.is_static), roles))


def _shared(predicates: Iterable[Expr]) -> Iterator[Expr]:
    first, *others = map(conjuncts, predicates)
    return (each for each in first if all(each in other for other in others))
