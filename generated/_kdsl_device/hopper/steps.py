"""The layouts of a loop along the time, and the vectors that its steps read from shared memory."""

from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kdsl.runtime.internals.gluon_names import reinterpret


@triton.constexpr_function
def state_layout(height: int, width: int, held: int, sharers: int, warps: int) -> Any:
    """So many threads of one warp share each line along the dimension that is held, so its sums need no barrier."""
    lanes, groups = [32 // sharers] * 2, [warps] * 2
    lanes[held], groups[held] = sharers, 1
    runs = [min(max(size // (a * b), 1), 4) for size, a, b in zip((height, width), lanes, groups, strict=True)]
    if held == 1:  # Gluon may add a sum over the lines to memory once for each element of a run
        runs[0] = 1
    return gl.BlockedLayout(runs, lanes, groups, [1, 0])


@triton.constexpr_function
def vectors_layout(steps: int, width: int, warps: int) -> Any:
    """Each step's vector is within one warp."""
    run = min(max(steps * width // (32 * warps), width // 32, 1), width, 8)
    across = min(width // run, 32)
    return gl.BlockedLayout([1, run], [32 // across, across], [warps, 1], [1, 0])


@triton.constexpr_function
def points_layout(warps: int) -> Any:
    return gl.BlockedLayout([1], [32], [warps], [0])


@triton.constexpr_function
def unswizzled(rank: int) -> Any:
    return gl.SwizzledSharedLayout(1, 1, 1, list(reversed(range(rank))))


@gluon.jit
def share_steps(tile: gl.tensor, STEPS: gl.constexpr) -> Any:
    """A row for each step, in shared memory. A scalar, as stands for an absent tensor, stays as it is."""
    if len(tile.shape) == 0:
        return tile
    else:
        SHAPE: gl.constexpr = [STEPS, tile.shape[1]]
        shared = gl.allocate_shared_memory(tile.dtype, SHAPE, unswizzled(2), tile.broadcast_to(SHAPE))
        return reinterpret(shared, tile.dtype, SHAPE, unswizzled(1))


@gluon.jit
def load_step(shared: gl.base_value, step: gl.tensor, DIMENSION: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    if len(shared.shape) == 0:
        return shared
    else:
        return gl.expand_dims(shared.index(step).load(gl.SliceLayout(1 - DIMENSION, LAYOUT)), 1 - DIMENSION)


@gluon.jit
def spread(x: gl.tensor, SHAPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.where(gl.full(SHAPE, True, gl.int1, LAYOUT), x, x)


@gluon.jit
def allocate_steps(state: gl.tensor, STEPS: gl.constexpr) -> Any:
    """With room for a state at each step."""
    return gl.allocate_shared_memory(state.dtype, [STEPS, state.shape[0], state.shape[1]], unswizzled(2))
