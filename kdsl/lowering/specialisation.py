"""The sizes and strides that are not worth a compile of their own when they are 1 or a multiple of 16.

That compile makes loads wide, so it helps only along the rows of a tensor that is a real part of the traffic.
"""

from collections import Counter
from functools import cached_property

from kdsl.schedules.plan import Fusion
from kdsl.semantics.expr import Const, Expr, Knob, Load, Tensor, Variable, walk
from kdsl.semantics.kernel import Kernel


class Specialisation:
    def __init__(self, kernel: Kernel, fusion: Fusion) -> None:
        self._accessed = {each.tensor for each in fusion.accesses}
        staged = (each for each in self._accessed if each.strides)
        self._matrices = [each for each in (*kernel.tensors, *staged) if len(each.shape) > 1]
        subscripts = (subscript for each in fusion.accesses for subscript in each.subscripts)
        self._tables = {node.tensor for node in walk(*subscripts) if isinstance(node, Load)}

    @cached_property
    def counts(self) -> set[Expr]:
        """The sizes that bound no such row."""
        widths = {node for each in self._matrices if not self._is_minor(each) for node in walk(*_row_of(each))}
        return {node for each in self._matrices for node in walk(*each.shape)} - widths

    @cached_property
    def minor_tensors(self) -> frozenset[Tensor]:
        """Those whose outer strides would only follow a count."""
        partials = (each for each in self._accessed if len(each.shape) > 1 and isinstance(each.shape[0], Knob))
        minor = (*filter(self._is_minor, self._matrices), *partials)
        return frozenset(each for each in minor if (sizes := _sizes(each.shape[-1])) and sizes <= self.counts)

    def _is_minor(self, tensor: Tensor) -> bool:
        """A result with one value for each row of another tensor, or a table of subscripts such as a page table."""
        others = [each for each in self._matrices if each is not tensor]
        if tensor.role == "output":
            rows = (Counter(each.shape[:-1]) for each in others if not isinstance(each.shape[-1], Const))
            return any(Counter(tensor.shape) <= each for each in rows)
        return tensor in self._tables and all(_sizes(tensor.shape[-1]).isdisjoint(walk(*each.shape)) for each in others)


def _row_of(tensor: Tensor) -> tuple[Expr, ...]:
    """Complex numbers are loaded together with the dimension before them."""
    return tensor.shape[-2:] if tensor.shape[-1] is Const(2) else tensor.shape[-1:]


def _sizes(length: Expr) -> set[Expr]:
    return {node for node in walk(length) if isinstance(node, Variable)}
