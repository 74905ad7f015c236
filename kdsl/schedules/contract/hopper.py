"""The Hopper variant, in which one warp group loads by TMA and two multiply.

No step has a barrier for all warps, so a tile may be two wgmmas wide, as 160 columns are, and so fill the last wave.
An fp8 sum that reaches f32 after every 128 terms gains most: one warp group adds while the other multiplies.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kdsl.analysis.operands import element_in_dot, when_i8
from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.defaults import GROUP
from kdsl.schedules.contract.estimate import GemmCost
from kdsl.schedules.contract.loops import arrange
from kdsl.schedules.contract.model import TUNED, BlockLoop, Contraction, Settings, TmaAccess
from kdsl.schedules.contract.partition import Job
from kdsl.schedules.contract.space import fits_i32
from kdsl.schedules.nest.knobs import overlap_knob
from kdsl.schedules.plan import KnobRange, Launch, Tiling, Variant
from kdsl.semantics import build
from kdsl.semantics.dtypes import TYPE_CLASSES
from kdsl.semantics.expr import FALSE, ONE, TRUE, ZERO, Const, Expr, Knob
from kdsl.semantics.formula import (
    Formula,
    config,
    equal,
    gpu,
    host_call,
    minimum,
    num_tiles,
    replaced,
    type_name,
    where,
)
from kdsl.transforms.rewriter import Rewriter

WGMMA_ROWS, CONSUMERS = 64, 2
_STEP_BYTES = 128  # of each row
_BLOCK = 128  # the columns of a block-scaled tile, so that it may have one scale
_NARROWEST = 16  # columns of a wgmma
_WIDTHS = (64, 80, 96, 128, 144, 160, 192)
_BARRIER_BYTES = 1024


@dataclass(frozen=True)
class Part:
    """The columns of a tile that one wgmma covers."""

    width: Formula
    right: TmaAccess
    result: TmaAccess


@dataclass(frozen=True)
class HopperGemm:
    contraction: Contraction
    left: TmaAccess
    main: Part
    rest: Part  # it has no columns if the tile's width is a power of two
    term: Expr  # what one step adds to the sum
    promotes: Formula  # whether each step's sum is added outside the tensor cores

    def describe(self) -> Iterator[str]:
        yield "launch with a warp group that loads by TMA, and two that multiply"


def hopper_variant(job: Job, portable: Contraction, rewriter: Rewriter) -> Variant | None:
    if job.roles is None or not _suits(portable):
        return None
    rows, columns, size = portable.settings.rows, portable.settings.columns, footprint.widest_operand(*portable.dots)
    assert isinstance(rows, Knob) and isinstance(columns, Knob)
    across = num_tiles(portable.columns.length, columns)
    fixed = {"warps": Const(4), "tma": gpu.tma, "swap": FALSE, "resident": ONE, "pieces": ONE, "halved_tail": FALSE}
    settings = Settings(rows, columns, _STEP_BYTES // size, split=ONE, first_tile=ZERO, column_tiles=across, **fixed)
    body = arrange(job.fusion.equations, job.roles, settings, rewriter)
    gemm = _as_hopper_gemm(body)
    tiles = dict.fromkeys(body.rows.members, Const(WGMMA_ROWS)) | dict.fromkeys(body.columns.members, gemm.main.width)
    launch = Launch(
        replace(job.fusion, derived=(gemm.term,)),
        Tiling({index: int(index in body.columns.members) for index in tiles}),
        tiles,
        settings.warps,
        body=gemm,
        programs=minimum(TUNED.tiles, gpu.sms),
        options=(("maxnreg", Const(168)),),
        estimate=GemmCost(body, job.fusion, TUNED, "gemm").on_hopper(gemm.promotes, (gemm.main.width, gemm.rest.width)),
    )
    stage_bytes = (rows + columns) * _STEP_BYTES
    room = gpu.shared_bytes - _BARRIER_BYTES - CONSUMERS * WGMMA_ROWS * columns * footprint.stored_bytes(body)
    widths = (_BLOCK,) if body.block_loops else _WIDTHS
    others = (where(equal(rows, 128), each, 128) for each in (96, 160, 192) if each in widths)
    knobs = (
        KnobRange(rows, (128, 256), Const(128), alternatives=(Const(256),)),
        KnobRange(columns, widths, Const(128), alternatives=tuple(others)),
        KnobRange(config.stages, tuple(range(2, 9)), room // stage_bytes),
    )
    return Variant(
        "hopper",
        "one warp group loads, and two multiply",
        (launch,),
        (),
        (*knobs, GROUP, overlap_knob()),
        {TUNED.tiles: footprint.tile_count(body, rows, columns)},
        (config.stages * stage_bytes <= room, equal(rows, 128) | equal(gemm.rest.width, 0)),
        (rows < 2 * body.rows.length,),
        preferred=body.rows.length > WGMMA_ROWS,
        applies=build.all_of((body.loops[0].needed, *_conditions(gemm))),
        is_portable=False,
    )


def _suits(body: Contraction) -> bool:
    if len(body.totals) > 1 or len(body.dots) > 1 or len(body.equations) > 1 or body.copies[0] is None:
        return False
    dot, loop = body.dots[0], body.loops[0]
    types = {*TYPE_CLASSES["fp8"], *(() if body.block_loops else ("i8", *TYPE_CLASSES["half"]))}
    for factor in (dot.left, dot.right):
        if types.isdisjoint(element_in_dot(factor.value).choices) or factor.is_computed or len(factor.copies) != 1:
            return False
    has_ragged_blocks = isinstance(loop, BlockLoop) and not loop.index.is_rectangular
    return len(dot.matmuls) == 1 and loop.needed.is_static and not has_ragged_blocks and not body.has_whole_rows


def _conditions(gemm: HopperGemm) -> list[Formula]:
    """wgmma takes two operands of fp8 or of i8 that are contiguous along K, or two of one 16-bit type."""
    body, left, right = gemm.contraction, gemm.left, gemm.main.right
    (dot,) = body.dots
    size, factors = footprint.widest_operand(dot), (dot.left.value, dot.right.value)
    is_fp8 = equal(size, 1) & ~build.any_of(map(when_i8, factors))
    is_half = equal(size, 2) & equal(*(type_name(element_in_dot(each)) for each in factors))
    if body.block_loops:
        has_types = is_fp8 & (body.k_loops[0].axis.length <= _STEP_BYTES)
    else:
        has_types = is_fp8 | is_half | (dot.is_integer & fits_i32(dot))
    has_layouts = left.when & right.when & gemm.main.result.when & ~left.transposed & (is_half | ~right.transposed)
    return [equal(gpu.capability, 90), has_types, has_layouts]


def _as_hopper_gemm(body: Contraction) -> HopperGemm:
    (dot,), (store,), s = body.dots, body.copies, body.settings
    assert store is not None

    def part(width: Formula) -> Part:
        def narrowed(access: TmaAccess) -> TmaAccess:
            block = (replaced(each, {s.rows: Const(WGMMA_ROWS), s.columns: width}) for each in access.view.block)
            return replace(access, view=replace(access.view, block=tuple(block)))

        return Part(width, narrowed(dot.right.copies[0][1]), narrowed(store))

    main, rest = (host_call(each, s.columns, _NARROWEST) for each in ("main_tile", "rest_tile"))
    main, rest = (Const(_BLOCK), ZERO) if body.block_loops else (main, rest)
    may_be_fp8 = not set(TYPE_CLASSES["fp8"]).isdisjoint(element_in_dot(dot.left.value).choices)
    promotes = (
        TRUE
        if body.block_loops
        else equal(footprint.widest_operand(dot), 1) & ~(dot.fast | dot.is_integer) & may_be_fp8
    )
    return HopperGemm(body, dot.left.copies[0][1], part(main), part(rest), _term(body), promotes)


def _term(body: Contraction) -> Expr:
    """What one step adds to the sum. A scale that a whole tile shares is one number, and any other is per lane."""
    loop = body.loops[0]
    if not isinstance(loop, BlockLoop):
        return loop.totals[0]
    total, term = loop.terms[0]
    groups = loop.lane_groups
    is_shared = all(isinstance(each.run, Const) and each.run % _BLOCK is ZERO and not each.steps for each in groups)
    return term if is_shared else build.select(total.predicate, total.body, ZERO)
