"""A contraction's knobs: their values, their defaults, and which settings can run or are worth a try."""

from __future__ import annotations

from dataclasses import dataclass, fields

from kdsl.analysis.lookup_tables import LookupTable
from kdsl.analysis.operands import element_in_dot, is_as_loaded, type_bytes
from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.exactness import half_factors
from kdsl.schedules.contract.matmul import SHORT_RUN
from kdsl.schedules.contract.model import BlockLoop, Contraction, Settings, points
from kdsl.schedules.contract.packing import BitFields
from kdsl.schedules.contract.wave_tail import HAS_TAIL, can_halve_rows, can_have_tail
from kdsl.schedules.formulas import formula, knob_name, largest, operand, times
from kdsl.schedules.plan import Formula, KnobRange
from kdsl.semantics import build
from kdsl.semantics.expr import TRUE, ZERO, Cast, Const, Expr, conjuncts, loads_in, walk
from kdsl.transforms.widening import short_enough

_TILES = (16, 32, 64, 128, 256)
_DEPTHS = (16, 32, 64, 128, 256, 512)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_GRIDS = ("tiles", "persistent", "paired")
_SPARE_BYTES = 2048  # of shared memory, for barriers and small loads
_MULTIPLIED_BYTES, _LOADED_BYTES = 4096, 60  # by one of an H100's multiprocessors, in a cycle
_IS_ROOMY = "gpu.shared_bytes > 160000"
_HEADROOM = 16384  # that a default leaves for a tile's results to change layout in, while the next tile loads


CHOICES = {
    "launch.tma": "config.loads == 'tma'",
    "launch.swap": "config.swap == 'yes'",
    "launch.resident": "0 if config.grid == 'tiles' else 1 if config.grid == 'persistent' else 2",
}


def tuned_settings(rows: str, columns: str, summed: str, split: str) -> Settings:
    """The knobs are named after the indices."""
    tiles: list[str] = []
    for name in (rows, columns, summed):
        tiles.append(knob_name(f"tile.{name}") + "_" * sum(each.rstrip("_") == f"tile.{name}" for each in tiles))
    return Settings(
        rows=tiles[0],
        columns=tiles[1],
        depth=tiles[2],
        split=knob_name(f"split.{split}"),
        warps="config.warps",
        stages="config.stages",
        tma="launch.tma",
        swap="launch.swap",
        resident="launch.resident",
        pieces="config.pieces",
        group="config.group",
        first_tile="launch.first_tile",
        column_tiles="launch.column_tiles",
        halved_tail=HAS_TAIL,
    )


def untuned_settings(prefix: str) -> Settings:
    return Settings(*(f"{prefix}.{field.name}" for field in fields(Settings)))


def fits_a_tile(length: Expr) -> Expr:
    """With no columns there would be no tiles, and so no reducer's result."""
    return build.all_of((build.op(">", length, ZERO), build.op("<=", length, Const(_TILES[-1]))))


def _is_unpacked_in_f32(node: Expr) -> bool:
    is_rounded = isinstance(node, Cast) and not node.is_integer and half_factors(node) is None
    return is_rounded and any(isinstance(part, BitFields) for part in walk(node))


