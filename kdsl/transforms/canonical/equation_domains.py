"""An equation's canonical domain. It is rectangular, with a predicate, so that any schedule can tile it.

A segment of a ragged batch stays a range, as do the queries of padded causal attention,
 and a window of a fixed length runs from 0.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kdsl.analysis.contraction import is_matmul, scores_in, streams_in
from kdsl.analysis.subscripts import certain_loads, count_blocks, expression_of, linear_in, whole_dimension
from kdsl.semantics.expr import ZERO, Const, Index, Load, Select, loads_in, reducers_in, reduces
from kdsl.semantics.kernel import Equation
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.prover import Prover
from kdsl.semantics.reducers import points_in
from kdsl.transforms.canonical.limits import (
    Limit,
    Range,
    conditions_of,
    limits_of,
    loosened,
    shifted,
    tightest,
    with_range,
)
from kdsl.transforms.canonical.offsets import likely_window, offsets_in, packed_offset, window_offset
from kdsl.transforms.canonical.order import with_segments_first
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.segments import is_only_store, segments_of


def equation_domains(equations: Equations, rewriter: Rewriter) -> Equations:
    def canonical(equation: Equation) -> Equation:
        is_plain = Counter(equation.indices) == Counter(equation.subscripts)
        is_filled = is_plain and is_only_store(equation, equations)
        equation = with_segments_first(_unmasked(equation) if is_filled else equation)
        for at in range(len(equation.indices)):
            if not any(equation.indices[at] in each.reach for each in equation.subscripts):
                continue  # a `+=` sums over it
            if (offset := packed_offset([equation], equation.indices[at], rewriter.prover)) is not None:
                equation = shifted(equation, equation.indices[at], -offset, rewriter)
            if (bounds := _equation_range(equation, equation.indices[at], is_filled, rewriter.prover)) is not None:
                equation = with_range(equation, equation.indices[at], bounds, rewriter)
            if (offset := window_offset(equation.indices[at])) is not None:
                equation = shifted(equation, equation.indices[at], offset, rewriter)
        return equation

    return tuple(map(canonical, equations))


def _unmasked(equation: Equation) -> Equation:
    """`y[i] = e if c else 0` as `y[i] = e` where `c`, since an output is 0 where nothing writes it."""
    match equation.value:
        case Select(condition, then, otherwise) if condition.axes and not reduces(condition):
            for live, value, rest in ((condition, then, otherwise), (~condition, otherwise, then)):
                if rest in (ZERO, Const(0.0)):
                    return replace(equation, predicate=equation.predicate & live, value=value)
    return equation


def _equation_range(equation: Equation, index: Index, is_filled: bool, prover: Prover) -> Range | None:
    """`is_filled` says that the rest of the target is zeroed, so that it costs little to visit."""
    limits = limits_of(equation, index)
    moving = [each for each in limits if not each.value.is_static]
    if segment := _segment_around(index, moving, prover):
        return segment
    if _are_causal_rows(equation, index, moving):
        return tightest(limits, prover)
    if is_filled and all(each.value.axes <= equation.destination.axes for each in moving):
        size = whole_dimension(index, equation.destination).hi
        return ZERO, index.hi if size is points_in(index, prover) and index.lo is ZERO else size
    if window := likely_window(limits, prover):
        return window
    if len({each.is_low for each in moving}) == 2:  # it may be a small part of its dimension
        return None if any(map(is_matmul, reducers_in(equation.value))) else tightest(limits, prover)
    return _static_range(equation, index, limits, prover)


def _are_causal_rows(equation: Equation, index: Index, moving: list[Limit]) -> bool:
    """Whether they are a padded sequence's queries, which set how far its keys go. Rows of padding must not."""
    streams = streams_in([equation])
    queries = {each for stream in streams for each in stream.predicate.axes.union(*(j.reach for j in stream.indices))}
    keys = (factor for stream in streams for _, key in scores_in(stream).values() for factor in key)
    batch = frozenset().union(*(each.axes for each in keys))
    is_alone = all(each.is_rectangular for each in equation.indices if each is not index)
    are_lengths = bool(moving) and all(not each.is_low and each.value.axes <= batch for each in moving)
    return index in queries - batch and is_alone and are_lengths and not any(reduces(each.value) for each in moving)


def _static_range(equation: Equation, index: Index, limits: list[Limit], prover: Prover) -> Range | None:
    fixed = [each for each in limits if each.value.is_static]
    picking = frozenset().union(*(each.value.axes for each in limits))
    loose = filter(None, (loosened(each, lambda limit: limit.value.is_static) for each in limits))
    # Every point of the domain makes these accesses, so it lies within their dimensions.
    certain = (equation.destination, equation.value, *conditions_of(equation.predicate)[:1])
    loads = (load for part in certain for load in certain_loads(part) if picking <= load.axes)
    everything = loads_in(*equation.expressions)
    inside = max((_limits_within(each, index, everything, prover) for each in loads), key=len, default=[])
    return tightest(fixed, prover) or tightest([*fixed, *inside], prover) or tightest(loose, prover)


def _limits_within(access: Load, index: Index, loads: list[Load], prover: Prover) -> list[Limit]:
    """What keeps the access in range, if the index is a subscript or counts the blocks of one."""
    if index in access.subscripts:
        return [Limit(ZERO, True), Limit(whole_dimension(index, access).hi, False)]
    for subscript, size in zip(access.subscripts, access.tensor.shape, strict=True):
        linear = linear_in(subscript, index)
        block = linear and prover.nonnegative(linear[1]) and expression_of(linear[0])
        if block and block is not ZERO and block.is_static and prover.nonnegative(block):
            count, is_whole = count_blocks(size, block, loads, prover)
            if is_whole or prover.less(ZERO, block):
                return [Limit(count, False)]
    return []


def _segment_around(index: Index, limits: Sequence[Limit], prover: Prover) -> Range | None:
    """The segment of a ragged batch that the limits keep the index in."""
    for start in (load for each in limits if each.is_low for load in offsets_in(each.value)):
        end = Load(start.tensor, (start.subscripts[0] + 1,))
        ends = (each for limit in limits for each in offsets_in(limit.value) if each.tensor == start.tensor)
        end = next((each for each in ends if polynomial(each.subscripts[0]) == polynomial(end.subscripts[0])), end)
        own = Limit(start, True), Limit(end, False)
        is_inside = all(any(limit.implies(each, prover) for limit in limits) for each in own)
        if is_inside and segments_of(replace(index, lo=start, hi=end)):
            return start, end
    return None
