"""The time of a Hopper GEMM.

A step takes as long as its wgmmas, its loads, or one consumer's turn at it, whichever is longest. The pipeline never
drains, so between tiles there is only the epilogue.
"""

from kdsl.cost.model import Estimate, fitted, overlapped, rate
from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.estimate import GemmCost, lane_cycles, wgmma_width
from kdsl.schedules.contract.hopper.model import CONSUMERS, HOPPER, SWIZZLE_BYTES, WGMMA_ROWS, HopperGemm, Operand
from kdsl.schedules.contract.model import TUNED, KLoop, spans
from kdsl.schedules.contract.packing import has_bit_fields
from kdsl.schedules.nest.traffic import if_present
from kdsl.schedules.plan import Fusion
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, ZERO
from kdsl.semantics.formula import Formula, config, gpu, largest, maximum, minimum, type_bytes, where

_WAITS_WITH_SCALES = 0.8  # for each step at least, since a second step in an iteration does not hide their loads
_MASKED_GATHER, _WORDS_ACROSS = 1.3, 1.3  # how much longer they take than plain gathers, and words along K
_SMALL_REDUCED_TILES = 1.4  # how much longer their steps take, over many waves of an epilogue reduction
_CACHED_INSTRUCTIONS = 5000  # of the epilogue's arithmetic, with which both consumers' code stays in the cache
_REDOING_INSTRUCTIONS = 16  # of code for each result that may be summed again
_FETCH_CYCLES = 4  # for an instruction that comes from L2
_SPLIT_INSTRUCTIONS = 5  # for each sum in a step of 3xTF32, with its share of splitting the operands


