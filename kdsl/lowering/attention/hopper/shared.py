"""What the producer and the consumers of Hopper attention have in common."""

from __future__ import annotations

from dataclasses import dataclass

from kdsl.analysis.operands import element_in_attention
from kdsl.ir import ops
from kdsl.ir.values import FALSE, Operand, Value, Variable
from kdsl.lowering.attention.keys import KeyRange
from kdsl.lowering.parameters import INT, constant, element_type, flag, pointer
from kdsl.lowering.scope import Scope
from kdsl.lowering.warp_specialisation import Ring, allocate
from kdsl.schedules.stream.body import HopperStream, Piece, Pieces, Stream
from kdsl.schedules.stream.hopper import CONSUMERS, LOADING_SLOTS, QUERY_SLOTS, TMA_QUERIES, TMA_RESULT
from kdsl.schedules.stream.operand_types import OperandTypes, operand_types, stored_element
from kdsl.semantics import expr
from kdsl.semantics.expr import Expr, Load, Reduce, walk
from kdsl.semantics.formula import config, dtype, equal, type_name

BY_TMA = equal(config.loads, "tma")
_STEP_SLOTS = 8  # more than the producer can be ahead


@dataclass(frozen=True)
class Work:
    """A work descriptor: what the producer has found for a tile of rows. With no steps, it ends a round."""

    keys: KeyRange
    number: Value
    start: Value
    end: Value
    known: dict[Expr, Value]

    @property
    def fields(self) -> list[Value]:
        return list(dict.fromkeys((*self.keys.fields, self.number, self.start, self.end, *self.known.values())))

    def received(self, fields: list[Value]) -> Work:
        new = dict(zip(self.fields, fields, strict=True))
        known = {node: new[value] for node, value in self.known.items()}
        return Work(self.keys.replaced(new), new[self.number], new[self.start], new[self.end], known)


class OperandRing(Ring):
    """The ring that consumers read. If it `widens`, the producer fills it from the ring that it `loads`."""

    def __init__(self, shared: Shared, name: str, pieces: Pieces, dtype: Value, widens: Value) -> None:
        builder, stages = shared.scope.builder, constant("STAGES", config.stages)
        slots, readers = ops.choose(widens, LOADING_SLOTS, stages), ops.choose(widens, 1, shared.consumers)
        loaded_name = f"{name}_ring" if widens is FALSE else f"{name}_loaded"
        self.loaded = shared.ring(loaded_name, slots, shared.columns, pieces, readers, shared.tma)
        self.widens, self.variable = widens, self.loaded.variable
        self._builder, self._by_tma = builder, ops.choose(widens, True, shared.tma)
        if widens is not FALSE:
            own = ops.effect("hopper.make_wide_ring", self.loaded.variable, dtype, stages, shared.consumers)
            self.variable = builder.variable(f"{name}_ring", ops.choose(widens, own, self.loaded.variable))

    def widen(self, number: Operand) -> None:
        if self.widens is not FALSE:
            with self._builder.only_if(self.widens):
                self._builder.call("hopper.widen", self.loaded.variable, self.variable, number)


class Shared:
    """Allocates the work queue and the rings."""

    work: Work  # what the producer posts, once that has been lowered

    def __init__(self, scope: Scope, body: HopperStream) -> None:
        self.scope, self.body, self.stream, builder = scope, body, body.stream, scope.builder
        (self.product,), self.consumers = self.stream.products, constant("CONSUMERS", CONSUMERS)
        assert self.product.feature is not None
        self.feature, self.types = self.product.feature, operand_types(self.stream)
        self.dtype = _weights_type(body, self.types)
        self.tma_queries = constant("TMA_QUERIES", TMA_QUERIES) if body.query_tiles else FALSE
        self.tma_result = constant("TMA_RESULT", TMA_RESULT) if body.result_tile else FALSE
        self.may_leak = FALSE if self.stream.may_leak is expr.FALSE else constant("MAY_LEAK", self.stream.may_leak)
        self.tma = constant("TMA", BY_TMA) if body.tma_loads else FALSE
        self.rows, self.columns = scope.block(self.stream.row), scope.block(self.stream.column)
        self.redo_flags, self.known = pointer(body.redo_flags), known_to_producer(scope, self.stream)
        flags = None if self.may_leak is FALSE else ops.effect("hopper.make_flags", self.consumers)
        self.flags = builder.variable("flags", flags)
        self.queue = make_work_queue(scope, self.stream, self.known)
        # Under a block-sparse mask the producer also posts each step's tile of keys, and whether that needs the mask.
        step_queue = ops.effect("hopper.make_work_queue", INT, 2, _STEP_SLOTS) if self.stream.spans.blocks else None
        self.step_queue = builder.variable("step_queue", step_queue)
        query_slots = self.consumers * constant("QUERY_SLOTS", QUERY_SLOTS)
        self.q = self.ring("q_ring", query_slots, self.rows, body.queries, 1, self.tma_queries)
        query_type = element_type(stored_element(body.queries[0].operand))
        self.k = OperandRing(self, "k", body.keys, query_type, flag("WIDEN_K", self.types.widens_keys))
        self.v = OperandRing(self, "v", body.values, self.dtype, flag("WIDEN_V", self.types.widens_values))
        if body.result_tile is not None:
            element = element_type(body.result_tile.place.tensor.element)
            staging = allocate(self.consumers, element, self.rows, scope.block(self.feature))
            self.staging = builder.variable("staging", ops.choose(self.tma_result, staging, ()))

    def ring(self, name: str, slots: Value, rows: Value, pieces: Pieces, readers: Operand, by_tma: Value) -> Ring:
        tiles = [(element_type(stored_element(each.operand)), rows, width_of(each)) for each in pieces]
        return Ring(self.scope.builder, name, slots, tiles, readers, by_tma, has_last=width_of(pieces[-1]))

    def query_number(self, tile: Operand, consumer: Value) -> Value:
        """Each consumer's rows of a tile have a slot of their own."""
        return ops.hinted("query", self.consumers * tile + consumer)


def width_of(piece: Piece) -> Value:
    return constant(f"{piece.feature.name.upper()}_{'REST' if piece.is_rest else 'MAIN'}", piece.width)


def copy_layout(width: Value) -> Value:
    return ops.constexpr("hopper.copy_layout", width)


def make_work_queue(scope: Scope, stream: Stream, known: list[Expr]) -> Variable:
    fields = 3 + len(known) + 3 * len(stream.spans.looped) + bool(stream.spans.prepass)
    queue = ops.effect("hopper.make_work_queue", INT, max(8, 1 << (fields - 1).bit_length()))
    return scope.builder.variable("work_queue", queue)


def _weights_type(body: HopperStream, types: OperandTypes) -> Value:
    element = element_in_attention(body.values[0].operand)
    return element_type(element) if types.weights is type_name(element) else constant("WEIGHT", dtype(types.weights))


def known_to_producer(scope: Scope, stream: Stream) -> list[Expr]:
    """What the producer works out anyway, and a consumer would have to load: the batch indices, and some bounds."""
    interior = set(walk(*(bound for span in stream.spans.inner for bound in (span.lo, span.hi))))
    bounds = walk(stream.row.hi, *(bound for span in stream.spans.looped for bound in (span.lo, span.hi)))
    scalars = (n for n in bounds if n.types == expr.INT and n.axes.isdisjoint(scope.launch.tiling.dimensions))
    return [*stream.batch, *(n for n in scalars if isinstance(n, Load) or (isinstance(n, Reduce) and n in interior))]
