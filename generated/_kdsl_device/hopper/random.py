"""`uniform` for a wgmma's accumulator, in which a thread holds only two neighbouring columns."""

from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._kdsl_device import language as kl


@gluon.jit
def uniform4x(seed: gl.tensor, last: gl.tensor, others: gl.tuple, AXIS: gl.constexpr) -> gl.tensor:
    """Neighbouring threads take turns to make the calls, and swap what they get."""
    if AXIS is None:
        return kl.uniform(seed, last, others)
    else:
        tile = seed + last
        for at in gl.static_range(len(others)):
            tile += others[at]
        zeros, moved = gl.full(tile.shape, 0, gl.int32, in_fours(tile.shape[0], tile.shape[1], AXIS)), ()
        for at in gl.static_range(len(others)):
            moved += (_spread(others[at], zeros),)
        numbers = kl.uniform4x(_spread(seed, zeros), _spread(last, zeros), moved, AXIS)
        return gl.convert_layout(numbers, tile.type.layout)


@gluon.jit
def _spread(x: gl.tensor, zeros: gl.tensor) -> gl.tensor:
    """Over the whole tile. A row's own value stays in its threads."""
    return x if len(x.shape) == 0 else gl.convert_layout(x, zeros.type.layout) + zeros


@triton.constexpr_function
def in_fours(rows: int, columns: int, axis: int) -> Any:
    """An accumulator's layout, but that threads have swapped elements until each has four in a line along the axis."""
    if axis == 1:
        registers, lanes = [[0, 1], [0, 2], [8, 0], [0, 16]], [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    else:
        registers, lanes = [[1, 0], [2, 0], [0, 1], [8, 0]], [[0, 2], [0, 4], [0, 8], [0, 16], [4, 0]]
    registers, warps = [*registers, [0, 32], [0, 64], [0, 128], [64, 0], [128, 0]], [[16, 0], [32, 0]]
    registers = [[down, across] for down, across in registers if down < rows and across < columns]
    lanes, warps = ([[down % rows, across % columns] for down, across in each] for each in (lanes, warps))
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, columns])
