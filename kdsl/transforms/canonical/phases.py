"""The polyphase form of a transposed convolution, in which each phase of the output has only the taps that reach it.

`sum(k if (t - k) % S == 0: ...)` becomes, for `t = S * u + r`, a sum over `q` with `k = r + S * q`.
"""

from dataclasses import dataclass, replace

from kdsl.analysis.contraction import is_matmul
from kdsl.analysis.subscripts import count_blocks, expression_of, linear_in
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, TRUE, ZERO, Expr, Index, Reduce, conjuncts, loads_in, reducers_in
from kdsl.semantics.kernel import Equation
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.prover import Prover
from kdsl.transforms.canonical.groups import in_blocks
from kdsl.transforms.canonical.strides import as_divisibility, divisions_of, live_points
from kdsl.transforms.rewriter import Equations, Rewriter


@dataclass(frozen=True)
class _Stride:
    """A matmul has a term only where `place`, which is `point - dilation * tap + shift`, is a multiple of `step`."""

    matmul: Reduce
    place: Expr
    step: Expr
    point: Index  # of the equation
    tap: Index  # of the matmul
    dilation: Expr


def polyphase(equations: Equations, rewriter: Rewriter) -> Equations:
    def split(equation: Equation) -> Equation:
        stride = _find_stride(equation, rewriter.prover)
        return equation if stride is None else split(_by_phases(equation, stride, rewriter))

    return live_points(tuple(map(split, equations)), rewriter)


def _find_stride(equation: Equation, prover: Prover) -> _Stride | None:
    reducers = reducers_in(*equation.expressions)
    bound = [index for each in reducers for index in each.indices]
    bounding = {axis for index in (*equation.indices, *bound) for part in index.children for axis in part.axes}
    for matmul in filter(is_matmul, reducers):
        for place, step in filter(None, map(as_divisibility, conjuncts(matmul.predicate))):
            points, taps = _slopes(place, equation.indices), _slopes(-place, matmul.indices)
            if list(points.values()) != [ONE] or len(taps) != 1 or place.axes != {*points, *taps} or loads_in(place):
                continue
            (point,), ((tap, dilation),) = points, taps.items()
            inner = (each for each in reducers_in(*matmul.children) if point in each.reach)
            is_rebound = point in bound or any(tap in each.indices for each in inner)
            is_forward = not prover.less(dilation, ZERO)
            if is_forward and not is_rebound and bounding.isdisjoint(place.axes) and prover.nonnegative(step):
                return _Stride(matmul, place, step, point, tap, dilation)
    return None


def _slopes(place: Expr, indices: tuple[Index, ...]) -> dict[Index, Expr]:
    """Those that run over a whole dimension and move the place evenly, each with how far."""
    whole = (each for each in indices if each in place.axes and each.is_rectangular and each.lo is ZERO)
    slopes = {each: expression_of(linear[0]) for each in whole if (linear := linear_in(place, each))}
    return {index: slope for index, slope in slopes.items() if slope is not None and slope.is_static}


def _by_phases(equation: Equation, stride: _Stride, rewriter: Rewriter) -> Equation:
    """Dilated taps take turns if the dilation is its own inverse, as all that are coprime to a divisor of 24 are.

    Otherwise each phase has all the taps, and tests which of them reach it.
    """
    matmul, step, point, tap = stride.matmul, stride.step, stride.point, stride.tap
    loads, prover = loads_in(*equation.expressions), rewriter.prover
    if not prover.less(ZERO, step) and not polynomial(point.hi).is_multiple_of(polynomial(step)):
        step = build.op("maximum", step, ONE)  # a stride of 0 must still leave the equation its points
    dilation = stride.dilation
    period = step if dilation is ONE else build.select(build.op("==", dilation * dilation % step, ONE), step, ONE)
    blocks, are_whole = count_blocks(point.hi, step, loads, prover)
    rounds, has_all_taps = count_blocks(tap.hi, period, loads, prover)
    block, phase = replace(point, hi=blocks, tag=point.tag + 1), Index(f"{point.name}_phase", ZERO, step, point.tag)
    turn = replace(tap, hi=rounds, tag=tap.tag + 1)
    shifted = build.refolded(stride.place, {point: phase, tap: ZERO})
    own_tap = shifted * dilation % period + period * turn
    rest = shifted - dilation * own_tap
    quotient = block - turn + shifted // step if dilation is ONE else block + rest // step
    remainder = ZERO if dilation is ONE else rest % step
    divisions = divisions_of(stride.place, stride.step, matmul)
    known = {node: quotient if op == "//" else remainder for node, op in divisions.items()}
    known[stride.place] = step * quotient + remainder

    def within(part: Expr) -> Expr:
        return rewriter.substitute(build.refolded(part, known), {tap: own_tap})

    predicate = within(matmul.predicate & (TRUE if has_all_taps else tap < tap.hi))
    taps = tuple(turn if each is tap else each for each in matmul.indices)
    (equation,) = rewriter.replace((equation,), {matmul: Reduce(matmul.kind, taps, predicate, within(matmul.body))})
    return in_blocks(equation, point, block, phase, are_whole, rewriter)
