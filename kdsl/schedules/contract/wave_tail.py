"""What becomes of the tiles at the edges.

A last wave that would leave most of the GPU idle is cut into tiles half as wide, in a launch of its own. Ragged rows
have a last tile in each range instead, which is half as high if that holds it. Other rows' last tile may move back.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.model import Contraction
from kdsl.schedules.formulas import formula, renamed
from kdsl.schedules.plan import Formula, Launch

HAS_TAIL = "config.tail == 'halved'"


@dataclass(frozen=True)
class TailLaunch:
    """The function of the launch before, with other formulas in place of some variables."""

    changes: Mapping[str, Formula]

    def changed(self, text: Formula) -> Formula:
        return renamed(text, self.changes)

    def describe(self) -> Iterator[str]:
        yield "launch again for the last columns, if the tail is halved"


def can_have_tail(body: Contraction) -> bool:
    return not body.batch and not body.rows.is_ragged and not body.tile_reductions and not body.has_whole_rows


def can_halve_rows(body: Contraction) -> bool:
    return body.owner is not None


def backs_up(body: Contraction) -> Formula:
    """When the last tile of rows ends with the last row, and so repeats some of the tile before.

    The copy engine takes about 9 cycles to zero each row past a tensor's end, which can double a tile's time.
    """
    copies = [copy for dot in body.dots for _, copy in dot.left.copies]
    can_repeat = not any(each.accumulates or each.target.role == "inout" for each in body.equations)
    if not copies or body.rows.is_ragged or body.tile_reductions or not can_repeat:
        return "False"
    # Contiguous rows must start on a multiple of 16 bytes.
    transposed = dict.fromkeys(copy.transposed for copy in copies if copy.transposed != "False")
    return " and ".join([body.settings.tma, *(f"not ({each})" for each in transposed)])


def tail_terms(body: Contraction) -> dict[str, Formula]:
    settings, width = body.settings, formula(body.columns.length)
    every = f"tiles({width}, {settings.columns})"
    narrower = _again(body).changed(footprint.stage_bytes(body))
    return {
        "launch.row_tiles": f"max(tiles({formula(body.rows.length)}, {settings.rows}), 1)",
        "launch.full_waves": f"launch.row_tiles * {every} // gpu.sms * gpu.sms // launch.row_tiles",
        settings.column_tiles: f"launch.full_waves if {HAS_TAIL} else {every}",
        "launch.tail_tiles": f"tiles({width} - launch.full_waves * {settings.columns}, {settings.columns} // 2)",
        "launch.tail_stages": f"min({settings.stages} * launch.stage_bytes // max({narrower}, 1), 8)",
    }


def tail_launch(main: Launch, body: Contraction) -> Launch:
    again = _again(body)
    options = tuple((name, again.changed(value)) for name, value in main.options)
    return replace(main, body=again, programs="launch.row_tiles * launch.tail_tiles", when=HAS_TAIL, options=options)


def _again(body: Contraction) -> TailLaunch:
    settings = body.settings
    return TailLaunch(
        {
            settings.columns: f"({settings.columns} // 2)",
            settings.column_tiles: "launch.tail_tiles",
            settings.first_tile: "2 * launch.full_waves",
            settings.stages: "launch.tail_stages",
            settings.resident: "0",
            settings.pieces: "1",
        }
    )
