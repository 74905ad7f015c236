"""The materialiser: an earlier launch leaves a value in scratch memory, and later ones load it."""

from collections.abc import Iterable
from dataclasses import replace

from kdsl.diagnostics import Span
from kdsl.semantics import build
from kdsl.semantics.dtypes import INT_ELEMENT, Element
from kdsl.semantics.expr import F32, I64, INT, ONE, TRUE, Cast, Const, Expr, Index, Tensor
from kdsl.semantics.formula import Formula, maximum
from kdsl.semantics.kernel import Equation
from kdsl.semantics.prover import Prover
from kdsl.semantics.reducers import points_in
from kdsl.transforms.rewriter import Rewriter
from kdsl.transforms.segments import segments_of

_ALIGNMENT = Const(16)
_MOST_GROWTH = 16  # elements of scratch for each of the arguments', which an MLP's hidden layer stays within
_NEGLIGIBLE = 2**18  # elements of the arguments
_ELEMENTS = {F32: Element.fixed("f32"), INT: INT_ELEMENT, I64: Element.fixed("i64")}


def scratch_element(value: Expr) -> Element | None:
    """The type that holds the value exactly. None if that depends on the call."""
    return value.element if isinstance(value, Cast) else _ELEMENTS.get(value.types)


def scratch_limit(sizes: Iterable[Formula]) -> Formula:
    """The elements that a variant's scratch may have, beside tensors of these sizes."""
    return _MOST_GROWTH * maximum(build.total(sizes), _NEGLIGIBLE)


def has_layout(indices: tuple[Index, ...]) -> bool:
    """Whether a buffer can have a place for each of their points."""
    return all(index.is_rectangular or segments_of(index) for index in indices)


def layout(indices: tuple[Index, ...], prover: Prover) -> dict[Expr, Expr]:
    """A buffer's subscripts, each with its size. A ragged batch has one dimension, since a row implies its segment."""
    ragged = {index: segments for index in indices if (segments := segments_of(index))}
    places: dict[Expr, Expr] = {}
    for index in indices:
        if index in ragged:
            places[index] = ragged[index].total
        elif all(index is not each.batch for each in ragged.values()):
            places[index - index.lo] = points_in(index, prover)
    return places


def scratch_like(tensor: Tensor, name: str, element: Element) -> Tensor:
    return Tensor(name, element, tensor.shape, "scratch", condition=tensor.condition)


def aligned_length(length: Expr) -> Expr:
    """The next multiple of 16 elements, which is what TMA and vector loads need of a row's stride."""
    return build.op("cdiv", length, _ALIGNMENT) * _ALIGNMENT


def with_aligned_rows(tensor: Tensor, row: int) -> Tensor:
    """The last `row` dimensions, if any, are padded as one."""
    outer, inner = tensor.shape[: len(tensor.shape) - row], tensor.shape[len(tensor.shape) - row :]
    pitch = aligned_length(build.product(inner)) if inner else ONE
    strides = [build.product((*outer[at + 1 :], pitch)) for at in range(len(outer))]
    return replace(tensor, strides=(*strides, *(build.product(inner[at + 1 :]) for at in range(len(inner)))))


def scratch_strides(tensor: Tensor) -> tuple[Expr, ...]:
    return tensor.strides or tuple(build.product(tensor.shape[at + 1 :]) for at in range(len(tensor.shape)))


class Materialiser:
    """Makes the scratch of one variant."""

    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self.stores: dict[Expr, Equation] = {}  # by value, in order. An equation's `destination` loads it back.

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(each.target for each in self.stores.values())

    def store(self, value: Expr, name: str, indices: tuple[Index, ...], span: Span, when: Expr = TRUE) -> Equation:
        """The equation that stores the value at each point of `indices`. `span` serves if it has no line of its own."""
        if value not in self.stores:
            element, places = scratch_element(value), layout(indices, self._rewriter.prover)
            assert element is not None and has_layout(indices)
            name = self._rewriter.fresh_name(name, (each.name for each in self.tensors))
            target = Tensor(name, element, tuple(places.values()), "scratch", condition=when)
            span = origin.span if (origin := self._rewriter.origins.get(value)) else span
            unrounded = value.value if isinstance(value, Cast) else value  # the store rounds it
            self.stores[value] = Equation(target, tuple(places), unrounded, indices, TRUE, False, span)
        return self.stores[value]
