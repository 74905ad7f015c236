"""Values that only the contract schedule has: those that runs of lanes share, and loads from either of two places."""

from collections.abc import Callable, Iterable, Iterator

from kdsl.analysis.lookup_tables import LookupTable
from kdsl.analysis.operands import DualLoad, element_in_dot
from kdsl.diagnostics import Span
from kdsl.emit import operators, steps
from kdsl.emit.operands import Operands, load_or_zero
from kdsl.emit.pairs import PairedMemory
from kdsl.emit.parameters import Parameters
from kdsl.emit.scopes import Scopes
from kdsl.emit.values import Values
from kdsl.schedules.contract.packing import BitFields, LaneGroup, Repeat, is_look_up
from kdsl.schedules.nest.pairs import Pair
from kdsl.schedules.plan import Launch, Plan
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import TRUE, Expr, Index, Load, Op
from kdsl.semantics.kernel import Equation
from kdsl.semantics.printing import Text, call


class _Unpaired(PairedMemory):
    """A tile's axis may run through several indices, so even and odd elements need not be neighbours in it."""

    def load(self, node: Load, span: Span | None) -> Text:
        return self._memory.load(node, span)

    def among_stores(self, equations: Iterable[Equation]) -> Iterator[tuple[Pair, Equation, Equation]]:
        return iter(())


class TileValues(Values):
    def __init__(
        self, plan: Plan, launch: Launch, parameters: Parameters, scopes: Scopes, lane_groups: Iterable[LaneGroup]
    ) -> None:
        super().__init__(plan, launch, parameters, scopes)
        self.pairs = _Unpaired(launch, plan.prover, parameters, scopes, self, self.memory)
        self._dimensions = launch.tiling.dimensions
        self._grains = {group.coarse: group for group in lane_groups}
        self._tables: dict[Text, str] = {}

    @property
    def native(self) -> str:
        """Whether there is NVIDIA's assembly, and its arithmetic on 16-bit floats."""
        return self._parameters.constant("NATIVE", "gpu.capability >= 80")

    def as_loaded(self, node: Load | DualLoad, indices: Iterable[Index] = (), live: Expr = TRUE) -> Text:
        """In its own type, with a lane for each point of the indices too, and 0 where it is masked."""
        if isinstance(node, Load) and is_look_up(node) and live is TRUE and not indices:
            pointer = self._parameters.pointer(node.tensor)
            entries = f"{pointer.name} + {self.variable(node.subscripts[0])} * {pointer.strides[0]}"
            return call("kp.look_up", entries, self.native)
        indices = {*indices, *node.reach, *live.reach}
        if not isinstance(node, Load):
            assert isinstance(node.then, Load) and isinstance(node.otherwise, Load)
            return Operands(self._parameters, self).load_either(
                node.condition, node.then, node.otherwise, indices, live
            )
        address, mask = self.memory.access(node.tensor, node.subscripts, indices, live)
        if self._parameters.presence_of(node.tensor) is None:
            address = self.memory.named_address(node.tensor, address, indices, None)
        return load_or_zero(address, mask)

    def repeated(self, node: Repeat, value: Text) -> Text:
        return self._along(node, value, lambda tile: call("kp.spread", tile, self.tiles.block(node.fine)))

    def unpacked(self, node: BitFields, function: str, *further: str) -> Text:
        layout = (repr(node.shifts), str(node.bits), str(self._grains[node.coarse].inner))
        return self._along(node, self.variable(node.value), lambda words: call(function, words, *layout, *further))

    def decoded(self, node: LookupTable, element: Element) -> Text:
        """With the entries rounded to a floating type."""
        assert isinstance(node.code, BitFields)
        dtype, first = self._parameters.element(element), node.entries[0]
        if isinstance(first, Load):
            pointer = self._parameters.pointer(first.tensor)
            table = call("kp.load_table", pointer.name, pointer.strides[0], str(len(node.entries)), dtype)
        else:
            table = call("kp.table", repr(node.constants[:8] if node.is_mirrored else node.constants), dtype)
        if table not in self._tables:
            home = self._scopes.home(frozenset())
            self._tables[table] = self._scopes.name("table", home)
            home.add(steps.Assign(self._tables[table], table.text))
        return self.unpacked(node.code, "kp.decode", self._tables[table], self.native)

    def name_for(self, node: Expr, wanted: str | None = None) -> str:
        return super().name_for(node.value if isinstance(node, Repeat) else node, wanted)

    def _render(self, node: Expr) -> Text:
        match node:
            case BitFields():
                return self.unpacked(node, "kp.unpack")
            case LookupTable():
                element = element_in_dot(node)
                return operators.widened(self.decoded(node, element), element, self._parameters.int_type)
            case Repeat(value):
                return self.repeated(node, self.memory.spanning(self.tensor(value), [value], value.reach))
            case DualLoad(_, Load(tensor)):
                return operators.widened(self.as_loaded(node), tensor.element, self._parameters.int_type)
            case Load(tensor) if is_look_up(node):
                return operators.widened(self.as_loaded(node), tensor.element, self._parameters.int_type)
            case Op("sigmoid", (value,)):
                return call("kp.sigmoid", self.tensor(value))
        return super()._render(node)

    def _is_tensor(self, node: Expr) -> bool:
        return isinstance(node, Repeat | LookupTable) or super()._is_tensor(node)

    def _along(self, node: Repeat, value: Text, widen: Callable[[Text], Text]) -> Text:
        """The helpers widen a tile's second dimension."""
        if self._dimensions[node.fine] == 1:
            return widen(value)
        return call("tl.trans", widen(call("tl.trans", value)))
