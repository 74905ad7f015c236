"""The time of a GEMM's launches.

Each step of a K loop needs the tensor cores, the SM's loads and its other instructions, which run side by side. What
a program waits for between steps and between tiles is hidden only by other programs on its SM. Memory bounds the whole.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import starmap

from kdsl.analysis.operands import without_tf32
from kdsl.cost.instructions import instructions
from kdsl.cost.model import Estimate, Limit, fitted, in_microseconds, overlapped, rate
from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.coalescing import TileAccess, operand_loads
from kdsl.schedules.contract.model import Axis, BlockLoop, Contraction, KLoop, points, spans
from kdsl.schedules.contract.packing import has_bit_fields
from kdsl.schedules.nest.traffic import distinct_bytes, if_present
from kdsl.schedules.plan import Fusion
from kdsl.semantics import build
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import FALSE, ONE, TRUE, Expr, Load, Tensor, conjuncts, loads_in, walk
from kdsl.semantics.formula import Formula, Terms, cdiv, equal, gpu, largest, maximum, minimum, type_bytes, where
from kdsl.semantics.guards import guards_in, static_part
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.segments import segments_of

_MOST_REGISTERS = 255  # of a thread
_OTHER_REGISTERS = 56  # that a thread needs beside its accumulators and addresses
_PROMOTED_TERMS = 128  # an fp8 sum is added to its f32 total after so many
_LAUNCH = in_microseconds(fitted.gemm_launch_cycles)


class GemmCost:
    """`t` has the launch's terms. `e` names the parts of its estimate, which are in cycles of one SM for one tile."""

    def __init__(self, body: Contraction, fusion: Fusion, terms: Terms, name: str) -> None:
        self._body, self._t, self._e = body, terms, Terms(f"estimate.{name}", ValueType.F32)
        self._guards, self._traffic = guards_in(body.equations), _traffic(body, fusion)

    def terms(self) -> dict[Formula, Formula]:
        body, s, t, e = self._body, self._body.settings, self._t, self._e
        warps = e.occupancy * s.warps
        step = overlapped(e.multiplying, e.loading, e.computing, e.fetching)
        return {
            e.tiles: likely_tiles(body),
            e.turns: build.op("ceil", e.tiles * s.split / gpu.sms),
            e.registers: t.registers + _OTHER_REGISTERS + self._address_registers(),
            e.occupancy: maximum(minimum(e.turns, self._programs_that_fit()), 1),
            e.steps: self._per_step(lambda _: ONE),
            e.multiplying: self._per_step(self._multiplying),
            e.narrow: self._per_step(lambda loop: self._per_load(loop, _narrow_cycles)),
            e.loading: self._per_step(self._loading) + e.narrow,
            e.computing: self._instructions() / rate.lanes * (1 + fitted.gemm_idle_warps / warps),
            e.fetching: e.steps * fitted.gemm_latency_cycles / (e.occupancy * maximum(s.stages - 1, 1)),
            e.spilling: 1 + fitted.gemm_spill * maximum(e.registers - _MOST_REGISTERS, 0),
            e.tile: (step + self._waiting() / e.occupancy) * e.spilling + self._between_tiles(),
        }

    def main(self, tiles: Formula | None = None) -> Estimate:
        """`tiles` are those that a wave tail leaves to it."""
        body, e = self._body, self._e
        turns = e.turns if tiles is None else cdiv(tiles * body.settings.split, gpu.sms)
        culprit = next((each for dot in body.dots for each in (dot.right, dot.left) if each.is_computed), None)
        matmul, operand = body.dots[0].matmuls[0], culprit and culprit.value
        limits = (
            ("its tiles keep the tensor cores busy", e.multiplying, matmul),
            ("its tiles are small, and each loads its operands again", e.loading - e.narrow, matmul),
            ("its operands are loaded an element at a time", e.narrow, matmul),
            ("its operands or scales are worked out again for each tile", e.computing, operand or matmul),
            ("it has too few tiles to fill the GPU", e.tile * (1 - e.tiles / (e.turns * gpu.sms)), matmul),
        )
        in_time = (Limit(cause, in_microseconds(turns * cycles), node) for cause, cycles, node in limits)
        return _launch(self._traffic, turns * e.tile, e.tiles * body.settings.split / (e.turns * gpu.sms), in_time)

    def tail(self) -> Estimate:
        """One wave of tiles that are half as wide."""
        time = in_microseconds(fitted.gemm_tail_cycles + fitted.gemm_tail_share * self._e.tile)
        return Estimate(time, (Limit("its last wave leaves SMs idle", time),))

    def merge(self) -> Estimate:
        """The partials are written to L2 and read back."""
        body, t = self._body, self._t
        elements = t.batches * t.height * t.width * len(body.totals)
        moving = fitted.gemm_partial_traffic * 4 * body.settings.split * elements / rate.l2
        time = in_microseconds(fitted.gemm_merge_cycles) + moving
        return Estimate(time, (Limit("its split-K partials go through memory", time),))

    def on_hopper(self, promotes: Formula) -> Estimate:
        """Warp specialisation hides the waits within a tile, and the pipeline never drains."""
        body, s, (loop,) = self._body, self._body.settings, self._body.k_loops
        slowness = (
            fitted.gemm_hopper_blocks
            if body.block_loops
            else where(promotes, fitted.gemm_hopper_promotes, fitted.gemm_hopper)
        )
        multiplying = s.rows * s.columns * s.depth * footprint.widest_operand(*body.dots) * slowness / rate.mma
        step = overlapped(multiplying, fitted.gemm_hopper_load * self._loading(loop))
        tiles = footprint.tile_count(body, s.rows, s.columns)
        turns = cdiv(tiles, gpu.sms)
        tile = (
            self._per_step(lambda _: step)
            + fitted.gemm_hopper_epilogue * self._epilogue()
            + fitted.gemm_hopper_tile_cycles
        )
        limit = Limit("its tiles keep the tensor cores busy", in_microseconds(turns * tile), body.dots[0].matmuls[0])
        return _launch(self._traffic, turns * tile + fitted.gemm_hopper_cycles, tiles / (turns * gpu.sms), [limit])

    def _per_step(self, amount: Callable[[KLoop], Formula]) -> Formula:
        """The total over the steps of one tile."""
        body, split, parts = self._body, self._body.settings.split, []
        for loop in body.loops:
            for k_loop in loop.k_loops if isinstance(loop, BlockLoop) else (loop,):
                steps = cdiv(footprint.likely_points(k_loop.axis, body), k_loop.tile)
                steps = self._blocks(loop) * steps if isinstance(loop, BlockLoop) else cdiv(steps, split)
                parts.append(where(static_part(tuple(conjuncts(loop.needed))), steps * amount(k_loop), 0))
        return build.total(parts)

    def _blocks(self, loop: BlockLoop) -> Formula:
        return cdiv(footprint.likely_length(loop.index, self._body), self._body.settings.split)

    def _per_load(self, loop: KLoop, amount: Callable[[TileAccess], Formula]) -> Formula:
        """The total over the elements that one step loads."""
        return build.total(
            self._if_used(access.place, elements * amount(access))
            for factor, (dot, elements) in footprint.factor_tiles(self._body, loop).items()
            for access in operand_loads(self._body, loop, dot, factor)
        )

    def _multiplying(self, loop: KLoop) -> Formula:
        s, parts = self._body.settings, []
        for dot in loop.dots:
            width, size = len(dot.matmuls) * s.columns, footprint.widest_operand(dot)
            is_tf32 = all(without_tf32(each.value) is not each.value for each in (dot.left, dot.right))
            passes = ONE if is_tf32 else where(size > 2, 3, 1)
            first, second = where(s.swap, width, s.rows), where(s.swap, s.rows, width)
            # wgmma reads its first operand again for each instruction, which a narrow second one does not hide.
            wgmma = 1 + fitted.gemm_narrow_wgmma / second
            mma = fitted.gemm_mma_sync * (1 + fitted.gemm_narrow_mma / s.rows + fitted.gemm_narrow_mma / width)
            slowness = where(gpu.capability >= 90, where((first >= 64) & (s.warps >= 4), wgmma, mma), 1.25)
            parts.append(s.rows * width * loop.tile * size * passes * slowness / rate.mma)
        return build.total(parts)

    def _loading(self, loop: KLoop) -> Formula:
        body, s = self._body, self._body.settings
        share = rate.l2 / (rate.clock * gpu.sms)  # bytes in a cycle
        by_tma = s.tma & any(dot.left.copies for dot in loop.dots) & (not body.rows.is_ragged)
        lacking = maximum(s.rows - footprint.likely_points(body.rows, body), 0)
        zeroed = where(by_tma, lacking * loop.tile * footprint.widest_operand(*loop.dots), 0)
        return (footprint.step_bytes(body, loop) * fitted.gemm_load + zeroed * fitted.gemm_zero_fill) / share

    def _instructions(self) -> Formula:
        """For operands, addresses and scales."""
        body, s = self._body, self._body.settings
        in_blocks = (
            self._blocks(loop) * self._work([term for _, term in loop.terms], body.rows, body.columns, loop.totals)
            for loop in body.block_loops
        )
        return self._per_step(self._in_a_step) + fitted.gemm_rescale * s.rows * s.columns * build.total(in_blocks)

    def _in_a_step(self, loop: KLoop) -> Formula:
        body, s = self._body, self._body.settings
        address = fitted.gemm_address * (fitted.gemm_unravel if loop.axis.members[1:] else 1)
        parts = [self._per_load(loop, lambda access: where(access.by_tma, 0, address))]
        for factor, (dot, elements) in footprint.factor_tiles(self._body, loop).items():
            size = footprint.widest_operand(dot)
            if has_bit_fields(factor.value):
                each = fitted.gemm_unpack * (1 if footprint.unpacks_in_registers(dot) else fitted.gemm_unpack_staged)
            elif factor.is_computed:
                own = body.rows if factor is dot.left else dot.columns
                each = fitted.gemm_staging + fitted.gemm_operand * self._work([factor.value], own, loop.axis)
            else:
                each = where(footprint.operand_bytes(factor) < size, fitted.gemm_widen, 0)
            parts.append(elements * (each + where(size > 2, fitted.gemm_split_f32, 0)))
        promotions = (self._t.accumulators - footprint.held_tiles(body)) * loop.tile / _PROMOTED_TERMS
        return build.total(parts) + fitted.gemm_promote * s.rows * s.columns * promotions

    def _waiting(self) -> Formula:
        """Each step has a barrier, and a program's own arithmetic hardly runs beside its dots."""
        body, e = self._body, self._e
        is_serial = build.any_of(footprint.is_first_in_registers(dot, body) & gpu.reuses_registers for dot in body.dots)
        is_serial |= TRUE if body.block_loops else self._t.accumulators > footprint.held_tiles(body)
        barrier = where(body.settings.tma, fitted.gemm_tma_step_cycles, fitted.gemm_step_cycles)
        barriers = e.steps * (barrier + where(is_serial, fitted.gemm_wait_cycles, 0))
        return barriers + fitted.gemm_serial * minimum(e.multiplying, e.computing + e.narrow)

    def _between_tiles(self) -> Formula:
        """The pipeline fills, and the epilogue runs."""
        body, s, e = self._body, self._body.settings, self._e
        is_flat = (s.resident > 0) & equal(s.split, 1) & body.is_flat
        filling = where(is_flat, fitted.gemm_flat_tile_cycles, fitted.gemm_tile_cycles)
        filling += fitted.gemm_search_cycles if body.rows.is_ragged else 0
        epilogue = self._epilogue()
        return overlapped((filling + epilogue) / e.occupancy, fitted.gemm_shared_epilogue * epilogue)

    def _epilogue(self) -> Formula:
        body, s = self._body, self._body.settings
        work = self._work(expressions_of(body.equations), body.rows, body.columns, body.totals)
        each = fitted.gemm_epilogue * work / rate.lanes + build.total(map(self._moving, self._epilogue_accesses))
        return s.rows * s.columns * where(s.split > 1, 4 * fitted.gemm_store * len(body.totals), each)

    @cached_property
    def _epilogue_accesses(self) -> list[TileAccess]:
        body = self._body
        places = {each.destination: copy for each, copy in zip(body.equations, body.copies, strict=True)}
        places |= dict.fromkeys(body.epilogue_loads)
        spanning = (each for each in places.items() if spans(each[0], body.rows, body.columns))
        return [TileAccess(place, body.rows, body.columns, copy.when if copy else FALSE) for place, copy in spanning]

    def _moving(self, access: TileAccess) -> Formula:
        cycles = fitted.gemm_store * type_bytes(access.place.tensor.element) + _narrow_cycles(access) / 2
        return self._if_used(access.place, if_present(access.place.tensor, cycles))

    def _work(self, roots: Iterable[Expr], first: Axis, second: Axis, known: Iterable[Expr] = ()) -> Formula:
        """The instructions for one lane of a tile, under the call's options."""
        roots, counts = list(roots), Counter[Formula]()
        subscripts = (each for load in loads_in(*roots, skipping=known) for each in load.subscripts)
        matmuls = (each for dot in self._body.dots for each in dot.matmuls)
        skipped = {*subscripts, *matmuls, *known}
        for node in walk(*roots, skipping=skipped):
            if node not in skipped and spans(node, first, second):
                counts[static_part(self._guards.get(node, ()))] += instructions(node)
        return build.total(where(when, count, 0) for when, count in counts.items() if count)

    def _if_used(self, place: Load, amount: Formula) -> Formula:
        return where(static_part(self._guards.get(place, ())), amount, 0)

    def _address_registers(self) -> Formula:
        """An element that is loaded alone has a register, and two for its address."""
        threads = self._body.settings.warps * gpu.warp_size
        alone = (self._per_load(loop, lambda access: where(access.is_wide, 0, 1)) for loop in self._body.k_loops)
        return 3 * largest(alone) / threads

    def _programs_that_fit(self) -> Formula:
        registers = self._body.settings.warps * gpu.warp_size * minimum(self._e.registers, _MOST_REGISTERS)
        return build.op("floor", minimum(gpu.shared_bytes / self._t.shared_bytes, rate.registers / registers))


