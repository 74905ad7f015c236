"""The operands of a dot. Each stays in the type that it was loaded as or cast to, which decides the dot's unit."""

from collections.abc import Callable, Iterable

from kdsl.analysis.operands import stored_alternatives, stored_operand, without_tf32
from kdsl.emit import operators
from kdsl.emit.parameters import Parameters
from kdsl.emit.values import Values
from kdsl.semantics import printing
from kdsl.semantics.expr import F32, TRUE, Cast, Expr, Index, Load, Select
from kdsl.semantics.printing import Text, call


def load_or_zero(address: Text, mask: Text | None) -> Text:
    return call("tl.load", address) if mask is None else call("tl.load", address, mask, "other=0.0")


class Operands:
    def __init__(self, parameters: Parameters, values: Values) -> None:
        self._parameters = parameters
        self._values = values

    def tile(
        self, node: Expr, indices: Iterable[Index], live: Expr = TRUE, fetch: Callable[[Load], Text] | None = None
    ) -> Text:
        """With a lane for each point of the indices' tiles, and 0 in those that are out of range or not `live`.

        `fetch` takes the place of `tl.load` for an operand that `stored_operand` accepts.
        """
        node, indices, values = without_tf32(node), list(indices), self._values
        if (load := stored_operand(node)) is not None:
            tile = fetch(load) if fetch else self.load(load, indices, live)
            return call("kl.convert", tile, self._parameters.element(node.element)) if isinstance(node, Cast) else tile
        if (alternatives := stored_alternatives(node)) is not None:
            return self.load_either(*alternatives, indices, live)
        if isinstance(node, Select) and values.is_compile_time(node.condition):
            sides = (self.tile(side, indices, live) for side in (node.then, node.otherwise))
            return printing.conditional(values.text(node.condition), *sides)
        source = node.value if isinstance(node, Cast) else node
        mask = values.mask(indices, [live]) or Text("True")
        tile = call("tl.where", mask, values.tensor(source), "0.0" if source.types == F32 else "0")
        if isinstance(node, Cast):
            return operators.narrowed(tile, source, node.element, self._parameters.element(node.element))
        return tile

    def load(self, node: Load, indices: Iterable[Index], live: Expr = TRUE) -> Text:
        address, mask = self._values.memory.access(node.tensor, node.subscripts, indices, live)
        address = self._values.memory.named_address(node.tensor, address, indices, None)
        return load_or_zero(address, mask)

    def load_either(self, condition: Expr, first: Load, second: Load, indices: Iterable[Index], live: Expr) -> Text:
        """The choice is made between the addresses, so the elements need not pass through registers."""
        memory, indices = self._values.memory, list(indices)
        sides = [(each.tensor, *memory.access(each.tensor, each.subscripts, indices, live)) for each in (first, second)]
        addresses = [memory.named_address(tensor, address, indices, None) for tensor, address, _ in sides]
        choice, (mask, other) = self._values.text(condition), (mask for *_, mask in sides)
        mask = mask if mask == other else call("tl.where", choice, mask or "True", other or "True")
        return load_or_zero(call("tl.where", choice, *addresses), mask)

    def precision(self, left: Expr, right: Expr) -> str:
        """`kl.dot`'s argument for factors that turn out not to share a narrow type."""
        if without_tf32(left) is not left and without_tf32(right) is not right:
            return self._parameters.constant("TF32", "'tf32' if gpu.capability else 'ieee'")
        return self._parameters.constant("F32", "'tf32x3' if gpu.capability else 'ieee'")
