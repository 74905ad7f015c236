"""A GEMM's search space: its knobs, their defaults, and which settings can run or are worth a try."""

from kdsl.analysis.lookup_tables import LookupTable
from kdsl.analysis.operands import element_in_dot, is_as_loaded
from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.exactness import half_factors
from kdsl.schedules.contract.matmul import SHORT_RUN
from kdsl.schedules.contract.model import HAS_TAIL, TUNED, Axis, BlockLoop, Contraction, Settings, points
from kdsl.schedules.contract.packing import BitFields
from kdsl.schedules.contract.roles import Roles, main_matmul
from kdsl.schedules.contract.wave_tail import can_halve_rows, can_have_tail
from kdsl.schedules.plan import KnobRange, knob_for
from kdsl.semantics import build, formula, index_width
from kdsl.semantics.expr import FALSE, ONE, TRUE, ZERO, Cast, Const, Expr, Given, Knob, Load, Reduce, loads_in, walk
from kdsl.semantics.formula import Formula, Terms, config, equal, fit, gpu, maximum, minimum, next_power_of_2, where
from kdsl.semantics.kernel import expressions_of

_TILES = (16, 32, 64, 128, 256)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_SPARE_BYTES = 2048  # of shared memory, for barriers and small loads
_MULTIPLIED_BYTES, _LOADED_BYTES = 4096, 60  # by one of an H100's SMs, in a cycle
_MOST_I8_PRODUCTS = 2**31 // 128**2  # that tensor cores can add in an i32
_IS_ROOMY = gpu.shared_bytes > 160000
_HEADROOM = 16384  # that a default leaves for the epilogue's layout conversion, while the next tile loads

GROUP = KnobRange(config.group, (1, 4, 8, 16), Const(8))  # tiles of rows that run side by side, to share L2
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
    return (length > 0) & (length <= _TILES[-1])


def _has_bit_fields(*roots: Expr) -> bool:
    return any(isinstance(node, BitFields) for node in walk(*roots))


