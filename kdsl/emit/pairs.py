"""Loads and stores of even and odd elements, made as one access to a tile that is twice as wide."""

from collections.abc import Iterable, Iterator

from kdsl.diagnostics import Span
from kdsl.emit import steps
from kdsl.emit.memory import Memory, Renderer
from kdsl.emit.parameters import Parameters
from kdsl.emit.scopes import Scopes
from kdsl.schedules.nest.pairs import Pair, find_pairs
from kdsl.schedules.plan import Launch
from kdsl.semantics import printing
from kdsl.semantics.expr import TRUE, ZERO, Expr, Index, Load, loads_in
from kdsl.semantics.kernel import Equation
from kdsl.semantics.printing import Text, call
from kdsl.semantics.prover import Prover

_TWO = Text("2")
_PARTS = ("pairs", "even", "odd")


class PairedMemory:
    def __init__(
        self, launch: Launch, prover: Prover, parameters: Parameters, scopes: Scopes, values: Renderer, memory: Memory
    ) -> None:
        self._tiling = launch.tiling
        self._prover = prover
        self._parameters = parameters
        self._scopes = scopes
        self._values = values
        self._memory = memory
        self._tiles = values.tiles
        loads = loads_in(*launch.fusion.expressions)
        self._pairs = {
            half: pair for pair in find_pairs(loads, launch.tiling, prover) for half in (pair.even, pair.odd)
        }

    def load(self, node: Load, span: Span | None) -> Text:
        if node not in self._pairs:
            return self._memory.load(node, span)
        pair = self._pairs[node]
        half = self._halves(pair, span)[node is pair.odd]
        if pair.condition is TRUE:
            return half
        return printing.conditional(self._values.text(pair.condition), half, self._memory.load(node, span))

    def among_stores(self, equations: Iterable[Equation]) -> Iterator[tuple[Pair, Equation, Equation]]:
        domains: dict[object, dict[Load, Equation]] = {}
        for each in equations:
            if not each.accumulates:
                domain = domains.setdefault((frozenset(each.indices), each.predicate), {})
                domain[each.destination] = each
        for stores in domains.values():
            for pair in find_pairs(stores, self._tiling, self._prover):
                even = stores[pair.even]
                if pair.even.reach == set(even.indices) and pair.index not in even.predicate.reach:
                    yield pair, even, stores[pair.odd]

    def access(self, pair: Pair, indices: Iterable[Index], predicate: Expr) -> tuple[Text, Text]:
        tensor, rows = pair.even.tensor, [index for index in indices if index is not pair.index]
        row, row_mask = self._memory.access(tensor, pair.even.subscripts[:-1], rows, predicate)
        at, mask = self._lanes(pair.index)
        if pair.base is not ZERO:
            at = printing.apply("+", self._values.text(pair.base), at)
        address = printing.apply("+", row, printing.apply("*", at, Text(self._parameters.pointer(tensor).strides[-1])))
        address = self._memory.named_address(tensor, address, pair.even.reach, None)
        return address, mask if row_mask is None else printing.apply("&", row_mask, mask)

    def _halves(self, pair: Pair, span: Span | None) -> tuple[Text, Text]:
        home = self._scopes.home(pair.even.reach)
        if pair.even not in home.pairs:
            loaded = self._memory.load_from(*self.access(pair, pair.even.reach, TRUE), pair.even)
            both, even, odd = (self._scopes.name(f"{pair.even.tensor.name}_{part}", home) for part in _PARTS)
            halves = call("tl.split", call("tl.reshape", both, self._tiles.shape(pair.even.reach, "2")))
            made: list[steps.Step] = [steps.Assign(both, loaded.text), steps.Assign(f"{even}, {odd}", halves.text)]
            for step in made if pair.condition is TRUE else [steps.When(self._values.text(pair.condition).text, made)]:
                home.add(step, span)
            home.pairs[pair.even] = Text(even), Text(odd)
        return home.pairs[pair.even]

    def _lanes(self, index: Index) -> tuple[Text, Text]:
        """`2 * index` and `2 * index + 1` in turn, and their mask."""
        home = self._scopes.home([index])
        if index not in home.pairs:
            name = self._scopes.name(f"{index.name}_pairs", home)
            mask, start = self._scopes.name(f"{name}_mask", home), home.starts[index]
            first = None if start is None else printing.apply("*", _TWO, start).text
            in_range = printing.apply("<", Text(name), printing.apply("*", _TWO, self._values.text(index.hi)))
            block = f"2 * {self._tiles.block(index)}"
            home.add(steps.Lanes(name, first, block, self._tiles.placement(index), mask, in_range.text))
            home.pairs[index] = Text(name), Text(mask)
        return home.pairs[index]
