"""How one warp group hands tiles and rows of its registers to others through a ring, and how those store theirs."""

from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..._kdsl_device.hopper.ring import slot, slot_and_phase, wait_free
from kdsl.runtime.internals.gluon_names import barrier


@gluon.jit
def allocate_rows(SLOTS: gl.constexpr, ROWS: gl.constexpr) -> Any:
    """For one f32 in each row."""
    return gl.allocate_shared_memory(gl.float32, [SLOTS, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def hand_over(ring: gl.tuple, number: gl.tensor, values: gl.tuple) -> None:
    """Fills a slot, with a value for each buffer. The proxy fence is left to its readers, who have time to spare."""
    wait_free(ring, number)
    for n in gl.static_range(len(values)):
        slot(ring, number, n).store(values[n])
    barrier()
    mbarrier.arrive(ring[1].index(slot_and_phase(ring, number)[0]))


@gluon.jit
def take_rows(ring: gl.tuple, number: gl.tensor, BUFFER: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """From a full slot, laid down a tile of this layout."""
    return slot(ring, number, BUFFER).load(gl.SliceLayout(1, LAYOUT))


@gluon.jit
def signal(barriers: gl.base_value, number: gl.tensor, exists: gl.tensor) -> None:
    """A ring with no buffers. Something else must keep the signals from running a whole ring ahead of the waits."""
    mbarrier.arrive(barriers.index(slot_and_phase(((), barriers), number)[0]), pred=exists)


@gluon.jit
def wait_for_signal(barriers: gl.base_value, number: gl.tensor) -> None:
    at, phase = slot_and_phase(((), barriers), number)
    mbarrier.wait(barriers.index(at), phase)


@triton.constexpr_function
def sector_layout(width: int) -> Any:
    """An accumulator's, after one exchange among a row's threads. Each store of 16-bit results then fills a sector."""
    columns = [[0, 1 << bit] for bit in range(4, width.bit_length() - 1)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[0, 1], [0, 2], [8, 0], *columns], lanes, [[16, 0], [32, 0]], [], [64, width])
