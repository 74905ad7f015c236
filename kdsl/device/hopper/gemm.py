"""A warp-specialised GEMM's operands, accumulators and results, in registers.

With `SWAP`, wgmma's first operand has the result's columns. Accumulators are kept upright all the same, which only
renames their registers.
"""

from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from kdsl.device.hopper.mma import lanes, mma_layout, operand_for, wait, wgmma
from kdsl.device.language.arithmetic import convert
from kdsl.runtime.internals.gluon_names import WIDENS

COLUMN_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 1], [32, 1], [4, 1], [0, 1]))  # a thread for each row
# Four i8 to two pairs of bf16 or f16. The low seven bits become those of a power of two, and the sign is subtracted.
_BYTES_AS_BF16 = gl.constexpr("""{
.reg .b32 low, high, sign;
prmt.b32 low, $2, 0, 0x4140; prmt.b32 high, $2, 0, 0x4342;
lop3.b32 sign, low, 0x00800080, 0x43004300, 0xEA; lop3.b32 low, low, 0x007F007F, 0x43004300, 0xEA;
sub.bf16x2 $0, low, sign;
lop3.b32 sign, high, 0x00800080, 0x43004300, 0xEA; lop3.b32 high, high, 0x007F007F, 0x43004300, 0xEA;
sub.bf16x2 $1, high, sign;
}""")
_BYTES_AS_F16 = gl.constexpr("""{
.reg .b32 raised, low, high, bias;
xor.b32 raised, $2, 0x80808080; mov.b32 bias, 0x64806480;
prmt.b32 low, raised, 0x64, 0x4140; prmt.b32 high, raised, 0x64, 0x4342;
sub.f16x2 $0, low, bias; sub.f16x2 $1, high, bias;
}""")
# The same half of two words, shifted, masked and marked. Each input after the words comes twice.
_TWO_FIELDS = gl.constexpr("""{
.reg .b32 both;
prmt.b32 both, $1, $2, $3; shr.u32 both, both, $5; lop3.b32 $0, both, $7, $9, 0xEA;
}""")


@triton.constexpr_function
def _fragment_layout(width: int, shape: Any, place: Any) -> Any:
    """How a warp group holds 64 rows of an accumulator or first operand. `place` gives each element's coordinates."""
    registers = [(0, 1), (8, 0), *((0, 1 << bit) for bit in range(3, width.bit_length() - 1))]
    threads, warps = [(0, 2), (0, 4), (1, 0), (2, 0), (4, 0)], [(16, 0), (32, 0)]
    registers, threads, warps = ([place(*each) for each in bases] for bases in (registers, threads, warps))
    return gl.DistributedLinearLayout([each for each in registers if any(each)], threads, warps, [], shape)


@triton.constexpr_function
def result_layout(width: int, swap: bool) -> Any:
    """For so many lanes of the second operand."""
    return _fragment_layout(width, [width, 64], lambda row, column: [column, row]) if swap else mma_layout(width, 16)


@triton.constexpr_function
def reduced_layout(height: int, width: int, swap: bool, has_rows: bool, has_columns: bool) -> Any:
    """Of a subtile that is reduced along an axis or both. A result is only once in each thread that has it."""

    def place(*along: int) -> list[int]:
        row, column = along[::-1] if swap else along
        return [row * has_rows, column * has_columns]

    return _fragment_layout(height if swap else width, [height if has_rows else 1, width if has_columns else 1], place)