@dataclass(frozen=True)
class Space:
    """`prefix` starts the names of its terms."""

    body: Contraction
    prefix: str

    def terms(self) -> dict[str, Formula]:
        body, s, p = self.body, self.body.settings, self.prefix
        first = body.loops[0]
        lengths = (times(footprint.likely_length(i, body) for i in each.axis.members) for each in body.k_loops)
        steps = f"cdiv({p}.length, {s.depth})"
        steps = footprint.likely_length(first.index, body) if isinstance(first, BlockLoop) else steps
        pipeline = f"{s.stages} * {p}.stage_bytes + {p}.other_bytes"
        return {
            f"{p}.height": times(footprint.likely_length(index, body) for index in body.rows.members),
            f"{p}.width": formula(body.columns.length),
            f"{p}.length": largest(lengths),
            f"{p}.batches": times(operand(points(index)) for index in body.batch),
            f"{p}.bytes": footprint.widest_operand(body),
            f"{p}.needs_work": footprint.needs_work(body),
            f"{p}.accumulators": footprint.accumulators(body),
            f"{p}.registers": f"{p}.accumulators * {s.rows} * {s.columns} // ({s.warps} * gpu.warp_size)",
            f"{p}.tiles": footprint.tile_count(body, s.rows, s.columns),
            f"{p}.steps": steps,
            s.first_tile: "0",
            s.column_tiles: f"tiles({p}.width, {s.columns})",
            f"{p}.stage_bytes": f"max({footprint.stage_bytes(body)}, 1)",
            f"{p}.staging_bytes": footprint.staging_bytes(body),
            f"{p}.result_bytes": f"({footprint.stored_bytes(body)}) * {s.rows} * {s.columns} // {s.pieces}",
            f"{p}.other_bytes": (f"{p}.staging_bytes + {_SPARE_BYTES} + ({p}.result_bytes if {s.resident} else 0)"),
            f"{p}.shared_bytes": f"max({pipeline}, {p}.result_bytes)",
        }

    def cost(self) -> Formula:
        """Roughly the busiest multiprocessor's cycles for 256 terms. Each step multiplies, or waits for L2."""
        s, p = self.body.settings, self.prefix
        multiplying = f"256 * {s.rows} * {s.columns} * {p}.bytes // {_MULTIPLIED_BYTES}"
        loading = f"256 * {p}.stage_bytes // ({s.depth} * {_LOADED_BYTES})"
        stalls = f"(3 if {s.stages} < min({p}.steps, 3) else 2)"
        return f"cdiv({s.split} * {p}.tiles, gpu.sms) * max({multiplying}, {loading}) * {stalls} // (2 * {s.split})"

    def defaults(self) -> dict[str, Formula]:
        """By the fields of `Settings`. Each may use those before it. The numbers are what an H100 liked best."""
        body, s, p = self.body, self.body.settings, self.prefix
        stacked = max(len(dot.matmuls) for dot in body.dots)
        elements = times([s.rows, s.columns, str(stacked)])
        held = times([str(footprint.held_tiles(body)), s.rows, s.columns])
        is_crowded = f"{s.split} * {p}.tiles > gpu.sms"
        # Two programs on a multiprocessor hide each other's waits, where registers allow two.
        is_paired = f"{_IS_ROOMY} and {is_crowded} and {s.warps} < 8 and 32 < {s.rows} and {s.rows} <= 128"
        headroom = f"({_HEADROOM} if {s.resident} and ({footprint.loads_for_results(body)}) else 0)"
        room = f"gpu.shared_bytes // (2 if {is_paired} else 1) - {p}.other_bytes - {headroom}"
        most_stages = f"(8 if {s.rows} > 32 and not ({is_crowded}) else 4)"
        if self._is_packed:
            most_stages = "6" if body.has_blocks else "3"
        is_heavy = f"{held} * max({p}.bytes // 2, 1) > (16384 if {_IS_ROOMY} else 8192)"
        is_alone = f"{p}.accumulators * {s.rows} * {s.columns} > 16384 and not ({is_crowded})"
        is_light = (
            body.is_flat
            and is_as_loaded(body.dots[0].left.value)
            and len(body.copies) == 1
            and all(body.copies)
            and not footprint.loads_whole_tiles(body)
        )
        width, depth, warps = self._default_width(stacked), self._default_depth(elements), f"{is_heavy} or {is_alone}"
        if (gathers := footprint.gathers(body)) != "False":
            is_large = f"({gathers}) and {elements} >= 8192"
            width = f"min({width}, {128 // stacked} if {gathers} else 256)"
            depth = f"min({depth}, 32 if {is_large} else 64 if {gathers} else 512)"
            warps += f" or {is_large}"
        if self._is_packed and "i8" in element_in_dot(body.dots[0].right.value).choices:
            warps += f" or {held} >= 16384"
        height = self._most_rows
        if body.has_whole_rows:
            width = str(_TILES[-1])
            room_for_rows = f"(32768 if {_IS_ROOMY} else 16384) // ({p}.accumulators * next_power_of_2({p}.width))"
            height = f"min({height}, {room_for_rows})"
        return {
            "rows": f"max(fit({p}.height, {height}), 16)",
            "columns": f"max(fit({p}.width, {width}), 16)",
            "depth": f"max(fit({p}.length, {depth}), {self._least_depth})",
            "split": self._default_split if body.partials else "1",
            "warps": f"8 if {warps} else 4",
            "tma": f"gpu.tma and {s.rows} > 32" if self._has_copies else "False",
            "swap": f"gpu.capability == 90 and {times([s.columns, str(stacked)])} >= 64 and {self._is_swap_quicker}",
            "resident": f"1 if {is_crowded} and {s.tma} and {s.warps} == 8 else 0" if is_light else "0",
            "pieces": f"2 if {s.resident} and {s.columns} > 128 else 1" if body.has_pieces else "1",
            "stages": f"max(min(({room}) // {p}.stage_bytes, {most_stages}, {p}.steps + 1), 1)",
            "group": "8",
            "halved_tail": self._default_halves,
        }

    @property
    def _most_rows(self) -> Formula:
        """Each tile of rows unpacks the weights again."""
        p = self.prefix
        if self.body.has_blocks:
            return "64"
        if not self._is_packed:  # one row of tiles would have to be narrow to fill the GPU
            is_narrow = f"{p}.height <= 128 and {p}.batches * {p}.width <= 64 * gpu.sms and not {p}.needs_work"
            return f"(64 if {is_narrow} else 128)"
        if self._is_plainly_packed:
            return "128"
        is_full = f"-{p}.height % 256 < 128"
        return f"256 if gpu.capability == 90 and {p}.accumulators == 1 and {p}.bytes == 2 and {is_full} else 128"

    def _default_width(self, stacked: int) -> Formula:
        """As wide as registers allow, while there is still about a tile for each multiprocessor."""
        s, p = self.body.settings, self.prefix
        elements = f"(32768 if {_IS_ROOMY} and gpu.tma and not {p}.needs_work else 16384)"
        room = f"max({elements} // ({p}.accumulators * {s.rows}), 32)"
        filling = f"3 * {p}.batches * cdiv({p}.height, {s.rows}) * {p}.width // (2 * gpu.sms)"
        if self._is_packed:  # the rows are read again for each tile, and outweigh a narrow one's words
            for_few_rows = (128 if self._is_plainly_packed else 64) // stacked
            width = f"min({room}, {256 // stacked} if {s.rows} > 64 else {for_few_rows})"
            return width if self._is_plainly_packed else f"(64 if {s.rows} > 128 else {width})"
        widest = f"({256 // stacked} if {s.rows} > 64 else {128 // stacked} if {s.rows} > 32 else {64 // stacked})"
        return f"min({room}, {widest}, max({filling}, 64 if {p}.bytes == 1 or {s.rows} > 64 else 32))"

    def _default_depth(self, elements: Formula) -> Formula:
        s, p = self.body.settings, self.prefix
        if self._is_packed:
            # Lanes past the end of the sum are cleared one by one, so tiles had better divide it.
            deepest = "256" if self._is_plainly_packed else f"(64 if {p}.length % 128 == 64 else 128)"
            return f"({deepest} if {_IS_ROOMY} else 128) if {s.rows} <= 32 else 64"
        deep = f"(256 if {s.columns} > 32 or {s.rows} > 32 or {elements} > {s.rows} * {s.columns} else 512)"
        return f"(128 if {elements} >= 8192 or {p}.bytes > 2 else {deep}) // {p}.bytes"

    @property
    def _default_halves(self) -> Formula:
        s, p = self.body.settings, self.prefix
        if can_halve_rows(self.body):
            return f"{s.rows} >= 128 and {p}.height <= 256 and not {p}.needs_work"
        if not can_have_tail(self.body) or s.halved_tail != HAS_TAIL:  # only a knob brings the second launch
            return "False"
        # That costs a few microseconds, so the half wave that it saves must take longer. Programs of fewer warps
        # come in pairs, and one alone on a multiprocessor is as quick as a halved one.
        return f"{self._tail_fits} and {s.warps} == 8 and {s.rows} * {s.columns} * {p}.length >= 2**25"

    @property
    def _default_split(self) -> Formula:
        """Programs that do more than multiply need company to keep a multiprocessor busy."""
        s, p = self.body.settings, self.prefix
        wanted = f"(2 if {s.rows} <= 32 else 1) * gpu.sms" if self._is_packed or self.body.has_blocks else "gpu.sms"
        if self._has_short_blocks:  # each step loads so little that only many programs keep memory busy
            wanted = f"(8 if {s.rows} <= 32 else 2) * gpu.sms"
        return f"fit({p}.steps // 4, min({wanted} // max({p}.tiles, 1), {_SPLITS[-1]}))"

    def knobs(self) -> tuple[KnobRange, ...]:
        s, default = self.body.settings, self.defaults()
        tail = KnobRange("tail", ("whole", "halved"), f"'halved' if {default['halved_tail']} else 'whole'")
        return (
            KnobRange(s.rows, _TILES, default["rows"]),
            KnobRange(s.columns, _TILES, default["columns"]),
            KnobRange(s.depth, _DEPTHS, default["depth"]),
            KnobRange(s.split, _SPLITS if self.body.partials else (1,), default["split"]),
            KnobRange("warps", (2, 4, 8), default["warps"]),
            KnobRange(
                "loads", ("pointers", "tma")[: 1 + self._has_copies], f"'tma' if {default['tma']} else 'pointers'"
            ),
            KnobRange("swap", ("no", "yes"), f"'yes' if {default['swap']} else 'no'"),
            KnobRange("grid", _GRIDS, f"'persistent' if ({default['resident']}) else 'tiles'"),
            KnobRange("pieces", (1, 2, 4) if self.body.has_pieces else (1,), default["pieces"]),
            KnobRange("stages", tuple(range(1, 9)), default["stages"]),
            KnobRange("group", (1, 4, 8, 16), default["group"]),
            *([tail] if can_have_tail(self.body) or can_halve_rows(self.body) else []),
        )

    def applies(self) -> list[Formula]:
        """A tile of packed words starts with a word, whole rows fit in a tile, and a dot of i8 fits its i32."""
        steps = ((step, group.run) for group in self.body.lane_groups if group.whole for step in group.steps)
        fits = fits_a_tile(self.body.columns.length) if self.body.has_whole_rows else TRUE
        words = (f"{operand(step)} % {operand(run)} == 0" for step, run in steps)
        exact = (short_enough(dot.matmuls[0], dot.is_integer) for dot in self.body.dots if dot.is_integer != "False")
        return [*words, *map(formula, conjuncts(fits)), *filter(None, exact)]

    def legal(self) -> list[Formula]:
        s, p = self.body.settings, self.prefix
        words = (group for dot in self.body.dots for group in dot.lane_groups if group.whole)
        summed = {index for k_loop in self.body.k_loops for index in k_loop.axis.members}
        return [
            f"{p}.shared_bytes <= gpu.shared_bytes",
            f"{p}.registers <= 512",
            f"{s.depth} >= {self._least_depth}",
            *(f"{s.columns} >= {operand(group.run)}" for group in words if group.fine not in summed),
            f"gpu.tma or not {s.tma}",
            f"{s.columns} >= 16 * {s.pieces}",
            *([f"{s.columns} >= {p}.width"] if self.body.has_whole_rows else []),
            *([f"not {HAS_TAIL} or ({s.split} == 1 and {s.columns} >= 64)"] if can_have_tail(self.body) else []),
            *([f"not {HAS_TAIL} or {s.rows} >= 32"] if can_halve_rows(self.body) else []),
        ]

    def sensible(self) -> list[Formula]:
        s, p = self.body.settings, self.prefix
        return [
            f"{s.rows} <= max(next_power_of_2({'2 * ' * self.body.rows.is_ragged}{p}.height), 16)",
            f"{s.rows} >= min(next_power_of_2({p}.height) // 2, 64)",
            f"{s.columns} <= max(next_power_of_2({p}.width), 16)",
            f"{s.columns} >= min(next_power_of_2({p}.width), 64) or {p}.tiles <= 8 * gpu.sms",
            f"{s.depth} <= max(next_power_of_2({p}.length), {self._least_depth})",
            f"{s.depth} * {p}.bytes >= min(64, {p}.length)",
            f"{s.split} == 1 or ({s.split} <= {p}.steps // 2 and {s.split} * {p}.tiles <= 8 * gpu.sms)",
            f"{s.warps} == 4 or 4 <= {p}.registers",
            f"{footprint.held_tiles(self.body)} * {p}.registers <= 128 * {p}.accumulators",
            f"not {s.resident} or {s.resident} * gpu.sms < {s.split} * {p}.tiles",
            f"{s.pieces} == 1 or ({s.split} == 1 and {s.rows} * {s.columns} >= 8192 * {s.pieces})",
            f"{s.resident} * {p}.shared_bytes <= gpu.shared_bytes",
            f"{s.stages} >= min({p}.steps, 2)",
            *([f"not {HAS_TAIL} or {self._tail_fits}"] if can_have_tail(self.body) else []),
            *([f"not {HAS_TAIL} or {s.rows} >= (64 if {s.swap} else 128)"] if can_halve_rows(self.body) else []),
            f"{s.group} == 8 or {footprint.row_tiles(self.body, s.rows)} > max({s.group} // 2, 4)",
        ]

    @property
    def _tail_fits(self) -> Formula:
        s = self.body.settings
        is_wide = f"{s.columns} >= (128 if {s.swap} else 64)"  # Hopper's dot needs 64 on its first side
        is_one_wave = "0 < launch.tail_tiles and launch.row_tiles * launch.tail_tiles <= gpu.sms"
        return f"launch.full_waves > 0 and {is_one_wave} and {s.split} == 1 and {s.rows} > 64 and {is_wide}"

    @property
    def _has_copies(self) -> bool:
        return any(self.body.copies) or any(dot.left.copies or dot.right.copies for dot in self.body.dots)

    @property
    def _has_short_blocks(self) -> bool:
        lengths = (
            k_loop.axis.length for loop in self.body.loops if isinstance(loop, BlockLoop) for k_loop in loop.k_loops
        )
        return any(isinstance(each, Const) and int(each.value) <= SHORT_RUN for each in lengths)

    @property
    def _is_packed(self) -> bool:
        return any(isinstance(node, BitFields) for node in walk(self.body.dots[0].right.value))

    @property
    def _is_plainly_packed(self) -> bool:
        """Triton unpacks bytes along the summed axis where the dot needs them. The rest goes through shared memory."""
        dot = self.body.dots[0]
        loads = loads_in(dot.right.value)
        looks_up = any(isinstance(part, BitFields) for load in loads for part in walk(*load.subscripts))
        looks_up |= any(isinstance(node, LookupTable) or _is_unpacked_in_f32(node) for node in walk(dot.right.value))
        words = [group for group in dot.lane_groups if group.whole]
        return not looks_up and all(w.narrowest == w.inner == 1 and w.fine not in dot.columns.members for w in words)

    @property
    def _least_depth(self) -> Formula:
        summed = {index for k_loop in self.body.k_loops for index in k_loop.axis.members}
        runs = (formula(group.run) for group in self.body.lane_groups if group.whole and group.fine in summed)
        # Triton gives each of four threads 8 neighbours from unpacked bytes, and is wrong if a tile has fewer than 32.
        factors = (each.value for dot in self.body.dots for each in (dot.left, dot.right))
        least = "32" if any(isinstance(node, BitFields | LookupTable) for node in walk(*factors)) else "16"
        return f"max({', '.join(dict.fromkeys([least, f'32 // {self.prefix}.bytes', *runs]))})"

    @property
    def _is_swap_quicker(self) -> Formula:
        """Hopper's dot needs 64 rows on its first side, which alone may come from registers."""
        dot, rows = self.body.dots[0], self.body.settings.rows
        if not is_as_loaded(dot.right.value):
            return f"{rows} >= 64" if self._is_packed and self._is_plainly_packed else "True"
        left, right = (type_bytes(element_in_dot(each.value)) for each in (dot.left, dot.right))
        if left != right:
            return f"({rows} >= 64 if {right} < {left} else {rows} < 64)"
        transposed = (
            " or ".join(copy.transposed for _, copy in each.copies) or "False" for each in (dot.right, dot.left)
        )
        return "({} < 64 or {} == 4 and ({}) and not ({}))".format(rows, left, *transposed)
