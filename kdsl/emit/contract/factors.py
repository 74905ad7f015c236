"""A factor's tile, in the type that it reaches the dot in."""

from kdsl.analysis.lookup_tables import LookupTable
from kdsl.analysis.operands import DualLoad, element_in_dot, unwidened
from kdsl.emit import operators
from kdsl.emit.contract.context import Context
from kdsl.emit.contract.halves import in_half_arithmetic
from kdsl.schedules.contract.model import Axis, Factor
from kdsl.semantics import printing
from kdsl.semantics.expr import FALSE, TRUE, Cast, Expr, Index, Load, Select, loads_in
from kdsl.semantics.printing import Text, call


class FactorWriter:
    """Lanes past the end of the sum, or that are not live, are 0. Those past the end of `own` may hold anything."""

    def __init__(self, context: Context, factor: Factor, own: Axis, summed: Axis, at: tuple[Text | str, ...]) -> None:
        self._context, self._factor, self._at = context, factor, at
        self._own, self._summed = own, summed

    @property
    def name(self) -> str:
        loads = loads_in(self._factor.value)
        return max(loads, key=lambda load: len(load.axes)).tensor.name if loads else "factor"

    def text(self) -> Text:
        tile, kept = self._tile(self._factor.value), self._factor.kept
        return tile if kept is TRUE else call("kp.keep", tile, self._context.values.text(kept))

    def _tile(self, node: Expr) -> Text:
        values, parameters = self._context.values, self._context.parameters
        match bare := unwidened(node):
            case Load() | DualLoad():
                return self._fetched(bare)
            case Cast(element, value) if isinstance(source := unwidened(value), Load | DualLoad):
                return call("kl.convert", self._fetched(source), parameters.element(element))
            case LookupTable(_, (Load(tensor), *_)):
                return self._tile(Cast(tensor.element, bare))
            case Cast() if not bare.optionals and (tile := in_half_arithmetic(bare, self._context)):
                return self._zeroed(tile, bare, call("tl.zeros", "()", parameters.element(bare.element)).text)
            case Cast(element, value):
                tile = self._zeroed(values.tensor(value), value, "0")
                return operators.narrowed(tile, value, element, parameters.element(element))
            case Select(condition, then, otherwise) if values.is_compile_time(condition):
                return printing.conditional(values.text(condition), self._tile(then), self._tile(otherwise))
        tile, element = self._zeroed(values.tensor(node), node, "0"), element_in_dot(node)
        return operators.narrowed(tile, node, element, parameters.element(element))

    def _fetched(self, node: Load | DualLoad) -> Text:
        context, copy = self._context, next((copy for load, copy in self._factor.copies if load is node), None)
        loaded = context.values.as_loaded(node, self._indices(node), self._factor.live)
        if copy is None:
            return loaded
        descriptor = context.parameters.descriptor(copy.view, copy.when)
        flipped = "False"
        if copy.transposed is not FALSE:
            flipped = context.constant(f"{copy.view.tensor.name.upper()}_FLIPPED", copy.transposed).text
        copied = call("kp.fetch", descriptor, context.coordinates(copy, *self._at), flipped)
        by_pointers = Text(f"{descriptor} is None")
        if context.is_short is not None and self._own == context.body.rows:  # a descriptor has one size of tile
            by_pointers = printing.apply("or", by_pointers, context.is_short)
        return printing.conditional(by_pointers, loaded, copied)

    def _zeroed(self, tile: Text, source: Expr, zero: str) -> Text:
        values = self._context.values
        tile = values.memory.spanning(tile, [source], self._indices(source))
        return call("tl.where", values.mask(self._summed.members, [self._factor.live]) or "True", tile, zero)

    def _indices(self, node: Expr) -> set[Index]:
        """Its own, and enough others that it spans both dimensions."""
        missing = (axis.members[0] for axis in (self._own, self._summed) if node.axes.isdisjoint(axis.members))
        return {*node.reach, *missing}
