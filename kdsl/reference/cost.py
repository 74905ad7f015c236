"""Estimates the work of evaluating a tensor, and sizes a sample to fit a budget."""

import functools
import math
from collections.abc import Sequence

from kdsl.reference.drift import REPLICAS
from kdsl.reference.frames import Frame, Points, sweep
from kdsl.semantics.expr import TRUE, Index, Load, Reduce, Selection, axes_in_order, walk
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.semantics.states import State, state_of

# Enough for both ends of a dimension, and a point or two between them.
_FEWEST_COORDINATES = 4

Group = tuple[Index, ...]


def linked_groups(equation: Equation) -> list[Group]:
    """The indices, split so that no subscript or bound spans two groups."""
    groups = [index.reach for index in equation.indices]
    for link in (*groups, *(subscript.reach for subscript in equation.subscripts)):
        linked = frozenset().union(*(group for group in groups if group & link))
        groups = [group for group in groups if not group & link] + [linked] * bool(linked)
    return [tuple(index for index in equation.indices if index in group) for group in groups]


def dimensions_of(equation: Equation, group: Group) -> list[int]:
    return [d for d, subscript in enumerate(equation.subscripts) if not subscript.reach.isdisjoint(group)]


class CostModel:
    """Counts work as nodes times the points at which each is evaluated."""

    def __init__(self, root: Frame, equations: Sequence[Equation], shape: tuple[int, ...]) -> None:
        self._root, self._equations, self._shape = root, equations, shape
        self._length = functools.cache(self._longest_range)

    def whole(self) -> float:
        return sum(
            self._work(equation, {(index,): self._length(index) for index in equation.indices})
            for equation in self._equations
        )

    def quotas(self, points: int, budget: float) -> list[int]:
        """How many coordinates to keep in each dimension. The least sampled one doubles while there is room."""
        quotas = [min(size, _FEWEST_COORDINATES) for size in self._shape]
        # Some work is needed however small the sample, such as a row statistic under a column sum.
        budget = max(budget, 1.5 * self._sampled(quotas))
        growing = [dimension for dimension, size in enumerate(self._shape) if quotas[dimension] < size]
        while growing:
            # A long dimension has more tiles to go wrong, so it gets more coordinates.
            dimension = min(growing, key=lambda d: quotas[d] / math.sqrt(self._shape[d]))
            larger = list(quotas)
            larger[dimension] = min(self._shape[dimension], 2 * quotas[dimension])
            if larger != quotas and math.prod(larger) <= points and self._sampled(larger) <= budget:
                quotas = larger
            else:
                growing.remove(dimension)
        return quotas

    def _sampled(self, quotas: list[int]) -> float:
        return sum(
            self._work(equation, {group: self._kept(equation, group, quotas) for group in linked_groups(equation)})
            for equation in self._equations
        )

    def _kept(self, equation: Equation, group: Group, quotas: list[int]) -> float:
        """How many of a group's points write into the sample."""
        dimensions = dimensions_of(equation, group)
        points, cells = math.prod(map(self._length, group)), math.prod(quotas[d] for d in dimensions)
        collisions = max(1, points / math.prod(self._shape[d] for d in dimensions)) if equation.accumulates else 1
        return min(points, cells * collisions)

    def _work(self, equation: Equation, counts: dict[Group, float]) -> float:
        work = 0.0
        seen: set[tuple[object, ...]] = set()
        binding = self._root.context.binding
        stack = [(part, frozenset[Index]()) for part in (equation.predicate, *equation.subscripts, equation.value)]
        while stack:
            node, inner = stack.pop()
            node = binding.chosen(node)
            inner &= node.reach
            if node.is_static or isinstance(node, Index) or (node, inner) in seen:
                continue
            seen.add((node, inner))
            outer = math.prod(count for group, count in counts.items() if not (node.reach - inner).isdisjoint(group))
            own = node.indices if isinstance(node, Reduce) else ()
            if isinstance(node, Selection):  # all ranks share one sort, and the row's terms count for themselves
                work += outer * math.prod(map(self._length, inner))
            else:
                work += outer * math.prod(map(self._length, (*inner, *own)))
            stack += [(child, inner.union(own)) for child in node.children]
            if isinstance(node, Load) and isinstance(node.tensor, State):
                work += self._stepping(node, counts)
        return work + math.prod(counts.values())

    def _stepping(self, read: Load, counts: dict[Group, float]) -> float:
        """Every step is taken, over all of the state but for the independent indices that the sample leaves out."""
        state, recurrence = state_of(read), self._root.context.states.recurrence_of(read)
        elements = 1.0
        for index, subscript in zip(state.indices, read.subscripts, strict=True):
            sampled = [
                count for group, count in counts.items() if subscript in group and index in recurrence.independent
            ]
            elements *= min([self._length(index), *sampled])
        nodes = len(list(walk(*expressions_of(recurrence.steps))))
        return elements * nodes * REPLICAS / 2  # the replicas share the half or so that do not read the state

    def _longest_range(self, index: Index) -> int:
        binding = self._root.context.binding
        outer = axes_in_order(index.lo, index.hi)
        shapes = [self._shape, *(tensor.shape for tensor in binding.tensors.values())]
        if not all(each.is_rectangular for each in outer):
            return max(size for shape in shapes for size in (1, *shape))
        frames = (points.frame for points in sweep(Points(self._root), outer, TRUE))
        longest = max(int((frame.value(index.hi).value - frame.value(index.lo).value).max()) for frame in frames)
        # Bounds that no live point uses may be wild.
        return max(0, longest if index.is_rectangular else min(longest, max(map(math.prod, shapes))))
