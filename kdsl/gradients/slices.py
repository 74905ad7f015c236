"""A tensor that is read in slices, as a packed projection or a rotated head is. Each gets a gradient of its own.

One equation for the whole dimension would work out every slice's terms at each element, and keep one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kdsl.analysis.slices import covers, slice_indices
from kdsl.analysis.subscripts import expression_of, steps_by_one
from kdsl.gradients.ranges import in_range
from kdsl.gradients.rewriting import Names, unlike
from kdsl.gradients.terms import Term
from kdsl.semantics import build
from kdsl.semantics.expr import ZERO, Expr, Index, Tensor
from kdsl.semantics.kernel import Equation
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.prover import Prover

Use = tuple[tuple[Expr, ...], Term]  # a load's subscripts, and a term of its adjoint


@dataclass(frozen=True)
class Slice:
    tensor: Tensor
    place: int
    subscript: Expr
    indices: tuple[Index, ...]

    @property
    def view(self) -> Tensor:
        """A tensor with a dimension for each of the slice's indices, in place of the one that is cut."""
        return replace(self.tensor, shape=self._spliced(self.tensor.shape, [each.hi for each in self.indices]))

    def uses_among(self, uses: Sequence[Use], prover: Prover, names: Names) -> list[Use]:
        """Of the view: the slice's own, and its part of those that run along the whole dimension."""
        found = []
        for subscripts, term in uses:
            if _is_whole(own := subscripts[self.place], self.tensor.shape[self.place], term):
                indices = [unlike(each, *term.indices) if each in term.indices else each for each in self.indices]
                changes = {own: self._at(indices)}
                part = term.substituted(changes, names)
                moved = tuple(names.substituted(each, changes) for each in subscripts)
                found.append((self._spliced(moved, indices), replace(part, indices=(*part.indices, *indices))))
            elif (inside := self.locate(own, term, prover)) is not None:
                found.append((self._spliced(subscripts, inside), term))
        return found

    def locate(self, subscript: Expr, term: Term, prover: Prover) -> tuple[Expr, ...] | None:
        """The view's subscripts for one that keeps to the slice, though it may move along the last index otherwise."""
        if not (shift := polynomial(subscript) - polynomial(self.subscript)).terms:
            return self.indices
        if not self.indices or not steps_by_one(self.subscript, last := self.indices[-1]):
            return None
        place = expression_of(shift + polynomial(last))
        if place is None or in_range(place, last, prover.assuming(term.guard, term.indices)):
            return None
        return (*self.indices[:-1], place) if set(self.indices[:-1]) <= set(term.indices) else None

    def in_the_tensor(self, equation: Equation) -> Equation:
        """An equation for the view, as one for the slice."""
        subscripts, start, end = equation.subscripts, self.place, self.place + len(self.indices)
        joined = (*subscripts[:start], self._at(subscripts[start:end]), *subscripts[end:])
        return replace(equation, target=self.tensor, subscripts=joined)

    def _at(self, values: Sequence[Expr]) -> Expr:
        return build.refolded(self.subscript, dict(zip(self.indices, values, strict=True)))

    def _spliced(self, dimensions: tuple[Expr, ...], own: Sequence[Expr]) -> tuple[Expr, ...]:
        return (*dimensions[: self.place], *own, *dimensions[self.place + 1 :])


def slices_of(tensor: Tensor, uses: Sequence[Use], prover: Prover) -> list[Slice]:
    """Along the last dimension that has several, if each use has just one or all of them. They may overlap."""
    for place, size in reversed(list(enumerate(tensor.shape))):
        parts = [(each[place], term) for each, term in uses if not _is_whole(each[place], size, term)]
        found: list[Slice] = []
        for subscript, term in parts:
            if is_slice(subscript, size, prover) and not _holding(found, subscript, term, prover):
                found.append(Slice(tensor, place, subscript, tuple(slice_indices(polynomial(subscript)) or ())))
        if len(found) < 2 or any(_holding(found, *each, prover) != 1 for each in parts):
            continue
        if len(parts) == len(uses) or covers([polynomial(each.subscript) for each in found], size):
            return found
    return []


def is_slice(subscript: Expr, size: Expr, prover: Prover) -> bool:
    """Whether it moves by even steps, and stays in range whatever conditions are around it."""
    indices = slice_indices(polynomial(subscript))
    return (
        indices is not None
        and subscript.axes == set(indices)
        and not in_range(subscript, Index("", ZERO, size), prover)
    )


def _holding(slices: list[Slice], subscript: Expr, term: Term, prover: Prover) -> int:
    return sum(each.locate(subscript, term, prover) is not None for each in slices)


def _is_whole(subscript: Expr, size: Expr, term: Term) -> bool:
    """Whether it runs along all of its dimension, and no other index of the term depends on it."""
    if not isinstance(subscript, Index) or subscript.lo is not ZERO or polynomial(subscript.hi) != polynomial(size):
        return False
    return not any(subscript in each.reach for each in term.indices if each is not subscript)
