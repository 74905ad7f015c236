"""A GEMM's last wave and last tiles.

A last wave that would leave most of the GPU idle is cut into tiles half as wide, in a launch of its own. Ragged rows
have a last tile in each range instead, which is half as high if that holds it. Other rows' last tile may move back.
"""

from collections.abc import Iterator
from dataclasses import replace

from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.estimate import GemmCost
from kdsl.schedules.contract.model import HAS_TAIL, TUNED, Contraction, Settings
from kdsl.schedules.plan import Launch
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, ONE, ZERO
from kdsl.semantics.formula import Formula, equal, gpu, maximum, minimum, num_tiles, replaced, where


class TailLaunch:
    """The body of a launch that runs the function of the launch before, with `renames` in its arguments."""

    def describe(self) -> Iterator[str]:
        yield "launch again for the last columns, if the tail is halved"


def can_have_tail(body: Contraction) -> bool:
    return not body.batch and not body.rows.is_ragged and not body.tile_reductions and not body.has_whole_rows


def tail_fits(s: Settings) -> Formula:
    """Whether the halved tiles make one wave, after a full one."""
    t, is_wide = TUNED, s.columns >= where(s.swap, 128, 64)  # wgmma needs 64 on its first side
    is_one_wave = (t.tail_tiles > 0) & (t.row_tiles * t.tail_tiles <= gpu.sms)
    return (t.full_waves > 0) & is_one_wave & equal(s.split, 1) & (s.rows > 64) & is_wide


def can_halve_rows(body: Contraction) -> bool:
    return body.owner is not None


def backs_up(body: Contraction) -> Formula:
    """When the last tile of rows ends with the last row, and so repeats some of the tile before.

    TMA takes about 9 cycles to zero each row past a tensor's end, which can double a tile's time.
    """
    can_repeat = not any(each.accumulates or each.target.role == "inout" for each in body.equations)
    reduces_rows = any(index in body.rows.members for each in body.tile_reductions for index in each.indices)
    if not any(dot.left.copies for dot in body.dots) or body.rows.is_ragged or reduces_rows or not can_repeat:
        return FALSE
    # Contiguous rows must start on a multiple of 16 bytes.
    may_move = body.settings.tma & ~build.any_of(dot.left.transposed for dot in body.dots)
    return may_move & (body.rows.length % body.settings.rows > 0) if body.tile_reductions else may_move


def with_tail(main: Launch, body: Contraction, cost: GemmCost) -> tuple[list[Launch], dict[Formula, Formula]]:
    """The two launches, and the terms that share the columns' tiles between them."""
    s, t, width = body.settings, TUNED, body.columns.length
    renames = {
        s.columns: s.columns // 2,
        s.column_tiles: t.tail_tiles,
        s.first_tile: 2 * t.full_waves,
        s.stages: t.tail_stages,
        s.resident: ZERO,
        s.pieces: ONE,
    }
    every, narrower = num_tiles(width, s.columns), replaced(footprint.stage_bytes(body), renames)
    programs = t.row_tiles * t.tail_tiles
    tail = replace(main, body=TailLaunch(), programs=programs, when=HAS_TAIL, renames=renames, estimate=cost.tail())
    return [replace(main, estimate=cost.main(t.row_tiles * s.column_tiles)), tail], {
        t.row_tiles: maximum(num_tiles(body.rows.length, s.rows), 1),
        t.full_waves: t.row_tiles * every // gpu.sms * gpu.sms // t.row_tiles,  # in tiles of columns
        s.column_tiles: where(HAS_TAIL, t.full_waves, every),
        t.tail_tiles: num_tiles(width - t.full_waves * s.columns, s.columns // 2),
        t.tail_stages: minimum(s.stages * t.stage_bytes // maximum(narrower, 1), 8),
    }
