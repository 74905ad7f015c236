"""The orders of dimensions in which a dot can load an operand with TMA or vector loads."""

from collections.abc import Iterable
from dataclasses import dataclass

from kdsl.analysis.contraction import summand_of, widest
from kdsl.analysis.operands import element_in_dot
from kdsl.analysis.subscripts import as_division, steps_by_one
from kdsl.semantics import build
from kdsl.semantics.dtypes import DTYPES
from kdsl.semantics.expr import Expr, Index, Load, Reduce, loads_in, walk
from kdsl.semantics.polynomial import polynomial
from kdsl.transforms.rewriter import E


@dataclass(frozen=True)
class Dot:
    """What a dot asks of an operand's layout."""

    inner: tuple[Index, ...]  # the indices that should be last in memory, in order
    batch: frozenset[Index] = frozenset()
    may_transpose: bool = False  # the operand's own rows or columns may be last instead
    gathers_windows: bool = False  # the other operand has short runs, as a patch embedding does, so both need a copy

    def suits(self, load: Load) -> bool:
        innermost = [index for index in self.inner if index in load.axes][-1]
        if any(as_division(node) and innermost in node.axes for node in walk(*load.subscripts)):
            return True  # a scale or a packed word, which several terms share
        if steps_by_one(load.subscripts[-1], innermost):
            return not self.gathers_windows
        return self._can_transpose(load, load.subscripts)

    def order(self, value: Expr, coordinates: Iterable[Expr], is_elementwise: bool) -> list[Expr]:
        """An elementwise value keeps the order of its source if it can, so that it is written with no transpose."""
        ordered = in_source_order(value, coordinates)
        if is_elementwise and self._can_transpose(value, ordered):
            return ordered
        # A window's index, such as the `k` of `t + k`, is no coordinate by itself.
        inner: list[Expr] = [index for index in self.inner if index in ordered]
        inner = inner or [each for each in ordered if not each.axes.isdisjoint(self.inner)]
        outer = [each for each in ordered if each not in inner]
        if not is_elementwise:  # the GEMM that writes it needs its own columns side by side
            outer = _rows_then_columns(value, outer, self.inner)
        if self.may_transpose:  # likewise for the one that reads it
            outer.sort(key=lambda each: not each.axes <= self.batch)
        return outer + inner

    def _can_transpose(self, value: Expr, subscripts: Iterable[Expr]) -> bool:
        """The tensor cores transpose operands of 16 bits or more. Their own indices must come after the summed ones."""
        is_own = [each.axes.isdisjoint(self.inner) for each in subscripts if not each.axes <= self.batch]
        *_, last = subscripts
        is_wide = all(DTYPES[name].size > 1 for name in element_in_dot(value).choices)
        ends_with_own = not last.axes <= self.batch and is_own[-1] and is_own == sorted(is_own)
        return self.may_transpose and is_wide and ends_with_own


def dot_of(total: Reduce, may_transpose: bool = True) -> Dot:
    """Of several summed indices, the innermost is one that both operands step along alone, such as the channel."""
    factors = summand_of(total).factors
    sides = widest(each.axes.difference(total.indices) for each in factors)
    batch = frozenset.intersection(*sides) if len(sides) > 1 else frozenset()
    sources = [load for factor in factors for load in _sources(factor) if load.axes.issuperset(total.indices)]
    ordered = in_source_order(max(sources, key=lambda each: len(each.axes), default=total.body), total.indices)
    subscripts = (each for load in sources for each in load.subscripts if not each.axes.isdisjoint(ordered))
    windows = [each for each in subscripts if not each.axes <= {*ordered, *batch}]
    alone = [index for index in ordered if not any(index in each.axes for each in windows)]
    if not alone or all(_is_patch(each, ordered) for each in windows):
        return Dot(tuple(ordered), batch, may_transpose, len(ordered) > 1 and ordered[-1] not in alone)
    return Dot((*(index for index in ordered if index is not alone[-1]), alone[-1]), batch, may_transpose)


def _is_patch(subscript: Expr, summed: list[Index]) -> bool:
    """Whether it steps over a whole window at a time, as `p * P + i` does. A convolution's windows overlap."""
    inner = [index for index in summed if index in subscript.axes]
    rest = polynomial(subscript) - polynomial(inner[0])
    return len(inner) == 1 and rest.is_multiple_of(polynomial(build.length(inner[0])))


def _rows_then_columns(matmul: Expr, coordinates: list[Expr], last: tuple[Index, ...]) -> list[Expr]:
    """The rows are those of the largest load that lacks the last index."""
    loads = [each for each in loads_in(matmul, skipping=matmul.axes) if each.axes.isdisjoint(last[-1:])]
    left = max(loads, key=lambda each: len(each.axes), default=matmul)
    return sorted(in_source_order(left, coordinates), key=lambda each: not each.axes <= left.reach)


def in_source_order(value: Expr, coordinates: Iterable[E]) -> list[E]:
    """As the value's largest load has them. Those that it lacks come first."""
    source = next(iter(_sources(value)), None)

    def place(coordinate: Expr) -> tuple[int, bool]:
        subscripts = enumerate(source.subscripts if source else ())
        found = [(at, each) for at, each in subscripts if not each.reach.isdisjoint(coordinate.axes)]
        at, subscript = found[-1] if found else (-1, coordinate)
        return at, isinstance(coordinate, Index) and steps_by_one(subscript, coordinate)

    return sorted(coordinates, key=place)


def _sources(value: Expr) -> list[Load]:
    """The value's loads that have the most indices."""
    loads = loads_in(value, skipping=value.axes)
    most = max((len(each.axes) for each in loads), default=0)
    return [each for each in loads if len(each.axes) == most]
