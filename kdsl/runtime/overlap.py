"""A written tensor may share memory with neither itself nor another argument."""

import itertools
import math
from collections import Counter

from kdsl.runtime.layout import Layout

_MOST_WORK = 10_000  # past this an overlap is not evident


def overlaps_itself(layout: Layout) -> bool:
    dimensions, reach = _dimensions(layout), 0
    for at, (step, size) in enumerate(dimensions if layout.count else ()):
        if step <= reach:
            # Two elements that first differ in this dimension: one has subscript 0 there and the other does not.
            steps, sizes = (tuple(each[part] for each in dimensions[:at]) for part in (0, 1))
            first, rest = Layout(layout.dtype, sizes, steps), Layout(layout.dtype, (*sizes, size - 1), (*steps, step))
            if overlap(first, rest, step * layout.dtype.itemsize):
                return True
        reach += (size - 1) * step
    return False


def room_beside(a: Layout, b: Layout) -> tuple[int, int, int]:
    """A period and two bounds: the tensors share no byte if their distance, modulo the period, is within the bounds.

    That settles slices of one matrix's columns, such as the queries and keys of a fused projection, with no search.
    """
    reach = 1
    for step, size in _dimensions(a):
        if step > reach:
            period = step * a.dtype.itemsize
            return period, _extent_within(a, period), period - _extent_within(b, period)
        reach += (size - 1) * step
    return 1, 1, 0


def _extent_within(layout: Layout, period: int) -> int:
    steps = ((step * layout.dtype.itemsize, size) for step, size in _dimensions(layout))
    return layout.dtype.itemsize + sum((size - 1) * step * (step % period > 0) for step, size in steps)


def _dimensions(layout: Layout) -> list[tuple[int, int]]:
    """The strides and lengths of those that count, from the innermost."""
    return sorted((step, size) for size, step in zip(layout.shape, layout.strides, strict=True) if size > 1)


def overlap(a: Layout, b: Layout, distance: int) -> bool:
    """Whether they share a byte, when `b` starts `distance` bytes after `a`."""
    if not a.count or not b.count:
        return False
    # Counting b's bytes back from its last one, a shared byte is a sum of whole steps through both.
    most: Counter[int] = Counter()
    for layout in (a, b):
        most[1] += layout.dtype.itemsize - 1
        for size, stride in zip(layout.shape, layout.strides, strict=True):
            most[stride * layout.dtype.itemsize] += size - 1
    steps = sorted((step, count) for step, count in most.items() if step and count)
    return _is_sum_of(distance + b.span * b.dtype.itemsize - 1, steps)


def _is_sum_of(total: int, steps: list[tuple[int, int]]) -> bool:
    """Whether the total can be made of the steps, each taken at most its count of times. The longest is last."""
    reaches = [0, *itertools.accumulate(step * count for step, count in steps)]
    divisors = [0, *itertools.accumulate((step for step, _ in steps), math.gcd)]
    work = itertools.count()

    def search(rest: int, usable: int) -> bool:
        if not usable or rest % divisors[usable]:
            return rest == 0
        step, count = steps[usable - 1]
        for taken in range(max(0, -((reaches[usable - 1] - rest) // step)), min(count, rest // step) + 1):
            if next(work) > _MOST_WORK:
                break
            if search(rest - taken * step, usable - 1):
                return True
        return False

    return search(total, len(steps))
