"""4-bit codes along K, in the order in which they are quickest to unpack. A sum's terms may come in any order.

Each thread takes a whole word of each four. Its codes `j` and `j + 4` lie 16 bits apart, so a shift and a mask make a
pair of them. The producer puts the other operand's terms in that order too.
"""

from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ..._kdsl_device.hopper.gemm import _fragment_layout, as_terms
from ..._kdsl_device.hopper.gemm_tiles import first_operand, in_slot
from ..._kdsl_device.hopper.ring import make_barriers, slot_and_phase, wait_full
from kdsl.runtime.internals.gluon_names import barrier, reinterpret


@triton.constexpr_function
def _word_layout(depth: int) -> Any:
    return _fragment_layout(depth, [64, depth // 8], lambda row, term: [row, term // 32 * 4 + term % 8 // 2])


@triton.constexpr_function
def _chunk_layout(depth: int) -> Any:
    """Each thread has the 32 terms that change places among themselves."""
    return gl.BlockedLayout([1, 32], [8, 4], [512 // depth, depth // 128], [0, 1])


@gluon.jit
def make_permuted_ring(ring: gl.tuple) -> Any:
    """The same slots, which are full once the producer has permuted them."""
    return ring[0], make_barriers(ring[1].shape[0], 1), ring[2]


@gluon.jit
def permute_terms(ring: gl.tuple, number: gl.tensor, tiles: gl.tuple, permuted: gl.tuple) -> None:
    wait_full(ring, number, True)
    tile = in_slot(ring, number, tiles)
    ROWS: gl.constexpr = tile.shape[0]
    DEPTH: gl.constexpr = tile.shape[1]
    terms = tile.load(_chunk_layout(DEPTH))
    barrier()  # with few rows, two warps have each
    tile.store(terms.reshape(ROWS, DEPTH // 32, 4, 2, 4).permute(0, 1, 4, 2, 3).reshape(ROWS, DEPTH))
    fence_async_shared()
    barrier()
    mbarrier.arrive(permuted[1].index(slot_and_phase(ring, number)[0]))


@gluon.jit
def whole_words(
    ring: gl.tuple, number: gl.tensor, tiles: gl.tuple, START: gl.constexpr, TRANSPOSED: gl.constexpr
) -> gl.tensor:
    """A first operand's codes, 32 bits at a time. Narrower elements must be contiguous along K."""
    BITS: gl.constexpr = tiles[0].dtype.primitive_bitwidth
    if BITS == 32:
        words = first_operand(ring, number, tiles, START, TRANSPOSED)
    else:
        tile = in_slot(ring, number, tiles)
        COUNT: gl.constexpr = tile.shape[1] * BITS // 32
        words = reinterpret(tile, gl.int32, [tile.shape[0], COUNT], gl.NVMMASharedLayout(4 * COUNT, 32))
        words = words.slice(START, 64)
    return words.load(_word_layout(8 * words.shape[1]))


@gluon.jit
def as_permuted_terms(fields: gl.tensor) -> gl.tensor:
    """The pairs of `whole_words`, as a first operand. Nothing leaves its thread."""
    DEPTH: gl.constexpr = fields.shape[1]
    return as_terms(fields.reshape(64, DEPTH // 32, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(64, DEPTH))