class Space:
    """Throughout, `s` is the launch's settings and `t` its terms."""

    def __init__(self, body: Contraction, terms: Terms) -> None:
        self.body, self._variables = body, (body.settings, terms)
        summed = {index for loop in body.k_loops for index in loop.axis.members}
        self._words = [group for group in body.lane_groups if group.whole]
        self._words_across = [e for dot in body.dots for e in dot.lane_groups if e.whole and e.fine not in summed]
        self._has_tma = any(body.copies) or any(dot.left.copies or dot.right.copies for dot in body.dots)
        self._is_packed = _has_bit_fields(body.dots[0].right.value)
        self._matmuls_in_a_dot = max(len(dot.matmuls) for dot in body.dots)  # 2 for a dual GEMM
        # Triton gives each of four threads 8 neighbours from unpacked bytes, and is wrong if a tile has fewer than 32.
        factors = walk(*(each.value for dot in body.dots for each in (dot.left, dot.right)))
        least = 32 if any(isinstance(node, BitFields | LookupTable) for node in factors) else 16
        self._least_depth = maximum(least, 32 // terms.bytes, *(e.run for e in self._words if e.fine in summed))

    def terms(self) -> dict[Formula, Formula]:
        body, (s, t), first = self.body, self._variables, self.body.loops[0]
        rows, *summed = (
            build.product(footprint.likely_length(index, body) for index in axis.members)
            for axis in (body.rows, *(loop.axis for loop in body.k_loops))
        )
        blocks = footprint.likely_length(first.index, body) if isinstance(first, BlockLoop) else None
        # An epilogue reduction counts its tiles as `cdiv(length, knob)`. That knob is this launch's tile.
        reduced = (pair for each in body.tile_reductions for pair in zip(each.indices, each.tiles, strict=True))
        return {
            t.height: rows,
            t.width: body.columns.length,
            t.length: formula.largest(summed),
            t.batches: build.product(map(points, body.batch)),
            t.bytes: footprint.widest_operand(*body.dots),
            t.needs_work: footprint.needs_work(body),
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

    def cost(self) -> Formula:
        """Roughly the busiest SM's cycles for 256 terms. Each step multiplies, or waits for L2."""
        s, t = self._variables
        multiplying = 256 * s.rows * s.columns * t.bytes // _MULTIPLIED_BYTES
        loading = 256 * t.stage_bytes // (s.depth * _LOADED_BYTES)
        stalls = where(s.stages < minimum(t.steps, 3), 3, 2)
        return formula.cdiv(s.split * t.tiles, gpu.sms) * maximum(multiplying, loading) * stalls // (2 * s.split)

    def defaults(self) -> dict[Formula, Formula]:
        """Each setting's default, which may use those before it. The numbers were the fastest on an H100."""
        body, (s, t) = self.body, self._variables
        elements, held = self._matmuls_in_a_dot * s.rows * s.columns, footprint.held_tiles(body) * s.rows * s.columns
        is_crowded, gathers = s.split * t.tiles > gpu.sms, footprint.gathers(body)
        height, width, depth = self._most_rows(), self._most_columns(), self._most_depth(elements)
        if gathers is not FALSE:
            width = minimum(width, where(gathers, 128 // self._matmuls_in_a_dot, 256))
            depth = minimum(depth, where(gathers, where(elements >= 8192, 32, 64), 512))
        if body.has_whole_rows:
            width = Const(_TILES[-1])
            height = minimum(height, where(_IS_ROOMY, 32768, 16384) // (t.accumulators * next_power_of_2(t.width)))
        is_heavy = held * maximum(t.bytes // 2, 1) > where(_IS_ROOMY, 16384, 8192)
        is_alone = (t.accumulators * s.rows * s.columns > 16384) & ~is_crowded
        unpacks_i8 = self._is_packed and "i8" in element_in_dot(body.dots[0].right.value).choices
        needs_8_warps = is_heavy | is_alone | (gathers & (elements >= 8192)) | ((held >= 16384) & unpacks_i8)
        loads = loads_in(*expressions_of(body.equations), skipping=body.totals)  # the epilogue's
        has_loads = build.any_of(Given(each.tensor.name) if each.tensor.optional else TRUE for each in loads)
        loads_tiles = any(e.axes & set(body.rows.members) and e.axes & set(body.columns.members) for e in loads)
        has_one_store = len(body.copies) == 1 and all(body.copies) and not loads_tiles
        is_light = body.is_flat and is_as_loaded(body.dots[0].left.value) and has_one_store
        # Two programs on an SM hide each other's waits, where registers allow two.
        is_paired = _IS_ROOMY & is_crowded & (s.warps < 8) & (s.rows > 32) & (s.rows <= 128)
        headroom = where(s.resident & has_loads, _HEADROOM, 0)
        room = gpu.shared_bytes // where(is_paired, 2, 1) - t.other_bytes - headroom
        most_stages = (6 if body.block_loops else 3) if self._is_packed else where((s.rows > 32) & ~is_crowded, 8, 4)
        return {
            s.rows: maximum(fit(t.height, height), 16),
            s.columns: maximum(fit(t.width, width), 16),
            s.depth: maximum(fit(t.length, depth), self._least_depth),
            s.split: self._default_split() if body.partials else ONE,
            s.warps: where(needs_8_warps, 8, 4),
            s.tma: gpu.tma & (s.rows > 32) & self._has_tma,
            s.swap: equal(gpu.capability, 90) & (self._matmuls_in_a_dot * s.columns >= 64) & self._is_swap_quicker(),
            s.resident: where(is_crowded & s.tma & equal(s.warps, 8) & is_light, 1, 0),
            s.pieces: where(s.resident & (s.columns > 128) & body.has_pieces, 2, 1),
            s.stages: maximum(minimum(room // t.stage_bytes, most_stages, t.steps + 1), 1),
            s.group: GROUP.default,
            s.halved_tail: self._should_halve_tail(),
        }

    def _most_rows(self) -> Formula:
        _, t = self._variables
        if self.body.block_loops:
            return Const(64)
        if not self._is_packed:  # one row of tiles would have to be narrow to fill the GPU
            return where((t.height <= 128) & (t.batches * t.width <= 64 * gpu.sms) & ~t.needs_work, 64, 128)
        # Each tile of rows unpacks the weights again.
        fits = equal(gpu.capability, 90) & equal(t.accumulators, 1) & equal(t.bytes, 2) & (-t.height % 256 < 128)
        return where(fits & (not self._unpacks_in_registers()), 256, 128)

    def _most_columns(self) -> Formula:
        """As many as registers allow, while there is still about a tile for each SM."""
        (s, t), matmuls = self._variables, self._matmuls_in_a_dot
        room = maximum(where(_IS_ROOMY & gpu.tma & ~t.needs_work, 32768, 16384) // (t.accumulators * s.rows), 32)
        if self._is_packed:  # the rows are read again for each tile, and outweigh a narrow one's words
            is_direct = self._unpacks_in_registers()
            width = minimum(room, where(s.rows > 64, 256 // matmuls, (128 if is_direct else 64) // matmuls))
            return width if is_direct else where(s.rows > 128, 64, width)
        widest = where(s.rows > 64, 256 // matmuls, where(s.rows > 32, 128 // matmuls, 64 // matmuls))
        filling = 3 * t.batches * formula.cdiv(t.height, s.rows) * t.width // (2 * gpu.sms)
        return minimum(room, widest, maximum(filling, where(equal(t.bytes, 1) | (s.rows > 64), 64, 32)))

    def _most_depth(self, elements: Formula) -> Formula:
        s, t = self._variables
        if self._is_packed:
            # Lanes past the end of the sum are cleared one by one, so tiles had better divide it.
            deepest = 256 if self._unpacks_in_registers() else where(equal(t.length % 128, 64), 64, 128)
            return where(s.rows <= 32, where(_IS_ROOMY, deepest, 128), 64)
        deep = where((s.columns > 32) | (s.rows > 32) | (self._matmuls_in_a_dot > 1), 256, 512)
        return where((elements >= 8192) | (t.bytes > 2), 128, deep) // t.bytes

    def _should_halve_tail(self) -> Formula:
        s, t = self._variables
        if can_halve_rows(self.body):
            return (s.rows >= 128) & (t.height <= 256) & ~t.needs_work
        if not can_have_tail(self.body) or s.halved_tail is not HAS_TAIL:  # only a knob brings the second launch
            return FALSE
        # That costs a few microseconds, so the half wave that it saves must take longer. Programs of fewer warps
        # come in pairs, and one alone on an SM is as quick as a halved one.
        return self._tail_fits() & equal(s.warps, 8) & (s.rows * s.columns * t.length >= 2**25)

    def _default_split(self) -> Formula:
        """Split-K fills the GPU once, or more often where programs do more than multiply and so need occupancy."""
        body, (s, t) = self.body, self._variables
        occupancy = where(s.rows <= 32, 2, 1) if self._is_packed or body.block_loops else ONE
        lengths = (each.axis.length for loop in body.block_loops for each in loop.k_loops)
        if any(isinstance(each, Const) and int(each.value) <= SHORT_RUN for each in lengths):
            occupancy = where(s.rows <= 32, 8, 2)  # each step loads so little that only many programs keep memory busy
        return fit(t.steps // 4, minimum(occupancy * gpu.sms // maximum(t.tiles, 1), _SPLITS[-1]))

    def knobs(self) -> list[KnobRange]:
        body, (s, _), default = self.body, self._variables, self.defaults()

        def count(setting: Formula, *values: int) -> KnobRange:
            assert isinstance(setting, Knob)
            return KnobRange(setting, values, default[setting])

        def choice(knob: Knob, setting: Formula, *words: str) -> KnobRange:
            """The setting is off for the first word, and on for the others."""
            return KnobRange(knob, words, where(default[setting], words[:2][-1], words[0]))

        return [
            count(s.rows, *_TILES),
            count(s.columns, *_TILES),
            count(s.depth, *_TILES, 512),
            count(s.split, *_SPLITS if body.partials else [1]),
            count(s.warps, 2, 4, 8),
            choice(config.loads, s.tma, "pointers", *["tma"] * self._has_tma),
            choice(config.swap, s.swap, "no", "yes"),
            choice(config.grid, s.resident, "tiles", "persistent", "paired"),
            count(s.pieces, 1, *[2, 4] * body.has_pieces),
            count(s.stages, *range(1, 9)),
            GROUP,
            *[choice(config.tail, s.halved_tail, "whole", "halved")] * (can_have_tail(body) or can_halve_rows(body)),
        ]

    def applies(self) -> list[Formula]:
        """A tile of packed words starts with a word, whole rows fit in a tile, and a dot of i8 fits its i32."""
        return [
            *(equal(step % group.run, 0) for group in self._words for step in group.steps),
            fits_a_tile(self.body.columns.length) if self.body.has_whole_rows else TRUE,
            *((index_width.points(dot.matmuls[0]) < _MOST_I8_PRODUCTS) | ~dot.is_integer for dot in self.body.dots),
        ]

    def legal(self) -> list[Formula]:
        body, (s, t) = self.body, self._variables
        return [
            t.shared_bytes <= gpu.shared_bytes,
            t.registers <= 512,
            s.depth >= self._least_depth,
            *(s.columns >= group.run for group in self._words_across),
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
            s.depth <= maximum(next_power_of_2(t.length), self._least_depth),
            s.depth * t.bytes >= minimum(64, t.length),
            equal(s.split, 1) | ((s.split <= t.steps // 2) & (s.split * t.tiles <= 8 * gpu.sms)),
            equal(s.warps, 4) | (t.registers >= 4),
            footprint.held_tiles(body) * t.registers <= 128 * t.accumulators,
            ~s.resident | (s.resident * gpu.sms < s.split * t.tiles),
            equal(s.pieces, 1) | (equal(s.split, 1) & (s.rows * s.columns >= 8192 * s.pieces)),
            s.resident * t.shared_bytes <= gpu.shared_bytes,
            s.stages >= minimum(t.steps, 2),
            self._with_a_tail(self._tail_fits(), s.rows >= where(s.swap, 64, 128)),
            equal(s.group, 8) | (footprint.row_tiles(body, s.rows) > maximum(s.group // 2, 4)),
        ]

    def _with_a_tail(self, for_a_wave: Formula, for_ragged_rows: Formula) -> Formula:
        needed = for_a_wave if can_have_tail(self.body) else for_ragged_rows if can_halve_rows(self.body) else TRUE
        return ~HAS_TAIL | needed

    def _tail_fits(self) -> Formula:
        s, t = self._variables
        is_wide = s.columns >= where(s.swap, 128, 64)  # wgmma needs 64 on its first side
        is_one_wave = (t.tail_tiles > 0) & (t.row_tiles * t.tail_tiles <= gpu.sms)
        return (t.full_waves > 0) & is_one_wave & equal(s.split, 1) & (s.rows > 64) & is_wide

    def _unpacks_in_registers(self) -> bool:
        """Triton unpacks bytes along the summed axis where the dot needs them. The rest goes through shared memory."""
        dot = self.body.dots[0]
        for node in walk(dot.right.value):
            is_rounded_from_f32 = isinstance(node, Cast) and not node.is_integer and half_factors(node) is None
            looks_up = isinstance(node, LookupTable) or (isinstance(node, Load) and _has_bit_fields(node))
            if looks_up or (is_rounded_from_f32 and _has_bit_fields(node)):
                return False
        words = [group for group in dot.lane_groups if group.whole]
        return all(each.narrowest == each.inner == 1 and each.fine not in dot.columns.members for each in words)

    def _is_swap_quicker(self) -> Formula:
        """wgmma needs 64 rows in its first operand, which alone may come from registers."""
        dot, rows = self.body.dots[0], self.body.settings.rows
        if not is_as_loaded(dot.right.value):
            return rows >= 64 if self._is_packed and self._unpacks_in_registers() else TRUE
        left, right = footprint.operand_bytes(dot.left), footprint.operand_bytes(dot.right)
        if left is not right:
            return where(right < left, rows >= 64, rows < 64)
        return (rows < 64) | (equal(left, 4) & dot.right.transposed & ~dot.left.transposed)
