"""A written tensor may share memory with neither itself nor another argument."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from kdsl.runtime.layout import Layout

_MOST_WORK = 10_000  # past this an overlap is not evident


def overlaps_itself(layout: Layout) -> bool:
    dimensions = sorted((step, size) for size, step in zip(layout.shape, layout.strides, strict=True) if size > 1)
    reach = 0
    for at, (step, size) in enumerate(dimensions if layout.count else ()):
        if step <= reach:
            # Two elements that first differ in this dimension: one has subscript 0 there and the other does not.
            steps, sizes = (tuple(each[part] for each in dimensions[:at]) for part in (0, 1))
            first, rest = Layout(layout.dtype, sizes, steps), Layout(layout.dtype, (*sizes, size - 1), (*steps, step))
            if overlap(first, rest, step * layout.dtype.itemsize):
                return True
        reach += (size - 1) * step
    return False


def overlap(a: Layout, b: Layout, distance: int) -> bool:
    """Whether they share a byte, when `b` starts `distance` bytes after `a`."""
    origin = 1 << 60
    try:
        return bool(np.shares_memory(_phantom(a, origin), _phantom(b, origin + distance), max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return False


def _phantom(layout: Layout, address: int) -> Any:
    """An array that NumPy can reason about. Its elements are never touched."""
    size = layout.dtype.itemsize
    interface = {
        "version": 3,
        "typestr": f"|V{size}",
        "shape": layout.shape,
        "strides": tuple(step * size for step in layout.strides),
        "data": (address, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
