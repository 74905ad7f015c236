"""A GEMM's search space: its knobs, and which settings can run or are worth a try."""

from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.coalescing import all_operand_loads
from kdsl.schedules.contract.defaults import GROUP, SPLITS, TILES, Defaults
from kdsl.schedules.contract.distances import FEWEST_TERMS, Distance
from kdsl.schedules.contract.model import HAS_TAIL, TUNED, Axis, BlockLoop, Contraction, Dot, Settings, points
from kdsl.schedules.contract.roles import Roles, main_matmul
from kdsl.schedules.contract.wave_tail import can_halve_rows, can_have_tail, tail_fits
from kdsl.schedules.plan import KnobRange, knob_for
from kdsl.semantics import build, formula, index_width
from kdsl.semantics.expr import TRUE, ZERO, Expr, Knob, Reduce
from kdsl.semantics.formula import Formula, Terms, config, equal, gpu, maximum, minimum, next_power_of_2, where

_SPARE_BYTES = 2048  # of shared memory, for barriers and small loads
_MOST_I8_PRODUCTS = 2**31 // 128**2  # that tensor cores can add in an i32

CHOICES: dict[Formula, Formula] = {
    TUNED.tma: equal(config.loads, "tma"),
    TUNED.swap: equal(config.swap, "yes"),
    TUNED.resident: where(equal(config.grid, "tiles"), 0, where(equal(config.grid, "persistent"), 1, 2)),
}


def tuned_settings(roles: Roles, total: Reduce) -> Settings:
    """The knobs are named after the indices, of the launch and of its first sum."""
    tiles: list[Knob] = []
    for name in (Axis(each).name for each in (roles.rows, roles.columns, (main_matmul(total) or total).indices)):
        clashes = sum(each.name.rstrip("_") == f"tile.{name}" for each in tiles)
        tiles.append(Knob(knob_for("tile", name).name + "_" * clashes))
    return Settings(tiles[0], tiles[1], tiles[2], knob_for("split", Axis(total.indices).name))


def fits_a_tile(length: Expr) -> Expr:
    """With no columns there would be no tiles, and so no reducer's result."""
    return (length > 0) & (length <= TILES[-1])


def fits_i32(dot: Dot) -> Formula:
    return index_width.points(dot.matmuls[0]) < _MOST_I8_PRODUCTS


