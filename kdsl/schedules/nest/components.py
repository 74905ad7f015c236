"""Short dimensions, such as coordinates, colours or repeats, of which each thread had better take all the points."""

from kdsl.semantics.expr import ONE, ZERO, Const, Index, loads_in, reduces
from kdsl.semantics.kernel import Equation
from kdsl.transforms.flattening import accesses_of
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.unrolling import at_each_point

_LENGTHS = (Const(2), Const(3), Const(4))


def by_components(equations: Equations, rewriter: Rewriter) -> Equations:
    return tuple(each for equation in equations for each in at_each_point(equation, _components(equation), rewriter))


def _components(equation: Equation) -> list[Index]:
    lasts = {each for access in accesses_of((equation,)) for each in access.subscripts[-1:]}

    def is_wanted(index: Index) -> bool:
        if index.hi not in _LENGTHS:
            return index.lo is ZERO and index.hi is ONE  # or it could get the tile's last dimension, and its lanes
        if index in lasts:
            return _is_transposed(index, equation) or _shares_its_work(index, equation)
        return not reduces(equation.value) and all(index not in each.reach for each in loads_in(equation.value))

    return list(filter(is_wanted, equation.indices))


def _is_transposed(index: Index, equation: Equation) -> bool:
    """Whether the result has a plane for each component."""
    return not reduces(equation.value) and index in equation.subscripts[:-1]


def _shares_its_work(index: Index, equation: Equation) -> bool:
    """Whether threads that took one component each would all work out the same values, and load little of their own."""
    loads, others = loads_in(equation.value), frozenset(equation.indices) - {index}
    rows = {(each.tensor, each.subscripts[:-1]) for each in loads if index not in each.reach}
    own = (each for each in loads if each.reach > others and index in each.reach)
    is_shared = any(index not in each.reach and each.reach >= others for each in loads)
    return is_shared and all((each.tensor, each.subscripts[:-1]) in rows for each in own)
