"""Shrinks the set of points at which a fault is looked for, so that a check costs little beside the kernel."""

from dataclasses import replace

from kdsl.analysis.intervals import limits
from kdsl.analysis.subscripts import block_length, inside_range, load_along, whole_dimension
from kdsl.schedules.bounds.checks import Fault
from kdsl.schedules.bounds.projection import eliminated, projected
from kdsl.semantics import build, expr
from kdsl.semantics.expr import ONE, TRUE, ZERO, Const, Expr, Index, Load, Op, axes_in_order, rewrite, walk
from kdsl.semantics.guards import Conditions
from kdsl.semantics.prover import Prover
from kdsl.transforms.segments import segments_of
from kdsl.transforms.selection import when_found

_LARGEST_CODE = 2**16
_SMALLEST_PAGE = 16
_CODE, _WHOLE = -101, -102  # tags


def possible_when(fault: Fault, prover: Prover) -> Expr:
    """The sizes at which the fault is possible: a 4-bit code cannot miss a table of 16, nor an argmax its row."""
    unknowns: dict[Expr, Expr] = {}
    for node in walk(*fault.subscripts):
        tag = _CODE - 2 * len(unknowns)
        if isinstance(node, expr.Reduce) and node.kind in ("argmax", "argtop") and node.predicate is TRUE:
            (index,) = node.indices
            if index.is_rectangular and (is_found := when_found(node, prover)) is not None:
                lo = build.select(is_found, index.lo, Const(-1))
                unknowns[node] = Index("position", lo, build.op("maximum", index.hi, lo + 1), tag)
        elif (ends := _clamped_between(node)) is not None:
            unknowns[node] = Index("clamped", ends[0], ends[1] + 1, tag)
        elif node.is_integer and not isinstance(node, Const) and max(map(abs, span := limits(node))) < _LARGEST_CODE:
            unknowns[node] = Index("code", Const(int(span[0])), Const(int(span[1]) + 1), tag)
    conditions = _without_indices((rewrite(fault.happens, unknowns.get),), prover)
    unwidened = (rewrite(each, _as_on_the_host) for each in conditions)
    return build.all_of(each for each in unwidened if each.is_static)


def _as_on_the_host(_old: Expr, new: Expr) -> Expr:
    """Drops the solver's casts to i64, which Python's integers have no need of."""
    return new.value if isinstance(new, expr.Cast) and new.element.choices == ("i64",) and new.value.is_integer else new


def _clamped_between(node: Expr) -> tuple[Expr, Expr] | None:
    """The least and the greatest value of data that is clamped on both sides, to limits that the host knows."""
    limits_by_side: dict[str, Expr] = {}
    inner = node
    while node.is_integer and isinstance(inner, Op) and inner.op in {"minimum", "maximum"} - set(limits_by_side):
        data, limit = sorted(inner.args, key=lambda each: each.is_static)
        if not limit.is_static:
            return None
        limits_by_side[inner.op], inner = limit, data
    if len(limits_by_side) < 2 or not expr.loads_in(inner):
        return None
    low, high = limits_by_side["maximum"], limits_by_side["minimum"]
    return build.op("minimum", low, high), build.op("maximum", low, high)


def may_be_large(fault: Fault, indices: tuple[Index, ...]) -> bool:
    """Whether the check's points can be a fair share of the work. Those of a list or a page table cannot."""
    lengths = filter(None, (block_length(fault.happens, index) for index in fault.happens.axes))
    return len(indices) > 1 and all(isinstance(each, Const) and int(each.value) < _SMALLEST_PAGE for each in lengths)


def compacted(fault: Fault, prover: Prover) -> Conditions:
    """Conditions that hold somewhere if and only if the fault happens somewhere, over as few points as possible."""
    for index in reversed(axes_in_order(fault.happens)):
        fault = _by_blocks(fault, index, prover)
    for index in reversed(axes_in_order(fault.happens)):
        fault = fault if index.is_rectangular else _over_whole_dimension(fault, index, prover)
    conditions = _without_indices((*fault.evaluated, fault.happens), prover)
    for index in reversed(axes_in_order(*conditions)):
        # Such a range is searched only where its bounds pass the end of the dimension.
        is_bounded = eliminated((fault.happens,), index, prover) is not None
        if not index.is_rectangular and is_bounded and index in fault.happens.axes and _is_innermost(index, conditions):
            conditions = projected(conditions, frozenset({index}), prover)
    return conditions


def _without_indices(conditions: Conditions, prover: Prover) -> Conditions:
    for index in reversed(axes_in_order(*conditions)):
        if _is_innermost(index, conditions) and (solved := eliminated(conditions, index, prover)) is not None:
            conditions = solved
    return conditions


def _is_innermost(index: Index, conditions: Conditions) -> bool:
    return not any(index in each.reach for each in axes_in_order(*conditions) if each is not index)


def _by_blocks(fault: Fault, index: Index, prover: Prover) -> Fault:
    """The fault over blocks of the index, so that `table[b, j // S]` is checked once for each page."""
    length = block_length(fault.happens, index)
    if length is None or not length.is_static or not prover.nonnegative(length):
        return fault
    is_loaded_by = any(index in load.axes for load in expr.loads_in(fault.happens))
    if not is_loaded_by or not _is_innermost(index, (*fault.evaluated, fault.happens)):
        return fault
    quotient = next(node for node in walk(fault.happens, skipping=fault.happens.axes) if index in node.children)
    length = length if prover.less(ZERO, length) else build.op("maximum", length, ONE)
    lo = index.lo if index.lo is ZERO else index.lo // length
    block = Index(f"{index.name}_block", lo, build.op("cdiv", index.hi, length), index.tag)
    within = (index >= block * length, index < block * length + length)
    evaluated = projected((*fault.evaluated, *within), frozenset({index}), prover)
    happens, *subscripts = (rewrite(each, {quotient: block}.get) for each in (fault.happens, *fault.subscripts))
    return replace(fault, happens=happens, evaluated=evaluated, subscripts=tuple(subscripts))


def _over_whole_dimension(fault: Fault, index: Index, prover: Prover) -> Fault:
    """A ragged range becomes a condition on the dimension that it loads along. That load has a check of its own."""
    load = next(filter(None, (load_along(each, index) for each in (*fault.subscripts, *fault.evaluated))), None)
    if load is None or not _is_innermost(index, (*fault.evaluated, fault.happens)):
        return fault
    whole = whole_dimension(index, load, _WHOLE)
    happens, *evaluated = (expr.substitute(each, {index: whole}) for each in (fault.happens, *fault.evaluated))
    inside, segments = inside_range(whole, index), segments_of(index)
    if segments is not None and not any(segments.batch in each.reach for each in (happens, *evaluated)):
        inside = [Op("<", (whole, Load(segments.offsets, (segments.count,))))]
    conditions = expr.conjuncts(build.all_of((*inside, *evaluated)))
    for other in reversed(axes_in_order(*conditions)):
        if other not in happens.reach:
            if not _is_innermost(other, conditions) or (solved := eliminated(conditions, other, prover)) is None:
                return fault
            conditions = solved
    subscripts = tuple(expr.substitute(each, {index: whole}) for each in fault.subscripts)
    return replace(fault, happens=happens, evaluated=conditions, subscripts=subscripts)
