"""Which of a GEMM's accesses TMA can make: those whose subscripts are linear in the tile's indices."""

from typing import NamedTuple

from kdsl.analysis.subscripts import expression_of, linear_in
from kdsl.schedules.contract.model import Axis, TmaAccess, points
from kdsl.schedules.tma import MOST_DIMENSIONS, View, keeps_alignment, stride_of
from kdsl.semantics import build
from kdsl.semantics.dtypes import INT_ELEMENT
from kdsl.semantics.expr import FALSE, ONE, TRUE, ZERO, Const, Expr, Given, Index, Load, axes_in_order
from kdsl.semantics.formula import Formula, equal, where
from kdsl.semantics.kernel import Equation
from kdsl.semantics.polynomial import Polynomial, polynomial
from kdsl.semantics.prover import Prover

Tile = tuple[Axis, Formula]


class _Dimension(NamedTuple):
    length: Formula
    stride: Formula
    block: Formula = ONE


def tma_load(
    load: Load, own: Tile, summed: Tile, selector: Index | None, wanted: Formula, prover: Prover
) -> TmaAccess | None:
    """The TMA load of an operand's tile, either of whose axes may be the contiguous one."""
    tiles = (own, summed) if selector is None else (own, summed, (Axis((selector,)), Const(2)))
    if summed[0].is_ragged or not (layout := _Layout(load, tiles, prover)).tiled:
        return None
    first, second, *dual = layout.tiled
    transposed = FALSE if first.stride is second.stride else equal(first.stride, 1)
    # A tile must start on a multiple of 16 bytes, which ragged rows do not if they are the contiguous axis.
    starts_aligned = ~transposed if own[0].is_ragged else TRUE
    if dual:  # the two matmuls' columns cannot be side by side in one row of the tile
        return layout.access([*dual, first, second], wanted, starts_aligned)
    pairs = ((first, second), (second, first))
    tiled = [_Dimension(*(where(transposed, y, x) for x, y in zip(a, b, strict=True))) for a, b in pairs]
    return layout.access(tiled, wanted, starts_aligned, transposed)


def tma_store(equation: Equation, rows: Tile, columns: Tile, wanted: Formula, prover: Prover) -> TmaAccess | None:
    is_plain = not equation.accumulates and equation.predicate is TRUE and not rows[0].is_ragged
    if not is_plain or not (layout := _Layout(equation.destination, (rows, columns), prover)).tiled:
        return None
    # TMA writes a row's last 16 bytes whole.
    return layout.access(layout.tiled, wanted, keeps_alignment(layout.tiled[1].length, equation.target))


class _Layout:
    """An access as one strided dimension for each axis of the tile, after one for each value that a tile fixes."""

    def __init__(self, access: Load, tiles: tuple[Tile, ...], prover: Prover) -> None:
        self._access = access
        self._tiled = {index for axis, _ in tiles for index in axis.members}
        self._strides: dict[Index, Formula] = {}
        self._lengths: dict[Index, Formula] = {}
        self._offset: Formula = ZERO
        self._is_valid: Formula = TRUE
        self._leading: list[tuple[Expr, _Dimension]] = []
        self.tiled: list[_Dimension] = []  # it stays empty if the access is not linear
        is_linear = all(self._add(at, prover) for at in range(len(access.subscripts)))
        has_bytes = access.tensor.element != INT_ELEMENT and "bool" not in access.tensor.element.choices
        if has_bytes and is_linear and self._tiled <= self._strides.keys():
            fixed = [index for index in self._strides if index not in self._tiled]
            self._leading += [(each - each.lo, self._along(Axis((each,)), ONE)) for each in fixed]
            self.tiled = [self._along(*tile) for tile in tiles]

    def access(
        self, tiled: list[_Dimension], wanted: Formula, is_aligned: Formula, transposed: Formula = FALSE
    ) -> TmaAccess | None:
        tensor, dimensions = self._access.tensor, [*(dimension for _, dimension in self._leading), *tiled]
        if len(dimensions) > MOST_DIMENSIONS:
            return None
        shape, strides, block = zip(*dimensions, strict=True)
        view = View(tensor, shape, strides, block, self._offset)
        wanted &= Given(tensor.name) if tensor.optional else tensor.condition
        when = wanted & self._is_valid & is_aligned & view.legal
        return TmaAccess(view, when, tuple(coordinate for coordinate, _ in self._leading), wanted & transposed)

    def _add(self, dimension: int, prover: Prover) -> bool:
        tensor, subscript = self._access.tensor, self._access.subscripts[dimension]
        size, stride = tensor.shape[dimension], stride_of(tensor, dimension)
        if subscript.axes.isdisjoint(self._tiled):
            self._leading.append((subscript, _Dimension(size, stride)))
            return True
        if isinstance(subscript, Index) and (subscript.children == (ZERO, size) or not subscript.is_rectangular):
            is_first = subscript not in self._strides
            self._strides[subscript] = self._strides.get(subscript, ZERO) + stride
            self._lengths[subscript] = size
            return is_first or subscript.is_rectangular
        rest, indices = polynomial(subscript), axes_in_order(subscript)
        for index in indices:
            linear = linear_in(subscript, index) if index.is_rectangular else None
            slope = linear and expression_of(linear[0])
            if slope is None or not slope.is_static:
                return False
            rest -= polynomial(slope) * (Polynomial.atom(index) - polynomial(index.lo))
            self._strides[index] = self._strides.get(index, ZERO) + slope * stride
        first, inside = expression_of(rest), prover.assuming((), indices)
        if first is None or not first.is_static or not (inside.nonnegative(subscript) and inside.less(subscript, size)):
            return False
        self._offset += first * stride
        self._is_valid &= stride >= 0 if tensor.folded and dimension == 0 else TRUE
        return True

    def _along(self, axis: Axis, block: Formula) -> _Dimension:
        """Several indices make one dimension if each steps over all of those after it."""
        lengths = [self._lengths.get(index, points(index)) for index in axis.members]
        strides = [self._strides[index] for index in axis.members]
        stride = strides[0]
        for length, own in zip(lengths[1:], strides[1:], strict=True):
            stride = where(length > 1, own, stride)
        for at in range(len(lengths) - 1):
            self._is_valid &= equal(lengths[at], 1) | equal(strides[at], build.product(lengths[at + 1 :]) * stride)
        return _Dimension(build.product(lengths), stride, block)
