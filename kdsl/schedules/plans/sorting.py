"""The stages that sort a key's points, and the ragged rows that they leave for each of its values."""

from dataclasses import replace

from kdsl.analysis.keys import Key
from kdsl.diagnostics import Span
from kdsl.semantics import build
from kdsl.semantics.dtypes import INT_ELEMENT
from kdsl.semantics.expr import TRUE, ZERO, Cast, Expr, Index, Load, Op, Selection, Tensor, axes_in_order, loads_in
from kdsl.semantics.formula import Formula
from kdsl.semantics.kernel import Equation
from kdsl.transforms.rewriter import B, Equations, Rewriter

_MOST_POINTS = 2**29  # so that their places need no 64-bit call


class Sort:
    """It is stable, and numbers the points in row-major order. Those whose key is out of range go last, in no group."""

    def __init__(self, key: Key, span: Span, rewriter: Rewriter) -> None:
        self._key, self._span, self._rewriter = key, span, rewriter
        self._points = points = build.product(each.hi for each in key.indices)
        self._order = self._scratch("order", points)
        self._starts = replace(self._scratch("starts", key.count + 1), splits=points)
        self.stages = self._stages()

    @property
    def assumes(self) -> Formula:
        """A key that an earlier stage stores may be there only under some options."""
        is_there = (each.tensor.condition for each in loads_in(self._key.value))
        return build.all_of((self._key.count > 0, self._points > 0, self._points < _MOST_POINTS, *is_there))

    def over_rows(self, binder: B, group: Index) -> B:
        """With the rows of one group in the place of the key's indices."""
        row = Index("row", Load(self._starts, (group,)), Load(self._starts, (group + 1,)))
        others = replace(binder, indices=tuple(each for each in binder.indices if each not in self._key.indices))
        moved = self._rewriter.rebind(others, self._indices_at(Load(self._order, (row,))))
        return replace(moved, indices=(row, *moved.indices))

    def _stages(self) -> tuple[Equations, Equations]:
        """One sorts, and the other finds where each group starts by a binary search."""
        key, points = self._key, self._points
        point, rank = Index("point", ZERO, points), Index("rank", ZERO, points)
        group = Cast(INT_ELEMENT, build.select(key.is_valid, key.value, key.count))
        ranked = Selection(
            "top", (point,), TRUE, -self._rewriter.substitute(group, self._indices_at(point)), None, rank
        )
        groups = self._scratch("sorted", points + 1)  # the search skips its first entry
        order = self._store(self._order, rank, replace(ranked, kind="argtop"))
        edge = Index("edge", ZERO, key.count + 1)
        starts = self._store(self._starts, edge, Op("segment_of", (Load(groups, (points,)), edge - 1)))
        return (order, self._store(groups, rank + 1, -ranked)), (starts,)

    def _indices_at(self, place: Expr) -> dict[Index, Expr]:
        first, *others = self._key.indices
        values: dict[Index, Expr] = {}
        for index in reversed(others):
            values[index], place = place % index.hi, place // index.hi
        return {first: place, **values}

    def _scratch(self, name: str, length: Expr) -> Tensor:
        source = loads_in(self._key.value)[-1].tensor
        return Tensor(self._rewriter.reserve(f"{source.name}_{name}"), INT_ELEMENT, (length,), "scratch")

    def _store(self, target: Tensor, at: Expr, value: Expr) -> Equation:
        return Equation(target, (at,), value, axes_in_order(at), TRUE, False, self._span)
