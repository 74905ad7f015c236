"""The final contents of a written tensor, at all its elements or at a grid of them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from kdsl.reference.accumulation import Accumulation
from kdsl.reference.approx import Approx, Rounded, greatest, nan_as_unknown, rounded
from kdsl.reference.binding import Binding
from kdsl.reference.elements import indexable, widen
from kdsl.reference.frames import Context, Frame, Points, sweep
from kdsl.reference.reducers import summation_error
from kdsl.semantics.kernel import Equation

# The sorted coordinates that are kept in each dimension, or None for all of them.
Grid = Sequence[Tensor | None]

_MOST_DOUBTFUL_TARGETS = 256


def locate(coordinates: Tensor | None, size: int, subscript: Tensor) -> tuple[Tensor, Tensor]:
    """Where a subscript falls among the kept coordinates, and whether it is one of them."""
    if coordinates is None:
        return subscript, (subscript >= 0) & (subscript < size)
    slot = torch.searchsorted(coordinates, subscript.contiguous()).clamp(max=len(coordinates) - 1)
    return slot, coordinates[slot] == subscript


class OutputBuffer:
    """Applies equations' writes, in place, to a contiguous tensor of the grid's shape."""

    def __init__(self, initial: Tensor, grid: Grid | None = None) -> None:
        self.values = initial
        self._grid = grid or [None] * initial.dim()
        self._sums: dict[str, Tensor] = {}

    def write_all(self, equations: Iterable[Equation], binding: Binding) -> None:
        root = Points(Frame(Context(binding)))
        for equation in equations:
            for points in sweep(root, equation.indices, equation.predicate):
                self.write(equation, points)
        self.finish()

    def write(self, equation: Equation, points: Points) -> None:
        points = points.where(equation.predicate)
        frame, live = points.frame, points.live()
        subscripts = frame.subscripts(equation.destination, live)
        value = frame.value(equation.value, live)
        frame.context.faults.raise_if_any(points.fault(value.fault, *(each.fault for each in subscripts)))
        inside = points.inside or Approx(value.value.new_ones((), dtype=torch.bool))
        offsets, kept = self._offsets([each.value for each in subscripts])
        mask = (inside.value & kept).expand(frame.shape)
        offsets = offsets.expand(frame.shape)[mask]
        if equation.accumulates:
            self._add(offsets, value.map(lambda part: part.expand(frame.shape)[mask]))
        else:
            self._put(offsets, rounded(value, self.values.dtype), mask)
        if inside.error is not None or any(each.error is not None for each in subscripts):
            self._allow_for_doubt(inside, subscripts, value if equation.accumulates else None, frame.shape)

    def finish(self) -> None:
        """Rounds what has been accumulated."""
        if not self._sums:
            return
        touched = self._sum("count") + self._sum("error") > 0
        offsets = touched.nonzero().squeeze(1)
        old = Approx(widen(indexable(self.values).view(-1)[offsets].view(self.values.dtype)))
        value, error = old.value + self._sum("integer", torch.int64)[offsets], self._sum("error")[offsets]
        dtype, even = self.values.dtype, None
        if old.is_float or "float" in self._sums:
            magnitude = self._sum("magnitude")[offsets]
            if not old.is_float and dtype.itemsize >= 4:  # f64 would round the integer, so only its low bit is added
                even, value = value & ~1, value & 1
            else:
                magnitude = magnitude + old.magnitude
            value = value + self._sum("float")[offsets]
            error = error + summation_error(magnitude, self._sum("count")[offsets], Accumulation())
        total = Approx(value, error)
        result = rounded(total, dtype) if even is None else _rounded_onto(even, total, dtype)
        self._put(offsets, result, torch.ones_like(offsets, dtype=torch.bool))

    def _offsets(self, subscripts: list[Tensor]) -> tuple[Tensor, Tensor]:
        offsets = torch.zeros((), dtype=torch.int64, device=self.values.device)
        kept = offsets == 0
        for coordinates, size, subscript in zip(self._grid, self.values.shape, subscripts, strict=True):
            slot, found = locate(coordinates, size, subscript)
            offsets, kept = offsets * size + slot, kept & found
        return offsets, kept

    def _put(self, offsets: Tensor, result: Rounded, mask: Tensor) -> None:
        _scatter(self.values, offsets, result.value, mask)

    def _sum(self, name: str, dtype: torch.dtype = torch.float64) -> Tensor:
        if name not in self._sums:
            self._sums[name] = torch.zeros(self.values.numel(), dtype=dtype, device=self.values.device)
        return self._sums[name]

    def _add(self, offsets: Tensor, terms: Approx) -> None:
        if terms.is_float:
            self._sum("float").index_add_(0, offsets, terms.value)
        else:
            self._sum("integer", torch.int64).index_add_(0, offsets, terms.value.long())
        self._sum("count").index_add_(0, offsets, torch.ones_like(terms.magnitude))
        if terms.is_float or self.values.is_floating_point() or self.values.itemsize < 4:
            self._sum("magnitude").index_add_(0, offsets, terms.magnitude)
        if terms.error is not None:
            self._sum("error").index_add_(0, offsets, terms.error)

    def _allow_for_doubt(
        self, inside: Approx, subscripts: list[Approx], term: Approx | None, shape: tuple[int, ...]
    ) -> None:
        """Widens the bounds where rounding decides whether or where a point writes. This class keeps none."""


class BoundedBuffer(OutputBuffer):
    """An output buffer that also keeps the range that a correct kernel's result lies in."""

    def __init__(self, initial: Tensor, grid: Grid | None = None) -> None:
        super().__init__(initial, grid)
        self.low, self.high = initial.clone(), initial.clone()
        self.unknown = torch.zeros_like(initial, dtype=torch.bool)

    def _put(self, offsets: Tensor, result: Rounded, mask: Tensor) -> None:
        super()._put(offsets, result, mask)
        _scatter(self.low, offsets, result.low, mask)
        _scatter(self.high, offsets, result.high, mask)
        if result.unknown is not None:
            self.unknown.view(-1)[offsets[result.unknown.expand(mask.shape)[mask]]] = True

    def _allow_for_doubt(
        self, inside: Approx, subscripts: list[Approx], term: Approx | None, shape: tuple[int, ...]
    ) -> None:
        doubt = sum((each.radius for each in subscripts), inside.radius)
        doubtful = (inside.possibly & (doubt > 0)).expand(shape)
        if not doubtful.any():
            return

        def pick(part: Tensor) -> Tensor:
            return part.expand(shape)[doubtful]

        centres, radii = [pick(each.value) for each in subscripts], [pick(each.radius) for each in subscripts]
        if math.prod(2 * float(radius.max()) + 1 for radius in radii) > _MOST_DOUBTFUL_TARGETS:
            self.unknown.fill_(True)
            return
        for offsets, kept in self._neighbours(centres, radii):
            if term is None:
                self.unknown.view(-1)[offsets[kept]] = True
            else:
                at_stake = pick(nan_as_unknown(term.value.double().abs() + term.radius))
                offsets, kept, at_stake = torch.broadcast_tensors(offsets, kept, at_stake)
                self._sum("error").index_add_(0, offsets[kept], at_stake[kept])

    def _neighbours(self, centres: list[Tensor], radii: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        reaches = [int(radius.max()) for radius in radii]
        for shifts in itertools.product(*(range(-reach, reach + 1) for reach in reaches)):
            offsets, kept = self._offsets([centre + shift for centre, shift in zip(centres, shifts, strict=True)])
            for radius, shift in zip(radii, shifts, strict=True):
                kept = kept & (radius >= abs(shift))
            yield offsets, kept


def _rounded_onto(base: Tensor, x: Approx, dtype: torch.dtype) -> Rounded:
    """`base + x` for an even integer `base`. It may wrap or saturate where the type does not hold it."""
    whole, limits = rounded(x, torch.int64), torch.iinfo(dtype)
    outside = (base + x.low < float(limits.min)) | (base + x.high > float(limits.max)) | ~x.value.isfinite()
    return Rounded(base + whole.value, base + whole.low, base + whole.high, greatest(whole.unknown, outside))


def _scatter(target: Tensor, offsets: Tensor, values: Tensor, mask: Tensor) -> None:
    indexable(target).view(-1)[offsets] = indexable(values.expand(mask.shape)[mask].to(target.dtype))
