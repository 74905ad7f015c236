"""The Hopper variant, for fp8 sums that reach f32 after every 128 terms.

In plain Triton all warps add at the same time, while the tensor cores idle. Here two warp groups drift apart, so that
one adds while the other multiplies.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kdsl.analysis.operands import element_in_dot, when_i8
from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.estimate import hopper_estimate
from kdsl.schedules.contract.loops import arrange
from kdsl.schedules.contract.model import TUNED, BlockLoop, Contraction, Settings, TmaAccess
from kdsl.schedules.contract.partition import Job
from kdsl.schedules.contract.space import GROUP
from kdsl.schedules.nest.knobs import overlap_knob
from kdsl.schedules.plan import KnobRange, Launch, Tiling, Variant
from kdsl.semantics import build
from kdsl.semantics.dtypes import TYPE_CLASSES
from kdsl.semantics.expr import FALSE, ONE, TRUE, ZERO, Const, Expr, Knob
from kdsl.semantics.formula import config, equal, gpu, minimum, num_tiles, type_bytes
from kdsl.transforms.rewriter import Rewriter

WGMMA_ROWS, WIDTH = 64, 128  # the width is also the terms in one step


@dataclass(frozen=True)
class HopperGemm:
    contraction: Contraction
    left: TmaAccess
    right: TmaAccess
    result: TmaAccess
    term: Expr  # what one step adds to the sum

    def describe(self) -> Iterator[str]:
        yield "launch with a warp group that loads by TMA, and two that multiply and add up in turn"


def hopper_variant(job: Job, portable: Contraction, rewriter: Rewriter) -> Variant | None:
    if job.roles is None or not _suits(portable):
        return None
    rows, width, height = portable.settings.rows, Const(WIDTH), Const(WGMMA_ROWS)
    across = num_tiles(portable.columns.length, WIDTH)
    fixed = {"warps": Const(4), "tma": gpu.tma, "swap": FALSE, "resident": ONE, "pieces": ONE, "halved_tail": FALSE}
    settings = Settings(rows, width, width, split=ONE, first_tile=ZERO, column_tiles=across, **fixed)
    body = arrange(job.fusion.equations, job.roles, settings, rewriter)
    (dot,), (store,), term = body.dots, body.copies, _term(body)
    assert store is not None and isinstance(rows, Knob)
    left, right = dot.left.copies[0][1], dot.right.copies[0][1]
    result = replace(store, view=replace(store.view, block=(*store.view.block[:-2], height, width)))
    tiles = dict.fromkeys(body.rows.members, height) | dict.fromkeys(body.columns.members, width)
    launch = Launch(
        replace(job.fusion, derived=(term,)),
        Tiling({index: int(index in body.columns.members) for index in tiles}),
        tiles,
        settings.warps,
        body=HopperGemm(body, left, right, result, term),
        programs=minimum(TUNED.tiles, gpu.sms),
        options=(("maxnreg", Const(168)),),
        estimate=hopper_estimate(body, job.fusion),
    )
    stage_bytes = (rows + WIDTH) * WIDTH
    room = gpu.shared_bytes - 1024 - 2 * WGMMA_ROWS * WIDTH * type_bytes(body.equations[0].target.element)
    applies = [equal(gpu.capability, 90), left.when, right.when, result.when, ~(left.transposed | right.transposed)]
    applies += [~when_i8(each.value) for each in (dot.left, dot.right)]
    applies += [body.k_loops[0].axis.length <= WIDTH] if body.block_loops else []
    stages = KnobRange(config.stages, (2, 3, 4, 5, 6), room // stage_bytes)
    return Variant(
        "hopper",
        "one warp group loads, and two multiply and add up in turn",
        (launch,),
        (),
        (KnobRange(rows, (128, 256), Const(128), alternatives=(Const(256),)), stages, GROUP, overlap_knob()),
        {TUNED.tiles: footprint.tile_count(body, rows, width)},
        (config.stages * stage_bytes <= room,),
        (rows < 2 * body.rows.length,),
        applies=build.all_of(applies),
        is_portable=False,
    )


def _suits(body: Contraction) -> bool:
    if len(body.totals) > 1 or len(body.dots) > 1 or len(body.equations) > 1 or body.copies[0] is None:
        return False
    dot, loop = body.dots[0], body.loops[0]
    for factor in (dot.left, dot.right):
        choices = set(element_in_dot(factor.value).choices)
        is_fp8 = choices != {"i8"} and choices <= {"i8", *TYPE_CLASSES["fp8"]}
        if not is_fp8 or factor.is_computed or len(factor.copies) != 1:
            return False
    has_ragged_blocks = isinstance(loop, BlockLoop) and not loop.index.is_rectangular
    return len(dot.matmuls) == 1 and loop.needed is TRUE and not has_ragged_blocks


def _term(body: Contraction) -> Expr:
    """What one step adds to the sum. A scale that a whole tile shares is one number, and any other is per lane."""
    loop = body.loops[0]
    if not isinstance(loop, BlockLoop):
        return loop.totals[0]
    total, term = loop.terms[0]
    groups = loop.lane_groups
    is_shared = all(isinstance(each.run, Const) and each.run % WIDTH is ZERO and not each.steps for each in groups)
    return term if is_shared else build.select(total.predicate, total.body, ZERO)
