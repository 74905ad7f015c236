"""Runs checked kernels one point at a time in plain Python. Casts round only to integers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import Cast, Const, Expr, Given, Index, Load, Op, Reduce, Select, Tensor, Variable
from kdsl.semantics.kernel import Kernel
from kdsl.semantics.ops import apply_on_host

Point = Mapping[Index, int]
Elements = dict[tuple[int, ...], Any]


class OutOfRangeError(Exception):
    pass


class CollisionError(Exception):
    pass


@dataclass
class Machine:
    values: Mapping[str, Any]  # sizes, options and the scalars that are present
    memory: Mapping[str, Mapping[tuple[int, ...], Any]]

    def value(self, node: Expr, point: Point) -> Any:
        match node:
            case Const(constant):
                return constant
            case Variable(name):
                return self.values[name]
            case Given(name):
                return name in self.values or name in self.memory
            case Index():
                return point[node]
            case Load(tensor, subscripts):
                return self.memory[tensor.name][self.element(tensor, subscripts, point)]
            case Select(condition, then, otherwise):
                return self.value(then if self.value(condition, point) else otherwise, point)
            case Op("and", args):
                return all(self.value(arg, point) for arg in args)
            case Op("or", args):
                return any(self.value(arg, point) for arg in args)
            case Op(op, args):
                return apply_on_host(op, *(self.value(arg, point) for arg in args))
            case Cast(element, inner):
                return (float if ValueType.F32 in element.value_types else round)(self.value(inner, point))
            case Reduce():
                return self._reduce(node, point)
        raise TypeError(node)

    def element(self, tensor: Tensor, subscripts: Sequence[Expr], point: Point) -> tuple[int, ...]:
        at = tuple(self.value(subscript, point) for subscript in subscripts)
        if not all(0 <= each < size for each, size in zip(at, self.shape(tensor), strict=True)):
            raise OutOfRangeError(tensor.name, at)
        return at

    def shape(self, tensor: Tensor) -> list[int]:
        return [self.value(size, {}) for size in tensor.shape]

    def points(self, indices: Sequence[Index], conditions: Sequence[Expr], outer: Point) -> Iterator[Point]:
        if not indices:
            if all(self.value(condition, outer) for condition in conditions):
                yield outer
            return
        index = indices[0]
        for position in range(self.value(index.lo, outer), self.value(index.hi, outer)):
            yield from self.points(indices[1:], conditions, {**outer, index: position})

    def run(self, kernel: Kernel) -> dict[str, Elements]:
        """The elements that are written."""
        written: dict[str, Elements] = {}
        for equation in kernel.equations:
            if not self.value(equation.target.condition, {}):
                continue
            elements: Elements = {}
            for point in self.points(equation.indices, [equation.predicate], {}):
                at = self.element(equation.target, equation.subscripts, point)
                value = self.value(equation.value, point)
                if equation.accumulates:
                    elements[at] = elements.get(at, 0) + value
                elif elements.setdefault(at, value) != value:
                    raise CollisionError(equation.span.text, at)
            earlier = written.setdefault(equation.target.name, {})
            if not equation.accumulates and not earlier.keys().isdisjoint(elements):
                raise CollisionError(equation.span.text)
            earlier |= {at: earlier[at] + value if at in earlier else value for at, value in elements.items()}
        return written

    def _reduce(self, node: Reduce, outer: Point) -> Any:
        points = list(self.points(node.indices, [node.predicate], outer))
        terms = [self.value(node.body, point) for point in points]
        match node.kind:
            case "sum":
                return sum(terms)
            case "mean":
                return sum(terms) / max(len(terms), 1)
            case "max":
                return max(terms, default=-(2**31) if node.is_integer else -math.inf)
            case "argmax":
                return points[terms.index(max(terms))][node.indices[0]] if terms else -1
            case "logsumexp":
                return math.log(sum(map(math.exp, terms))) if terms else -math.inf
        raise NotImplementedError(node.kind)
