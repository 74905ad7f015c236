"""Tiles that a domain leaves empty, as in a padded batch. They store their constants, if any, and load nothing."""

from dataclasses import dataclass, replace

from kdsl.schedules.plan import BoundsCheck, Fusion
from kdsl.semantics import build
from kdsl.semantics.expr import Const, Expr, Op, Select, conjuncts, loads_in, reduces, walk
from kdsl.semantics.kernel import Equation
from kdsl.semantics.ops import OPS, Rule


@dataclass(frozen=True)
class EmptyTiles:
    conditions: tuple[Expr, ...]  # a tile is empty if none of its lanes meets them all
    fusion: Fusion  # what is then left to do


def empty_tiles(fusion: Fusion) -> EmptyTiles | None:
    common = (
        each for each in _guards(fusion.equations[0]) if all(each in _guards(other) for other in fusion.equations)
    )
    if not (conditions := tuple(each for each in common if _is_worth_testing(each, fusion))):
        return None
    storing = (each for each in fusion.equations if set(conjuncts(each.predicate)).isdisjoint(conditions))
    left = (replace(each, value=choice[1]) for each in storing if (choice := _guarded(each.value)))
    return EmptyTiles(conditions, replace(fusion, equations=tuple(left)))


def _guards(equation: Equation) -> tuple[Expr, ...]:
    """Where one of these fails, the equation does nothing, or stores a constant."""
    if isinstance(equation, BoundsCheck):
        return (*conjuncts(equation.predicate), *conjuncts(equation.value))
    choice = _guarded(equation.value)
    return (*conjuncts(equation.predicate), *(conjuncts(choice[0]) if choice else ()))


def _guarded(value: Expr) -> tuple[Expr, Const] | None:
    """The condition under which the value is more than a constant, and that constant."""
    match value:
        case Select(condition, _, Const() as otherwise):
            return condition, otherwise
        case Select(condition, Const() as then, _):
            return build.negate(condition), then
    return None


def _is_worth_testing(condition: Expr, fusion: Fusion) -> bool:
    """The test holds up the tile's loads. Few rows lie past the last segment, or are padding in a plain scatter."""
    loads = loads_in(condition)
    if not condition.axes or not condition.reach <= set(fusion.grid) or reduces(condition):
        return False
    if any(
        isinstance(each, Op) and OPS[each.op].rule is Rule.RANDOM for each in walk(condition)
    ):  # dropout empties no tile
        return False
    if any(each.tensor.splits is not None or each.tensor.role != "input" for each in loads):
        return False
    is_scatter = any(load in loads_in(*each.subscripts) for load in loads for each in fusion.equations)
    others = set(fusion.loads) - set(loads)
    is_coarse = any(condition.reach < each.reach for each in others) or any(
        each.reach < condition.reach for each in loads
    )
    return bool(others) and is_coarse and (bool(fusion.reducers) or not is_scatter)
