"""The Hopper variant, for fp8 sums that reach f32 after every 128 terms.

In plain Triton all warps add at the same time, while the tensor cores idle. Here two warp groups drift apart, so that
one adds while the other multiplies.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kdsl.analysis.operands import element_in_dot, is_as_loaded, type_bytes, type_name
from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.loops import arrange
from kdsl.schedules.contract.model import BlockLoop, Contraction, Settings, TmaAccess
from kdsl.schedules.contract.partition import Job
from kdsl.schedules.formulas import formula
from kdsl.schedules.plan import KnobRange, Launch, Tiling, Variant
from kdsl.semantics import build
from kdsl.semantics.dtypes import TYPE_CLASSES
from kdsl.semantics.expr import TRUE, ZERO, Const, Expr
from kdsl.transforms.rewriter import Rewriter

WGMMA_ROWS, WIDTH = 64, 128  # also the terms in one step


@dataclass(frozen=True)
class HopperGemm:
    contraction: Contraction
    left: TmaAccess
    right: TmaAccess
    result: TmaAccess
    term: Expr  # what one step adds to the sum

    def describe(self) -> Iterator[str]:
        yield "launch with a warp group that loads by TMA, and two that multiply and add up in turn"


def hopper_variant(job: Job, portable: Contraction, overlap: KnobRange, rewriter: Rewriter) -> Variant | None:
    if job.roles is None or not _suits(portable):
        return None
    rows = portable.settings.rows
    across = f"tiles({formula(portable.columns.length)}, {WIDTH})"
    settings = Settings(
        rows=rows,
        columns=str(WIDTH),
        depth=str(WIDTH),
        split="1",
        warps="4",
        stages="config.stages",
        tma="gpu.tma",
        swap="False",
        resident="1",
        pieces="1",
        group="config.group",
        first_tile="0",
        column_tiles=across,
    )
    body = arrange(job.fusion.equations, job.roles, settings, rewriter)
    (dot,), (store,) = body.dots, body.copies
    assert store is not None
    left, right = dot.left.copies[0][1], dot.right.copies[0][1]
    result = replace(store, view=replace(store.view, block=(*store.view.block[:-2], str(WGMMA_ROWS), str(WIDTH))))
    term = _term(body)
    tiles = dict.fromkeys(body.rows.members, str(WGMMA_ROWS)) | dict.fromkeys(body.columns.members, str(WIDTH))
    launch = Launch(
        replace(job.fusion, derived=(term,)),
        Tiling({index: int(index in body.columns.members) for index in tiles}, (), frozenset()),
        tiles,
        "4",
        frozenset(),
        body=HopperGemm(body, left, right, result, term),
        programs="min(launch.tiles, gpu.sms)",
        options=(("maxnreg", "168"),),
    )
    height = formula(body.rows.length)
    stage = f"({rows} + {WIDTH}) * {WIDTH}"
    room = f"gpu.shared_bytes - 1024 - {2 * WGMMA_ROWS * WIDTH} * {type_bytes(body.equations[0].target.element)}"
    elements = dict.fromkeys(element_in_dot(each.value) for each in (dot.left, dot.right))
    applies = [
        "gpu.capability == 90",
        left.when,
        right.when,
        result.when,
        f"not ({left.transposed} or {right.transposed})",
    ]
    applies += [f"{type_name(each)} != 'i8'" for each in elements if "i8" in each.choices]
    applies += [f"{formula(body.k_loops[0].axis.length)} <= {WIDTH}"] * body.has_blocks
    is_large = f"{footprint.tile_count(body, '256', str(WIDTH))} > gpu.sms // 2"
    return Variant(
        "hopper",
        "one warp group loads, and two multiply and add up in turn",
        (launch,),
        (),
        (
            KnobRange(rows, (128, 256), f"256 if {is_large} else 128"),
            KnobRange("stages", (2, 3, 4, 5, 6), f"({room}) // ({stage})"),
            KnobRange("group", (1, 4, 8, 16), "8"),
            overlap,
        ),
        {"launch.tiles": footprint.tile_count(body, rows, str(WIDTH))},
        (f"config.stages * {stage} <= {room}",),
        (f"{rows} < 2 * {height}",),
        "False",
        " and ".join(applies),
        needs_table=True,
    )


def _suits(body: Contraction) -> bool:
    if len(body.totals) > 1 or len(body.dots) > 1 or len(body.equations) > 1 or body.copies[0] is None:
        return False
    dot, loop = body.dots[0], body.loops[0]
    for factor in (dot.left, dot.right):
        choices = set(element_in_dot(factor.value).choices)
        is_fp8 = choices != {"i8"} and choices <= {"i8", *TYPE_CLASSES["fp8"]}
        if not (is_fp8 and is_as_loaded(factor.value) and len(factor.copies) == 1 and factor.kept is TRUE):
            return False
    return (
        len(dot.matmuls) == 1
        and loop.needed is TRUE
        and not (isinstance(loop, BlockLoop) and not loop.index.is_rectangular)
    )


def _term(body: Contraction) -> Expr:
    """A scale that a whole tile shares is one number. Any other is loaded for each lane."""
    loop = body.loops[0]
    if not isinstance(loop, BlockLoop):
        return loop.totals[0]
    total, term = loop.terms[0]
    is_shared = all(
        isinstance(g.run, Const) and int(g.run.value) % WIDTH == 0 and not g.steps for g in loop.lane_groups
    )
    return term if is_shared else build.select(total.predicate, total.body, ZERO)
