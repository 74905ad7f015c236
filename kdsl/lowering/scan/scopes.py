"""How the tiles of one chunk are loaded, multiplied and stored: in Triton, or in Gluon on Hopper."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Self, cast

from kdsl.ir import ops
from kdsl.ir.statements import Store
from kdsl.ir.values import F32, ONE, TRUE, ZERO, Type, Value, Variable, lift
from kdsl.lowering import dots, memory, stores
from kdsl.lowering import warp_specialisation as ws
from kdsl.lowering.parameters import INT, constant, element_type, presence
from kdsl.lowering.scan import chunking, program, views
from kdsl.lowering.scope import Scope
from kdsl.schedules.scan.fetching import Fetched, slot_count
from kdsl.schedules.scan.matrix import Matrix
from kdsl.schedules.scan.sweep import Sweep
from kdsl.schedules.stream.body import TmaLoad
from kdsl.schedules.tma import View
from kdsl.semantics import expr
from kdsl.semantics.expr import Index, Load, Reduce, loads_in
from kdsl.semantics.formula import Formula, minimum
from kdsl.semantics.kernel import Equation


class GluonScope(Scope):
    """Its lanes have a layout. Without one, it serves Triton."""

    layout: Value | None = None

    def __init__(self, scope: Scope) -> None:
        vars(self).update(vars(scope))

    def inner(self) -> Self:
        return cast(Self, super().inner())

    def lanes(self, index: Index, layout: Value | None = None) -> Value:
        return super().lanes(index, layout or self.layout)


class ChunkScope(GluonScope):
    def at_chunk(self, sweep: Sweep, number: Value) -> Self:
        return chunking.with_lanes(self, sweep, number)

    @contextmanager
    def blocks(
        self, rows: Index, block: Formula, carries: Iterable[Variable], depth: Value | None = None
    ) -> Iterator[tuple[Self, Value]]:
        """A loop over a held index, with each block's first lane. Its masks are too large to be hoisted."""
        inner = self.inner()
        inner.launch = replace(self.launch, tiles={**self.launch.tiles, rows: block})
        bounds = 0, self.block(rows), inner.block(rows)
        with self.builder.loop("first", *bounds, carries=carries, num_stages=depth, disable_licm=True) as first:
            inner.tile_starts[rows] = self(rows.lo) + first
            inner.bind_lanes(rows, inner.tile_starts[rows] + inner.lanes(rows), self(rows.hi))
            yield inner, first

    def store(self, equation: Equation) -> None:
        program.add_stores(self, (equation,))

    def add_up(self, totals: Iterable[Reduce]) -> None:
        """Works these out here, while their indices are whole."""
        self.builder.pin(*map(self, totals))

    def close(self) -> None:
        """As the program ends."""

    def as_stored(self, load: Load) -> Value:
        return ops.named(load.tensor.name, memory.load_as_stored(self, load))

    def checkpoint(self, load: Load, matrix: Matrix) -> Value:
        """Transposed, so that a vector with a row for each step is its left operand."""
        inner, dimensions = self.inner(), {matrix.columns: 0, matrix.rows: 1}
        inner.launch = replace(self.launch, tiling=replace(self.launch.tiling, dimensions=dimensions))
        program.bind_whole(inner, matrix.columns)
        return inner.as_stored(load)

    def zeros(self, *shape: Value) -> Value:
        return ops.full(shape, 0, F32, self.layout)

    def transposed(self, vector: Value) -> Value:
        return ops.transposed(vector)

    def dot(self, a: Value, b: Value, total: Value | None, precision: Value, dtype: Value | None = None) -> Value:
        """With its operands rounded, if a type is given."""
        return dots.dot(rounded(a, dtype), rounded(b, dtype), total, precision)

    def pointers(self, first: Value, strides: tuple[Value, ...], shape: tuple[Value, ...]) -> Value:
        lanes = (ops.lanes(count, INT, at, 2, self.layout) for at, count in enumerate(shape))
        return ops.hinted("ptrs", sum((each * stride for each, stride in zip(lanes, strides, strict=True)), first))

    def store_tile(self, first: Value, strides: tuple[Value, Value], tile: Value, shape: tuple[Value, Value]) -> None:
        self.builder.add(Store(self.pointers(first, strides, shape), ops.broadcast_to(tile, shape), TRUE))


