"""The least traffic and arithmetic that a workload needs, whatever its plan, and the time that those take."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from kdsl.analysis.contraction import summand_of
from kdsl.cost.domains import Domains
from kdsl.semantics import Case, Kernel
from kdsl.semantics.dtypes import DTYPES, DType, ValueType
from kdsl.semantics.expr import F32, TRUE, Expr, Index, Load, Op, Reduce, Selection, Tensor, conjuncts, loads_in
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.primitives import SUMS

_PASSES = {1: 0.5, 2: 1.0, 4: 6.0}  # by an operand's bytes; f32 is three products of tf32, each at half the rate
_SOFTMAX = 8  # issue slots for a score, which its exponential alone takes

_Guarded = tuple[Expr, tuple[Expr, ...]]


@dataclass(frozen=True)
class Traffic:
    read: int
    written: int

    @property
    def moved(self) -> int:
        return self.read + self.written


@dataclass(frozen=True)
class Roofline:
    microseconds: float
    resource: str  # the one that sets it


def traffic_of(kernel: Kernel, case: Case) -> Traffic:
    return _Counter(kernel, case).traffic()


def roofline_of(kernel: Kernel, case: Case, gpu: Mapping[str, float]) -> Roofline:
    """`gpu` has the card's `gpu.*` and `rate.*` values."""
    counter, cycles = _Counter(kernel, case), gpu["gpu.sms"] * gpu["rate.clock"]
    operations, issued = counter.arithmetic()
    times = {
        "memory traffic": counter.traffic().moved / gpu["rate.memory"],
        "matmuls": operations / (gpu["rate.mma"] * cycles),
        "arithmetic": issued / (gpu["rate.lanes"] * cycles),
    }
    resource = max(times, key=times.__getitem__)
    return Roofline(times[resource], resource)


class _Counter:
    def __init__(self, kernel: Kernel, case: Case) -> None:
        self._case, self._domains = case, Domains(kernel, case)

    def traffic(self) -> Traffic:
        """An output is written whole, if only with zeros."""
        equations = self._domains.equations
        outputs = {each.target for each in equations if each.target.role == "output"}
        written = sum(self._domains.elements(each) * self._type(each).size for each in outputs)
        written += self._bytes(each.destination for each in equations if each.target not in outputs)
        return Traffic(self._bytes(loads_in(*expressions_of(equations))), written)

    def _bytes(self, accesses: Iterable[Load]) -> int:
        """Each element that an access can reach counts once."""
        reached = defaultdict[Tensor, float](float)
        for access in dict.fromkeys(each for each in accesses if each.tensor.role != "state"):
            reached[access.tensor] += self._domains.points(access.reach)
        return sum(int(min(n, self._domains.elements(each))) * self._type(each).size for each, n in reached.items())

    def _type(self, tensor: Tensor) -> DType:
        return DTYPES[self._case.type_of(tensor.element)]

    def arithmetic(self) -> tuple[float, float]:
        """Operations on the tensor cores, as if of 16 bits, and instructions elsewhere."""
        counts: dict[Expr, tuple[float, float]] = {}
        for equation in self._domains.equations:
            for node, conditions in _guarded(equation.value, conjuncts(equation.predicate), frozenset(), set()):
                counts[node] = max(counts.get(node, (0, 0)), self._work(node, conditions))
        # Exponentials have a unit of their own, which works beside the others.
        exponentials = sum(each for node, (_, each) in counts.items() if isinstance(node, Op) and node.op == "exp")
        issued = max(sum(each for _, each in counts.values()), _SOFTMAX * exponentials)
        return sum(each for each, _ in counts.values()), issued

    def _work(self, node: Expr, conditions: tuple[Expr, ...]) -> tuple[float, float]:
        if not isinstance(node, Reduce):
            return 0, self._domains.points(node.reach, conditions)
        own = frozenset[Index]().union(*(each.reach for each in node.indices))
        if isinstance(node, Selection):  # all ranks share a row
            return 0, self._domains.points(node.row_reach | own, conditions)
        if _is_running(node):
            return 0, self._domains.points(node.reach, conditions)
        terms = self._domains.points(node.reach | own, conditions)
        terms *= min(self._distinct_results(node) / max(self._domains.points(node.reach), 1), 1)
        if node.kind == "attend":
            return 2 * terms * self._passes(node), _SOFTMAX * self._domains.points(node.body.reach | own, conditions)
        return (2 * terms * self._passes(node), 0) if _is_dot(node) else (0, terms)

    def _distinct_results(self, reducer: Reduce) -> float:
        """One that is read through shifted or gathered subscripts has no more results than those have places."""
        loads = loads_in(reducer.body, skipping=[each for load in loads_in(reducer.body) for each in load.subscripts])
        pairs = (pair for each in loads for pair in zip(each.subscripts, each.tensor.shape, strict=True))
        places = {place: size for place, size in pairs if place.axes & reducer.axes}
        has_other_uses = reducer.predicate is not TRUE or not all(each.is_rectangular for each in reducer.indices)
        if has_other_uses or reducer.value is not None or any(each.axes - reducer.axes for each in places):
            return math.inf
        return math.prod(map(self._domains.value, places.values()))

    def _passes(self, matmul: Reduce) -> float:
        """By its two largest loads along the sum, so that scales do not count. Integers count as bytes."""
        along = [each for each in loads_in(*matmul.children) if not each.axes.isdisjoint(matmul.indices)]
        matrices = [each for each in along if len(each.axes) > 1] or along
        types = map(self._type, sorted((each.tensor for each in matrices), key=self._domains.elements)[-2:])
        return _PASSES[max((each.size if each.value_type is ValueType.F32 else 1 for each in types), default=2)]


def _is_running(reducer: Reduce) -> bool:
    """Whether an index only moves the end of its range, so that a scan takes one term for each result."""
    used = frozenset[Index]().union(*(each.axes for each in (reducer.predicate, reducer.body, reducer.value or TRUE)))
    ends = (end for index in reducer.indices for end in index.children if not loads_in(end, skipping=end.axes))
    return len(reducer.indices) == 1 and sum(not end.axes <= used for end in ends) == 1


def _is_dot(reducer: Reduce) -> bool:
    """Rows that share a gathered matrix may suit the tensor cores too, so any sum of products counts."""
    return reducer.kind in (*SUMS, "mean") and len(summand_of(reducer).factors) > 1


def _guarded(
    node: Expr, conditions: tuple[Expr, ...], products: frozenset[Index], seen: set[_Guarded]
) -> Iterator[_Guarded]:
    """Reducers and float arithmetic, each with the predicates around it. `products` is the domain of a dot."""
    if isinstance(node, Index | Load) or (node, conditions) in seen:
        return
    seen.add((node, conditions))
    if isinstance(node, Reduce):
        conditions += conjuncts(node.predicate)
        products = node.body.reach if _is_dot(node) else frozenset()
    if isinstance(node, Reduce) or (isinstance(node, Op) and node.types == F32 and node.reach != products):
        yield node, conditions
    for child in node.children:
        yield from _guarded(child, conditions, products, seen)
