"""Which accesses the copy engine (TMA) can make: those whose subscripts are linear in the tile's indices."""

from __future__ import annotations

from dataclasses import dataclass

from kdsl.analysis.subscripts import expression_of, linear_in
from kdsl.schedules.contract.model import Axis, TmaAccess, points
from kdsl.schedules.formulas import operand, times
from kdsl.schedules.plan import Formula
from kdsl.schedules.tma import MOST_DIMENSIONS, View, bytes_of, stride_of
from kdsl.semantics import build
from kdsl.semantics.dtypes import INT_ELEMENT
from kdsl.semantics.expr import TRUE, ZERO, Expr, Given, Index, Load, axes_in_order
from kdsl.semantics.polynomial import Polynomial, polynomial
from kdsl.semantics.prover import Prover

Tile = tuple[Axis, Formula]


@dataclass(frozen=True)
class _Dimension:
    length: Formula
    stride: Formula
    block: Formula = "1"


def load_copy(
    load: Load, own: Tile, summed: Tile, half: Index | None, wanted: Formula, prover: Prover
) -> TmaAccess | None:
    """Either of the tile's axes may be the contiguous one."""
    if summed[0].is_ragged or (layout := _Layout.of(load, (own, summed), half, prover)) is None:
        return None
    first, second = layout.tiled
    transposed = f"({first.stride} == 1)" if first.stride != second.stride else "False"

    def either(a: _Dimension, b: _Dimension) -> _Dimension:
        return _Dimension(
            *(f"({y} if {transposed} else {x})" for x, y in zip(vars(a).values(), vars(b).values(), strict=True))
        )

    # The two halves of a wide tile cannot be side by side in one row of it.
    tiled = [*layout.half, first, second] if half else [either(first, second), either(second, first)]
    # A tile must start on a multiple of 16 bytes, which ragged rows do not if they are the contiguous axis.
    conditions = [f"not {transposed}"] if own[0].is_ragged else []
    return layout.copy(tiled, wanted, "False" if half else transposed, *conditions)


def store_copy(target: Load, rows: Tile, columns: Tile, wanted: Formula, prover: Prover) -> TmaAccess | None:
    if rows[0].is_ragged or (layout := _Layout.of(target, (rows, columns), None, prover)) is None:
        return None
    # The engine writes a row's last 16 bytes whole.
    return layout.copy(layout.tiled, wanted, "False", f"{layout.tiled[1].length} * {bytes_of(target.tensor)} % 16 == 0")


class _Layout:
    """An access as one strided dimension for each axis of the tile, after one for each value that a tile fixes."""

    def __init__(self, access: Load, tiles: tuple[Tile, Tile], half: Index | None) -> None:
        self._access = access
        self._tiled = {*(index for axis, _ in tiles for index in axis.members), *filter(None, [half])}
        self._strides: dict[Index, list[Formula]] = {}
        self._lengths: dict[Index, Formula] = {}
        self._offsets: list[Formula] = []
        self._conditions: list[Formula] = []
        self._leading: list[tuple[Expr, _Dimension]] = []
        self.tiled: list[_Dimension] = []
        self.half: list[_Dimension] = []

    @staticmethod
    def of(access: Load, tiles: tuple[Tile, Tile], half: Index | None, prover: Prover) -> _Layout | None:
        layout = _Layout(access, tiles, half)
        if access.tensor.element == INT_ELEMENT or not all(
            layout._add(at, prover) for at in range(len(access.subscripts))
        ):
            return None
        if not layout._tiled <= layout._strides.keys():
            return None
        fixed = [index for index in layout._strides if index not in layout._tiled]
        layout._leading += [(build.op("-", each, each.lo), layout._along(Axis((each,)), "1")) for each in fixed]
        layout.tiled = [layout._along(*tile) for tile in tiles]
        layout.half = [layout._along(Axis((half,)), "2")] if half else []
        return layout

    def copy(
        self, tiled: list[_Dimension], wanted: Formula, transposed: Formula, *conditions: Formula
    ) -> TmaAccess | None:
        tensor, dimensions = self._access.tensor, [*(dimension for _, dimension in self._leading), *tiled]
        if len(dimensions) > MOST_DIMENSIONS:
            return None
        shape, strides, block = zip(*((each.length, each.stride, each.block) for each in dimensions), strict=True)
        view = View(tensor, shape, strides, block, " + ".join(self._offsets) or "0")
        exists = Given(tensor.name) if tensor.optional else tensor.condition
        possible = [wanted, *([operand(exists)] if exists is not TRUE else [])]
        when = [*possible, *self._conditions, *conditions, view.legal]
        transposed = transposed if transposed == "False" else " and ".join([*possible, transposed])
        return TmaAccess(view, " and ".join(when), tuple(coordinate for coordinate, _ in self._leading), transposed)

    def _add(self, dimension: int, prover: Prover) -> bool:
        tensor, subscript = self._access.tensor, self._access.subscripts[dimension]
        size, stride = tensor.shape[dimension], stride_of(tensor, dimension)
        if subscript.axes.isdisjoint(self._tiled):
            self._leading.append((subscript, _Dimension(operand(size), stride)))
            return True
        if isinstance(subscript, Index) and (
            not subscript.is_rectangular or (subscript.lo, subscript.hi) == (ZERO, size)
        ):
            is_first = subscript not in self._strides
            self._strides.setdefault(subscript, []).append(stride)
            self._lengths[subscript] = operand(size)
            return is_first or subscript.is_rectangular
        rest, indices = polynomial(subscript), axes_in_order(subscript)
        for index in indices:
            linear = linear_in(subscript, index) if index.is_rectangular else None
            slope = linear and expression_of(linear[0])
            if slope is None or not slope.is_static:
                return False
            rest -= polynomial(slope) * (Polynomial.atom(index) - polynomial(index.lo))
            self._strides.setdefault(index, []).append(times([operand(slope), stride]))
        first, inside = expression_of(rest), prover.assuming((), indices)
        if first is None or not first.is_static or not (inside.nonnegative(subscript) and inside.less(subscript, size)):
            return False
        self._offsets += [] if first is ZERO else [times([operand(first), stride])]
        self._conditions += [f"{stride} >= 0"] if tensor.folded and dimension == 0 else []
        return True

    def _along(self, axis: Axis, block: Formula) -> _Dimension:
        """Several indices make one dimension if each steps over all of those after it."""
        lengths = [self._lengths.get(index) or operand(points(index)) for index in axis.members]
        strides = [_sum(self._strides[index]) for index in axis.members]
        stride = strides[0]
        for length, own in zip(lengths[1:], strides[1:], strict=True):
            stride = f"({own} if {length} > 1 else {stride})"
        for at in range(len(lengths) - 1):
            self._conditions.append(f"({lengths[at]} == 1 or {strides[at]} == {times([*lengths[at + 1 :], stride])})")
        return _Dimension(times(lengths), stride, block)


def _sum(terms: list[Formula]) -> Formula:
    return terms[0] if len(terms) == 1 else f"({' + '.join(terms)})"
