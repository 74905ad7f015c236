"""The Hopper GEMM's epilogue, a piece of a subtile at a time."""

from dataclasses import replace

from kdsl.ir import ops
from kdsl.ir.statements import Evaluate, If, Statement, Store
from kdsl.ir.values import FALSE, NONE, ONE, TRUE, ZERO, Type, Value, lift, operator, symbol
from kdsl.lowering import memory, stores
from kdsl.lowering.casts import widened
from kdsl.lowering.gemm import axes
from kdsl.lowering.gemm.hopper.shared import Shared, Steps, part_constants
from kdsl.lowering.gemm.hopper.subtiles import Lookahead, Subtiles
from kdsl.lowering.gemm.mainloop import Totals, accumulator_type, define_total
from kdsl.lowering.gemm.portable import bind_tile_numbers, store_partials
from kdsl.lowering.gemm.redo import WHY_REDONE, without_false_nans
from kdsl.lowering.gemm.scheduler import Tile, is_split
from kdsl.lowering.parameters import INT, constant, descriptor, element_type, presence
from kdsl.lowering.scope import Scope
from kdsl.lowering.warp_specialisation import in_layout
from kdsl.schedules.contract.hopper.model import PART_SUFFIXES, STAGING_BUFFERS, TmaStore
from kdsl.schedules.contract.model import Axis
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import Load, Reduce
from kdsl.semantics.kernel import Equation

_LINE = 32  # elements that a prefetch is sure to bring


