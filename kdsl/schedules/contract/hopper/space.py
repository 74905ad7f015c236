"""The Hopper GEMM's knobs: their defaults, and which settings can run or are worth a try."""

from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.defaults import GROUP, SPLITS, splits_for
from kdsl.schedules.contract.hopper.model import (
    CONSUMERS,
    HOPPER,
    STAGING_BUFFERS,
    SWIZZLE_BYTES,
    WGMMA_ROWS,
    HopperGemm,
)
from kdsl.schedules.contract.hopper.operands import scales_of
from kdsl.schedules.contract.model import TUNED, points, spans
from kdsl.schedules.nest.alignment import when_present
from kdsl.schedules.plan import RESERVED_BYTES, KnobRange
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, ONE, TRUE, ZERO, Const, Knob
from kdsl.semantics.formula import (
    Formula,
    cdiv,
    config,
    equal,
    fit,
    gpu,
    largest,
    maximum,
    minimum,
    next_power_of_2,
    num_tiles,
    type_bytes,
    where,
)

SCALED_COLUMNS = 128  # a block-scaled subtile lies within so many, so that it may have one scale for them
_TILES = (8, *range(16, 257, 16))
_PROMOTED_TERMS = 128
_MOST_FILLED_WAVES = 3  # after more, the last one is too small a part to be worth a compile
_DRIFTING_STEPS = 32  # in a tile; with fewer, a counter costs more than it saves
_REDONE_WIDTH = 64  # of a piece that has registers to be summed again, term by term
_TILE_REGISTERS = 192  # of a consumer's thread, which leave enough for addresses
_SPARE_BYTES = 3072  # of shared memory, for barriers and layout conversions
_REDUCING_BYTES = 4096  # likewise, for reductions across warps


