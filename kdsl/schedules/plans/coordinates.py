"""The coordinates of a value: the subscripts by which a tensor that held it would be read.

A key that is computed from `k[j, h // R, d]` has those three, so it is stored once for each group of heads. An
activation of `x[t + k]` has `t + k`, so it is stored once for each element of `x`.
"""

import functools
from dataclasses import dataclass, replace

from kdsl.analysis.subscripts import as_division, linear_in
from kdsl.semantics import build
from kdsl.semantics.accesses import guarded_children
from kdsl.semantics.expr import (
    INT,
    TRUE,
    ZERO,
    Expr,
    Index,
    Load,
    Op,
    Reduce,
    axes_in_order,
    loads_in,
    reducers_in,
    reduces,
    rewrite,
    substitute,
    walk,
)
from kdsl.semantics.graph import descend
from kdsl.semantics.guards import Conditions
from kdsl.semantics.polynomial import Polynomial, polynomial
from kdsl.transforms.rewriter import Rewriter
from kdsl.transforms.segments import may_be_junk, segments_of

_Place = tuple[Expr, frozenset[Index]]  # a node, and the indices that reducers around it bind


@dataclass(frozen=True)
class Coordinates:
    indices: dict[Expr, Index]  # for each coordinate, an index over all the values that it may take
    value: Expr  # in terms of those indices
    assumes: Expr  # a static condition, without which a coordinate could leave its index's range
    predicate: Expr = TRUE  # the value is not needed where this fails

    def only_where(self, guards: Conditions) -> "Coordinates":
        """With those of the conditions on its uses, and on its own ranges, that depend on data."""
        plain = {old: new for old, new in self.indices.items() if isinstance(old, Index)}
        ends = (old < old.hi for old, new in plain.items() if old is not new and not old.hi.axes)
        known = (each for each in (*guards, *ends) if each.axes <= plain.keys() and not reduces(each))
        loaded = (each for each in known if loads_in(each, skipping=each.axes))
        return replace(self, predicate=substitute(build.all_of(loaded), plain))

    @property
    def has_reuse(self) -> bool:
        """Whether several points of the spec's own indices share a coordinate."""
        computed = (each for each in self.indices if not isinstance(each, Index) and not _is_gather(each))
        return any(len(each.axes) > 1 or as_division(each) for each in computed)

    @functools.cached_property
    def by_mention(self) -> list[Expr]:
        """The coordinates, in an order that two values with one identity agree on."""
        places = {node: at for at, node in enumerate(walk(_commuted(self.value), *self.indices.values()))}
        return sorted(self.indices, key=lambda each: places[self.indices[each]])

    @property
    def identity(self) -> tuple[Expr, ...]:
        """The same for values that differ only in their coordinates, their indices' names and their operands' order."""
        numbers: dict[Expr, int] = {}

        def numbered(old: Expr, new: Expr) -> Expr:
            if not isinstance(new, Index):
                return new
            return replace(new, name="", tag=numbers.setdefault(old, len(numbers)))

        done: dict[Expr, Expr] = {}
        parts = (_commuted(self.value), *(self.indices[each] for each in self.by_mention))
        return tuple(rewrite(each, numbered, done) for each in parts)


def _commuted(value: Expr) -> Expr:
    """With the operands of commutative operators in an order that does not depend on the names of indices."""

    @functools.cache
    def key(node: Expr) -> tuple[int, str]:
        return node.length, " ".join(sorted({each.tensor.name for each in loads_in(node)}))

    def ordered(node: Expr) -> Expr:
        if isinstance(node, Index):
            return node
        node = node.map_children(visit)
        if isinstance(node, Op) and node.op in ("+", "*", "maximum", "minimum"):
            return replace(node, args=tuple(sorted(node.args, key=key)))
        return node

    visit = functools.cache(ordered)
    return visit(value)