class HopperCost(GemmCost):
    def __init__(self, gemm: HopperGemm, fusion: Fusion) -> None:
        super().__init__(gemm.contraction, fusion, TUNED, "gemm")
        self._gemm = gemm

    def terms(self) -> dict[Formula, Formula]:
        s, e, work = self._body.settings, self._e, self._work
        padding = where(s.swap | self._gemm.geometry.pingpong, 0.5, 0.3)  # a consumer with no rows does nothing
        # The card's clock falls with the power that it draws, so loads cost time even where they are hidden.
        busy = fitted.gemm_hopper_steps * e.multiplying + fitted.gemm_hopper_load_power * e.loading
        busy += fitted.gemm_hopper_contention * e.computing
        gathering = (
            e.steps * fitted.gemm_hopper_gather_cycles * largest([ZERO, *map(self._issuing, self._gemm.operands)])
        )
        steps = overlapped(busy, e.loading, e.computing, self._turn() / e.occupancy, gathering, e.fetching)
        if self._body.tile_reductions:
            steps *= where((s.rows * s.columns <= 128 * 128) & (e.turns > 8), _SMALL_REDUCED_TILES, 1)
        storing = where(s.split > 1, fitted.gemm_hopper_partials * self._epilogue(), self._storing(steps))
        between = fitted.gemm_hopper_tile_cycles / e.occupancy + storing
        # With ping-pong an epilogue takes twice as long, and all but the last run under the other consumer's K loop.
        unhidden = (2 * between + (e.turns - 1) * maximum(between - steps / 2, 0)) / e.turns
        exposed = where(self._gemm.geometry.pingpong, unhidden, between)
        return {
            e.tiles: work.tiles(padding),
            e.turns: build.op("ceil", e.tiles * s.split / gpu.sms),
            e.occupancy: minimum(e.turns, s.resident),
            e.steps: work.over_steps(lambda _: ONE),
            e.multiplying: work.over_steps(self._multiplying),
            e.narrow: ZERO,
            e.loading: work.over_steps(self._loading),
            e.computing: work.over_steps(self._unpacking) + self._adding(),
            e.fetching: e.steps * fitted.gemm_hopper_latency_cycles / (e.occupancy * (s.stages - 1)),
            e.tile: steps + exposed,
        }

    def main(self, tiles: Formula | None = None) -> Estimate:
        """SMs that the last wave leaves idle lend the others their power and their share of L2."""
        e = self._e
        idle = e.turns - e.tiles * self._body.settings.split / gpu.sms
        cycles = (e.turns - fitted.gemm_hopper_idle * idle) * e.tile
        starting = fitted.gemm_hopper_start_cycles * (1 + self._body.rows.is_ragged)  # ranges are loaded first
        return self._launch(starting + cycles, self._limits(e.turns), fitted.gemm_hopper_memory)

    def _storing(self, steps: Formula) -> Formula:
        """Each piece waits for the one before. Pointers wait for memory too, as far as the K loop does not hide it."""
        gemm, s, g = self._gemm, self._body.settings, self._gemm.geometry
        pieces = g.first * (s.pieces + g.parts - 1) / (CONSUMERS * WGMMA_ROWS)
        loaded = build.total(if_present(each.tensor, type_bytes(each.tensor.element)) for each in gemm.tile_loads)
        moved = (loaded + footprint.stored_bytes(self._body) * (not all(gemm.stores))) * s.rows * s.columns
        waiting = maximum(fitted.gemm_hopper_pointers * moved * self._sharing() * rate.clock / rate.memory - steps, 0)
        working = maximum(fitted.gemm_hopper_epilogue * self._epilogue(), self._fetching_code())
        return pieces * fitted.gemm_hopper_piece_cycles + working + waiting

    def _fetching_code(self) -> Formula:
        """Each consumer has its own copy of the epilogue, written out for all of a thread's results.

        Without ping-pong, both fetch theirs at once.
        """
        g = self._gemm.geometry
        own = (self._arithmetic() + _REDOING_INSTRUCTIONS * self._body.may_redo_sums) * g.stacked * g.second / 2
        return where(CONSUMERS * own > _CACHED_INSTRUCTIONS, _FETCH_CYCLES * own * where(g.pingpong, 1, CONSUMERS), 0)

    def _sharing(self) -> Formula:
        """The SMs that work at once."""
        return minimum(self._e.tiles * self._body.settings.split, gpu.sms)

    def _multiplying(self, loop: KLoop) -> Formula:
        return self._wgmmas() * build.total(lane_cycles(dot, loop) for dot in loop.dots)

    def _wgmmas(self) -> Formula:
        """The lanes of a tile that they cost as much as."""
        g = self._gemm.geometry
        reading = build.total(where(each > 0, wgmma_width(each), 0) for each in g.widths)
        return g.first * where(self._gemm.is_joined, wgmma_width(g.second), reading)

    def _loading(self, loop: KLoop) -> Formula:
        """For one step. TMA is slow at short rows of words, and at zeroing the rows that a tile lacks."""
        body, s, buffers = self._body, self._body.settings, self._gemm.buffers_in(loop)
        lacking = maximum(s.rows - footprint.likely_points(body.rows, body), 0) * (not body.rows.is_ragged)
        words = build.total(s.rows if each.is_left else s.columns for e, each in buffers.items() if e.words)
        slow = fitted.gemm_hopper_word_row * words + fitted.gemm_hopper_zero_fill * lacking * s.depth * TUNED.bytes
        slow += build.total(map(self._gathering, self._gemm.operands_in(loop)))
        moved = build.total(map(self._gemm.tile_bytes, buffers))
        return slow + fitted.gemm_hopper_load * moved * self._sharing() * rate.clock / rate.l2

    def _issuing(self, operand: Operand) -> Formula:
        """How long the producer takes for a step, against a plain gather. A window has a mask for each row."""
        if not operand.is_gathered or not spans(operand.factor.live, operand.own):
            return ONE if operand.is_gathered else ZERO
        return _MASKED_GATHER * self._elements(operand) * TUNED.bytes / (CONSUMERS * WGMMA_ROWS * SWIZZLE_BYTES)

    def _gathering(self, operand: Operand) -> Formula:
        return fitted.gemm_hopper_gather * self._elements(operand) * TUNED.bytes * operand.is_gathered

    def _unpacking(self, loop: KLoop) -> Formula:
        return build.total(self._working_out(each) for each in self._gemm.operands_in(loop) if each.in_registers)

    def _working_out(self, operand: Operand) -> Formula:
        factor, summed = operand.factor, operand.summed
        arithmetic = 0 if has_bit_fields(factor.value) else self._work.instructions([factor.value], operand.own, summed)
        unpacking = fitted.gemm_hopper_unpack * (_WORDS_ACROSS if operand.words else 1)
        return self._elements(operand) * (unpacking + arithmetic) / rate.lanes

    def _elements(self, operand: Operand) -> Formula:
        s = self._body.settings
        return (s.rows if operand.is_left else s.columns) * s.depth

    def _adding(self) -> Formula:
        """For the sums that are added outside the tensor cores."""
        body, s = self._body, self._body.settings
        each = self._e.steps * len(body.totals) * s.rows * s.columns
        if body.block_loops:
            return fitted.gemm_hopper_rescales * maximum(self._rescaling(), each) / rate.lanes
        instructions = where(self._gemm.splits_f32, _SPLIT_INSTRUCTIONS, fitted.gemm_hopper_promotes)
        return where(self._gemm.adds_steps, instructions * each / rate.lanes, 0)

    def _turn(self) -> Formula:
        """What one consumer spends on a tile's steps. Where it has work of its own, it waits for each wgmma."""
        gemm, e, g = self._gemm, self._e, self._gemm.geometry
        products = where(HOPPER.is_eager, 1, g.stacked * g.parts)
        waits = where(gemm.promotes, products, int(bool(gemm.in_registers))) / config.unroll
        waits = maximum(waits, _WAITS_WITH_SCALES) if self._body.block_loops else waits
        waits = where(gemm.splits_f32, 2 * len(self._body.totals), waits)
        stalls = e.steps * (fitted.gemm_hopper_step_cycles + fitted.gemm_hopper_wait_cycles * waits)
        has_own_work = gemm.adds_steps | bool(gemm.in_registers)
        return where(has_own_work, (e.multiplying + e.computing) / where(g.pingpong, 1, CONSUMERS), 0) + stalls