class HopperSpace:
    """Throughout, `s` is the launch's settings, and `g` its geometry."""

    def __init__(self, gemm: HopperGemm) -> None:
        self._gemm, self._body = gemm, gemm.contraction
        # An operand in registers must be wgmma's first.
        self._swaps = tuple("no" if each.is_left else "yes" for each in gemm.in_registers[:1])
        self._swaps = ("no",) if self._body.has_whole_rows else self._swaps
        self._totals = len(self._body.totals)
        self._variables = gemm.contraction.settings, gemm.geometry

    def terms(self) -> dict[Formula, Formula]:
        gemm, body, (s, g), t = self._gemm, self._body, self._variables, TUNED
        piece = g.extents(g.main // s.pieces)
        reduced = (pair for each in body.tile_reductions for pair in zip(each.indices, each.tiles, strict=True))
        blocks = [footprint.likely_length(loop.index, body) for loop in body.block_loops]
        return {
            t.swap: equal(config.swap, "yes"),
            t.resident: where(equal(config.grid, "paired"), 2, 1),
            t.height: footprint.likely_points(body.rows, body),
            t.width: body.columns.length,
            t.length: largest(footprint.likely_points(loop.axis, body) for loop in body.k_loops),
            t.batches: build.product(map(points, body.batch)),
            t.bytes: footprint.widest_operand(*body.dots),
            t.tiles: footprint.tile_count(body, s.rows, s.columns),
            t.steps: blocks[0] if blocks else cdiv(t.length, s.depth),
            s.column_tiles: num_tiles(t.width, s.columns),
            **self._widths(),
            HOPPER.is_joined: gemm.may_join,
            HOPPER.is_eager: self._fits_eagerly(config.unroll),
            HOPPER.registers: self._registers(),
            t.stage_bytes: self._stage_bytes(),
            HOPPER.room: gpu.shared_bytes // s.resident - self._spare_bytes(),
            t.result_bytes: self._result_bytes(s.pieces),
            **{tile.hi.children[1]: piece[index in body.columns.members] for index, tile in reduced},
        }

    def _widths(self) -> dict[Formula, Formula]:
        """Each part is the widest that fits in what the parts before it leave."""
        _, g = self._variables
        left, found = g.second, {}
        for each in g.widths:
            widest = where(self._gemm.promotes, minimum(left, SCALED_COLUMNS), left)
            found[each] = where(left > 0, fit(left, widest), 0)
            left -= each
        return found

    def knobs(self) -> list[KnobRange]:
        body, (s, _), t = self._body, self._variables, TUNED
        grids = ("persistent", "paired", "dynamic") if self._gemm.tile_counter else ("persistent", "paired")

        def count(knob: Formula, values: tuple[int, ...], default: Formula, *others: Formula) -> KnobRange:
            assert isinstance(knob, Knob)
            return KnobRange(knob, values, default, alternatives=others)

        return [
            count(s.rows, _TILES, *self._rows()),
            count(s.columns, _TILES, *self._columns()),
            KnobRange(config.swap, self._swaps or ("no", "yes"), where(self._is_swapped(), "yes", "no")),
            KnobRange(config.pingpong, ("no", "yes"), where(self._plays_pingpong(), "yes", "no")),
            count(s.depth, (32, 64, 128, 256), self._depth()),
            count(s.split, SPLITS if body.partials else (1,), ONE, *self._splits()),
            KnobRange(config.grid, grids, self._grid()),
            count(config.unroll, (1, 2), self._unroll()),
            count(s.pieces, (1, 2, 4), self._pieces()),
            count(s.stages, tuple(range(2, 9)), maximum((HOPPER.room - t.result_bytes) // t.stage_bytes, 2)),
            GROUP,
        ]

    def legal(self) -> list[Formula]:
        gemm, body, (s, g), t = self._gemm, self._body, self._variables, TUNED
        gathered = (g.sizes(each.is_left)[1] for each in gemm.operands if each.is_gathered)
        # A row of a tile in shared memory has at least 32 bytes.
        stored = where(s.swap, WGMMA_ROWS, minimum(g.narrowest, g.main // s.pieces))
        rows = (
            where(e.transposed, where(g.is_first(each.is_left), g.first, g.narrowest) // e.fields, e.depth(s.depth))
            * type_bytes(e.element)
            for e, each in gemm.buffers.items()
        )
        is_in_a_block = (g.second < SCALED_COLUMNS) & equal(g.parts, 1)
        return [
            s.stages * t.stage_bytes + t.result_bytes <= HOPPER.room,
            _suits_first(g.first) | (g.pingpong & equal(g.first, 64)),
            equal(config.pingpong, "no") | ~gemm.adds_steps,
            s.stages > config.unroll,
            gemm.is_joined | equal(build.total(g.widths[:2]), g.second),
            equal(s.resident, 1) | (g.main <= 64),  # no instruction may need more registers than a program starts with
            HOPPER.registers <= where(s.resident > 1, 80, _TILE_REGISTERS + (-16 if gemm.gathers else 16)),
            self._sums() <= self._most_sums(),
            s.depth * t.bytes >= SWIZZLE_BYTES,
            ~gemm.promotes | equal(s.depth, _PROMOTED_TERMS),
            g.main >= 32 * (s.pieces - 1),
            *(each >= 32 for each in rows),
            *(stored * type_bytes(each[0].view.tensor.element) >= 32 for each in gemm.stores if each),
            *(equal(rest, 0) for rest in gathered),
            equal(g.parts, 1) if body.tile_reductions else TRUE,
            equal(g.parts * s.pieces, 1) & (s.columns >= t.width) if body.has_whole_rows else TRUE,
            g.main // s.pieces <= _REDONE_WIDTH if body.may_redo_sums else TRUE,
            ~gemm.splits_f32 | self._suits_3xtf32(),
            s.swap | equal(g.second % SCALED_COLUMNS, 0) | is_in_a_block if body.block_loops else TRUE,
        ]

    def _suits_3xtf32(self) -> Formula:
        """A consumer has one subtile and takes one step at a time. wgmma cannot transpose its second operand."""
        s, g = self._variables
        is_single = equal(g.stacked * g.parts * config.unroll * s.resident, 1) & equal(s.depth * 4, SWIZZLE_BYTES)
        return is_single & ~where(s.swap, self._lies_across(True), self._lies_across(False))

    def _lies_across(self, is_left: bool) -> Formula:
        return build.any_of(e.transposed for e, each in self._gemm.buffers.items() if each.is_left == is_left)

    def sensible(self) -> list[Formula]:
        (s, g), t = self._variables, TUNED
        return [
            s.rows < 2 * maximum(t.height, where(s.swap, 8, 128)),
            (g.second >= minimum(where(s.swap, t.height, t.width), 64)) | (t.tiles <= 2 * gpu.sms),
            equal(s.split, 1) | ((s.split <= t.steps // 2) & (s.split * t.tiles <= 4 * gpu.sms)),
            equal(s.pieces, 1) | (g.main >= 32 * s.pieces),
        ]

    def _rows(self) -> list[Formula]:
        """Rows had better be the second operand, which can cover them with little padding. Each costs a compile."""
        height = TUNED.height
        powers = [fit(maximum(height, 8), each) for each in (Const(128), where(height > 512, 128, 64), Const(256))]
        if self._body.block_loops:  # each row loads a scale, so a thread had better have few
            return [Const(128), where(TUNED.width <= 128, maximum(powers[-1], 128), 128)]
        if self._swaps == ("no",):
            return [maximum(each, 128) for each in powers]
        if self._body.owner is not None:  # a segment that is longer than its tile loads the other operand again
            powers.append(fit(maximum(2 * height, 8), 128))
        if self._gemm.sums[0].left.is_gathered:
            return powers
        if self._swaps:
            return [*powers, *(where(height > 128, each, powers[0]) for each in (160, 192))]
        few = _covering(height), where(height > 128, 16 * cdiv(height, 32), powers[0])  # in one tile, or in two
        many = (where(each > 160, 128, _covering(each)) for each in _filling(height, cdiv(TUNED.width, 128)))
        return [*powers, *(where(height > 256, *pair) for pair in zip(many, few, strict=True))]

    def _columns(self) -> list[Formula]:
        """Narrow tiles are for many sums, or rescaled ones whose rows would each take a register if swapped."""
        rows, t = self._body.settings.rows, TUNED
        if self._body.has_whole_rows:
            return [maximum(fit(t.width, _TILES[-1]), 16)]
        is_tall = (rows > 128) | ((rows > 64) & (rows < 128) & (t.height > 256))
        widest = minimum(where(is_tall, 128, 256), _covering(t.width))
        narrow = (where(self._gemm.adds_steps | (self._totals > 2), each, 128) for each in (64, 32))
        filling = (_covering(maximum(each, 128)) for each in _filling(t.width, cdiv(t.height, rows)))
        widths = (minimum(each, widest) for each in (*map(Const, (128, 256, 192)), *filling, *narrow))
        return [where(self._is_swapped(), maximum(next_power_of_2(each), 128), each) for each in widths]

    def _plays_pingpong(self) -> Formula:
        """Where one consumer can hold a large tile, and keep the tensor cores busy alone."""
        gemm, (_, g) = self._gemm, self._variables
        is_plain = ~gemm.adds_steps & (self._totals == 1 and not gemm.in_registers and not gemm.gathers)
        has_room = (g.second >= 128) & (g.second <= self._most_sums()) & equal(g.second % 64, 0)
        return equal(g.first, 64) | (is_plain & equal(g.first, 128) & has_room)

    def _is_swapped(self) -> Formula:
        if self._swaps:
            return Const(self._swaps == ("yes",))
        return ~_suits_first(self._body.settings.rows) | (self._gemm.splits_f32 & self._lies_across(False))

    def _depth(self) -> Formula:
        """A small tile takes more terms at a time, so that a step has enough work to hide its barriers.

        So do packed words, of which TMA would otherwise move short rows. Lanes past the sum's end cost them a select.
        """
        gemm, (_, g), t = self._gemm, self._variables, TUNED
        lanes = self._totals * g.second * g.stacked
        if any(buffer.words or buffer.fields > 1 for buffer in gemm.buffers):
            deepest = where(
                (lanes <= 32) & any(buffer.words for buffer in gemm.buffers), 256, where(g.second <= 128, 128, 64)
            )
            return minimum(deepest, maximum(build.op("&", t.length, -t.length), 64))
        return where((lanes <= 32) & (t.length >= 512) & ~gemm.adds_steps, 2, 1) * SWIZZLE_BYTES // t.bytes

    def _splits(self) -> list[Formula]:
        """Split-K fills the GPU once, or more often with programs that fit an SM in pairs."""
        times = (1, where(self._fits_in_pairs(), 2, 1))
        return (
            [splits_for(each * gpu.sms, TUNED.tiles, TUNED.steps // 2) for each in times] if self._body.partials else []
        )

    def _fits_in_pairs(self) -> Formula:
        """Two programs on an SM hide each other's waits while they unpack, if their accumulators are small."""
        return (self._sums() <= 16) & (len(self._gemm.in_registers) == 1) & equal(self._gemm.geometry.stacked, 1)

    def _grid(self) -> Formula:
        is_crowded = self._body.settings.split * TUNED.tiles > gpu.sms
        # With a fixed order, uneven tiles that share an operand drift too far apart to find it in L2.
        drifts = is_crowded & (TUNED.steps >= _DRIFTING_STEPS) & self._body.rows.is_ragged
        drifts |= is_crowded & any(each.starts or each.ends for each in self._body.k_loops)
        return where(self._fits_in_pairs() & is_crowded, "paired", where(drifts, "dynamic", "persistent"))

    def _pieces(self) -> Formula:
        """The fewest that leave room for five stages, or for all that are of use, or for as many as any would."""
        (s, g), t = self._variables, TUNED
        whole, halved, quartered = ((HOPPER.room - self._result_bytes(Const(e))) // t.stage_bytes for e in (1, 2, 4))
        if self._body.has_whole_rows:
            return ONE
        wanted = minimum(quartered, 5, t.steps + 1)
        narrowest = where(equal(t.width % 16, 0) | s.swap, 32, 64)  # short rows that split sectors are slow to store
        count = minimum(where(whole >= wanted, 1, where(halved >= wanted, 2, 4)), maximum(g.main // narrowest, 1))
        return maximum(count, g.main // _REDONE_WIDTH) if self._body.may_redo_sums else count

    def _unroll(self) -> Formula:
        """Two steps at a time, where one would leave a consumer nothing to do while its wgmmas run."""
        gemm, (s, g) = self._gemm, self._variables
        in_registers = (g.second < 256) & equal(g.stacked * len(gemm.in_registers) * s.resident, 1)
        return where(where(gemm.promotes, self._fits_eagerly(Const(2)), in_registers), 2, 1)

    def _sums(self) -> Formula:
        """The registers of a thread's accumulators."""
        g = self._gemm.geometry
        return self._totals * g.stacked * g.second // 2

    def _most_sums(self) -> int:
        """Only a light epilogue fits beside the most. If one spills, ptxas waits for every wgmma of the kernel."""
        gemm, body = self._gemm, self._body
        is_light = self._totals == len(gemm.stores) == 1 and all(gemm.stores) and not gemm.tile_loads
        does_more = body.tile_reductions or body.has_whole_rows or body.may_redo_sums or gemm.gathers
        return _TILE_REGISTERS if is_light and not does_more else 128

    def _scales(self) -> Formula:
        """Those of one step's scales and the next's. Only the ones along the second operand take many."""
        body, (s, g) = self._body, self._variables
        loads = [load for loop in body.block_loops for each in self._gemm.sums for load in scales_of(each, loop.index)]
        along_rows, along_columns = (sum(spans(load, axis) for load in loads) for axis in (body.rows, body.columns))
        return where(s.swap, along_rows, along_columns) * g.second // 2

    def _fits_eagerly(self, steps: Formula) -> Formula:
        """Whether the products of so many steps have registers, beside the sums that they are added to."""
        return self._sums() + steps * (self._sums() + self._scales()) <= _TILE_REGISTERS

    def _registers(self) -> Formula:
        """All those that hold tiles."""
        gemm, (s, g) = self._gemm, self._variables
        products = where(gemm.promotes, where(HOPPER.is_eager, config.unroll * self._sums(), g.main // 2), 0)
        operands = minimum(len(gemm.in_registers) * g.stacked * config.unroll, 2) * s.depth // 4
        products += where(gemm.splits_f32, g.main // 2 + s.depth, 0)
        return self._sums() + products + operands + config.unroll * self._scales()

    def _stage_bytes(self) -> Formula:
        """With 3xTF32, the second operand has another tile for what tf32 loses of it."""
        gemm, (_, g) = self._gemm, self._variables
        return build.total(
            gemm.tile_bytes(buffer) * where(gemm.splits_f32 & ~g.is_first(operand.is_left), 2, 1)
            for buffer, operand in gemm.allocated.items()
        )

    def _result_bytes(self, pieces: Formula) -> Formula:
        """The shared memory through which results are stored, if the main part has so many pieces."""
        g = self._gemm.geometry
        lanes = build.total(g.pieces(pieces)[:STAGING_BUFFERS])
        s, tensors = self._body.settings, [each.tensor for each in self._gemm.tile_loads]
        loaded = (where(s.swap | (g.pingpong & when_present(e)), type_bytes(e.element), 0) for e in tensors)
        return CONSUMERS * WGMMA_ROWS * lanes * (footprint.stored_bytes(self._body) + largest([ZERO, *loaded]))

    def _spare_bytes(self) -> Formula:
        reduces = TRUE if self._body.tile_reductions else FALSE
        return _SPARE_BYTES + RESERVED_BYTES * (self._body.settings.resident - 1) + where(reduces, _REDUCING_BYTES, 0)


def _suits_first(tile: Formula) -> Formula:
    return equal(tile, 128) | equal(tile, 256)


def _filling(length: Formula, across: Formula) -> list[Formula]:
    """The sizes along an axis with which tiles fill as few waves as any can, and one wave more."""
    across = maximum(TUNED.batches * across, 1)
    waves = cdiv(across * cdiv(length, _TILES[-1]), gpu.sms)
    sizes = (cdiv(length, maximum((waves + more) * gpu.sms // across, 1)) for more in (0, 1))
    return [where(waves > _MOST_FILLED_WAVES, 128, maximum(each, 64)) for each in sizes]


def _covering(length: Formula) -> Formula:
    """The narrowest tile of one part or two that covers a length, or else the widest."""
    power = next_power_of_2(maximum(length, 8))
    two_parts = power // 2 + next_power_of_2(maximum(length - power // 2, 16))
    return minimum(where(power > 64, two_parts, power), _TILES[-1])
