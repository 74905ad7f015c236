"""The time of a GEMM's launches.

Each step of a K loop runs its dots and its other instructions in turn, beside the loads for later steps. What a
program waits for, within steps and between tiles, is hidden only by other programs on its SM. Memory bounds the whole.
"""

from collections.abc import Iterable

from kdsl.analysis.operands import when_i8
from kdsl.cost.model import Estimate, Limit, fitted, in_microseconds, overlapped, rate
from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.coalescing import TileAccess
from kdsl.schedules.contract.model import Axis, Contraction, Dot, Factor, KLoop, spans
from kdsl.schedules.contract.packing import has_bit_fields
from kdsl.schedules.contract.work import Work
from kdsl.schedules.plan import Fusion
from kdsl.semantics import build
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import ONE, TRUE, Const, loads_in
from kdsl.semantics.formula import Formula, Terms, cdiv, equal, gpu, largest, maximum, minimum, type_bytes, where
from kdsl.semantics.kernel import expressions_of

_MOST_REGISTERS = 255  # of a thread
_OTHER_REGISTERS = 56  # that a thread needs beside its accumulators and addresses
_SPILL = 0.01  # the slowdown for each register too many
_MMA_SYNC = 1.5  # how much slower it is than wgmma
_CONVERSION = 4  # instructions that take as long as making a float of an integer
_SECTOR_BYTES, _SPLIT_SECTOR_CYCLES = 32, 0.045  # for each result
_PROMOTED_TERMS = 128  # an fp8 sum is added to its f32 total after so many


