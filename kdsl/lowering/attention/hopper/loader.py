"""The producer's steps through the keys.

Part of each step is put off until the next step's keys are on their way, even if those are another tile's. A consumer
wants its values with those keys, and so the producer finds the next tile while it would otherwise wait for a slot.
"""

from kdsl.ir import ops
from kdsl.ir.values import FALSE, I64, TRUE, Operand, Type, Value, Variable
from kdsl.lowering.attention.hopper.shared import BY_TMA, Shared
from kdsl.lowering.attention.hopper.tiles import descriptor_of, first_feature, gather
from kdsl.lowering.attention.keys import tma_rows
from kdsl.lowering.parameters import constant, stride
from kdsl.lowering.scope import Scope
from kdsl.lowering.warp_specialisation import Ring
from kdsl.schedules.stream.body import Piece, Pieces
from kdsl.schedules.stream.hopper import QUERY_SLOTS

_Place = tuple[Value, Value, Value]  # of a tile for TMA: its batch element's offset, its first key, and their end


class Loader:
    def __init__(self, shared: Shared) -> None:
        self._shared, self._stream, self._builder = shared, shared.stream, shared.scope.builder
        self._widens = ops.either(shared.k.widens, shared.v.widens)
        # With one slot, the next queries have to wait until the last values are wanted.
        has_two_slots = constant("QUERY_SLOTS", QUERY_SLOTS) > 1
        self._delays_values = ops.both(shared.tma, ops.negated(self._widens), has_two_slots)
        self.step = self._builder.variable("steps_done", 0)
        self.carries: list[Variable] = [self.step]
        if self._widens is not FALSE or self._delays_values is not FALSE:
            self._is_behind = self._builder.variable("is_behind", False)
            self.carries.append(self._is_behind)
        if self._delays_values is not FALSE:
            self._place = [self._builder.variable(f"v_{name}", ops.cast(0, I64)) for name in ("offset", "start", "end")]
            self.carries += self._place

    def take_step(self, outer: Scope, redo: Value, first_row: Value, start: Value, end: Value) -> None:
        scope, shared, builder = outer.inner(), self._shared, self._builder
        # Conditions that the bounds of a run of rows do not capture are taken from its first row's mask.
        is_masked = redo if self._stream.leaves_row_tests else FALSE
        builder.pin(start, end)
        builder.when(
            ops.both(shared.tma, ops.negated(is_masked)),
            lambda: self._by_tma(scope, start, end),
            lambda: self._by_pointers(scope, is_masked, first_row, start, end),
        )
        if self._widens is not FALSE:
            with builder.only_if(self._widens):
                self._widen()
                builder.assign(self._is_behind, True)
        builder.assign(self.step, self.step + 1)

    def catch_up(self) -> None:
        """At the end of a round."""
        if self._widens is not FALSE:
            with self._builder.only_if(self._widens):
                self._widen()
        if self._delays_values is not FALSE:
            with self._builder.only_if(self._delays_values):
                self._load_earlier_values()
        if len(self.carries) > 1:
            self._builder.assign(self._is_behind, False)

    def _widen(self) -> None:
        with self._builder.only_if(self._is_behind.value):
            self._shared.k.widen(self.step - 1)
            self._shared.v.widen(self.step - 1)

    def _load_earlier_values(self) -> None:
        offset, start, end = (each.value for each in self._place)
        with self._builder.only_if(self._is_behind.value):
            self._tma_load(self._shared.v.loaded, self.step - 1, self._shared.body.values, (offset, start, end))

    def _by_tma(self, scope: Scope, start: Value, end: Value) -> None:
        shared, builder = self._shared, self._builder

        def places_of(pieces: Pieces) -> list[_Place]:
            found = (tma_rows(scope, shared.body.tma_loads[each.operand], start, end) for each in pieces)
            return [(offset, first, last) for offset, _, first, last in found]

        def later() -> None:
            self._load_earlier_values()
            for variable, value in zip(self._place, values, strict=True):
                builder.assign(variable, ops.cast(value, I64))
            builder.assign(self._is_behind, True)

        self._tma_load(shared.k.loaded, self.step, shared.body.keys, *places_of(shared.body.keys))
        values = places_of(shared.body.values)[0]
        builder.when(
            self._delays_values, later, lambda: self._tma_load(shared.v.loaded, self.step, shared.body.values, values)
        )

    def _tma_load(self, ring: Ring, number: Operand, pieces: Pieces, *places: _Place) -> None:
        """The last place serves the pieces that are left."""
        sources = (self._tma_source(each, places[min(at, len(places) - 1)]) for at, each in enumerate(pieces))
        descriptors, coordinates = zip(*sources, strict=True)
        ring.tma_load(number, descriptors, coordinates)

    def _tma_source(self, piece: Piece, place: _Place) -> tuple[Value, Value]:
        """The piece's descriptor and coordinates."""
        load, (offset, start, end) = self._shared.body.tma_loads[piece.operand], place
        found, tensor = descriptor_of(piece, load.view, BY_TMA, self._shared.tma), load.view.tensor
        step = stride(tensor, load.dimension)
        at = ops.call(Type(), "kl.clipped_rows", found, offset, step, start, end, first_feature(piece))
        return found, ops.hinted(f"{tensor.name}{'_rest' * piece.is_rest}_at", at)

    def _by_pointers(self, scope: Scope, is_masked: Value, first_row: Value, start: Value, end: Value) -> None:
        shared, stream = self._shared, self._stream

        def is_seen(inner: Scope) -> Value:
            return TRUE if is_masked is FALSE else ops.choose(is_masked, self._seen_by(inner, first_row, end), True)

        operands = (shared.k.loaded, shared.body.keys, lambda _: TRUE), (shared.v.loaded, shared.body.values, is_seen)
        for ring, pieces, is_wanted in operands:
            with ring.gathering(self.step, FALSE if is_masked is FALSE else shared.tma):
                for at, piece in enumerate(pieces):
                    gather(scope, ring.tile(self.step, at), piece, stream.key, start, end, stream.live, is_wanted)

    def _seen_by(self, scope: Scope, row: Value, end: Value) -> Value:
        stream = self._stream
        scope.bind(stream.row, row, row >= 0)
        scope.bind(stream.column, scope(stream.key), scope.masks[stream.key])
        scope.define(stream.end, end)
        return ops.named("is_seen", scope.mask((), [stream.mask]))