class Epilogue:
    def __init__(self, shared: Shared, subtiles: Subtiles) -> None:
        self._shared, self._subtiles, self._body, self._builder = shared, subtiles, shared.body, shared.scope.builder
        self._pieces = constant("PIECES", self._body.settings.pieces)
        widths = shared.gemm.geometry.pieces(self._body.settings.pieces)
        self._widths = part_constants("_PIECE", widths)
        self._shapes = subtiles.shapes("PIECE_", self._widths)
        counts = ((each + self._widths[0] - 1) // self._widths[0] for each in subtiles.widths)
        self._counts = self._builder.let("PIECE_COUNTS", lift(tuple(counts)))
        self._staging: dict[TmaStore, Value] = {}  # the shared memory from which TMA stores
        for store in filter(None, shared.gemm.stores):
            allocated = ops.effect("hopper.allocate_staging", shared.of_parts(_descriptors(store)[:STAGING_BUFFERS]))
            name = f"{store[0].view.tensor.name}_staging"
            self._staging[store] = self._builder.define(name, ops.choose(_exists(store), allocated, ()))

    def load_ahead(self, scope: Scope, tile: Tile) -> Lookahead:
        """Before the K loop: a bias or scales, each element in one thread, and a residual into L2."""
        gemm, count = self._shared.gemm, self._subtiles.count * self._pieces

        def piece_at(at: Value) -> Tile:
            return self._piece(tile, at // self._pieces, at % self._pieces)[0]

        def load_vectors(_: Value, at: Value) -> list[Value]:
            return [self._load_vector(scope.inner(), piece_at(at), *each) for each in gemm.vector_loads]

        for load in gemm.tile_loads:
            with self._builder.only_if(presence(load.tensor)), self._builder.loop("ahead", count, unroll=True) as at:
                self._prefetch(scope.inner(), piece_at(at), load)
        vectors = Lookahead(self._builder, count, load_vectors, "vectors")
        if gemm.vector_loads:
            vectors.fetch(ZERO)
        return vectors

    def _load_vector(self, scope: Scope, piece: Tile, load: Load, axis: Axis) -> Value:
        start, size = piece.along(axis is self._body.rows)
        lanes = start + ops.lanes(size, INT, layout=symbol("hopper.FLAT_LAYOUT"))
        axes.bind_axis(scope, axis, lanes, suffix="_ahead", pins=False)
        loaded = ops.load(*memory.access(scope, load), element_type(load.tensor.element))
        return ops.hinted(load.tensor.name, ops.choose(presence(load.tensor), loaded, 0))

    def _prefetch(self, scope: Scope, piece: Tile, load: Load) -> None:
        layout = symbol("hopper.COLUMN_LAYOUT")
        rows = axes.lanes(piece.row, piece.height, 0, layout)
        columns = piece.column + ops.lanes((piece.width + (_LINE - 1)) // _LINE, INT, 1, 2, layout) * _LINE
        for axis, lanes in ((self._body.rows, rows), (self._body.columns, columns)):
            axes.bind_axis(scope, axis, lanes, suffix="_line", pins=False)
        self._builder.call("kl.prefetch", *memory.access(scope, load))

    def _piece(self, tile: Tile, at: Value, number: Value) -> tuple[Tile, Value]:
        return self._subtiles.located(tile, at, self._shapes, number * self._widths[0])

    def run(self, outer: Scope, tile: Tile, totals: Totals, vectors: Lookahead, steps: Steps) -> None:
        """Narrow parts go first, so that the main part has only a short store to wait for."""
        body, builder, subtiles = self._body, self._builder, self._subtiles
        doubtful = [dot.matmuls[0] for dot in body.dots if body.may_hide_nan(dot)]
        has_nan = {each: builder.define("has_nan", ops.effect("hopper.has_nan", totals[each])) for each in doubtful}
        with builder.loop("subtile", subtiles.count - 1, -1, -1, unroll=True) as at:
            part = at % subtiles.parts
            count = ops.item(self._counts, part, Type())
            with builder.loop("piece", count, unroll=True) as number:
                scope, (piece, layout), values = outer.inner(), self._piece(tile, at, number), {}
                piece.bind(scope, body, FALSE, "_out", layout, pins=False)
                for place, (load, axis) in enumerate(self._shared.gemm.vector_loads):
                    self._spread(scope, load, axis, vectors.fetched(at * self._pieces + number, place), layout)
                for total, accumulators in totals.items():
                    type = Type(accumulator_type(body, total), (piece.height, piece.width), layout)
                    whole = ops.item(accumulators, at, Type())
                    values[total] = ops.call(type, "hopper.piece_of", whole, number, count, self._shared.swap)
                for total in doubtful:
                    values[total] = self._redone(scope, total, values[total], has_nan[total], steps)
                builder.when(
                    is_split(body),
                    lambda: store_partials(outer.inner(), body, piece, values, FALSE, layout),
                    lambda: self._store(scope.inner(), piece, values, layout, part, number),
                )

    def _redone(self, scope: Scope, total: Reduce, piece: Value, has_nan: Value, steps: Steps) -> Value:
        sums = self._builder.variable("sums", piece)
        with self._builder.only_if(has_nan, WHY_REDONE):
            bounds = steps.first, steps.end
            self._builder.assign(sums, without_false_nans(scope.inner(), steps.loop.axis, total, sums.value, bounds))
        return sums.value

    def _spread(self, scope: Scope, load: Load, axis: Axis, vector: Value, layout: Value) -> None:
        """Defines a load as a vector that was loaded ahead."""
        tensor, dimension = load.tensor, int(axis is self._body.columns)
        type = scope(axis.members[0]).type._replace(dtype=element_type(tensor.element))
        lanes = ops.call(type, "hopper.along_axis", ops.guarded(vector, presence(tensor)), dimension, layout)
        value = ops.choose(presence(tensor), widened(lanes, tensor.element), scope(load))
        scope.define(load, ops.named(tensor.name, value))

    def _store(self, scope: Scope, piece: Tile, totals: Totals, layout: Value, part: Value, number: Value) -> None:
        body, made = self._body, list[Statement]()
        bind_tile_numbers(scope, body, piece)
        for total, value in totals.items():
            define_total(scope, total, value)
        # Swapped accumulators would take an element at a time, and the other consumer's wgmmas hold up narrow loads.
        in_vectors = ops.either(self._shared.swap, self._shared.pingpong)
        for load in self._shared.gemm.tile_loads:
            inner = self._rebound(scope, piece, _in_vectors(piece, load.tensor.element))
            turned = widened(in_layout(memory.load_as_stored(inner, load), layout), load.tensor.element)
            scope.define(load, ops.choose(ops.both(in_vectors, presence(load.tensor)), turned, scope(load)))
        for equation, store in zip(body.equations, self._shared.gemm.stores, strict=True):
            scope.define(equation.value, scope.local(equation.value, equation.target.name))
            made.append(self._by_pointers(scope, equation, piece))
            if store is not None:
                found = ops.item(lift(_descriptors(store)), part, Type())
                staging = ops.item(self._staging[store], part % STAGING_BUFFERS, Type())
                # The store before may still run if it was another part's, which has the other buffer.
                pending = ops.choose(ops.both(number.eq(0), part + 1 < self._subtiles.parts), 1, 0)
                at = axes.coordinates(scope, store[0], piece.row, piece.column)
                value = ops.broadcast_to(stores.rounded(scope, equation), (piece.height, piece.width))
                copy = Evaluate(ops.effect("hopper.store_piece", found, at, value, staging, pending))
                made[-1] = If(_exists(store), [copy], [replace(made[-1], comment="")], comment=stores.comment(equation))
        self._builder.add(*stores.after_loads(scope, body.equations, made))

    def _by_pointers(self, scope: Scope, equation: Equation, piece: Tile) -> Statement:
        """In a layout of its own. An accumulator's has no wide vectors, and would store a row's result many times."""
        body = self._body
        spanned = [{*axis.members} <= set(equation.indices) for axis in (body.rows, body.columns)]
        reduced = ops.constexpr("hopper.reduced_layout", piece.height, piece.width, self._shared.swap, *spanned)
        layout = _in_vectors(piece, equation.target.element) if all(spanned) else reduced
        inner = self._rebound(scope, piece, layout)
        # A subscript or the predicate may depend on any of these.
        for node in (*body.totals, *body.tile_reductions, *body.row_reductions):
            inner.define(node, in_layout(scope(node), layout))
        pointers, mask = memory.access(inner, equation.destination, equation.indices, equation.predicate)
        pointers += ZERO if any(spanned) else ops.full((ONE, ONE), 0, INT, layout)
        value = in_layout(scope.spanning(stores.rounded(scope, equation), equation.indices), layout)
        store = Store(pointers, value, mask, equation.accumulates, comment=stores.comment(equation))
        return stores.only_if(presence(equation.target), store)

    def _rebound(self, scope: Scope, piece: Tile, layout: Value) -> Scope:
        piece.bind(inner := scope.inner(), self._body, FALSE, "_moved", layout, pins=False)
        return inner


def _descriptors(store: TmaStore) -> tuple[Value, ...]:
    """Each is None in a call that has no use for it."""
    parts = zip(store, PART_SUFFIXES, strict=False)
    return tuple(descriptor(each.view, each.when, suffix, TRUE)[0] for each, suffix in parts)


def _exists(store: TmaStore) -> Value:
    return operator("is not", _descriptors(store)[0], NONE)


def _in_vectors(piece: Tile, element: Element) -> Value:
    return ops.constexpr("hopper.vector_layout", piece.width, element_type(element))