class GemmCost:
    """`t` has the launch's terms. `e` names the parts of its estimate, which are in cycles of one SM for one tile."""

    def __init__(self, body: Contraction, fusion: Fusion, terms: Terms, name: str) -> None:
        self._body, self._work = body, Work(body, fusion)
        self._t, self._e = terms, Terms(f"estimate.{name}", ValueType.F32)

    def terms(self) -> dict[Formula, Formula]:
        s, t, e, work = self._body.settings, self._t, self._e, self._work
        registers = s.warps * gpu.warp_size * minimum(e.registers, _MOST_REGISTERS)
        fitting = build.op("floor", maximum(minimum(gpu.shared_bytes / t.shared_bytes, rate.registers / registers), 1))
        steps = overlapped(e.multiplying + e.computing, e.loading, e.fetching) + self._waiting() / e.occupancy
        spilling = 1 + _SPILL * maximum(e.registers - _MOST_REGISTERS, 0)
        return {
            e.tiles: work.tiles(),
            e.turns: build.op("ceil", e.tiles * s.split / gpu.sms),
            e.registers: t.registers + _OTHER_REGISTERS + self._address_registers(),
            e.occupancy: e.turns / build.op("ceil", e.turns / where(s.resident > 0, s.resident, fitting)),
            e.steps: work.over_steps(lambda _: ONE),
            e.multiplying: work.over_steps(self._multiplying),
            e.narrow: work.over_steps(lambda loop: work.over_loads(loop, _narrow_cycles)),
            e.loading: work.over_steps(self._loading) + e.narrow,
            e.computing: (work.over_steps(self._instructions) + self._rescaling()) / rate.lanes,
            e.fetching: e.steps * fitted.gemm_latency_cycles / (e.occupancy * maximum(s.stages - 1, 1)),
            e.tile: steps * spilling + (self._starting() + self._splitting_sectors()) / e.occupancy + self._epilogue(),
        }

    def main(self, tiles: Formula | None = None) -> Estimate:
        """`tiles` are those that a wave tail leaves to it."""
        e = self._e
        turns = e.turns if tiles is None else cdiv(tiles * self._body.settings.split, gpu.sms)
        return self._launch(turns * e.tile, self._limits(turns), fitted.gemm_memory)

    def tail(self) -> Estimate:
        """One wave of tiles that are half as wide."""
        time = in_microseconds(fitted.gemm_launch_cycles + fitted.gemm_tail_share * self._e.tile)
        return Estimate(time, (Limit("its last wave leaves SMs idle", time),))

    def merge(self) -> Estimate:
        """The partials are written to L2 and read back."""
        body, t = self._body, self._t
        partials = 4 * body.settings.split * t.batches * t.height * t.width * len(body.totals)
        time = in_microseconds(fitted.gemm_merge_cycles) + fitted.gemm_partial_traffic * partials / rate.l2
        return Estimate(time, (Limit("its split-K partials go through memory", time),))

    def _limits(self, turns: Formula) -> list[Limit]:
        body, e = self._body, self._e
        computed = (each.value for dot in body.dots for each in (dot.right, dot.left) if each.is_computed)
        matmul = body.dots[0].matmuls[0]
        limits = (
            ("its tiles multiply padding, or terms that are masked or repeated", e.multiplying, matmul),
            ("its tiles are small, and each loads its operands again", e.loading - e.narrow, matmul),
            ("its operands are loaded an element at a time", e.narrow, matmul),
            ("its operands or scales are worked out again for each tile", e.computing, next(computed, matmul)),
            ("it has too few tiles to fill the GPU", e.tile * (1 - e.tiles / (e.turns * gpu.sms)), matmul),
        )
        return [Limit(cause, in_microseconds(turns * cycles), node) for cause, cycles, node in limits]

    def _launch(self, cycles: Formula, limits: Iterable[Limit], slowdown: Formula) -> Estimate:
        """`cycles` are the busiest SM's. Its traffic takes `slowdown` times as long as a copy's."""
        memory = slowdown * self._work.traffic() / rate.memory
        time = in_microseconds(fitted.gemm_launch_cycles) + overlapped(in_microseconds(cycles), memory)
        return Estimate(time, (*limits, Limit("its plan moves more bytes than its arguments have", memory)))

    def _multiplying(self, loop: KLoop) -> Formula:
        s, parts = self._body.settings, []
        for dot in loop.dots:
            width = len(dot.matmuls) * s.columns
            first, second = where(s.swap, width, s.rows), where(s.swap, s.rows, width)
            on_hopper = where(self._has_wgmma(dot), wgmma_width(second), _MMA_SYNC * second)
            parts.append(first * where(gpu.capability >= 90, on_hopper, second) * lane_cycles(dot, loop))
        return build.total(parts)

    def _has_wgmma(self, dot: Dot) -> Formula:
        s = self._body.settings
        return (where(s.swap, len(dot.matmuls) * s.columns, s.rows) >= 64) & (s.warps >= 4)

    def _loading(self, loop: KLoop) -> Formula:
        """TMA is slower to zero the rows that a tile lacks than to load them."""
        body, s = self._body, self._body.settings
        by_tma = s.tma & any(dot.left.copies for dot in loop.dots) & (not body.rows.is_ragged)
        lacking = maximum(s.rows - footprint.likely_points(body.rows, body), 0)
        zeroed = where(by_tma, lacking * loop.tile * footprint.widest_operand(*loop.dots), 0)
        share = rate.l2 / (rate.clock * gpu.sms)  # bytes in a cycle
        return fitted.gemm_load * (footprint.fetched_bytes(body, loop) + fitted.gemm_zero_fill * zeroed) / share

    def _instructions(self, loop: KLoop) -> Formula:
        """For one step's addresses, operands and promotion to f32."""
        body, s = self._body, self._body.settings
        address = fitted.gemm_window_address if loop.axis.members[1:] else fitted.gemm_address

        def addressing(access: TileAccess) -> Formula:
            is_gathered = any(spans(each, access.first) for each in loads_in(*access.place.subscripts))
            return where(access.by_tma, 0, fitted.gemm_gathered_address if is_gathered else address)

        addresses = self._work.over_loads(loop, addressing)
        factors = footprint.factor_tiles(body, loop).items()
        operands = build.total(count * self._preparing(factor, dot, loop.axis) for factor, (dot, count) in factors)
        promotions = (self._t.accumulators - footprint.held_tiles(body)) * loop.tile / _PROMOTED_TERMS
        return addresses + operands + s.rows * s.columns * promotions

    def _preparing(self, factor: Factor, dot: Dot, summed: Axis) -> Formula:
        """The instructions that take an element from memory to the dot."""
        size, own = footprint.widest_operand(dot), self._body.rows if factor is dot.left else dot.columns
        if has_bit_fields(factor.value):
            return fitted.gemm_unpack if footprint.unpacks_in_registers(dot) else fitted.gemm_unpack_staged
        is_converted = (footprint.operand_bytes(factor) < size) | factor.is_computed
        # For mma.sync, every warp that needs an f32 element loads it and splits it into two of tf32 by itself.
        splitting = where(self._has_wgmma(dot), fitted.gemm_split_f32, fitted.gemm_split_f32_by_warps)
        staging = where(size > 2, splitting, where(is_converted, fitted.gemm_staging, 0))
        staging += where(when_i8(factor.value) & (size > 1), _CONVERSION, 0)
        return staging + self._work.instructions([factor.value], own, summed) if factor.is_computed else staging

    def _rescaling(self) -> Formula:
        body, s, parts = self._body, self._body.settings, []
        for loop in body.block_loops:
            each = self._work.instructions((term for _, term in loop.terms), body.rows, body.columns, loop.totals)
            parts.append(self._work.blocks(loop) * each * s.rows * s.columns)
        return build.total(parts)

    def _waiting(self) -> Formula:
        """One program's few warps stall on their own instructions, and on each dot whose sum they add themselves."""
        body, e = self._body, self._e
        has_sum = TRUE if body.block_loops else self._t.accumulators > footprint.held_tiles(body)
        sums = where(has_sum, self._work.over_steps(lambda loop: cdiv(loop.tile, _PROMOTED_TERMS)), 0)
        masks = self._work.over_steps(lambda loop: Const(int(_has_loaded_mask(loop)))) * fitted.gemm_mask_wait_cycles
        return fitted.gemm_sum_wait_cycles * sums + masks + fitted.gemm_stalls * (e.computing + e.narrow)

    def _starting(self) -> Formula:
        """A tile is located and each loop's pipeline fills, unless its loads started during the tile before."""
        body, s = self._body, self._body.settings
        is_flat = (s.resident > 0) & (self._e.turns > 1) & equal(s.split, 1) & body.is_flat
        filling = where(is_flat, fitted.gemm_flat_tile_cycles, fitted.gemm_tile_cycles)
        return (maximum(self._work.loops(), 1) + body.rows.is_ragged) * filling

    def _splitting_sectors(self) -> Formula:
        """A program waits for TMA to store rows of which every second one starts in the middle of a sector."""
        body, s = self._body, self._body.settings
        targets = (equation.target for equation, copy in zip(body.equations, body.copies, strict=True) if copy)
        splits = build.any_of(equal(self._t.width * type_bytes(e.element) % _SECTOR_BYTES, 16) for e in targets)
        return where(splits & s.tma & equal(s.split, 1), _SPLIT_SECTOR_CYCLES * s.rows * s.columns, 0)

    def _arithmetic(self) -> Formula:
        """The epilogue's instructions for one result."""
        body = self._body
        return self._work.instructions(expressions_of(body.equations), body.rows, body.columns, body.totals)

    def _epilogue(self) -> Formula:
        body, s = self._body, self._body.settings
        each = self._arithmetic() / rate.lanes + self._work.over_results(_moving_cycles)
        return s.rows * s.columns * where(s.split > 1, 4 * fitted.gemm_store * len(body.totals), each)

    def _address_registers(self) -> Formula:
        """An element that is loaded alone has a register, and two for its address."""
        body = self._body
        alone = (self._work.over_loads(loop, lambda access: where(access.is_wide, 0, 1)) for loop in body.k_loops)
        return 3 * largest(alone) / (body.settings.warps * gpu.warp_size)


