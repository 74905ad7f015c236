"""How a GEMM's loads and stores by pointers fall in memory: in vectors of 16 bytes, or an element at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

from kdsl.analysis.subscripts import expression_of, linear_in
from kdsl.schedules.contract.model import Axis, Contraction, Dot, Factor, KLoop, points
from kdsl.schedules.tma import fact, stride_of
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, ONE, ZERO, Given, Index, Load, loads_in
from kdsl.semantics.formula import Formula, equal, minimum, where
from kdsl.semantics.polynomial import Polynomial, polynomial

_MULTIPLE = 16  # of elements, which is all that Triton learns of a size or a stride
_SECTOR = 16  # elements of 16 bits


@dataclass(frozen=True)
class TileAccess:
    """A load or store that spans a tile. Without vectors, neighbouring threads take neighbours along `second`."""

    place: Load
    first: Axis
    second: Axis
    by_tma: Formula

    @property
    def has_vectors(self) -> Formula:
        """Whether Triton can prove that pointers would move 16 aligned bytes at a time."""
        tensor = self.place.tensor
        along = (_in_vectors(self.place, axis.members[-1]) for axis in (self.second, self.first))
        is_absent = ~(Given(tensor.name) if tensor.optional else tensor.condition)
        return is_absent | (fact("aligned", tensor) & build.any_of(along))

    @property
    def is_wide(self) -> Formula:
        return self.by_tma | self.has_vectors

    @property
    def run(self) -> Formula:
        """How many neighbouring threads' elements lie side by side, up to a sector's."""
        last, (own, *others) = self.second.members[-1], self.first.members
        across = where(FALSE if others else _has_unit_stride(self.place, own), _SECTOR, 1)
        along = minimum(points(last), _SECTOR) if last.is_rectangular else _SECTOR
        return where(_has_unit_stride(self.place, last), along, across)


def operand_loads(body: Contraction, loop: KLoop, dot: Dot, factor: Factor) -> Iterator[TileAccess]:
    """The loads that have an element for each lane of the factor's tile."""
    own, copies = body.rows if factor is dot.left else dot.columns, dict(factor.copies)
    for load in loads_in(factor.value):
        if not load.axes.isdisjoint(own.members) and not load.axes.isdisjoint(loop.axis.members):
            yield TileAccess(load, own, loop.axis, copies[load].when if load in copies else FALSE)


def all_operand_loads(body: Contraction) -> list[TileAccess]:
    factors = ((loop, dot, each) for loop in body.k_loops for dot in loop.dots for each in (dot.left, dot.right))
    return [access for each in factors for access in operand_loads(body, *each)]


def _stepping(place: Load, index: Index) -> Iterator[tuple[int, Polynomial]]:
    """The dimension in which the index steps by one, if it is in no other, with the rest of that subscript."""
    dimensions = [at for at, subscript in enumerate(place.subscripts) if index in subscript.axes]
    linear = linear_in(place.subscripts[dimensions[0]], index) if len(dimensions) == 1 else None
    if linear is not None and linear[0] == Polynomial.constant(1):
        yield dimensions[0], linear[1]


def _has_unit_stride(place: Load, index: Index) -> Formula:
    return build.any_of(equal(stride_of(place.tensor, at), 1) for at, _ in _stepping(place, index))


def _in_vectors(place: Load, index: Index) -> Formula:
    for dimension, rest in _stepping(place, index) if index.is_rectangular else ():
        others = (stride_of(place.tensor, at) for at in range(len(place.subscripts)) if at != dimension)
        steps = (_step(term) for term in (rest + polynomial(index.lo)).summands())
        multiples = (equal(each % _MULTIPLE, 0) for each in (points(index), *others, *steps) if each is not ZERO)
        return _has_unit_stride(place, index) & build.all_of(multiples)
    return FALSE


def _step(term: Polynomial) -> Formula:
    """A number that divides the term, whatever its indices and loads are."""
    varying = dict.fromkeys((atom for atom in term.atoms if not atom.is_static), ONE)
    return build.refolded(expression_of(term) or ONE, varying)
