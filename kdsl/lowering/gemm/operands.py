"""A GEMM operand's tile, in the type that it reaches the dot in."""

from dataclasses import dataclass

from kdsl.analysis.lookup_tables import LookupTable
from kdsl.analysis.operands import DualLoad, element_in_dot, unwidened
from kdsl.ir import ops
from kdsl.ir.values import TRUE, Operand, Value
from kdsl.lowering.casts import converted, narrowed
from kdsl.lowering.gemm.axes import coordinates
from kdsl.lowering.gemm.packed import as_loaded, in_half_arithmetic
from kdsl.lowering.parameters import descriptor, element_type, flag, presence
from kdsl.lowering.scope import Scope
from kdsl.lowering.values import is_compile_time
from kdsl.schedules.contract.model import Axis, Factor
from kdsl.semantics import expr
from kdsl.semantics.expr import Cast, Expr, Index, Load, Select, loads_in


@dataclass(frozen=True)
class OperandTile:
    """Lanes past the end of the sum, or that are not live, are 0. Those past the end of `own` may hold anything."""

    scope: Scope
    factor: Factor
    own: Axis
    summed: Axis
    at: tuple[Operand, ...]  # its last TMA coordinates
    fits_tma: Value  # a descriptor has one size of tile

    @property
    def name(self) -> str:
        loads = loads_in(self.factor.value)
        return max(loads, key=lambda load: len(load.axes)).tensor.name if loads else "operand"

    def value(self) -> Value:
        tile, kept = self._tile(self.factor.value), self.factor.kept
        return ops.named(self.name, tile if kept is expr.TRUE else ops.apply("kl.zero_unless", tile, self.scope(kept)))

    def _tile(self, node: Expr) -> Value:
        scope = self.scope
        match bare := unwidened(node):
            case Load() | DualLoad():
                return self._loaded(bare)
            case Cast(element, value) if isinstance(source := unwidened(value), Load | DualLoad):
                return converted(self._loaded(source), element_type(element))
            case LookupTable(_, (Load(tensor), *_)):
                return self._tile(Cast(tensor.element, bare))
            case Cast() if not bare.optionals and (tile := in_half_arithmetic(scope, bare)):
                return self._zeroed(tile, bare, ops.full((), 0, element_type(bare.element)))
            case Cast(element, value):
                return narrowed(self._zeroed(scope.tensor(value), value, 0), value, element)
            case Select(condition, then, otherwise) if is_compile_time(condition):
                return ops.choose(scope(condition), self._tile(then), self._tile(otherwise))
        return narrowed(self._zeroed(scope.tensor(node), node, 0), node, element_in_dot(node))

    def _loaded(self, node: Load | DualLoad) -> Value:
        loaded = as_loaded(self.scope, node, self._indices(node), self.factor.live)
        present = presence(node.tensor) if isinstance(node, Load) else TRUE
        if (access := next((each for load, each in self.factor.copies if load is node), None)) is None:
            return ops.choose(present, loaded, None)
        found, exists = descriptor(access.view, access.when)
        transposed = flag(f"{access.view.tensor.name.upper()}_TRANSPOSED", access.transposed)
        copied = ops.read(loaded.type, "kl.tma_load", found, coordinates(self.scope, access, *self.at), transposed)
        return ops.choose(present, ops.choose(ops.both(exists, self.fits_tma), copied, loaded), None)

    def _zeroed(self, tile: Value, source: Expr, zero: Operand) -> Value:
        tile = self.scope.spanning(tile, self._indices(source))
        return ops.where(self.scope.mask(self.summed.members, [self.factor.live]), tile, zero)

    def _indices(self, node: Expr) -> set[Index]:
        """Its own, and enough others that it spans both dimensions."""
        missing = (axis.members[0] for axis in (self.own, self.summed) if node.axes.isdisjoint(axis.members))
        return {*node.reach, *missing}