def _launch(traffic: Formula, cycles: Formula, busy: Formula, limits: Iterable[Limit]) -> Estimate:
    """`cycles` are the busiest SM's. The clock falls as the share of SMs that are `busy` rises."""
    memory = fitted.gemm_memory * traffic / rate.memory
    time = overlapped(in_microseconds(cycles) * (1 + fitted.gemm_throttle * busy), memory)
    return Estimate(_LAUNCH + time, (*limits, Limit("it reads and writes as fast as memory allows", memory)))


def likely_tiles(body: Contraction) -> Formula:
    """A segment's last tile of rows is half empty on average, and a segment with no rows has none."""
    s = body.settings
    if (segments := segments_of(body.rows.members[0])) is None:
        return build.as_float(footprint.tile_count(body, s.rows, s.columns))
    used = _used_share(body) * segments.count
    across = build.product(map(points, body.outer)) * cdiv(body.columns.length, s.columns)
    return maximum(used, segments.total / s.rows + used / 2) * across


def _used_share(body: Contraction) -> Formula:
    """The segments that have a row, if rows fall among them at random."""
    segments = segments_of(body.rows.members[0])
    return ONE if segments is None else 1 - build.op("exp", -segments.total / maximum(segments.count, 1))


def _traffic(body: Contraction, fusion: Fusion) -> Formula:
    """The bytes that cross to or from memory, if L2 serves every second use."""
    found: dict[Tensor, list[Load]] = {}
    for place in (each for each in fusion.accesses if len(each.axes) > 1):
        found.setdefault(place.tensor, []).append(place)

    def moved(tensor: Tensor, places: list[Load]) -> Formula:
        is_of_segment = body.owner in places[0].axes and body.rows.members[0] not in places[0].axes
        return if_present(tensor, distinct_bytes(tensor, places, fusion) * (_used_share(body) if is_of_segment else 1))

    return build.total(starmap(moved, found.items()))


def _narrow_cycles(access: TileAccess) -> Formula:
    """For one element. Each sector takes a turn of the L1 cache, however little of it is wanted."""
    return where(access.is_wide, 0, fitted.gemm_narrow_cycles + fitted.gemm_sector_cycles / access.run)