def rounded(tile: Value, dtype: Value | None) -> Value:
    return tile if dtype is None or tile.type.dtype is dtype else tile.to(dtype)


class HopperScope(ChunkScope):
    """A tile that TMA has loaded goes to a dot from shared memory, and comes to registers only for other work."""

    _sweep: Sweep
    _number: Value  # of its chunk

    def __init__(self, scope: Scope, fetched: Fetched) -> None:
        super().__init__(scope)
        self._fetched, self._matrix, warps = fetched, fetched.matrix, constant("WARPS", scope.launch.warps)
        width = constant("WIDTH", minimum(fetched.block, 64) * 4 // scope.launch.warps)
        self.layout = ops.named("LAYOUT", ops.constexpr("hopper.chunk_layout", width, warps))
        self._by_rows = ops.named("BY_ROWS", ops.constexpr("hopper.rows_layout", warps))
        self._slots = constant("SLOTS", slot_count(scope.launch, fetched))
        self._is_whole = fetched.block is scope.launch.tiles[self._matrix.rows]
        self._groups: dict[str, Mapping[Load, TmaLoad | View]] = {
            "values": fetched.values,
            "keys": fetched.keys,
            "checkpoints": fetched.checkpoints,
        }
        self._rings: dict[str, ws.Ring] = {}
        self._tiles: dict[Load, Value] = {}
        self._operands: dict[Value, Value] = {}  # where each of those is in shared memory
        self.builder.pin(self.layout, self._by_rows)

    def at_chunk(self, sweep: Sweep, number: Value) -> Self:
        scope = super().at_chunk(sweep, number)
        scope._sweep, scope._number = sweep, number
        for name, group in ((name, group) for name, group in self._groups.items() if group):
            slots = ONE if name == "values" else self._slots
            scope._rings[name] = ws.Ring(
                self.builder, name, slots, (views.buffer(slots, _view(e)) for e in group.values()), 1
            )
        self.builder.call("hopper.synchronise")
        scope._fetch(ZERO, ["values"])
        with self.builder.loop("slot", self._slots, unroll=True) as slot:
            scope._fetch(slot, ["keys", "checkpoints"])
        scalars = (
            e for e in loads_in(*self.launch.fusion.derived) if sweep.time in e.axes and e.axes <= self._matrix.outer
        )
        self.builder.pin(*map(scope, scalars))  # so that they arrive meanwhile
        scope._take(ZERO, ["values", *["keys"] * self._is_whole])
        return scope

    def _fetch(self, block: Value, names: Iterable[str]) -> None:
        bounds, first = chunking.bounds(self, self._sweep, self._number), block * constant("BLOCK", self._fetched.block)

        def coordinates(access: Load, view: TmaLoad | View) -> Value:
            if isinstance(view, TmaLoad):
                return views.rows_at(self, view, bounds, first)
            return lift((views.tile_number(self, access, ZERO, -2), ZERO, first))

        for name in (each for each in names if each in self._rings):
            group = self._groups[name]
            descriptors = tuple(views.descriptor_of(_view(each)) for each in group.values())
            self._rings[name].tma_load(block, descriptors, tuple(coordinates(*each) for each in group.items()))

    def _take(self, block: Value, names: Iterable[str]) -> None:
        self._tiles, matrix = dict(self._tiles), self._matrix
        for name in (each for each in names if each in self._rings):
            self._rings[name].wait(block)
            slot = self.builder.define(f"{name}_slot", self._rings[name].tiles(block))
            for at, load in enumerate(self._groups[name]):
                sides = (each for each in (matrix.time, matrix.columns, matrix.rows) if each in load.axes)
                type = Type(element_type(load.tensor.element), tuple(map(self.block, sides)), self.layout)
                shared = ops.item(slot, at, Type())
                tile = self._tiles[load] = ops.named(load.tensor.name, ops.read(type, ".load", shared, self.layout))
                self._operands |= {tile: shared, ops.transposed(tile): ws.transposed(shared)}
                self.define(load, tile.to(F32))

    @contextmanager
    def blocks(
        self, rows: Index, block: Formula, carries: Iterable[Variable], depth: Value | None = None
    ) -> Iterator[tuple[Self, Value]]:
        names = [each for each in ("keys", "checkpoints") if each in self._rings]
        with super().blocks(rows, block, carries) as (inner, first):
            number = self.builder.let("block", first // inner.block(rows))
            inner._take(number, names)
            yield inner, first
            count = self.block(rows) // inner.block(rows)
            with self.builder.only_if(ops.both(self._slots < count, number + self._slots < count)):
                self.builder.call("hopper.synchronise")
                for name in names:
                    self._rings[name].release(number)
                self._fetch(number + self._slots, names)

    def add_up(self, totals: Iterable[Reduce]) -> None:
        """Rows that come in blocks are loaded whole once more, in a layout that suits that."""
        program.bind_held(wide := self._in_rows())
        for total in totals:
            if not self._is_whole and any(each in self._fetched.keys for each in loads_in(total)):
                column = self.spanning(self.zeros(ONE, ONE), total.axes)
                self.define(total, ops.named("total", ops.call(column.type, "kl.laid_out_as", wide(total), column)))
            self.builder.pin(self(total))

    def store(self, equation: Equation) -> None:
        """In a wgmma's layout, a thread would store only two elements at a time."""
        rows, place = self._matrix.rows, equation.destination
        is_plain = equation.predicate is expr.TRUE and equation.target.role in ("scratch", "output")
        if rows not in equation.indices or equation.accumulates or not is_plain:
            super().store(equation)
            return
        wide = self._in_rows()
        wide.bind_lanes(rows, self.tile_starts[rows] + wide.lanes(rows), self(rows.hi))
        pointers, mask = memory.access(wide, place, equation.indices)
        tile = self.spanning(stores.rounded(self, equation), equation.indices)
        moved = ws.in_layout(tile, self._by_rows)
        with self.builder.only_if(presence(equation.target)):
            self.builder.add(Store(pointers, moved, mask, comment=stores.comment(equation)))

    def _in_rows(self) -> ChunkScope:
        """For the same chunk, in a layout that suits loads and stores."""
        wide = ChunkScope(self).inner()
        wide.layout, wide.values = self._by_rows, {node: each for node, each in self.values.items() if not each.shape}
        return wide.at_chunk(self._sweep, self._number)

    def close(self) -> None:
        for ring in self._rings.values():
            self.builder.call("hopper.close_ring", ring.variable)

    def as_stored(self, load: Load) -> Value:
        return self._tiles.get(load) or super().as_stored(load)

    def checkpoint(self, load: Load, matrix: Matrix) -> Value:
        return self._tiles[load]

    def transposed(self, vector: Value) -> Value:
        return ops.call(Type(F32, vector.shape[::-1], self.layout), "kl.transposed", vector)

    def dot(self, a: Value, b: Value, total: Value | None, precision: Value, dtype: Value | None = None) -> Value:
        operands = (self._operands.get(each) or rounded(each, dtype) for each in (a, b))
        type = Type(F32, (a.shape[0], b.shape[1]), self.layout)
        return ops.call(type, "kl.wgmma_now", *operands, lift(total), self.layout)

    def store_tile(self, first: Value, strides: tuple[Value, Value], tile: Value, shape: tuple[Value, Value]) -> None:
        self.builder.call("hopper.store_tile", first, strides[0], tile)


def _view(access: TmaLoad | View) -> View:
    return access.view if isinstance(access, TmaLoad) else access
