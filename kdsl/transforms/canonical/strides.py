"""A reducer whose predicate leaves only every so many of its points runs over just those."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import cast

from kdsl.analysis.contraction import is_matmul
from kdsl.analysis.subscripts import as_division, certain_loads, expression_of, linear_in, steps_by_one
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, TRUE, ZERO, Expr, Index, Op, Reduce, conjuncts, loads_in, walk
from kdsl.semantics.polynomial import Polynomial, polynomial
from kdsl.semantics.primitives import PICKS, POSITIONS
from kdsl.semantics.prover import facts_of
from kdsl.transforms.canonical.binders import captures, substituted
from kdsl.transforms.rewriter import Equations, Rewriter


def live_points(equations: Equations, rewriter: Rewriter) -> Equations:
    def rule(node: Expr) -> Expr:
        if not isinstance(node, Reduce) or node.kind in (*PICKS, *POSITIONS) or node.is_integer:
            return node
        if not all(index.is_rectangular for index in node.indices):
            return node
        shorter = node
        for index in (each for each in node.indices if each.lo is ZERO):
            steps = (_without_pinned, _by_quotient, _by_live_taps, _by_overlapping_frames)
            shorter = next((new for step in steps for new in step(shorter, index, rewriter) if new), shorter)
        return shorter

    return rewriter.apply(equations, rule)


def as_divisibility(condition: Expr) -> tuple[Expr, Expr] | None:
    """The dividend and divisor of `a % b == 0`."""
    match condition:
        case Op("==", (remainder, other)) if other is ZERO and (found := as_division(remainder)) and found[0] == "%":
            return found[1:]
    return None


def divisions_of(place: Expr, step: Expr, root: Expr) -> dict[Expr, str]:
    """Each quotient and remainder of the two, with its operator."""
    found = {node: each for node in walk(root) if (each := as_division(node))}
    return {node: op for node, (op, a, b) in found.items() if b is step and polynomial(a) == polynomial(place)}


def _without_pinned(node: Reduce, index: Index, rewriter: Rewriter) -> Iterator[Reduce]:
    """`sum(k, u if u == 0: e)`, as a strided load's gradient has it."""
    if len(node.indices) > 1 and build.op("==", index, ZERO) in conjuncts(node.predicate):
        others = tuple(each for each in node.indices if each is not index)
        bounded = replace(node, indices=others, predicate=node.predicate & (index < index.hi))
        yield _refolded(bounded, {index: ZERO})


def _strides_along(node: Reduce, index: Index, slope: int, rewriter: Rewriter) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Where the predicate has `(slope * index + rest) % step == 0`: that dividend, the rest and the step."""
    for place, step in filter(None, map(as_divisibility, conjuncts(node.predicate))):
        linear = linear_in(place, index)
        is_plain = not loads_in(place) and rewriter.prover.nonnegative(step)
        if is_plain and linear and linear[0] == Polynomial.constant(slope) and (rest := expression_of(linear[1])):
            yield place, rest, step


def _by_quotient(node: Reduce, index: Index, rewriter: Rewriter) -> Iterator[Reduce | None]:
    """`sum(t if (t - k) % S == 0: x[(t - k) // S] * e)` as a sum along `x`, for a transposed convolution's weights."""
    for place, rest, step in _strides_along(node, index, 1, rewriter):
        if any(steps_by_one(rest, each) for each in rest.axes):  # in `i + k` the index may be a tap, and `x` far longer
            continue
        divisions = divisions_of(place, step, node)
        dimensions = (
            pair for each in certain_loads(node.body) for pair in zip(each.subscripts, each.tensor.shape, strict=True)
        )
        for size in (size for subscript, size in dimensions if divisions.get(subscript) == "//"):
            quotient = replace(index, hi=size, tag=index.tag + 1)
            known = {each: quotient if op == "//" else ZERO for each, op in divisions.items()}
            yield _over(node, index, quotient, step * quotient - rest, known, rewriter)


def _by_live_taps(node: Reduce, tap: Index, rewriter: Rewriter) -> Iterator[Reduce | None]:
    """`sum(k if (t - k) % S == 0: e)` with `k = t % S + S * q`, and likewise `t + k`. A matmul's is polyphase."""
    for slope in (-1, 1) if not is_matmul(node) else ():
        for place, rest, step in _strides_along(node, tap, slope, rewriter):
            turn = replace(tap, hi=build.op("cdiv", tap.hi, build.op("maximum", step, ONE)), tag=tap.tag + 1)
            first, quotient = (rest, rest // step - turn) if slope < 0 else (-rest, (rest + step - 1) // step + turn)
            known = {each: quotient if op == "//" else ZERO for each, op in divisions_of(place, step, node).items()}
            yield _over(node, tap, turn, first % step + step * turn, known, rewriter)


def _by_overlapping_frames(node: Reduce, frame: Index, rewriter: Rewriter) -> Iterator[Reduce | None]:
    """`sum(f if 0 <= t - hop * f < K: e)` counts back from the last frame that has `t`, as in an overlap-add."""
    conditions = (each for each in conjuncts(node.predicate) if frame in each.axes and not loads_in(each))
    facts = [fact for each in conditions for fact in facts_of(each) if fact.powers_of(frame) == {1}]
    for low, high in ((a, b) for a in facts for b in facts if a is not b and not is_matmul(node)):
        (slope, rest), width = low.split(frame), low + high + 1
        hop, point, length = map(expression_of, (-slope, rest, width))
        if not (hop and point and length) or hop is ONE or not (hop.is_static and length.is_static):
            continue
        if rewriter.prover.nonnegative(hop) and point.axes and point.axes.isdisjoint(node.indices):
            moves, step = TRUE if rewriter.prover.less(ZERO, hop) else hop > 0, build.op("maximum", hop, ONE)
            turn = replace(frame, hi=build.select(moves, build.op("cdiv", length, step), frame.hi), tag=frame.tag + 1)
            last = build.select(moves, point // step, frame.hi - 1)
            yield _over(node, frame, turn, last - turn, {}, rewriter)


def _over(
    node: Reduce, old: Index, new: Index, value: Expr, known: Mapping[Expr, Expr], rewriter: Rewriter
) -> Reduce | None:
    """The reducer with a new index, of which the old is this value. `known` has simpler forms of some parts."""
    if new in (*node.reach, *node.indices) or captures(node, old, value):
        return None
    indices = tuple(new if each is old else each for each in node.indices)
    bounded = replace(node, indices=indices, predicate=node.predicate & (old >= 0) & (old < old.hi))
    return substituted(_refolded(bounded, known), {old: value}, rewriter)


def _refolded(node: Reduce, changes: Mapping[Expr, Expr]) -> Reduce:
    return cast(Reduce, node.map_children(lambda part: build.refolded(part, changes)))
