"""Rows of padding, such as those past `lens[b]`, which a loop nest visits but need not read."""

from kdsl.schedules.plan import Fusion
from kdsl.semantics import build
from kdsl.semantics.expr import Expr, Index, Load, Op, Scalar, reduces, walk
from kdsl.semantics.guards import guards_in
from kdsl.semantics.polynomial import polynomial


def live_rows(fusion: Fusion) -> dict[Load, Expr]:
    """For each load whose every use lies within a length that the call gives, the condition for that."""
    guards = guards_in(fusion.equations)
    found = {load: [each for each in guards.get(load, ()) if _limits_rows(each, load)] for load in fusion.loads}
    return {load: build.all_of(conditions) for load, conditions in found.items() if conditions}


def _limits_rows(condition: Expr, load: Load) -> bool:
    """A mask along a row would narrow its loads, and one that is loaded for each row would delay them for little."""
    if not isinstance(condition, Op) or condition.op not in ("<", "<=", ">", ">=") or not condition.reach < load.reach:
        return False
    if not all(each.is_integer for each in condition.args) or reduces(condition):
        return False
    atoms = (polynomial(condition.args[0]) - polynomial(condition.args[1])).atoms
    indices = {each for each in atoms if isinstance(each, Index)}
    is_of_data = any(isinstance(each, Load | Scalar) for each in walk(*(atoms - indices), skipping=condition.axes))
    return bool(indices) and is_of_data and condition.axes.isdisjoint(load.subscripts[-1].axes)
