"""The polyphase form of a transposed convolution, in which each phase of the output has only the taps that reach it.

`sum(k if (t - k) % S == 0: ...)` becomes, for `t = S * u + r`, a sum over `q` with `k = r + S * q`.
"""

from dataclasses import dataclass, replace

from kdsl.analysis.contraction import is_matmul
from kdsl.analysis.subscripts import as_division, count_blocks, linear_in
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, TRUE, ZERO, Expr, Index, Op, Reduce, conjuncts, loads_in, reducers_in, walk
from kdsl.semantics.kernel import Equation, map_equation
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.prover import Prover
from kdsl.transforms.rewriter import Equations, Rewriter


@dataclass(frozen=True)
class _Stride:
    """A matmul has a term only where `place`, which is `point - tap + shift`, is a multiple of `step`."""

    matmul: Reduce
    place: Expr
    step: Expr
    point: Index  # of the equation
    tap: Index  # of the matmul


def polyphase(equations: Equations, rewriter: Rewriter) -> Equations:
    def split(equation: Equation) -> Equation:
        stride = _find_stride(equation, rewriter.prover)
        return equation if stride is None else split(_by_phases(equation, stride, rewriter))

    return tuple(map(split, equations))


def _find_stride(equation: Equation, prover: Prover) -> _Stride | None:
    reducers = reducers_in(*equation.expressions)
    bound = [index for each in reducers for index in each.indices]
    bounding = {axis for index in (*equation.indices, *bound) for part in index.children for axis in part.axes}
    for matmul in filter(is_matmul, reducers):
        for place, step in filter(None, map(_as_divisibility, conjuncts(matmul.predicate))):
            points, taps = (_stepping(place, *each) for each in ((equation.indices, ONE), (matmul.indices, -ONE)))
            if len(points) != 1 or len(taps) != 1 or place.axes != {*points, *taps} or loads_in(place):
                continue
            inner = (each for each in reducers_in(*matmul.children) if points[0] in each.reach)
            is_rebound = points[0] in bound or any(taps[0] in each.indices for each in inner)
            if not is_rebound and bounding.isdisjoint(place.axes) and prover.nonnegative(step):
                return _Stride(matmul, place, step, points[0], taps[0])
    return None


def _as_divisibility(condition: Expr) -> tuple[Expr, Expr] | None:
    """The dividend and divisor of `a % b == 0`."""
    match condition:
        case Op("==", (remainder, other)) if other is ZERO and (found := as_division(remainder)) and found[0] == "%":
            return found[1:]
    return None


def _stepping(place: Expr, indices: tuple[Index, ...], slope: Expr) -> list[Index]:
    """Those that run over a whole dimension, and move the place by this much."""
    whole = (each for each in indices if each.is_rectangular and each.lo is ZERO)
    return [each for each in whole if (linear := linear_in(place, each)) and linear[0] == polynomial(slope)]


def _by_phases(equation: Equation, stride: _Stride, rewriter: Rewriter) -> Equation:
    matmul, step, point, tap = stride.matmul, stride.step, stride.point, stride.tap
    loads, prover = loads_in(*equation.expressions), rewriter.prover
    if not prover.less(ZERO, step) and not polynomial(point.hi).is_multiple_of(polynomial(step)):
        step = build.op("maximum", step, ONE)  # a stride of 0 must still leave the equation its points
    (blocks, are_whole), (rounds, has_all_taps) = (count_blocks(each.hi, step, loads, prover) for each in (point, tap))
    block, phase = replace(point, hi=blocks, tag=point.tag + 1), Index(f"{point.name}_phase", ZERO, step, point.tag)
    turn = replace(tap, hi=rounds, tag=tap.tag + 1)
    shifted = build.refolded(stride.place, {point: phase, tap: ZERO})
    quotient = block - turn + shifted // step
    known: dict[Expr, Expr] = {stride.place: step * quotient}
    for node in walk(matmul):
        if (
            (found := as_division(node))
            and polynomial(found[1]) == polynomial(stride.place)
            and found[2] is stride.step
        ):
            known[node] = quotient if found[0] == "//" else ZERO

    def within(part: Expr) -> Expr:
        return rewriter.substitute(build.refolded(part, known), {tap: shifted % step + step * turn})

    predicate = within(matmul.predicate & (TRUE if has_all_taps else tap < tap.hi))
    taps = tuple(turn if each is tap else each for each in matmul.indices)
    (equation,) = rewriter.replace((equation,), {matmul: Reduce(matmul.kind, taps, predicate, within(matmul.body))})
    indices = tuple(new for old in equation.indices for new in ((block, phase) if old is point else (old,)))
    parted = replace(
        equation, indices=indices, predicate=(TRUE if are_whole else point < point.hi) & equation.predicate
    )
    return map_equation(parted, lambda part: rewriter.substitute(part, {point: step * block + phase}))
