"""Views of a tensor that TMA can move tiles of, and the facts of a call's layouts that decide whether it may."""

from collections.abc import Sequence
from dataclasses import dataclass

from kdsl.semantics import build
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import TRUE, ZERO, Tensor, Term
from kdsl.semantics.formula import Formula, equal, host_call, type_bytes, where
from kdsl.transforms.scratch import scratch_strides

MOST_DIMENSIONS = 5


@dataclass(frozen=True)
class View:
    """In elements, outermost first. Outside `shape`, a load gives zeros and a store does nothing."""

    tensor: Tensor
    shape: tuple[Formula, ...]
    strides: tuple[Formula, ...]
    block: tuple[Formula, ...]
    offset: Formula = ZERO

    @property
    def legal(self) -> Formula:
        """Whether a call's layout allows it. A tile must also start at a multiple of 16 bytes in its row."""
        tensor, outer = self.tensor, zip(self.shape[:-1], self.strides[:-1], strict=True)
        rows = fact("aligned", tensor) & equal(self.strides[-1], 1) & (self.shape[-1] > 0)
        steps = (host_call("describable", *each, fact("bytes", tensor), type=ValueType.BOOL) for each in outer)
        return build.all_of((rows, keeps_alignment(self.offset, tensor), *steps))


def keeps_alignment(elements: Formula, tensor: Tensor) -> Formula:
    """Whether so many elements are a multiple of 16 bytes."""
    return TRUE if elements is ZERO else equal(elements * fact("bytes", tensor) % 16, 0)


def fact(kind: str, tensor: Tensor) -> Term:
    """One of the runtime's `Layout.facts`: aligned, bytes, span, or a stride."""
    return Term(f"{kind}.{tensor.name}")


def stride_of(tensor: Tensor, dimension: int) -> Term:
    """0 for a dimension of one element, and -1 for leading dimensions that no one stride can stand for."""
    kind = "folded" if tensor.folded and dimension == 0 else "stride"
    return fact(f"{kind}{len(tensor.shape) - dimension}", tensor)


def scratch_facts(tensors: Sequence[Tensor], with_spans: bool = False) -> dict[Formula, Formula]:
    """The runtime has facts only for a call's arguments, so those of scratch are terms."""
    facts: dict[Formula, Formula] = {}
    for tensor in tensors:
        facts |= {fact("aligned", tensor): TRUE, fact("bytes", tensor): type_bytes(tensor.element)}
        for at, (size, step) in enumerate(zip(tensor.shape, scratch_strides(tensor), strict=True)):
            facts[stride_of(tensor, at)] = where(size > 1, step, 0)
        if with_spans:
            facts[fact("span", tensor)] = build.product((*tensor.shape[:1], *scratch_strides(tensor)[:1]))
    return facts
