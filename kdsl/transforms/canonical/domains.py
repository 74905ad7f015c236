"""Canonical domains: which limits of an index are its range, which are a predicate, and where it starts.

An equation's indices are rectangular, so that any schedule can tile them, but for a segment of a ragged batch.
A reducer's range is as short as its limits allow, but for limits that differ within a dot's tile or pad a convolution.
A window of a fixed length runs from 0.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from kdsl.analysis.contraction import is_matmul, query_and_key, summand_of, widest
from kdsl.analysis.subscripts import certain_loads, count_blocks, expression_of, linear_in, whole_dimension
from kdsl.analysis.tiny_matmul import MOST_POINTS
from kdsl.semantics.expr import ZERO, Const, Expr, Index, Load, Option, Reduce, loads_in, reducers_in, reduces, walk
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.semantics.polynomial import Polynomial, polynomial, sort_key
from kdsl.semantics.prover import Prover
from kdsl.transforms.canonical.binders import Binder, by_domain, subscripts_in
from kdsl.transforms.canonical.limits import (
    Limit,
    Range,
    conditions_of,
    length_of,
    limits_of,
    loosened,
    shifted,
    static_window,
    tightest,
    with_range,
)
from kdsl.transforms.canonical.order import with_segments_first
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.segments import is_only_store, segments_of

Step = Callable[[Reduce, Index], Reduce]


def equation_domains(equations: Equations, rewriter: Rewriter) -> Equations:
    def canonical(equation: Equation) -> Equation:
        is_plain = set(equation.indices) == set(equation.subscripts)
        is_filled = is_plain and is_only_store(equation, equations)
        for at in range(len(equation.indices)):
            if not any(equation.indices[at] in each.reach for each in equation.subscripts):
                continue  # a `+=` sums over it
            if (offset := _packed_offset([equation], equation.indices[at], rewriter.prover)) is not None:
                equation = shifted(equation, equation.indices[at], -offset, rewriter)
            if (bounds := _equation_range(equation, equation.indices[at], is_filled, rewriter.prover)) is not None:
                equation = with_range(equation, equation.indices[at], bounds, rewriter)
            if (offset := _window_offset(equation.indices[at])) is not None:
                equation = shifted(equation, equation.indices[at], offset, rewriter)
        return equation

    return tuple(canonical(with_segments_first(each)) for each in equations)


def _equation_range(equation: Equation, index: Index, is_filled: bool, prover: Prover) -> Range | None:
    """`is_filled` says that the rest of the target is zeroed, so that it costs little to visit."""
    limits = limits_of(equation, index)
    moving = [each for each in limits if not each.value.is_static]
    if segment := _segment_around(index, moving, prover):
        return segment
    if is_filled and all(each.value.axes <= equation.destination.axes for each in moving):
        return _bounds_of(whole_dimension(index, equation.destination))
    if window := _window(limits, prover):
        return window
    if len({each.is_low for each in moving}) == 2:  # it may be a small part of its dimension
        return None if any(map(is_matmul, reducers_in(equation.value))) else tightest(limits, prover)
    fixed = [each for each in limits if each.value.is_static]
    loose = filter(None, (loosened(each, lambda limit: limit.value.is_static) for each in limits))
    # Every point of the domain makes these accesses, so it lies within their dimensions.
    certain = (equation.destination, equation.value, *conditions_of(equation.predicate)[:1])
    loads = (load for part in certain for load in certain_loads(part) if all(e.value.axes <= load.axes for e in moving))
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


def _bounds_of(index: Index) -> Range:
    return index.lo, index.hi


def _segment_around(index: Index, limits: Sequence[Limit], prover: Prover) -> Range | None:
    """The segment of a ragged batch that the limits keep the index in."""
    for start in (load for each in limits if each.is_low for load in _offsets_in(each.value)):
        end = Load(start.tensor, (start.subscripts[0] + 1,))
        ends = (each for limit in limits for each in _offsets_in(limit.value) if each.tensor == start.tensor)
        end = next((each for each in ends if polynomial(each.subscripts[0]) == polynomial(end.subscripts[0])), end)
        is_inside = (
            any(each.implies(own, prover) for each in limits) for own in (Limit(start, True), Limit(end, False))
        )
        if segments_of(replace(index, lo=start, hi=end)) and all(is_inside):
            return start, end
    return None


def _offsets_in(value: Expr) -> list[Load]:
    atoms = sorted(polynomial(value).atoms, key=sort_key)
    return [each for each in atoms if isinstance(each, Load) and each.tensor.splits is not None]


def _packed_offset(binders: Sequence[Binder], index: Index, prover: Prover) -> Polynomial | None:
    """`cu[b]`, where an index counts from the start of a segment and is read at `cu[b] + i`."""
    highs = [each for each in limits_of(binders[0], index) if not each.is_low]
    moving = [each for each in highs if not each.value.is_static]
    if index.lo is not ZERO or not all(any(each.implies(high, prover) for each in moving) for high in highs):
        return None  # a fixed length is better kept
    found = (offset for each in subscripts_in(*binders) for offset in _offsets_in(each) if _is_sum(each, index, offset))
    offset = next((each for each in found if any(each.axes <= high.value.reach for high in moving)), None)
    return None if offset is None else polynomial(offset)


def _is_sum(total: Expr, first: Expr, second: Expr) -> bool:
    return polynomial(total) == polynomial(first) + polynomial(second)


def _window(limits: list[Limit], prover: Prover) -> Range | None:
    """Two limits that move together, if they are likely to be closer than the others."""
    if (window := static_window(limits)) is None or len(limits) == 2:
        return window
    length = length_of(window)
    if any(isinstance(each, Option) for each in length.atoms):
        return None  # a vast window is the way to ask for none
    if (fixed := tightest((each for each in limits if each.value.is_static), prover)) is None:
        return window
    # Of a signal and a filter, the signal is the one that has a size in common with the index that slides.
    sliding = set(walk(*(each for each in polynomial(window[0]).atoms if isinstance(each, Index))))
    is_signal = [not sliding.isdisjoint(each.atoms) for each in (length, length_of(fixed))]
    return window if is_signal == [False, True] or prover.nonnegative(length_of(fixed) - length) else None


def _window_offset(index: Index) -> Polynomial | None:
    is_window = static_window([Limit(index.lo, True), Limit(index.hi, False)]) is not None
    return polynomial(index.lo) if is_window else None


def reducer_domains(equations: Equations, rewriter: Rewriter) -> Equations:
    rank = max((len(each.indices) for each in reducers_in(*expressions_of(equations))), default=0)
    for at in range(rank):
        for step_for in (_to_packed_rows, _to_own_range, _to_window):
            groups = (each for each in by_domain(equations) if at < len(each[0].indices))
            found = ((each, step_for(each, each[0].indices[at], rewriter)) for each in groups if _is_plain(each[0]))
            steps: dict[Expr, Step] = {reducer: step for group, step in found if step for reducer in group}
            equations = _with_steps(equations, steps, at, rewriter)
    return equations


def _is_plain(reducer: Reduce) -> bool:
    return not any(map(reduces, reducer.indices))


def _with_steps(equations: Equations, steps: Mapping[Expr, Step], at: int, rewriter: Rewriter) -> Equations:
    def rule(old: Expr, new: Expr) -> Expr:
        return steps[old](new, new.indices[at]) if old in steps and isinstance(new, Reduce) else new

    return rewriter.rewrite(equations, rule) if steps else equations


def _to_packed_rows(group: list[Reduce], index: Index, rewriter: Rewriter) -> Step | None:
    offset = _packed_offset(group, index, rewriter.prover)
    return None if offset is None else lambda reducer, own: shifted(reducer, own, -offset, rewriter)


def _to_window(group: list[Reduce], index: Index, rewriter: Rewriter) -> Step | None:
    offset = None if _scores(group) else _window_offset(index)
    return None if offset is None else lambda reducer, own: shifted(reducer, own, offset, rewriter)


def _to_own_range(group: list[Reduce], index: Index, rewriter: Rewriter) -> Step | None:
    limits = limits_of(group[0], index)
    if len(limits) == 2 and index.is_rectangular:
        return None
    window = None if _scores(group) else _window(limits, rewriter.prover)
    bounds = window or _shortest_range(group, index, limits, rewriter.prover)
    return None if bounds is None else lambda reducer, own: with_range(reducer, own, bounds, rewriter)


def _shortest_range(group: list[Reduce], index: Index, limits: list[Limit], prover: Prover) -> Range | None:
    """Of the limits that suit a range. A side that has none keeps those that it has."""
    unsuited = _unsuited_to_a_range(group, index, limits, prover)

    def suits(limit: Limit) -> bool:
        return limit.value.is_static or not unsuited(limit.value)

    kept = list(filter(suits, limits))
    for loose in filter(None, (loosened(each, suits) for each in limits if not suits(each))):
        rivals = [each for each in kept if each.is_low == loose.is_low]
        kept += [loose] if all(loose.implies(each, prover) for each in rivals) else []
    closed = {each.is_low for each in kept}
    return tightest([*kept, *(each for each in limits if each.is_low not in closed and each.written is None)], prover)


def _unsuited_to_a_range(
    group: list[Reduce], index: Index, limits: list[Limit], prover: Prover
) -> Callable[[Expr], bool]:
    constant = tightest((each for each in limits if isinstance(each.value, Const)), prover)
    if constant is not None and length_of(constant).offset <= MOST_POINTS:
        return lambda _: True  # it will be unrolled
    if index is not group[0].indices[0] and (_scores(group) or any(map(is_matmul, group))):
        return lambda _: True  # a dot runs one index through all of them
    if tiled := _tiled_by_dots(group):
        return lambda bound: not bound.axes.isdisjoint(tiled) and _offsets_in(bound) != [bound]
    if not _scores(group) and any(index in each.reach for one in group for each in reducers_in(one.body)):
        return lambda _: True  # rows that have reducers of their own are shared out as an equation's are
    sliding = [polynomial(each).atoms for each in subscripts_in(*group) if index in polynomial(each).atoms]
    beside = {atom for atoms in sliding for atom in atoms if isinstance(atom, Index)}
    return lambda bound: not beside.isdisjoint(polynomial(bound).atoms)


def _scores(group: list[Reduce]) -> list[tuple[Reduce, list[Expr], list[Expr]]]:
    """The dots inside that have a key for each point of the domain, with their queries and keys."""
    inner = (each for one in group for each in reducers_in(one.body))
    return [(dot, *sides) for dot in inner if (sides := query_and_key(dot, group[0].indices))]


def _tiled_by_dots(group: list[Reduce]) -> set[Index]:
    """The rows of the scores that the reducers stream over, and the rows and columns of those that are matmuls."""
    tiled: set[Index] = set()
    for dot, query, key in _scores(group):
        tiled |= {index for each in query for index in each.axes.difference(dot.indices, *(k.axes for k in key))}
    for matmul in filter(is_matmul, group):
        sides = widest(each.axes.difference(matmul.indices) for each in summand_of(matmul).factors)
        tiled |= frozenset.union(*sides) - frozenset.intersection(*sides)
    return tiled
