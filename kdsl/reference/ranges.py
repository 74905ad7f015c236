"""Works out from their uses what values made-up arguments may take, where the signature does not say."""

import math
from collections.abc import Iterator, Mapping

from kdsl.reference.binding import Binding
from kdsl.semantics.accesses import Access, accesses_in
from kdsl.semantics.expr import BOOL, Cast, Expr, Index, Load, Op, Reduce, Scalar, Select
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.ops import DIVISIONS

# The least and the greatest value, both included.
Interval = tuple[float, float]
_ANYTHING = (-math.inf, math.inf)


def _argument(node: Expr) -> str | None:
    return node.tensor.name if isinstance(node, Load) else node.name if isinstance(node, Scalar) else None


class Addressing:
    """Interval arithmetic over a kernel's subscripts, bounds and integer divisors."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        equations = [each for each in binding.kernel.equations if binding.static(each.target.condition)]
        accesses = accesses_in(equations)
        self._accesses = [each for each in accesses if False not in map(binding.decide, each.guards)]
        nodes = list(binding.nodes(*expressions_of(equations)))
        self._divisors = [n.args[1] for n in nodes if isinstance(n, Op) and n.op in DIVISIONS and n.is_integer]
        subscripts = [subscript for access in self._accesses for subscript in access.subscripts]
        addresses = binding.nodes(*subscripts, *self._divisors, *(n for n in nodes if isinstance(n, Index)))
        # The arguments whose values decide what is accessed.
        self.arguments = {name for node in addresses if (name := _argument(node)) is not None}

    def infer(self, known: Mapping[str, Interval], ceilings: Mapping[str, int]) -> dict[str, Interval]:
        """Wide ranges for the arguments in `ceilings` that put no more accesses at risk than the narrowest do."""
        ranges = {**known, **dict.fromkeys(ceilings, (0, 0))}
        for name in ceilings:
            if len(self.risks({**ranges, name: (1, 1)})) < len(self.risks(ranges)):
                ranges[name] = (1, 1)
        unavoidable = self.risks(ranges)
        # They grow in turn, so that an offset and a length share the room.
        steps = dict.fromkeys(ceilings, 1)
        while steps:
            for name, step in list(steps.items()):
                low, high = ranges[name]
                wider = {**ranges, name: (low, high + step)}
                if high + step <= ceilings[name] and self.risks(wider) <= unavoidable:
                    ranges, steps[name] = wider, 2 * step
                elif step > 1:
                    steps[name] = step // 2
                else:
                    del steps[name]
        return {name: ranges[name] for name in ceilings}

    def risks(self, ranges: Mapping[str, Interval]) -> set[tuple[object, ...]]:
        """The ways in which an access might be out of range, or a divisor zero."""
        found: set[tuple[object, ...]] = set()
        for number, access in enumerate(self._accesses):
            found.update((number, *risk) for risk in self._risks_of(access, ranges))
        for divisor in self._divisors:
            low, high = _Intervals(self._binding, ranges).of(divisor)
            if low <= 0 <= high:
                found.add((divisor,))
        return found

    def _risks_of(self, access: Access, ranges: Mapping[str, Interval]) -> Iterator[tuple[int, str]]:
        intervals = _Intervals(self._binding, ranges)
        for guard in access.guards:
            intervals.assume(guard)
        for dimension, (subscript, size) in enumerate(access.static_extents):
            low, high = intervals.of(subscript)
            if low < 0:
                yield dimension, "below"
            if high >= self._binding.static(size):
                yield dimension, "above"


class _Intervals:
    def __init__(self, binding: Binding, ranges: Mapping[str, Interval]) -> None:
        self._binding, self._ranges = binding, ranges
        self._known: dict[Expr, Interval] = {}

    def assume(self, guard: Expr) -> None:
        if not isinstance(guard, Op) or guard.op not in ("<", "<=", ">", ">=") or not guard.args[0].is_integer:
            return
        small, large = guard.args if guard.op[0] == "<" else guard.args[::-1]
        gap = 0 if guard.op.endswith("=") else 1
        (small_low, small_high), (large_low, large_high) = self.of(small), self.of(large)
        self._known[small] = small_low, min(small_high, large_high - gap)
        self._known[large] = max(large_low, small_low + gap), large_high

    def of(self, node: Expr) -> Interval:
        if node not in self._known:
            try:
                low, high = self._compute(self._binding.chosen(node))
            except (ArithmeticError, ValueError):
                low, high = _ANYTHING
            self._known[node] = _ANYTHING if math.isnan(low) or math.isnan(high) else (low, high)
        return self._known[node]

    def _compute(self, node: Expr) -> Interval:
        if node.types == BOOL:
            return 0, 1
        if node.is_static:
            return (self._binding.static(node),) * 2
        if (name := _argument(node)) is not None:
            return self._ranges.get(name, _ANYTHING)
        match node:
            case Index(_, lo, hi):
                return self.of(lo)[0], self.of(hi)[1] - 1
            case Cast(_, value) | Op("int" | "float", (value,)) | Reduce("max" | "min" | "top", _, _, value):
                return self.of(value)
            case Reduce("argmax" | "argtop", (index,)):
                return self.of(index)
            case Select(_, then, otherwise):
                return min(self.of(then)[0], self.of(otherwise)[0]), max(self.of(then)[1], self.of(otherwise)[1])
            case Op("neg", (value,)):
                return -self.of(value)[1], -self.of(value)[0]
            case Op("abs", (value,)):
                return 0, max(map(abs, self.of(value)))
            case Op(operator, (left, right)):
                return _combine(operator, self.of(left), self.of(right))
        return _ANYTHING


def _combine(operator: str, a: Interval, b: Interval) -> Interval:
    match operator:
        case "+":
            return a[0] + b[0], a[1] + b[1]
        case "-":
            return a[0] - b[1], a[1] - b[0]
        case "minimum":
            return min(a[0], b[0]), min(a[1], b[1])
        case "maximum":
            return max(a[0], b[0]), max(a[1], b[1])
        case "%" if b[0] > 0:
            return 0, b[1] - 1
        case "&" if b[0] >= 0:
            return 0, b[1]
        case "<<" | ">>" if b[0] >= 0 and b[1] < 64:
            return _combine("*" if operator == "<<" else "//", a, (2 ** b[0], 2 ** b[1]))
        case "*":
            corners = [x * y for x in a for y in b]
        case "//" | "cdiv" if b[0] > 0:
            corners = [x // y if operator == "//" else -(-x // y) for x in a for y in b]
        case _:
            return _ANYTHING
    return min(corners), max(corners)


def under_roots_and_logarithms(binding: Binding) -> set[str]:
    """The tensors whose negative values would fill the result with NaN, which would check nothing."""
    nodes = binding.nodes(*(equation.value for equation in binding.kernel.equations))
    roots = [n.args[0] for n in nodes if isinstance(n, Op) and n.op in ("log", "log2", "log1p", "sqrt", "rsqrt")]
    return {node.tensor.name for node in binding.nodes(*roots, below=_sign_operands) if isinstance(node, Load)}


def _sign_operands(node: Expr) -> tuple[Expr, ...]:
    match node:
        case Op("+" | "*" | "/", (left, right)) if left is not right:
            return left, right
        case Cast(_, value) | Op("float", (value,)) | Reduce("sum" | "mean", _, _, value):
            return (value,)
    return ()
