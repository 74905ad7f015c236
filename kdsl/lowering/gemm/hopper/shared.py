"""What a Hopper GEMM's producer and consumers have in common: the ring, and the order of tiles and steps."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import NamedTuple

from kdsl.ir import ops
from kdsl.ir.values import FALSE, ONE, Syntax, Type, Value, Variable, lift, symbol
from kdsl.lowering.gemm import axes
from kdsl.lowering.gemm.scheduler import Tile, TileScheduler, is_split, split_count, split_range
from kdsl.lowering.memory import align_rows
from kdsl.lowering.parameters import INT, constant, element_type, flag, pointer, presence
from kdsl.lowering.scope import Scope
from kdsl.schedules.contract.hopper.model import CONSUMERS, PART_SUFFIXES, Buffer, HopperGemm, Operand, Sum
from kdsl.schedules.contract.model import Axis, BlockLoop, KLoop
from kdsl.schedules.contract.packing import LaneGroup
from kdsl.schedules.contract.wave_tail import backs_up
from kdsl.semantics import expr, formula
from kdsl.semantics.expr import Expr, conjuncts
from kdsl.semantics.formula import Formula


class Steps(NamedTuple):
    """A tile's range along K, in terms or else in blocks, and how many of them a step takes."""

    first: Value
    end: Value
    size: Value
    loop: KLoop

    @property
    def range(self) -> tuple[Value, Value, Value]:
        return self.first, self.end, self.size


def part_constants(name: str, values: Sequence[Formula]) -> tuple[Value, ...]:
    prefixes = (each.upper().lstrip("_") or "MAIN" for each in PART_SUFFIXES)
    return tuple(constant(prefix + name, value) for prefix, value in zip(prefixes, values, strict=False))


