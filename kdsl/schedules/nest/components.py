"""Short dimensions, such as coordinates, colours or repeats, of which each thread had better take all the points."""

from kdsl.semantics.expr import ONE, ZERO, Const, Index, loads_in, reducers_in, reduces
from kdsl.semantics.kernel import Equation
from kdsl.transforms.flattening import accesses_of
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.unrolling import at_each_point

_LENGTHS, _OUTER_LENGTHS = tuple(map(Const, range(2, 5))), tuple(map(Const, range(5, 9)))


def by_components(equations: Equations, rewriter: Rewriter) -> Equations:
    widest = max(equations, key=lambda each: len(each.indices))
    return tuple(new for old in equations for new in at_each_point(old, _components(old, widest), rewriter))


def _components(equation: Equation, widest: Equation) -> list[Index]:
    lasts = {each for access in accesses_of((equation,)) for each in access.subscripts[-1:]}

    def is_wanted(index: Index) -> bool:
        if index.hi not in _LENGTHS + _OUTER_LENGTHS:
            return index.lo is ZERO and index.hi is ONE  # or it could get the tile's last dimension, and its lanes
        if _keeps_a_sum_apart(index, equation, widest):
            return True
        if index in lasts:
            return index.hi in _LENGTHS and (_is_transposed(index, equation) or _shares_its_work(index, equation))
        return not reduces(equation.value) and _repeats_its_loads(index, equation)

    return list(filter(is_wanted, equation.indices))


def _keeps_a_sum_apart(index: Index, equation: Equation, widest: Equation) -> bool:
    """Whether it is the one index of a column sum that the main equation lacks, as in the gradient of a few taps."""
    points = {each for reducer in reducers_in(equation.value) for each in reducer.indices}.union(equation.indices)
    return reduces(equation.value) and index not in widest.indices and points - {index} == set(widest.indices)


def _repeats_its_loads(index: Index, equation: Equation) -> bool:
    """Whether only small tensors have it, so that each of its points would read the large ones again."""
    others, loads = frozenset(equation.indices) - {index}, loads_in(equation.value)
    own = [each for each in loads if index in each.reach]
    return not own or (any(each.reach == others for each in loads) and all(len(e.reach) < len(others) for e in own))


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