def _has_loaded_mask(loop: KLoop) -> bool:
    """Whether a step's loads must wait for another of its own, which says what terms count."""
    masks = (each.live for dot in loop.dots for each in (dot.left, dot.right))
    return any(spans(load, loop.axis) for load in loads_in(*masks))


def lane_cycles(dot: Dot, loop: KLoop) -> Formula:
    """Of the tensor cores, for one step of one sum. A product of f32 takes three of tf32."""
    size = footprint.widest_operand(dot)
    return loop.tile * size * (ONE if dot.is_tf32 else where(size > 2, 3, 1)) / rate.mma


def wgmma_width(columns: Formula) -> Formula:
    """What it costs as much as. Under 64 columns, it takes longer to read its operands than to multiply them."""
    return maximum(columns, 32 + columns // 2)


def _narrow_cycles(access: TileAccess) -> Formula:
    """For one element. Each sector takes a turn of the L1 cache, however little of it is wanted."""
    return where(access.is_wide, 0, fitted.gemm_narrow_cycles + fitted.gemm_sector_cycles / access.run)


def _moving_cycles(access: TileAccess) -> Formula:
    """For one element of the epilogue's, whose narrow accesses need no pass through shared memory of their own."""
    return fitted.gemm_store * type_bytes(access.place.tensor.element) + _narrow_cycles(access) / 2
