"""The Hopper variant, in which one warp group loads and two multiply.

No step has a barrier for all warps, so a tile may be any multiple of 16 wide, and so fill the last wave.
One consumer unpacks weights, rescales a block or stores a tile while the other multiplies.
"""

from dataclasses import replace

from kdsl.analysis.operands import element_in_dot
from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.distances import Distance
from kdsl.schedules.contract.hopper.estimate import HopperCost
from kdsl.schedules.contract.hopper.model import (
    HOPPER,
    SWIZZLE_BYTES,
    WIDTHS,
    Geometry,
    HopperGemm,
    Sum,
    TmaStore,
)
from kdsl.schedules.contract.hopper.operands import conditions, may_permute, operands_of, splits_f32
from kdsl.schedules.contract.hopper.space import SCALED_COLUMNS, HopperSpace
from kdsl.schedules.contract.launches import launches_of, with_partials
from kdsl.schedules.contract.loops import arrange
from kdsl.schedules.contract.matmul import matmuls_in
from kdsl.schedules.contract.model import TUNED, BlockLoop, Contraction, Dot, KLoop, TmaAccess, points
from kdsl.schedules.contract.partition import Job
from kdsl.schedules.contract.space import fits_a_tile
from kdsl.schedules.contract.tma import tma_store
from kdsl.schedules.nest.knobs import overlap_knob
from kdsl.schedules.plan import IS_DYNAMIC, Scratch, Variant
from kdsl.semantics import build
from kdsl.semantics.dtypes import TYPE_CLASSES, Element
from kdsl.semantics.expr import FALSE, ONE, TRUE, ZERO, Const, Expr, Reduce, Tensor, conjuncts
from kdsl.semantics.formula import Formula, cdiv, config, equal, gpu, maximum, where
from kdsl.semantics.guards import static_part
from kdsl.semantics.kernel import Equation
from kdsl.semantics.primitives import SELECTIONS
from kdsl.semantics.prover import Prover
from kdsl.transforms.rewriter import Rewriter

__all__ = ["HopperGemm", "hopper_variant"]

_MOST_SUMS = 4
# So few rows only stream the other operand, which many small programs do best.
_FEW_ROWS, _FEW_IN_A_SEGMENT = 64, 16
# With short rows of operands, the time goes in starting if each SM has few results, or in stores that split sectors.
_FEW_RESULTS, _SHORT_BYTES = 24576, 512
_MOST_SEGMENTS = 2048  # each warp group holds a count of tiles for each


def hopper_variant(job: Job, portable: Contraction, rewriter: Rewriter) -> Variant | None:
    """With the GEMM's launches alone."""
    if job.roles is None or not _suits(portable):
        return None
    settings = replace(portable.settings, warps=Const(4), tma=gpu.tma, first_tile=ZERO, halved_tail=FALSE)
    body = arrange(job.fusion.equations, job.roles, settings, rewriter, has_ring=True)
    if (gemm := _as_hopper_gemm(with_partials(body, "partial", rewriter), rewriter)) is None:
        return None
    body, space, cost = gemm.contraction, HopperSpace(gemm), HopperCost(gemm, job.fusion)
    main, *merge = launches_of(body, job.fusion, TUNED, cost, ahead=False)
    main = replace(
        main,
        fusion=replace(main.fusion, derived=(*main.fusion.derived, *(each.term for each in gemm.sums))),
        body=gemm,
        programs=_fewest_programs(body) if body.is_flat else main.programs,
        options=(("maxnreg", where(settings.resident > 1, 80, 168)),),
    )
    applies = [equal(gpu.capability, 90), *(static_part(conjuncts(each.needed)) for each in body.loops)]
    applies += [condition for each in gemm.sums for condition in conditions(body, each)]
    applies += [body.k_loops[0].axis.length <= SWIZZLE_BYTES for _ in body.block_loops]
    applies += [points(body.owner) <= _MOST_SEGMENTS] if body.owner else []
    applies += [equal(step % e.run, 0) for e in body.lane_groups if e.whole for step in e.steps]
    applies += [fits_a_tile(body.columns.length)] if body.has_whole_rows else []
    counters = [Scratch(gemm.tile_counter, zeroed=True)] if gemm.tile_counter else []
    return Variant(
        "hopper",
        "one warp group loads, and two multiply",
        (main, *merge),
        (*(Scratch(load.tensor) for load in body.partials[:1]), *counters),
        (*space.knobs(), overlap_knob()),
        space.terms() | cost.terms() | {HOPPER.promotes: _promotes(body, body.dots[0])},
        tuple(space.legal()),
        tuple(space.sensible()),
        preferred=TRUE if gemm.in_registers else _is_worth_starting(body),
        applies=build.all_of(applies),
        is_portable=False,
    )


def _is_worth_starting(body: Contraction) -> Formula:
    t, blocks = TUNED, build.product(footprint.likely_length(loop.index, body) for loop in body.block_loops)
    is_short = blocks * t.length * t.bytes <= _SHORT_BYTES
    has_few_results = t.batches * t.height * t.width <= _FEW_RESULTS * gpu.sms
    gains_nothing = is_short & (has_few_results | (t.width % 16 > 0))
    return (t.height > (_FEW_IN_A_SEGMENT if body.owner else _FEW_ROWS)) & ~gains_nothing