@triton.constexpr_function
def operand_layout(depth: int, count: int) -> Any:
    """Of `count` words or scales for each row of a first operand, each in the threads that have its terms."""
    return _fragment_layout(depth, [64, count], lambda row, term: [row, term * count // depth])


@triton.constexpr_function
def _layout_of_runs(depth: int, length: int, count: int) -> Any:
    """As `operand_layout` of a length, with a dimension for `count` runs and one for the place in each."""
    run = length // count
    return _fragment_layout(depth, [64, count, run], lambda row, term: [row, *divmod(term * length // depth, run)])


@triton.constexpr_function
def vector_layout(width: int, dtype: Any) -> Any:
    """Each thread moves 16 bytes of a row."""
    each = min(128 // max(dtype.primitive_bitwidth, 8), width)
    across = min(width // each, 32)
    return gl.BlockedLayout([1, each], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def repeat(tile: gl.tensor, DEPTH: gl.constexpr, LENGTH: gl.constexpr) -> gl.tensor:
    """Repeats each column of a first operand's words or scales until there are `LENGTH`. Nothing leaves its thread."""
    COUNT: gl.constexpr = tile.shape[1]
    runs = gl.convert_layout(tile.broadcast_to(64, COUNT), gl.SliceLayout(2, _layout_of_runs(DEPTH, LENGTH, COUNT)))
    spread = gl.expand_dims(runs, 2).broadcast_to(64, COUNT, LENGTH // COUNT).reshape(64, LENGTH)
    return gl.convert_layout(spread, operand_layout(DEPTH, LENGTH), assert_trivial=True)


@gluon.jit
def for_each_pair(words: gl.tensor, DEPTH: gl.constexpr, STEP: gl.constexpr) -> gl.tensor:
    """The word of each two terms, shifted to have their fields where its first two are. Pairs are `STEP` bits apart."""
    PAIRS: gl.constexpr = DEPTH // 2
    place = lanes(PAIRS, 1, operand_layout(DEPTH, PAIRS), words.dtype) % (PAIRS // words.shape[1])
    return repeat(words, DEPTH, PAIRS) >> STEP * place


@triton.constexpr_function
def _layout_of_words(depth: int, run: int) -> Any:
    """As `operand_layout`, with a dimension for the words that each hold a run of rows, and one for the row in each."""
    return _fragment_layout(depth, [64 // run, run, depth], lambda row, term: [*divmod(row, run), term])


@gluon.jit
def load_words(tile: gl.base_value, DEPTH: gl.constexpr) -> gl.tensor:
    """The word of each element of a first operand whose rows are packed."""
    RUN: gl.constexpr = 64 // tile.shape[0]
    words = gl.expand_dims(tile.load(gl.SliceLayout(1, _layout_of_words(DEPTH, RUN))), 1)
    return as_terms(words.broadcast_to(64 // RUN, RUN, DEPTH).reshape(64, DEPTH))


@gluon.jit
def _marked_fields(words: gl.tensor, SHIFTS: gl.constexpr, BITS: gl.constexpr, MARK: gl.constexpr) -> gl.tensor:
    """Each row's field of its word, in 16 bits with those of `MARK`. A thread's rows all take the same field."""
    LAYOUT: gl.constexpr = words.type.layout
    row = lanes(64, 0, LAYOUT, gl.int32) % len(SHIFTS)
    shift = gl.zeros_like(row)
    for at in gl.static_range(len(SHIFTS)):
        shift = gl.where(row == at, SHIFTS[at], shift)
    halves = gl.where(shift < 16, 0x5410, 0x7632)
    mask, mark = gl.to_tensor(((1 << BITS) - 1) * 0x10001), gl.to_tensor(MARK * 0x10001)
    operands = [words.to(gl.int32), halves, shift % 16, mask, mark]
    return gl.inline_asm_elementwise(_TWO_FIELDS, "=r,r,r,r,r,r,r,r,r,r,r", operands, gl.uint16, True, 2)


@gluon.jit
def own_fields(words: gl.tensor, SHIFTS: gl.constexpr, BITS: gl.constexpr) -> gl.tensor:
    """As `unpack`, for the words of `load_words`."""
    return _marked_fields(words, SHIFTS, BITS, 0).to(gl.int32)


@gluon.jit
def own_fields_biased(words: gl.tensor, SHIFTS: gl.constexpr, BITS: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    return _marked_fields(words, SHIFTS, BITS, 0x4300 if dtype == gl.bfloat16 else 0x6400).to(dtype, bitcast=True)


@gluon.jit
def own_fields_as(
    words: gl.tensor, SHIFTS: gl.constexpr, BITS: gl.constexpr, ZERO: gl.constexpr, dtype: gl.constexpr
) -> gl.tensor:
    POWER: gl.constexpr = 128.0 if dtype == gl.bfloat16 else 1024.0
    return own_fields_biased(words, SHIFTS, BITS, dtype) - gl.to_tensor(POWER + ZERO).to(dtype)


@gluon.jit
def as_terms(tile: gl.tensor) -> gl.tensor:
    """The same registers, in the layout of a first operand's terms."""
    return gl.convert_layout(tile, operand_layout(tile.shape[1], tile.shape[1]), assert_trivial=True)


@gluon.jit
def as_halves(tile: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Bytes in a 16-bit type that holds them. Converting an integer would take eight times as long."""
    if tile.dtype == gl.int8:
        CODE: gl.constexpr = _BYTES_AS_BF16 if dtype == gl.bfloat16 else _BYTES_AS_F16
        return gl.inline_asm_elementwise(CODE, "=r,=r,r", [tile], gl.uint16, True, 4).to(dtype, bitcast=True)
    else:
        return convert(tile, dtype)


@gluon.jit
def along_axis(vector: gl.tensor, DIMENSION: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Along one dimension of a tile, by way of shared memory."""
    return gl.expand_dims(gl.convert_layout(vector, gl.SliceLayout(1 - DIMENSION, LAYOUT)), 1 - DIMENSION)


@gluon.jit
def count_steps(first: gl.tensor, end: gl.tensor, SIZE: gl.constexpr) -> gl.tensor:
    return gl.cdiv(gl.maximum(end - first, 0), SIZE).to(gl.int32)


@gluon.jit
def steps_in_groups(
    first: gl.tensor, end: gl.tensor, SIZE: gl.constexpr, COUNT: gl.constexpr, MOST: gl.constexpr
) -> Any:
    """The part of a range that is taken `COUNT` steps at a time: all the pairs if there are such, and else the rest."""
    if MOST == 1:
        return first, end
    else:
        middle = first + count_steps(first, end, SIZE) // 2 * 2 * SIZE
        return (first, middle) if COUNT == 2 else (middle, end)


@gluon.jit
def taken(tiles: gl.tuple, step: gl.tensor) -> Any:
    """Copies, made here and now. ptxas would rather copy the next step's loads into place, and so wait for them."""
    return [_copied(each, step) for each in tiles]


@gluon.jit
def _copied(tile: gl.tensor, step: gl.tensor) -> gl.tensor:
    BITS: gl.constexpr = tile.dtype.primitive_bitwidth
    if BITS > 32 or BITS == 1:
        return tile
    else:
        WORD: gl.constexpr = gl.uint32 if BITS == 32 else gl.uint16 if BITS == 16 else gl.uint8
        OPAQUE: gl.constexpr = "{ .reg .b32 zero; shr.u32 zero, $2, 31; xor.b32 $0, $1, zero; }"
        operands = [tile.to(WORD, bitcast=True).to(gl.uint32), step]
        return (
            gl.inline_asm_elementwise(OPAQUE, "=r,r,r", operands, gl.uint32, False, 1)
            .to(WORD)
            .to(tile.dtype, bitcast=True)
        )


@gluon.jit
def zero_totals(dtype: gl.constexpr, STACKED: gl.constexpr, WIDTHS: gl.constexpr, SWAP: gl.constexpr) -> Any:
    totals = ()
    for _ in gl.static_range(STACKED):
        for at in gl.static_range(len(WIDTHS)):
            zeros = gl.full([64, WIDTHS[at]], 0, dtype, mma_layout(WIDTHS[at], 16))
            totals += (upright(zeros, SWAP),)  # type: ignore[assignment]
    return totals


@gluon.jit
def upright(total: gl.tensor, SWAP: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = result_layout(total.shape[1], SWAP)
    return gl.convert_layout(total.permute(1, 0) if SWAP else total, LAYOUT, assert_trivial=True)


@gluon.jit
def _as_accumulator(total: gl.tensor, SWAP: gl.constexpr, BITS: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = mma_layout(total.shape[0 if SWAP else 1], BITS)
    return gl.convert_layout(total.permute(1, 0) if SWAP else total, LAYOUT, assert_trivial=True)


@gluon.jit
def multiply_into(
    totals: gl.tuple,
    STACK: gl.constexpr,
    a: gl.base_value,
    b: gl.tuple,
    SWAP: gl.constexpr,
    RUNNING: gl.constexpr,
    JOINED: gl.constexpr,
) -> Any:
    """Starts to add `a` times each of `b` to one stack's totals. The last `RUNNING` calls' wgmmas may still run.

    The wgmmas of parts that are `JOINED` are made into one before they are assembled.
    """
    started = ()
    for at in gl.static_range(len(b)):
        if JOINED and at > 0:
            gl.inline_asm_elementwise(WIDENS, "=r", [], gl.int32, is_pure=False, pack=1)
        total = _as_accumulator(totals[STACK * len(b) + at], SWAP, b[at].dtype.primitive_bitwidth)
        first = operand_for(a, mma_layout(b[at].shape[1], 16)) if isinstance(a, gl.tensor) else a
        started += (wgmma(first, b[at], total),)  # type: ignore[assignment]
    updated = _awaited(started, RUNNING * (1 if JOINED else len(b)), SWAP)
    return totals[: STACK * len(b)] + updated + totals[(STACK + 1) * len(b) :]


@gluon.jit
def finished(totals: gl.tuple, SWAP: gl.constexpr) -> Any:
    return _awaited([_as_accumulator(each, SWAP, 16) for each in totals], 0, SWAP)


@gluon.jit
def _awaited(started: gl.tuple, PENDING: gl.constexpr, SWAP: gl.constexpr) -> Any:
    """One wait serves them all."""
    results = warpgroup_mma_wait(PENDING, deps=started)
    if len(started) == 1:
        return (upright(results, SWAP),)
    else:
        return [upright(each, SWAP) for each in results]


@gluon.jit
def block_product(started: gl.base_value, PENDING: gl.constexpr, SWAP: gl.constexpr) -> gl.tensor:
    return upright(wait(PENDING, started), SWAP)


@gluon.jit
def add_to(totals: gl.tuple, AT: gl.constexpr, term: gl.tensor) -> Any:
    """Here and now. A plain sum drifts below the next wgmma, and both then need registers."""
    total = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [totals[AT] + term], gl.float32, False, 1)
    return totals[:AT] + (total,) + totals[AT + 1 :]  # noqa: RUF005 (Triton cannot unpack into a tuple)


@gluon.jit
def has_nan(totals: gl.tuple) -> gl.tensor:
    """Infinities of both signs count as one too."""
    total = 0.0
    for at in gl.static_range(len(totals)):
        total += gl.sum(totals[at])
    return total != total


@gluon.jit
def piece_of(total: gl.tensor, NUMBER: gl.constexpr, COUNT: gl.constexpr, SWAP: gl.constexpr) -> gl.tensor:
    """One of `COUNT` equal parts of a subtile, along its second operand."""
    if COUNT == 1:
        return total
    else:
        whole = _as_accumulator(total, SWAP, 16)
        halves = whole.reshape(64, 2, whole.shape[1] // 2).permute(0, 2, 1).split()
        return piece_of(upright(halves[NUMBER // (COUNT // 2)], SWAP), NUMBER % (COUNT // 2), COUNT // 2, SWAP)
