"""Writes a reducer over a prefix or a suffix as a state, where its term lacks the index that bounds it."""

import functools
from dataclasses import replace
from typing import NamedTuple

from kdsl.semantics import build
from kdsl.semantics.expr import F32, TRUE, ZERO, Const, Expr, Index, Load, Op, Reduce, axes_in_order, walk
from kdsl.semantics.kernel import Equation
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.primitives import PRIMITIVES
from kdsl.semantics.reducers import UNWEIGHTED, maximum_of
from kdsl.semantics.states import State, state_reads
from kdsl.transforms.canonical.limits import limits_of, tightest, with_range
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.scratch import scratch_element

_NAMES = {"sum": "total", "prod": "product", "max": "peak", "min": "least", "sum_of_exp": "row_sum"}


class _Prefix(NamedTuple):
    reduced: Index
    time: Index  # covers it at every value of the bound
    direction: int
    last: Expr  # the step that takes in the last point


def with_prefix_states(equations: Equations, rewriter: Rewriter) -> Equations:
    """For equations whose reducers are primitive. The states' own come first."""
    added: list[Equation] = []

    @functools.cache
    def state_for(running: Reduce, time: Index, direction: int) -> State:
        """`running` has the state's time in the place of the prefix's index."""
        indices = axes_in_order(time, *(each for each in axes_in_order(running) if each is not time))
        element = scratch_element(running)
        assert element is not None
        name = rewriter.reserve(rewriter.let_name(running) or _NAMES[running.kind])
        state = State.over(name, element, indices, indices.index(time), direction)
        identity = PRIMITIVES[running.kind].identity
        start = Const(int(identity) if running.is_integer and identity in (0, 1) else identity)
        if running.kind == "sum_of_exp":
            step = _online_step(running, state, state_for(maximum_of(running), time, direction))
        else:
            step = _step(running, state)
        added.extend(state.equations(start, step, equations[0].span))
        return state

    def as_state(node: Expr) -> Expr:
        ranged = _with_limits_in_range(node, rewriter) if isinstance(node, Reduce) else None
        if ranged is None or (prefix := _prefix_of(ranged, rewriter)) is None:
            return node
        running = rewriter.moved(node, rewriter.rebind(ranged, {prefix.reduced: prefix.time}))
        return state_for(running, prefix.time, prefix.direction).at(prefix.last)

    rewritten = rewriter.apply(equations, as_state)
    return (*added, *rewritten)


def _with_limits_in_range(node: Reduce, rewriter: Rewriter) -> Reduce:
    """A sum whose term had a prefix of its own, as a prefix's gradient does, has kept them as a predicate."""
    if node.kind != "sum" or len(node.indices) > 1 or node.predicate is TRUE or not state_reads(node):
        return node
    bounds = tightest(limits_of(node, node.indices[0]), rewriter.prover)
    return node if bounds is None else with_range(node, node.indices[0], bounds, rewriter)


def _step(running: Reduce, state: State) -> Expr:
    merge, others = PRIMITIVES[running.kind].merge, tuple(each for each in running.indices if each is not state.time)
    if others:
        return build.op(merge, state.previous, replace(running, indices=others))
    return build.select(running.predicate, build.op(merge, state.previous, running.body), state.previous)


def _online_step(running: Reduce, state: State, peak: State) -> Expr:
    """Online softmax: the sum so far is rescaled as the maximum grows."""
    assert running.value is not None
    shift = Op("finite_or_zero", (Load(peak, peak.indices),))
    rescale = build.op("exp", build.op("minimum", peak.previous - shift, ZERO))
    weight = build.op("exp", running.body - shift)
    term = weight if running.value is UNWEIGHTED else weight * running.value
    return rescale * state.previous + build.select(running.predicate, term, ZERO)


def _prefix_of(node: Reduce, rewriter: Rewriter) -> _Prefix | None:
    is_plain = node.kind in _NAMES and scratch_element(node) is not None
    if not is_plain or (PRIMITIVES[node.kind].is_online and (len(node.indices) > 1 or node.body.types != F32)):
        return None
    for index in node.indices:
        others = [each for each in node.indices if each is not index]
        parts = (node.predicate, node.body, node.value or TRUE, *(bound for each in others for bound in each.children))
        around = frozenset().union(*(each.axes for each in parts)) - set(node.indices)
        for direction in (1, -1):
            if (found := _covering(index, direction, rewriter)) is None or state_reads(found.time):
                continue
            # A state has a value for each point of its other indices, so those must have fixed ranges.
            fixed = around | (found.time.reach - {found.time})
            is_apart = found.last.axes.isdisjoint(fixed) and found.time not in walk(*parts, skipping=[index])
            if is_apart and all(each.is_rectangular for each in fixed) and fixed.isdisjoint(node.indices):
                return found
    return None


def _covering(index: Index, direction: int, rewriter: Rewriter) -> _Prefix | None:
    """If one end of the range follows another index, and the other end is fixed."""
    moving, fixed = (index.hi - 1, index.lo) if direction > 0 else (index.lo, index.hi)
    for bound in sorted(moving.axes - fixed.reach, key=lambda each: (each.name, each.tag)):
        lag = (polynomial(bound) - polynomial(moving)) * direction
        near = (bound.lo, bound.hi)[direction < 0]
        is_inside = rewriter.prover.nonnegative((near - fixed) * direction)
        if not lag.atoms and lag.offset in (0, 1) and (is_inside or fixed.is_static):
            widest = _covering(bound, direction, rewriter)
            outermost = bound if widest is None else widest.time
            first, far = (outermost.lo, outermost.hi)[::direction]
            lo, hi = (fixed, far)[::direction]
            is_own = polynomial(first) == polynomial(fixed)
            time = outermost if is_own else Index(outermost.name, lo, hi)
            last = bound - direction if lag.offset else bound
            empty = build.op("maximum", last, fixed - 1) if direction > 0 else build.op("minimum", last, fixed)
            return _Prefix(index, time, direction, last if is_inside else empty)
    return None