def _fewest_programs(body: Contraction) -> Formula:
    """That take no more turns. Each then has as many tiles, so memory stays busy to the end."""
    count = body.settings.split * TUNED.tiles
    return cdiv(count, maximum(cdiv(count, body.settings.resident * gpu.sms), 1))


def _suits(body: Contraction) -> bool:
    """Block scales and terms that may be summed again each need a GEMM of one K loop."""
    is_one_loop = len(body.loops) == len(body.k_loops) == 1
    if len(body.totals) > _MOST_SUMS or (not is_one_loop and (body.block_loops or body.may_redo_sums)):
        return False
    if any(not each.index.is_rectangular or body.may_redo_sums for each in body.block_loops):
        return False
    has_distances = any(isinstance(dot.matmuls[0], Distance) for dot in body.dots)
    selects = any(each.kind in SELECTIONS for each in body.row_reductions)
    return not has_distances and not selects and len({each.axis for each in body.k_loops}) == len(body.k_loops)


def _as_hopper_gemm(body: Contraction, rewriter: Rewriter) -> HopperGemm | None:
    found = [_as_sum(body, loop, total, rewriter.prover) for loop in body.loops for total in loop.totals]
    if len(sums := tuple(filter(None, found))) < len(found) or not _share_a_pipeline(sums):
        return None
    if body.has_whole_rows and any(each.right.in_registers for each in sums):  # a row would span the consumers
        return None
    (promotes, splits), *others = {(_promotes(body, each.dot), splits_f32(each.dot)) for each in sums}
    if others:
        return None
    if any(each.left.in_registers or each.right.in_registers for each in sums):  # all operands then have 16 bits
        splits = FALSE
    pingpong = FALSE if body.block_loops else equal(config.pingpong, "yes")
    geometry = Geometry(body.settings, pingpong, WIDTHS[:2] if promotes is TRUE else WIDTHS)
    stores = tuple(_stores(each, body, geometry, rewriter.prover) for each in body.equations)
    promotes = promotes if promotes in (TRUE, FALSE) else HOPPER.promotes > 0
    return HopperGemm(body, geometry, sums, stores, promotes, splits, may_permute(sums), _tile_counter(body, rewriter))


def _as_sum(body: Contraction, loop: KLoop | BlockLoop, total: Reduce, prover: Prover) -> Sum | None:
    term, k_loop = _term(body, total), loop.k_loops[0] if isinstance(loop, BlockLoop) else loop
    dots = [dot for dot in k_loop.dots if dot.matmuls[0] in matmuls_in(term)]
    operands = operands_of(body, k_loop, dots[0], prover) if len(dots) == 1 else None
    return operands and Sum(total, k_loop, dots[0], *operands, term)


def _share_a_pipeline(sums: tuple[Sum, ...]) -> bool:
    """Operands in registers are all on one side, and in all of a loop's sums. Each loop uses TMA, or none does."""
    sides = {(each.loop.axis, each.left.in_registers, each.right.in_registers) for each in sums}
    axes, lefts, rights = zip(*sides, strict=True)
    copied = {each.loop.axis for each in sums if not (each.left.is_gathered and each.right.is_gathered)}
    return len(set(axes)) == len(sides) and not (any(lefts) and any(rights)) and copied in (set(), set(axes))


def _tile_counter(body: Contraction, rewriter: Rewriter) -> Tensor | None:
    if not body.rows.is_ragged and not any(e.axis.is_ragged or e.starts or e.ends for e in body.k_loops):
        return None
    return Tensor(rewriter.fresh_name("tile_counter"), Element.fixed("i32"), (ONE,), "scratch", condition=IS_DYNAMIC)


def _promotes(body: Contraction, dot: Dot) -> Formula:
    if body.block_loops:
        return TRUE
    may_be_fp8 = not set(TYPE_CLASSES["fp8"]).isdisjoint(element_in_dot(dot.left.value).choices)
    return equal(footprint.widest_operand(dot), 1) & ~(dot.fast | dot.is_integer) & may_be_fp8


def _stores(equation: Equation, body: Contraction, geometry: Geometry, prover: Prover) -> TmaStore | None:
    def store(lanes: Formula) -> TmaAccess | None:
        rows, columns = geometry.extents(lanes)
        wanted = equal(body.settings.split, 1) & (lanes > 0)
        return tma_store(equation, (body.rows, rows), (body.columns, columns), wanted, prover)

    found = tuple(filter(None, map(store, geometry.pieces(body.settings.pieces))))
    return found or None


def _term(body: Contraction, total: Reduce) -> Expr:
    """What one step adds to the sum. A scale that a whole subtile shares is one number, and any other is per lane."""
    loop = body.loops[0]
    if not isinstance(loop, BlockLoop):
        return total
    is_shared = all(
        isinstance(e.run, Const) and e.run % SCALED_COLUMNS is ZERO and not e.steps for e in loop.lane_groups
    )
    return dict(loop.terms)[total] if is_shared else build.select(total.predicate, total.body, ZERO)
