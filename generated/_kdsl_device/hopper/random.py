"""`uniform` for a wgmma's accumulator, in which a thread holds only two neighbouring columns."""

from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._kdsl_device import language as kl


@gluon.jit
def uniform4x(seed: gl.tensor, last: gl.tensor, others: gl.tuple, AXIS: gl.constexpr) -> gl.tensor:
    """Each of two neighbouring threads makes every other call, and they swap half of what they get."""
    if AXIS is None or AXIS == 0:
        return kl.uniform(seed, last, others)
    else:
        tile = seed + last
        for at in gl.static_range(len(others)):
            tile += others[at]
        zeros, moved = gl.full(tile.shape, 0, gl.int32, _in_fours(tile.shape[0], tile.shape[1])), ()
        for at in gl.static_range(len(others)):
            moved += (_spread(others[at], zeros),)
        numbers = kl.uniform4x(_spread(seed, zeros), _spread(last, zeros), moved, AXIS)
        return gl.convert_layout(numbers, tile.type.layout)


@gluon.jit
def _spread(x: gl.tensor, zeros: gl.tensor) -> gl.tensor:
    """Over the whole tile. A row's own value stays in its threads."""
    return x if len(x.shape) == 0 else gl.convert_layout(x, zeros.type.layout) + zeros


@triton.constexpr_function
def _in_fours(rows: int, columns: int) -> Any:
    """An accumulator's layout, in which columns 2 and 3 of each 16 have changed threads with 8 and 9."""
    registers = [[0, 1], [0, 2], [8, 0], [0, 16], [0, 32], [0, 64], [0, 128], [64, 0], [128, 0]]
    lanes, warps = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]
    registers = [[down, across] for down, across in registers if down < rows and across < columns]
    lanes, warps = ([[down % rows, across % columns] for down, across in each] for each in (lanes, warps))
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, columns])
