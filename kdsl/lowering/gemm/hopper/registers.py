"""An operand that a consumer works out in registers, such as weights that it unpacks and scales."""

from kdsl.analysis.operands import element_in_dot
from kdsl.ir import ops
from kdsl.ir.values import FALSE, Type, Value, lift
from kdsl.lowering import memory
from kdsl.lowering.casts import widened
from kdsl.lowering.gemm import axes, operands
from kdsl.lowering.gemm.hopper.shared import Shared
from kdsl.lowering.gemm.hopper.subtiles import Lookahead, Subtiles
from kdsl.lowering.gemm.packed import AsStored
from kdsl.lowering.gemm.scheduler import Tile
from kdsl.lowering.parameters import element_type, presence
from kdsl.lowering.scope import Scope
from kdsl.schedules.contract.hopper.model import WGMMA_ROWS, Operand
from kdsl.schedules.contract.packing import LaneGroup
from kdsl.semantics.expr import Load

_ROWS = lift(WGMMA_ROWS)


class RegisterOperand:
    """For one tile, in a loop that takes `count` steps at a time. Each step is a chunk of its iteration."""

    def __init__(
        self, operand: Operand, shared: Shared, subtiles: Subtiles, scope: Scope, tile: Tile, count: Value
    ) -> None:
        self._shared, self._subtiles, self._operand, self._scope = shared, subtiles, operand, scope
        self._start = tile.row if operand.is_left else tile.column
        self.ahead = (
            Lookahead(scope.builder, count * subtiles.stacked, self._side_loads) if operand.side_loads else None
        )

    def value(self, step: Value, start: Value, chunk: Value, stack: Value, other: Operand) -> Value:
        """In the type of the other operand. The iteration's terms are those from `start`."""
        shared, operand, term = self._shared, self._operand, start + chunk * self._shared.depth
        scope = self._bound(term, stack, None, axes.is_even(operand.summed, shared.body.settings.depth))
        for buffer in operand.buffers:
            tile = shared.first_operand(buffer, step, self._subtiles.start(stack))
            type = self._type(buffer.load, shared.depth_of(buffer))
            read = ("hopper.load_words", tile, shared.depth) if buffer.fields > 1 else (".load", tile, type.layout)
            words = shared.whole_words(buffer, step, self._subtiles.start(stack), type)
            loaded = ops.choose(shared.permutes, words, ops.effect(*read, type=type))
            _define(scope, buffer.load, scope.builder.define(buffer.load.tensor.name, loaded))
        for number, (load, group) in enumerate(operand.side_loads):
            assert self.ahead is not None
            count = self._count(group)
            if group is not None:
                shared.bind_terms(scope, operand.summed, group, term, self._layout(count))
            _define(
                scope, load, self.ahead.item(chunk * self._subtiles.stacked + stack, number, self._type(load, count))
            )
        tile = operands.load(scope, operand.factor, operand.own, operand.summed, (), FALSE)
        element = element_in_dot(other.factor.value)
        is_widened = element_in_dot(operand.factor.value) != element
        return ops.apply("hopper.as_halves", tile, element_type(element)) if is_widened else tile

    def _side_loads(self, start: Value, at: Value) -> list[Value]:
        stacked, found = self._subtiles.stacked, []
        for load, group in self._operand.side_loads:
            scope = self._bound(start + at // stacked * self._shared.depth, at % stacked, group)
            along = (group.coarse,) if group else self._operand.summed.members
            tile = memory.load_as_stored(scope, load, (*self._operand.own.members, *along))
            absent = ops.full(tile.shape, 0, element_type(load.tensor.element), tile.type.layout)
            found.append(ops.hinted(load.tensor.name, ops.choose(presence(load.tensor), tile, absent)))
        return found

    def _bound(self, term: Value, stack: Value, group: LaneGroup | None, even: Value = FALSE) -> Scope:
        scope, layout = self._scope.inner(), self._layout(self._count(group))
        own = axes.lanes(self._start + self._subtiles.start(stack), _ROWS, 0, layout)
        self._shared.bind_own(scope, self._operand, own, "_shared" if group else "")
        self._shared.bind_terms(scope, self._operand.summed, group, term, layout, even)
        return scope

    def _count(self, group: LaneGroup | None) -> Value:
        return self._scope.block(group.coarse) if group else self._shared.depth

    def _layout(self, count: Value) -> Value:
        return ops.constexpr("hopper.operand_layout", self._shared.depth, count)

    def _type(self, load: Load, count: Value) -> Type:
        return Type(element_type(load.tensor.element), (_ROWS, count), self._layout(count))


def _define(scope: Scope, load: Load, tile: Value) -> None:
    scope.define(AsStored(load), tile)
    scope.define(load, widened(tile, load.tensor.element))