def coordinates_of(
    value: Expr, rewriter: Rewriter, batch: frozenset[Index] = frozenset(), pooled: tuple[Index, ...] = ()
) -> Coordinates | None:
    """None if the host cannot bound them.

    A value that is gathered along the `batch`, as an expert's weights are, is stored for each row of its source.
    Any other is stored for each point of its own indices if it can be, since a gather often picks a few rows of many.
    A subscript that has a `pooled` index, such as `2 * p + i` or `source[e]`, is always kept.
    """
    finder = _Finder(value, pooled, rewriter)
    return finder.coordinates(gathered=batch) or finder.coordinates(gathered=value.axes)


class _Finder:
    def __init__(self, value: Expr, pooled: tuple[Index, ...], rewriter: Rewriter) -> None:
        self._value, self._pooled, self._rewriter, self._prover = value, pooled, rewriter, rewriter.prover
        self._bound = [index for reducer in reducers_in(value) for index in reducer.indices]
        # The nodes that a reducer inside the value gives another meaning.
        inside = ((node, each.indices) for each in reducers_in(value) for node in walk(*each.children))
        self._captured = {node for node, indices in inside if not node.axes.isdisjoint(indices)}
        self._dimensions: dict[Expr, Expr] = {}  # the size of each that a subscript is sure to be inside
        for load in sure_loads(value):
            for subscript, size in zip(load.subscripts, load.tensor.shape, strict=True):
                self._dimensions.setdefault(subscript, size)

    def coordinates(self, gathered: frozenset[Index]) -> Coordinates | None:
        subscripts = (each for each in walk(self._value) if each.is_integer and self._is_worth_keeping(each, gathered))
        sizes = {each: size for each in subscripts if (size := self._size_of(each)) is not None}
        found = self._leaves(sizes)
        while redundant := [each for each in found if each in sizes and self._is_redundant(each, found)]:
            del sizes[redundant[0]]
            found = self._leaves(sizes)
        indices: dict[Expr, Index] = {}
        for each in found:
            if (index := self._index_for(each, found, set(indices.values()))) is None:
                return None
            indices[each] = index
        return self._in_terms_of(indices)

    def _in_terms_of(self, indices: dict[Expr, Index]) -> Coordinates | None:
        rewriter, changes = self._rewriter, {old: new for old, new in indices.items() if old is not new}
        if changes and any(map(may_be_junk, self._bound)):
            return None  # at a point that the spec skips, a loop could run to any bound
        computed: dict[Expr, Expr] = {old: new for old, new in changes.items() if not isinstance(old, Index)}
        value = rewrite(self._value, lambda old, new: computed.get(old) or rewriter.moved(old, new))
        value = rewriter.substitute(value, {old: new for old, new in changes.items() if old not in computed})
        if not value.reach.issubset(indices.values()):
            return None
        has_points = (index.lo < index.hi for index in self._bound if index.is_rectangular and changes)
        return Coordinates(indices, value, build.all_of(has_points))

    def _is_worth_keeping(self, node: Expr, gathered: frozenset[Index]) -> bool:
        """Whether a subscript makes a better coordinate than its indices do."""
        if isinstance(node, Index) or not node.axes or node in self._captured:
            return False
        if node.types != INT and any(node in each.children for each in walk(self._value) if not isinstance(each, Load)):
            return False  # arithmetic on an index in its place would be narrower
        if not node.axes.isdisjoint(self._pooled) and node in self._dimensions:
            return True
        if _is_gather(node):
            return node.axes <= gathered
        if len(node.axes) == 1 and (linear := linear_in(node, index := next(iter(node.axes)))):
            # A shift shares its tensor with the value's other shifts. A slice or a stride would waste most of one.
            size = self._dimensions.get(node, ZERO)
            is_whole = not index.is_rectangular or not polynomial(size - build.length(index)).atoms
            return is_whole and linear[0] == Polynomial.constant(1)
        return not _is_one_to_one(node)

    def _size_of(self, node: Expr) -> Expr | None:
        """A size that the node is less than. It is not negative either."""
        if node in self._dimensions:
            return self._dimensions[node]
        if (division := as_division(node)) is not None and division[0] == "//":
            whole, is_positive = self._size_of(division[1]), self._prover.nonnegative(division[2])
            return build.op("cdiv", whole, division[2]) if whole is not None and is_positive else None
        if not isinstance(node, Index) or not self._prover.nonnegative(node):
            return None
        sizes = [index.hi for index in reversed(axes_in_order(node)) if index.hi.is_static]
        sizes += [load.tensor.splits for load in loads_in(node) if load.tensor.splits is not None]
        sizes += [size for load in loads_in(self._value) for size in load.tensor.shape]
        return next((size for size in sizes if self._prover.less(node, size)), None)

    def _leaves(self, kept: dict[Expr, Expr]) -> list[Expr]:
        """The kept subscripts, and the indices that the value has outside those."""

        def is_leaf(place: _Place) -> bool:
            return place[0] in kept or place[0] in self._value.axes - place[1]

        def below(place: _Place) -> list[_Place]:
            node, bound = place
            bound = bound.union(node.indices) if isinstance(node, Reduce) else bound
            return [] if is_leaf(place) else [(child, bound) for child in node.children]

        top: _Place = self._value, frozenset()
        return list(dict.fromkeys(place[0] for place in descend([top], below) if is_leaf(place)))

    def _is_redundant(self, subscript: Expr, found: list[Expr]) -> bool:
        """Sharing an index with another coordinate makes the tensor larger. Only a reducer's work can pay for that."""
        others = frozenset().union(*(each.axes for each in found if each is not subscript))
        if _is_gather(subscript):
            others = others.union(*(each.reach for each in found if each is not subscript))
        elif self._bound:
            return subscript.axes <= others
        return not subscript.axes.isdisjoint(others)

    def _index_for(self, node: Expr, found: list[Expr], taken: set[Index]) -> Index | None:
        if isinstance(node, Index) and node.is_rectangular:
            return node
        if isinstance(node, Index) and (rows := self._whole_segment(node, found)) is not None:
            return None if any(not each.is_rectangular for each in taken) else rows
        if (size := self._size_of(node)) is None:
            return None
        name = next(index.name for index in axes_in_order(node) if index in node.axes)
        index, used = Index(name, ZERO, size), {*taken, *walk(self._value)}
        while index in used:
            index = replace(index, tag=index.tag + 1)
        return index

    def _whole_segment(self, index: Index, found: list[Expr]) -> Index | None:
        """The rows of the segment that the index runs within, if the value also depends on which segment that is."""
        if not isinstance(start := index.lo, Load) or len(start.subscripts) != 1 or start.subscripts[0] not in found:
            return None
        rows = replace(index, hi=Load(start.tensor, (start.subscripts[0] + 1,)))
        if segments_of(index):
            return index
        return rows if segments_of(rows) and rows not in self._bound and self._prover.less(index, rows.hi) else None


def sure_loads(value: Expr) -> list[Load]:
    """Those that every evaluation makes, if no reducer's range is empty."""

    def evaluated(node: Expr) -> list[Expr]:
        is_skipped = isinstance(node, Reduce) and not all(index.is_rectangular for index in node.indices)
        if is_skipped or isinstance(node, Index):
            return []
        return [child for child, guards in guarded_children(node) if not guards]

    return [node for node in descend([value], evaluated) if isinstance(node, Load)]


def _is_gather(subscript: Expr) -> bool:
    return bool(loads_in(subscript, skipping=subscript.axes))


def _is_one_to_one(subscript: Expr) -> bool:
    """Whether each index steps over all the values of those inside it, as in `h * D + d`."""
    slopes = {index: linear[0] for index in subscript.axes if (linear := linear_in(subscript, index))}
    if len(slopes) < len(subscript.axes):
        return False
    step = Polynomial.constant(1)
    while slopes:
        inner = [index for index, slope in slopes.items() if slope.is_multiple_of(step)]
        inner = [index for index in inner if all(slopes[other].is_multiple_of(slopes[index]) for other in slopes)]
        if len(inner) != 1:
            return False
        step = slopes.pop(inner[0]) * polynomial(build.length(inner[0]))
    return True
