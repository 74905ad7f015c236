"""Counts the points of a workload's domains, knowing only what the host knows of a call."""

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from kdsl.semantics import Case, Kernel, build, static
from kdsl.semantics.expr import (
    Const,
    Expr,
    Given,
    Index,
    Load,
    Option,
    Size,
    Tensor,
    axes_in_order,
    loads_in,
    rewrite,
    walk,
)
from kdsl.semantics.kernel import Equation, expressions_of

_SAMPLES, _GENERATOR = 61, 17  # a Korobov lattice, which spreads few samples evenly
_LONGEST = 2**24


class Domains:
    """Segments count as equally long. Other loaded bounds are as wide as can be, and a loaded mask hides nothing."""

    def __init__(self, kernel: Kernel, case: Case) -> None:
        self._case = case
        existing = (each for each in kernel.equations if self.value(each.target.condition))
        self.equations = tuple(map(self._specialised, existing))
        self._accesses = [*loads_in(*expressions_of(self.equations)), *(each.destination for each in self.equations)]
        self.points = functools.cache(self._points)

    def value(self, node: Expr) -> int:
        return int(static.evaluate(node, self._case.values, self._case.given))

    def elements(self, tensor: Tensor) -> int:
        return math.prod(map(self.value, tensor.shape))

    def _specialised(self, equation: Equation) -> Equation:
        """With the workload's sizes and options, so that only the branches that it takes are left."""
        nodes = list(walk(*equation.expressions))
        known = {each: Const(self._case.values[each.name]) for each in nodes if isinstance(each, Size | Option)}
        given = {each: Const(each.name in self._case.given) for each in nodes if isinstance(each, Given)}
        fold = functools.partial(build.refolded, changes={**known, **given})
        indices = tuple(index for index in map(fold, equation.indices) if isinstance(index, Index))
        value, predicate, *subscripts = map(fold, (equation.value, equation.predicate, *equation.subscripts))
        return replace(equation, indices=indices, subscripts=tuple(subscripts), value=value, predicate=predicate)

    def _points(self, indices: frozenset[Index], conditions: tuple[Expr, ...] = ()) -> float:
        """Indices that a varying bound or a condition mentions are sampled. The others' lengths multiply."""
        known = [each for each in conditions if each.reach <= indices and _on_host(each).is_static]
        varying = sorted((each for each in indices if not each.is_rectangular), key=lambda each: each.name)
        sampled, tests = axes_in_order(*known, *varying), list(map(_on_host, known))
        whole = math.prod(max(self.value(build.length(each)), 0) for each in indices.difference(sampled))
        if not sampled:
            return whole * all(map(self.value, tests))
        ranges = [(_variable(each).name, *self._bounds(each)) for each in sampled]
        return whole * sum(self._weight(sample, ranges, tests) for sample in range(_SAMPLES)) / _SAMPLES

    def _weight(self, sample: int, ranges: Sequence[tuple[str, Expr, Expr]], tests: list[Expr]) -> int:
        """The points that one sample stands for."""
        values, weight = dict(self._case.values), 1
        for dimension, (name, *bounds) in enumerate(ranges):
            lo, hi = (static.evaluate_or(0, each, values) for each in bounds)
            if hi <= lo:
                return 0
            weight *= hi - lo
            values[name] = lo + sample * _GENERATOR**dimension % _SAMPLES * (hi - lo) // _SAMPLES
        return weight * all(static.evaluate_or(True, each, values) for each in tests)

    def _bounds(self, index: Index) -> tuple[Expr, Expr]:
        lo, hi = map(_on_host, index.children)
        return lo if lo.is_static else Const(0), hi if hi.is_static else Const(self._capacity(index))

    def _capacity(self, index: Index) -> int:
        """The first value at which a subscript of the index alone leaves its tensor."""
        pairs = (pair for each in self._accesses for pair in zip(each.subscripts, each.tensor.shape, strict=True))
        tests = [_on_host(place >= size) for place, size in pairs if place.axes == {index}]

        def is_outside(value: int) -> bool:
            values = {**self._case.values, _variable(index).name: value}
            return any(static.evaluate_or(False, each, values) for each in tests if each.is_static)

        if is_outside(_LONGEST):
            return bisect.bisect_left(range(_LONGEST), True, key=is_outside)
        sizes = (size for each in self._accesses if index in each.axes for size in each.tensor.shape)
        return max(map(self.value, sizes), default=1)


def _variable(index: Index) -> Size:
    return Size(f"{index.name} {id(index)}")


@functools.lru_cache(maxsize=1024)
def _on_host(node: Expr) -> Expr:
    """With a variable for each index, and even offsets. It is static unless it needs some other tensor or a scalar."""

    def rule(old: Expr, new: Expr) -> Expr:
        if isinstance(new, Load) and new.tensor.splits is not None:
            return new.subscripts[-1] * new.tensor.splits // (new.tensor.shape[-1] - 1)
        return _variable(old) if isinstance(old, Index) else new

    return rewrite(node, rule)