class Shared:
    def __init__(self, scope: Scope, gemm: HopperGemm) -> None:
        self.scope, self.gemm, self.body = scope, gemm, gemm.contraction
        s, builder = self.body.settings, scope.builder
        self.depth = axes.block_of(self.body.k_loops[-1].axis, s.depth)
        in_registers = gemm.in_registers
        self.swap = lift(not in_registers[0].is_left) if in_registers else constant("SWAP", s.swap)
        self.pingpong = flag("PINGPONG", gemm.geometry.pingpong)
        self.parts = constant("PARTS", gemm.geometry.parts)
        self.widths = part_constants("", gemm.geometry.widths)
        self.joined, self._stages = flag("JOINED", gemm.is_joined), constant("STAGES", s.stages)
        self.tiles = {buffer: self._allocate(buffer, operand) for buffer, operand in gemm.allocated.items()}
        sources = not gemm.operands[0].is_gathered, gemm.gathers
        buffers, readers = reduce(Value.__add__, self.tiles.values()), ops.choose(self.pingpong, 1, CONSUMERS)
        ring = ops.effect("hopper.make_operand_ring", buffers, self._stages, *sources, readers)
        self.ring = builder.variable("ring", ring)
        self.tiles |= {each: self._take_over(each, host) for each, host in gemm.hosts.items() if each != host}
        self.splits_f32 = flag("SPLITS_F32", gemm.splits_f32)
        if self.splits_f32 is not FALSE:
            errors = ops.effect("hopper.make_error_ring", self.second_tiles)
            self.errors = builder.define("errors", ops.choose(self.splits_f32, errors, ()))
        self.permutes = flag("PERMUTES", gemm.permutes)
        if self.permutes is not FALSE:
            permuted = ops.effect("hopper.make_permuted_ring", self.ring)
            self.permuted = builder.define("permuted", ops.choose(self.permutes, permuted, ()))
        if gemm.tile_counter is not None:
            queue = ops.effect("hopper.make_tile_queue", INT, CONSUMERS)
            self._queue = builder.define("queue", ops.choose(presence(gemm.tile_counter), queue, ()))

    def _allocate(self, buffer: Buffer, operand: Operand) -> Value:
        shape = self.sizes(buffer), self.depth_of(buffer), self.transposed(buffer)
        joined = ops.both(self.joined, ops.negated(self.is_first(operand)))
        allocated = ops.effect("hopper.allocate_parts", element_type(buffer.element), self._stages, *shape, joined)
        return self.scope.builder.define(f"{buffer.load.tensor.name}_tiles", allocated)

    def _take_over(self, buffer: Buffer, host: Buffer) -> Value:
        turned = self.transposed(buffer).ne(self.transposed(host))
        views = ops.call(Type(), "hopper.take_over", self.tiles[host], turned)
        return self.scope.builder.define(f"{buffer.load.tensor.name}_tiles", views)

    def _allocated_for(self, is_left: bool) -> list[Buffer]:
        return [buffer for buffer, each in self.gemm.allocated.items() if each.is_left == is_left]

    @property
    def second_tiles(self) -> Value:
        """All that wgmma's second operands have."""
        sides = (reduce(Value.__add__, (self.tiles[e] for e in self._allocated_for(each))) for each in (True, False))
        return ops.choose(self.swap, *sides)

    def error_in_slot(self, total: Sum, step: Value) -> Value:
        """What tf32 loses of a sum's second operand."""
        hosts = ((each.is_left, self.gemm.hosts[each.buffers[0]]) for each in (total.left, total.right))
        place = ops.choose(self.swap, *(self._allocated_for(is_left).index(host) for is_left, host in hosts))
        return ops.call(Type(), "hopper.slot", self.errors, step, place)

    def is_first(self, operand: Operand) -> Value:
        return ops.negated(self.swap) if operand.is_left else self.swap

    def block(self, operand: Operand) -> Value:
        """The tile's size along the operand's own axis."""
        body, s = self.body, self.body.settings
        return axes.block_of(body.rows, s.rows) if operand.is_left else axes.block_of(body.columns, s.columns)

    def of_parts(self, values: Sequence[Value], operand: Operand | None = None) -> Value:
        """Those of the parts that an operand has, or else the second."""
        count = self.parts if operand is None else ops.choose(self.is_first(operand), 1, self.parts)
        return lift(tuple(values[:1])) if count is ONE else Syntax(Type(), (lift(tuple(values)), count), "{}[:{}]")

    def sizes(self, buffer: Buffer) -> Value:
        operand = self.gemm.buffers[buffer]
        whole = self.block(operand) // buffer.fields
        return ops.choose(self.is_first(operand), (whole,), self.of_parts(self.widths))

    def depth_of(self, buffer: Buffer) -> Value:
        return self.depth if buffer.words is None else self.depth // self.scope(buffer.words.run)

    def transposed(self, buffer: Buffer) -> Value:
        return flag(f"{buffer.load.tensor.name.upper()}_TRANSPOSED", buffer.transposed)

    @contextmanager
    def each_tile(self, scope: Scope, turn: Variable | None = None) -> Iterator[tuple[Tile, list[Steps], Variable]]:
        """Loops over this program's tiles. Gives each, its steps in each K loop, and the count of steps so far.

        A consumer has a `turn`, which counts the tiles.
        """
        body, s, builder = self.body, self.body.settings, scope.builder
        if self.gemm.gathers:
            align_rows(scope)
        splits = ops.named("parts", ops.choose(is_split(body), split_count(body), ONE))
        scheduler = TileScheduler(scope, body, s.rows, s.columns, splits, symbol("hopper.FLAT_LAYOUT"))
        step = builder.variable("step", 0)
        # A block's scale must cover the subtile, and a transposed tile must start on a multiple of 16 bytes.
        may_move = not (body.block_loops or self.gemm.in_registers or body.tile_reductions)
        backs_left = backs_up(body) & formula.equal(body.columns.length % 8, 0) if may_move else expr.FALSE
        with self._tile_numbers(self.uniform(scheduler.count, "tiles"), step, turn) as at, ExitStack() as conditions:
            tile = scheduler.locate(scope, at, constant("GROUP", s.group), backs_up(body), backs_left)
            if body.domain is not expr.TRUE:
                why = "A tile with nothing to store loads no operand."
                conditions.enter_context(builder.only_if(self._in_any_lane(scope, tile, conjuncts(body.domain)), why))
            yield tile, [self._steps(scope, tile, *each) for each in zip(body.loops, body.k_loops, strict=True)], step

    @contextmanager
    def _tile_numbers(self, count: Value, step: Variable, turn: Variable | None) -> Iterator[Value]:
        builder, counter, first = self.scope.builder, self.gemm.tile_counter, ops.program_id(INT)
        carries = [step, turn] if turn else [step]
        if counter is None:
            with builder.loop("tile", first, count, ops.PROGRAMS, carries=carries, hoists=False) as at:
                yield at
            return
        tile, taken = builder.variable("tile", first), builder.variable("taken", 0)
        with builder.loop_while(lambda: tile < count, [*carries, tile, taken]):
            yield tile.value
            known = self._queue, taken, tile
            if turn:
                following = ops.effect("hopper.follow_tile", *known, type=Type(INT))
            else:
                following = ops.effect("hopper.take_tile", *known, pointer(counter, exists=True), type=Type(INT))
            builder.assign(tile, following)
            builder.assign(taken, taken + 1)

    def _with_lanes(self, outer: Scope, tile: Tile) -> Scope:
        """It has whole powers of two, which may be more than the tile."""
        body, s, scope = self.body, self.body.settings, outer.inner()
        sizes = zip((body.rows, body.columns), (s.rows, s.columns), strict=True)
        height, width = (constant(f"{e.name.upper()}_LANES", formula.next_power_of_2(size)) for e, size in sizes)
        layout = ops.constexpr("hopper.vector_layout", 16, INT)
        Tile(tile.row, tile.column, height, width, tile.split).bind(scope, body, FALSE, "_lanes", layout, pins=False)
        return scope

    def _in_any_lane(self, scope: Scope, tile: Tile, conditions: Sequence[Expr]) -> Value:
        return axes.in_any_lane(self._with_lanes(scope, tile), (self.body.rows, self.body.columns), conditions)

    def _steps(self, scope: Scope, tile: Tile, loop: KLoop | BlockLoop, k_loop: KLoop) -> Steps:
        """It has none if no result of the tile uses the sums."""
        if isinstance(loop, BlockLoop):
            lo, hi, size = scope(loop.index.lo), scope(loop.index.hi), ONE
        else:
            lo, hi = axes.narrowed_range(self._with_lanes(scope, tile), self.body, loop, *map(scope, loop.axis.bounds))
            size = self.depth
        if conditions := [each for each in conjuncts(loop.needed) if not each.is_static]:
            hi = ops.where(self._in_any_lane(scope, tile, conditions), hi, lo)
        name = k_loop.axis.name if self.body.loops[1:] else "k"
        first, end = split_range(scope, self.body, tile, name, lo, hi, size)
        first = self.uniform(first, f"{name}_lo") if k_loop.axis.is_ragged else first  # which would hide its alignment
        return Steps(first, self.uniform(end, f"{name}_hi"), size, k_loop)

    def uniform(self, value: Value, name: str) -> Value:
        """For a number that loops or branches depend on, and that ragged ranges make depend on a load."""
        if self.gemm.tile_counter is None:
            return value
        return self.scope.builder.define(name, ops.effect("hopper.uniform", value, type=value.type))

    @contextmanager
    def each_step(self, scope: Scope, steps: Steps, step: Variable) -> Iterator[Value]:
        """Loops over a tile's steps along K. Gives each one's first term, or its block."""
        with scope.builder.loop("k_tile", *steps.range, carries=[step]) as at:
            for loop in self.body.block_loops:
                scope.bind(loop.index, at)
            yield at
            scope.builder.assign(step, step + 1)

    def bind_terms(
        self, scope: Scope, summed: Axis, group: LaneGroup | None, term: Value, layout: Value, even: Value = FALSE
    ) -> None:
        """A lane for each term of a step, or for each of some equal stretches that lie within a group's runs."""
        if group is None:
            axes.bind_axis(scope, summed, axes.lanes(term, self.depth, 1, layout), even, is_summed=True, pins=False)
            return
        count = scope.block(group.coarse)
        starts = scope(group.base) + term + ops.lanes(count, INT, 1, 2, layout) * (self.depth // count)
        scope.bind_lanes(group.coarse, starts // axes.run_of(scope, group), scope(group.coarse.hi))

    def bind_own(self, scope: Scope, operand: Operand, lanes: Value, suffix: str) -> None:
        """Binds an operand's own axis, and for each lane the words that are packed along it."""
        axes.bind_axis(scope, operand.own, lanes, suffix=suffix, pins=False)
        for group in operand.words:
            words = (scope(group.base) + scope(group.fine)) // axes.run_of(scope, group)
            scope.bind_lanes(group.coarse, words, scope(group.coarse.hi))

    def wait_full(self, step: Value) -> None:
        self.scope.builder.call("hopper.wait_full", self.ring, step, not self.gemm.gathers)
        if self.permutes is not FALSE:
            with self.scope.builder.only_if(self.permutes):
                self.scope.builder.call("hopper.wait_full", self.permuted, step, True)

    def first_operand(self, buffer: Buffer, step: Value, start: Value) -> Value:
        place = step, self.tiles[buffer], start, self.transposed(buffer)
        if buffer.fields > 1:
            return self.call("first_words", *place, lift(buffer.fields))
        return self.call("first_operand", *place)

    def whole_words(self, buffer: Buffer, step: Value, start: Value, type: Type) -> Value:
        place = step, self.tiles[buffer], start, self.transposed(buffer)
        return ops.effect("hopper.whole_words", self.ring, *place, type=type)

    def parts_in_slot(self, buffer: Buffer, step: Value) -> Value:
        return self.call("parts_in_slot", step, self.tiles[buffer], self.sizes(buffer))

    def call(self, function: str, step: Value, *arguments: Value) -> Value:
        """Of a helper that takes the ring and a step's number first."""
        return ops.call(Type(), f"hopper.{function}", self.ring, step, *arguments)
