"""A GEMM's search space: its knobs, their defaults, and which settings can run or are worth a try."""

from kdsl.analysis.lookup_tables import LookupTable
from kdsl.analysis.operands import element_in_dot, is_as_loaded
from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.coalescing import all_operand_loads
from kdsl.schedules.contract.model import HAS_TAIL, TUNED, Axis, BlockLoop, Contraction, Settings, points
from kdsl.schedules.contract.packing import BitFields, has_bit_fields
from kdsl.schedules.contract.roles import Roles, main_matmul
from kdsl.schedules.contract.wave_tail import can_halve_rows, can_have_tail
from kdsl.schedules.plan import KnobRange, knob_for
from kdsl.semantics import build, formula, index_width
from kdsl.semantics.expr import FALSE, ONE, TRUE, ZERO, Const, Expr, Given, Knob, Reduce, loads_in, walk
from kdsl.semantics.formula import Formula, Terms, config, equal, fit, gpu, maximum, minimum, next_power_of_2, where
from kdsl.semantics.kernel import expressions_of

_TILES = (16, 32, 64, 128, 256)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_SPARE_BYTES = 2048  # of shared memory, for barriers and small loads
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


class Space:
    """Throughout, `s` is the launch's settings and `t` its terms."""

    def __init__(self, body: Contraction, terms: Terms) -> None:
        self.body, self._variables = body, (body.settings, terms)
        summed = {index for loop in body.k_loops for index in loop.axis.members}
        self._words = [group for group in body.lane_groups if group.whole]
        self._words_across = [e for dot in body.dots for e in dot.lane_groups if e.whole and e.fine not in summed]
        self._has_tma = any(body.copies) or any(dot.left.copies or dot.right.copies for dot in body.dots)
        self._is_packed = has_bit_fields(body.dots[0].right.value)
        self._matmuls_in_a_dot = max(len(dot.matmuls) for dot in body.dots)  # 2 for a dual GEMM
        # Triton gives each of four threads 8 neighbours from unpacked bytes, and is wrong if a tile has fewer than 32.
        factors = walk(*(each.value for dot in body.dots for each in (dot.left, dot.right)))
        least = 32 if any(isinstance(node, BitFields | LookupTable) for node in factors) else 16
        self._least_depth = maximum(least, 32 // terms.bytes, *(e.run for e in self._words if e.fine in summed))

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
        body, (s, _), options = self.body, self._variables, self.options()

        def count(setting: Formula, *values: int) -> KnobRange:
            assert isinstance(setting, Knob)
            default, *others = options[setting]
            return KnobRange(setting, values, default, alternatives=tuple(others))

        def choice(knob: Knob, setting: Formula, *words: str) -> KnobRange:
            """The setting is off for the first word, and on for the others."""
            default, *others = (where(each, words[:2][-1], words[0]) for each in options[setting])
            return KnobRange(knob, words, default, alternatives=tuple(others))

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

    def options(self) -> dict[Formula, tuple[Formula, ...]]:
        """Each setting's default, and then the others that the estimate picks among. Each may use those before it."""
        body, (s, t) = self.body, self._variables
        return {
            s.rows: self._rows(),
            s.columns: self._columns(),
            s.depth: (maximum(fit(t.length, self._most_depth()), self._least_depth),),
            s.split: self._splits() if body.partials else (ONE,),
            s.warps: (self._warps(),),
            s.tma: (gpu.tma & (self._is_tma_quicker() | ~self._has_vectors()) & self._has_tma,),
            s.swap: (equal(gpu.capability, 90) & (self._matmuls_in_a_dot * s.columns >= 64) & self._is_swap_quicker(),),
            s.resident: (where(self._is_crowded() & s.tma & equal(s.warps, 8) & self._is_light(), 1, 0),),
            s.pieces: (where(s.resident & (s.columns > 128) & body.has_pieces, 2, 1),),
            s.stages: (self._stages(),),
            s.group: (GROUP.default,),
            s.halved_tail: self._tails(),
        }

    def _most_elements(self) -> Formula:
        """Of a tile whose accumulators leave registers for the rest."""
        _, t = self._variables
        return where(_IS_ROOMY & gpu.tma & ~t.is_narrow & ~t.needs_work, 32768, 16384) // t.accumulators

    def _rows(self) -> tuple[Formula, ...]:
        """Tiles of 256 rows are for few columns, or for weights that each tile of rows would unpack again."""
        _, t = self._variables
        most = self._most_elements() // next_power_of_2(t.width) if self.body.has_whole_rows else Const(256)
        tallest = where((t.width <= 128) | t.needs_work, 256, 128)
        return tuple(maximum(fit(t.height, minimum(limit, most)), 16) for limit in (128, 64, tallest))

    def _columns(self) -> tuple[Formula, ...]:
        """The default is the widest that still gives about a tile for each SM."""
        (s, t), matmuls = self._variables, self._matmuls_in_a_dot
        if self.body.has_whole_rows:
            return (maximum(fit(t.width, _TILES[-1]), 16),)
        widest = fit(t.width, minimum(self._most_elements() // s.rows, where(s.rows > 32, 256, 128) // matmuls))
        filling = 3 * t.batches * formula.cdiv(t.height, s.rows) * t.width // (2 * gpu.sms)
        narrowest = minimum(widest, where(s.rows > 32, 32, 64 // matmuls))  # with few rows, wgmma needs 64 columns
        limits = (maximum(filling, 64), widest, widest // 2, widest // 4)
        return tuple(maximum(fit(widest, limit), narrowest, 16) for limit in limits)

    def _most_depth(self) -> Formula:
        (s, t), matmuls = self._variables, self._matmuls_in_a_dot
        elements = matmuls * s.rows * s.columns
        if self._is_packed:
            # Lanes past the end of the sum are cleared one by one, so tiles had better divide it.
            is_direct = footprint.unpacks_in_registers(self.body.dots[0])
            deepest = 256 if is_direct else where(equal(t.length % 128, 64), 64, 128)
            return where(s.rows <= 32, where(_IS_ROOMY, deepest, 128), 64)
        # Triton loads a computed operand's scales ahead only if they give each thread 4 bytes.
        deep = where(s.rows > 32, 256, 512 if self.body.dots[0].left.is_computed else 256)
        depth = where((elements >= 8192) | (t.bytes > 2) | ~_IS_ROOMY, 128, deep) // t.bytes
        return where(t.is_narrow, minimum(depth, where(elements >= 8192, 32, 64)), depth)

    def _splits(self) -> tuple[Formula, ...]:
        """Split-K may fill the GPU once, or more often, so that programs hide each other's waits."""
        _, t = self._variables

        def filling(programs: Formula) -> Formula:
            most = minimum(programs // maximum(t.tiles, 1), t.steps // 4, _SPLITS[-1])
            return maximum(fit(most, most), where(most < 16, 3 * fit(most // 3, most // 3) * (most >= 3), 1))

        does_more = self._is_packed or bool(self.body.block_loops)
        return filling(gpu.sms), ONE, *(filling(each * gpu.sms) for each in ((2, 4, 8) if does_more else (2,)))

    def _warps(self) -> Formula:
        body, (s, t) = self.body, self._variables
        held = footprint.held_tiles(body) * s.rows * s.columns
        is_heavy = held * maximum(t.bytes // 2, 1) > where(_IS_ROOMY, 16384, 8192)
        is_full = t.accumulators * s.rows * s.columns > 16384
        unpacks_i8 = self._is_packed and "i8" in element_in_dot(body.dots[0].right.value).choices
        return where(is_heavy | is_full | (t.is_narrow & (s.rows > 64)) | ((held >= 16384) & unpacks_i8), 8, 4)

    def _stages(self) -> Formula:
        """As many as fit. Two programs on an SM hide each other's waits, where registers allow two."""
        body, (s, t) = self.body, self._variables
        loads = loads_in(*expressions_of(body.equations), skipping=body.totals)  # the epilogue's
        has_loads = build.any_of(Given(each.tensor.name) if each.tensor.optional else TRUE for each in loads)
        has_room = 2 * (3 * t.stage_bytes + t.other_bytes) <= gpu.shared_bytes
        is_paired = has_room & self._is_crowded() & (s.warps < 8) & (s.rows > 32)
        room = gpu.shared_bytes // where(is_paired, 2, 1) - t.other_bytes - where(s.resident & has_loads, _HEADROOM, 0)
        alone = (s.rows > 32) & ~self._is_crowded()
        most = (6 if body.block_loops else 3) if self._is_packed else where(alone, 8, 4)
        return maximum(minimum(room // t.stage_bytes, most, t.steps + 1), 1)

    def _tails(self) -> tuple[Formula, ...]:
        s, t = self._variables
        if can_halve_rows(self.body):
            return ((s.rows >= 128) & (t.height <= 256) & ~t.needs_work,)
        if not can_have_tail(self.body) or s.halved_tail is not HAS_TAIL:  # only a knob brings the second launch
            return (FALSE,)
        # Programs of fewer warps come in pairs, and one alone on an SM is as quick as a halved one.
        return FALSE, self._tail_fits() & equal(s.warps, 8)

    def _is_crowded(self) -> Formula:
        s, t = self._variables
        return s.split * t.tiles > gpu.sms

    def _is_light(self) -> Formula:
        """Whether a persistent program's next loads have room to start during its epilogue."""
        body, (_, t) = self.body, self._variables
        loads = loads_in(*expressions_of(body.equations), skipping=body.totals)
        loads_tiles = any(e.axes & set(body.rows.members) and e.axes & set(body.columns.members) for e in loads)
        has_one_store = len(body.copies) == 1 and all(body.copies) and not loads_tiles
        return ~t.is_narrow & (body.is_flat and is_as_loaded(body.dots[0].left.value) and has_one_store)

    def _is_narrow(self) -> Formula:
        """Whether the longest loop loads elements one by one, even with TMA. Each address then takes registers."""
        s, t = self._variables
        accesses = all_operand_loads(self.body)
        narrow = (~e.is_wide & equal(footprint.likely_points(e.second, self.body), t.length) for e in accesses)
        return formula.replaced(build.any_of(narrow), {s.tma: gpu.tma})

    def _is_tma_quicker(self) -> Formula:
        """A step of few rows has too little work to hide it, and it is slow to zero the rows that a tile lacks."""
        s, t = self._variables
        return (s.rows > 32) & ((t.height >= 64) | (not any(dot.left.copies for dot in self.body.dots)))

    def _has_vectors(self) -> Formula:
        return build.all_of(each.has_vectors for each in all_operand_loads(self.body))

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

    def _is_swap_quicker(self) -> Formula:
        """wgmma needs 64 rows in its first operand, which alone may come from registers."""
        dot, rows = self.body.dots[0], self.body.settings.rows
        if not is_as_loaded(dot.right.value):
            return rows >= 64 if self._is_packed and footprint.unpacks_in_registers(dot) else TRUE
        left, right = footprint.operand_bytes(dot.left), footprint.operand_bytes(dot.right)
        if left is not right:
            return where(right < left, rows >= 64, rows < 64)
        return (rows < 64) | (equal(left, 4) & dot.right.transposed & ~dot.left.transposed)
