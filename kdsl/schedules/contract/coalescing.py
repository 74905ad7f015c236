"""How a GEMM's loads and stores by pointers fall in memory: in vectors of 16 bytes, or an element at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

from kdsl.analysis.subscripts import steps_by_one
from kdsl.schedules.contract.model import Axis, Contraction, Dot, Factor, KLoop, points, spans
from kdsl.schedules.nest.alignment import SEEN_BY_TRITON, VECTOR_BYTES, row_starts, row_strides, when_present
from kdsl.schedules.tma import fact, stride_of
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, Index, Load, loads_in
from kdsl.semantics.formula import Formula, equal, minimum, type_bytes, where

_SECTOR = 16  # elements of 16 bits


@dataclass(frozen=True)
class TileAccess:
    """A load or store that spans a tile. Without vectors, neighbouring threads take neighbours along `second`."""

    place: Load
    first: Axis
    second: Axis
    by_tma: Formula
    is_hinted: bool = False  # whether the kernel tells Triton what its rows are multiples of, as it does for operands

    @property
    def has_vectors(self) -> Formula:
        """Whether Triton can prove that pointers would move 16 aligned bytes at a time."""
        return self.has_vectors_along(self.second, self.first)

    def has_vectors_along(self, *axes: Axis) -> Formula:
        tensor = self.place.tensor
        along = (_in_vectors(self.place, axis.members[-1], self.is_hinted) for axis in axes)
        return ~when_present(tensor) | (fact("aligned", tensor) & build.any_of(along))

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
        if spans(load, own, loop.axis):
            yield TileAccess(load, own, loop.axis, copies[load].when if load in copies else FALSE, not body.k_loops[1:])


def all_operand_loads(body: Contraction) -> list[TileAccess]:
    factors = ((loop, dot, each) for loop in body.k_loops for dot in loop.dots for each in (dot.left, dot.right))
    return [access for each in factors for access in operand_loads(body, *each)]


def hinted_indices(body: Contraction) -> frozenset[Index]:
    """Those that operands' rows run along. One hint serves them all, so a second K loop could spoil the first's."""
    ends = ((each.place, axis.members[-1]) for each in all_operand_loads(body) for axis in (each.first, each.second))
    found = frozenset(index for place, index in ends if index in place.subscripts[-1].axes)
    return frozenset() if body.k_loops[1:] else found


def epilogue_accesses(body: Contraction) -> list[TileAccess]:
    places = {each.destination: copy for each, copy in zip(body.equations, body.copies, strict=True)}
    places |= dict.fromkeys(body.epilogue_loads)
    spanning = (each for each in places.items() if spans(each[0], body.rows, body.columns))
    return [TileAccess(place, body.rows, body.columns, copy.when if copy else FALSE) for place, copy in spanning]


def _stepping(place: Load, index: Index) -> list[int]:
    """The dimension in which the index steps by one, if it is in no other."""
    dimensions = [at for at, subscript in enumerate(place.subscripts) if index in subscript.axes]
    return dimensions if len(dimensions) == 1 and steps_by_one(place.subscripts[dimensions[0]], index) else []


def _has_unit_stride(place: Load, index: Index) -> Formula:
    return build.any_of(equal(stride_of(place.tensor, at), 1) for at in _stepping(place, index))


def _in_vectors(place: Load, index: Index, is_hinted: bool) -> Formula:
    for dimension in _stepping(place, index) if index.is_rectangular else ():
        is_last = dimension == len(place.subscripts) - 1
        multiple = VECTOR_BYTES // type_bytes(place.tensor.element) if is_hinted and is_last else SEEN_BY_TRITON
        numbers = (index.lo, index.hi, *row_strides(place, dimension), *row_starts(place.subscripts[dimension], index))
        return _has_unit_stride(place, index) & build.all_of(equal(each % multiple, 0) for each in numbers)
    return FALSE