class Space:
    """Throughout, `s` is the launch's settings and `t` its terms."""

    def __init__(self, body: Contraction, terms: Terms) -> None:
        self.body, self._variables = body, (body.settings, terms)
        self._words = [group for group in body.lane_groups if group.whole]

    def terms(self) -> dict[Formula, Formula]:
        body, (s, t), first = self.body, self._variables, self.body.loops[0]
        blocks = footprint.likely_length(first.index, body) if isinstance(first, BlockLoop) else None
        # An epilogue reduction counts its tiles as `cdiv(length, knob)`. That knob is this launch's tile.
        reduced = (pair for each in body.tile_reductions for pair in zip(each.indices, each.tiles, strict=True))
        return {
            t.height: footprint.likely_points(body.rows, body),
            t.width: body.columns.length,
            t.length: formula.largest(footprint.likely_points(loop.axis, body) for loop in body.k_loops),
            t.batches: build.product(map(points, body.batch)),
            t.bytes: footprint.widest_operand(*body.dots),
            t.needs_work: footprint.needs_work(body),
            t.is_narrow: self._is_narrow(),
            t.accumulators: footprint.accumulators(body),
            t.registers: t.accumulators * s.rows * s.columns // (s.warps * gpu.warp_size),
            t.tiles: footprint.tile_count(body, s.rows, s.columns),
            t.steps: formula.cdiv(t.length, s.depth) if blocks is None else blocks,
            s.first_tile: ZERO,
            s.column_tiles: formula.num_tiles(t.width, s.columns),
            t.stage_bytes: maximum(footprint.stage_bytes(body), 1),
            t.result_bytes: footprint.stored_bytes(body) * s.rows * s.columns // s.pieces,
            t.other_bytes: footprint.conversion_bytes(body) + _SPARE_BYTES + where(s.resident, t.result_bytes, 0),
            t.shared_bytes: maximum(s.stages * t.stage_bytes + t.other_bytes, t.result_bytes),
            **{tile.hi.children[1]: s.rows if index in body.rows.members else s.columns for index, tile in reduced},
        }

    def knobs(self) -> list[KnobRange]:
        body, (s, t) = self.body, self._variables
        options = Defaults(body, t).options()

        def count(setting: Formula, *values: int) -> KnobRange:
            assert isinstance(setting, Knob)
            default, *others = options[setting]
            return KnobRange(setting, values, default, alternatives=tuple(others))

        def choice(knob: Knob, setting: Formula, *words: str) -> KnobRange:
            """The setting is off for the first word, and on for the others."""
            default, *others = (where(each, words[:2][-1], words[0]) for each in options[setting])
            return KnobRange(knob, words, default, alternatives=tuple(others))

        return [
            count(s.rows, *TILES),
            count(s.columns, *TILES),
            count(s.depth, *TILES, 512),
            count(s.split, *SPLITS if body.partials else [1]),
            count(s.warps, 2, 4, 8),
            choice(config.loads, s.tma, "pointers", *["tma"] * body.has_tma),
            choice(config.swap, s.swap, "no", "yes"),
            choice(config.grid, s.resident, "tiles", "persistent", "paired"),
            count(s.pieces, 1, *[2, 4] * body.has_pieces),
            count(s.stages, *range(1, 9)),
            GROUP,
            *[choice(config.tail, s.halved_tail, "whole", "halved")] * (can_have_tail(body) or can_halve_rows(body)),
        ]

    def applies(self) -> list[Formula]:
        """A tile of packed words starts with a word, whole rows fit in a tile, and a dot of i8 fits its i32."""
        distances = (each for dot in self.body.dots for each in dot.matmuls if isinstance(each, Distance))
        return [
            *(Axis(each.indices).length >= FEWEST_TERMS for each in distances),
            *(equal(step % group.run, 0) for group in self._words for step in group.steps),
            fits_a_tile(self.body.columns.length) if self.body.has_whole_rows else TRUE,
            *(fits_i32(dot) | ~dot.is_integer for dot in self.body.dots),
        ]

    def legal(self) -> list[Formula]:
        body, (s, t) = self.body, self._variables
        return [
            t.shared_bytes <= gpu.shared_bytes,
            t.registers <= 512,
            s.depth >= footprint.least_depth(body),
            *(
                s.columns >= e.run
                for dot in body.dots
                for e in dot.lane_groups
                if e.whole and e.fine in dot.columns.members
            ),
            gpu.tma | ~s.tma,
            s.columns >= 16 * s.pieces,
            s.columns >= t.width if body.has_whole_rows else TRUE,
            self._with_a_tail(equal(s.split, 1) & (s.columns >= 64), s.rows >= 32),
        ]

    def sensible(self) -> list[Formula]:
        body, (s, t) = self.body, self._variables
        return [
            s.rows <= maximum(next_power_of_2((2 if body.rows.is_ragged else 1) * t.height), 16),
            s.rows >= minimum(next_power_of_2(t.height) // 2, 64),
            s.columns <= maximum(next_power_of_2(t.width), 16),
            (s.columns >= minimum(next_power_of_2(t.width), 64)) | (t.tiles <= 8 * gpu.sms),
            s.depth <= maximum(next_power_of_2(t.length), footprint.least_depth(body)),
            s.depth * t.bytes >= minimum(64, t.length),
            equal(s.split, 1)
            | ((s.split <= t.steps // (1 if self._words else 2)) & (s.split * t.tiles <= 8 * gpu.sms)),
            equal(s.warps, 4) | (t.registers >= 4),
            footprint.held_tiles(body) * t.registers <= 128 * t.accumulators,
            ~s.resident | (s.resident * gpu.sms < s.split * t.tiles),
            equal(s.pieces, 1) | (equal(s.split, 1) & (s.rows * s.columns >= 8192 * s.pieces)),
            s.resident * t.shared_bytes <= gpu.shared_bytes,
            s.stages >= minimum(t.steps, 2),
            self._with_a_tail(tail_fits(s), s.rows >= where(s.swap, 64, 128)),
            equal(s.group, 8) | (footprint.row_tiles(body, s.rows) > maximum(s.group // 2, 4)),
        ]

    def _with_a_tail(self, for_a_wave: Formula, for_ragged_rows: Formula) -> Formula:
        needed = for_a_wave if can_have_tail(self.body) else for_ragged_rows if can_halve_rows(self.body) else TRUE
        return ~HAS_TAIL | needed

    def _is_narrow(self) -> Formula:
        """Whether the longest loop loads elements one by one, even with TMA. Each address then takes registers."""
        s, t = self._variables
        accesses = all_operand_loads(self.body)
        narrow = (~e.is_wide & equal(footprint.likely_points(e.second, self.body), t.length) for e in accesses)
        return formula.replaced(build.any_of(narrow), {s.tma: gpu.tma})
