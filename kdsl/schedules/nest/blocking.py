"""Register blocking: each thread works out several neighbouring results of a sliding window.

Their windows overlap. Once the loop over that tap is unrolled, Triton loads each element once for all of them.
"""

from collections.abc import Iterator
from dataclasses import replace

from kdsl.analysis.subscripts import linear_in
from kdsl.schedules.nest.extents import largest_loads
from kdsl.schedules.nest.taps import resamples_rows, taps_of
from kdsl.schedules.plan import Fusion
from kdsl.semantics import build
from kdsl.semantics.expr import ZERO, Expr, Index, Reduce, conjuncts
from kdsl.semantics.kernel import Equation
from kdsl.semantics.polynomial import Polynomial
from kdsl.transforms.rewriter import Equations, Rewriter

_ROWS, _RESAMPLED_ROWS = 4, 8  # the first have a vector each, and the second an element
_NESTING = ("sum", "prod", "max", "min")


def blocked(fusion: Fusion, rewriter: Rewriter) -> Equations | None:
    """None unless the fusion is one equation, with a window that slides across rows."""
    if len(fusion.equations) != 1 or (window := next(_windows(fusion), None)) is None:
        return None
    index, tap = window
    rows = _RESAMPLED_ROWS if resamples_rows(fusion) else _ROWS
    blocks = Index(index.name, ZERO, build.op("cdiv", index.hi, build.as_node(rows)), index.tag)

    def innermost(node: Expr) -> Expr:
        if isinstance(node, Reduce) and tap in node.indices and all(each.is_rectangular for each in node.indices):
            others = tuple(each for each in node.indices if each is not tap)
            if not others or node.kind not in _NESTING:
                return replace(node, indices=(*others, tap))
            # The conditions on the other taps are then tested once for all the points of this one.
            own = [each for each in conjuncts(node.predicate) if tap in each.reach]
            rest = build.all_of(each for each in conjuncts(node.predicate) if each not in own)
            return Reduce(node.kind, others, rest, Reduce(node.kind, (tap,), build.all_of(own), node.body))
        return node

    def copy(equation: Equation, offset: int) -> Equation:
        def with_the_tap(old: Expr, new: Expr) -> Expr:
            """Triton adds up two constants only where they meet."""
            is_sum = old.is_integer and _moves_with(old, index) and _moves_with(old, tap)
            return rewriter.substitute(old, {index: rows * blocks, tap: tap + offset}) if is_sum else new

        (equation,), row = rewriter.rewrite((equation,), with_the_tap), rows * blocks + offset
        indices = tuple(blocks if each is index else each for each in equation.indices)
        moved = rewriter.rebind(replace(equation, indices=indices), {index: row})
        return replace(moved, predicate=(row < index.hi) & moved.predicate)

    (equation,) = rewriter.apply(fusion.equations, innermost)
    return tuple(copy(equation, offset) for offset in range(rows))


def _moves_with(node: Expr, index: Index) -> bool:
    """Whether it is the index, plus what does not depend on that."""
    linear = linear_in(node, index) if index in node.axes else None
    return linear is not None and linear[0] == Polynomial.constant(1)


def _windows(fusion: Fusion) -> Iterator[tuple[Index, Index]]:
    """An index of the grid and a tap that move one subscript alike. The last subscript is left to the lanes."""
    reduced = {index for reducer in fusion.reducers for index in reducer.indices}
    for subscript in (each for load in largest_loads(fusion) for each in reversed(load.subscripts[:-1])):
        along = [index for index in fusion.indices if _moves_with(subscript, index)]
        rows = (each for each in along if each in fusion.grid and each.lo is ZERO and each not in reduced)
        yield from ((index, tap) for index in rows for tap in taps_of(fusion) if tap in along and tap.lo is ZERO)
