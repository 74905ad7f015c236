"""A call's arguments, with the sizes and types that they imply."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch

from kdsl.diagnostics import SpecError, error, suggest
from kdsl.reference.elements import TORCH_DTYPES, TYPE_NAMES
from kdsl.semantics import Case, Kernel, static
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import Expr, Op, Select, Size, Tensor, walk
from kdsl.semantics.workloads import size_fault

_RATIONAL = {"+": operator.add, "-": operator.sub, "*": operator.mul, "exact_div": operator.truediv}


@dataclass(frozen=True)
class Binding:
    kernel: Kernel
    values: Mapping[str, Any]  # sizes, types, options and scalars
    given: frozenset[str]
    tensors: Mapping[str, torch.Tensor]
    device: torch.device

    def static(self, node: Expr) -> Any:
        return static.evaluate(node, self.values, self.given)

    def decide(self, condition: Expr) -> bool | None:
        """The condition's value, if the host can tell it."""
        truth = static.evaluate_or(None, condition, self.values, self.given) if condition.is_static else None
        return None if truth is None else bool(truth)

    def chosen(self, node: Expr) -> Expr:
        """What is left of a node once the options have picked between its alternatives."""
        while isinstance(node, Select) and (taken := self.decide(node.condition)) is not None:
            node = node.then if taken else node.otherwise
        return node

    def nodes(self, *roots: Expr, below: Callable[[Expr], Iterable[Expr]] = lambda n: n.children) -> Iterator[Expr]:
        """Every node that the options leave in use and that `below` leads to from the roots."""
        seen, stack = set(), list(roots)
        while stack:
            if (node := self.chosen(stack.pop())) not in seen:
                seen.add(node)
                stack.extend(below(node))
                yield node

    def dtype(self, element: Element) -> torch.dtype:
        return TORCH_DTYPES[element.name if element.is_fixed else self.values[element.name]]

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        """The tensor's shape, with `*M` as one dimension."""
        return tuple(self.static(size) for size in tensor.shape)

    def real_shape(self, tensor: Tensor) -> tuple[int, ...]:
        if tensor.name in self.tensors:
            return tuple(self.tensors[tensor.name].shape)
        for source in self.kernel.inputs if tensor.folded else ():
            if source.folded and source.shape[0] is tensor.shape[0] and source.name in self.tensors:
                shape = self.tensors[source.name].shape
                return (*shape[: len(shape) - len(source.shape) + 1], *self.shape(tensor)[1:])
        return self.shape(tensor)

    @property
    def results(self) -> tuple[Tensor, ...]:
        """The outputs that exist, then the inouts that are present."""
        inouts = (each for each in self.kernel.inputs if each.role == "inout")
        return tuple(each for each in (*self.kernel.outputs, *inouts) if self.static(each.condition))

    @property
    def chunk(self) -> int:
        """How many points to work on at once."""
        return 2**19 if self.device.type == "cpu" else 2**22


def bind(kernel: Kernel, arguments: Mapping[str, Any]) -> Binding:
    names = [parameter.name for parameter in kernel.parameters]
    for name in arguments:
        if name not in names:
            raise _bad_call(kernel, f"there is no parameter '{name}'", suggest(name, names, "check the signature"))
    passed = {name: value for name, value in arguments.items() if value is not None}
    optional = set(kernel.optional_names)
    for name in [each.name for each in kernel.inputs] + [each.name for each in kernel.scalars if each.default is None]:
        if name not in passed and name not in optional:
            raise _bad_call(kernel, f"'{name}' is missing", "it has no default, so pass it")
    given = frozenset(optional & passed.keys())
    tensors = {each.name: passed[each.name].detach() for each in kernel.inputs if each.name in passed}
    values = _options(kernel, passed)
    values |= _types(kernel, tensors, values)
    _solve_sizes(kernel, tensors, values, given)
    for scalar in kernel.scalars:
        if scalar.name in passed:
            values[scalar.name] = passed[scalar.name]
        elif scalar.default is not None:
            values[scalar.name] = default_value(scalar.default, values, given)
    device = next((each.device for each in tensors.values()), torch.device("cpu"))
    return Binding(kernel, values, given, tensors, device)


def default_value(default: Expr, values: Mapping[str, Any], given: frozenset[str]) -> Any:
    return static.evaluate_or(0 if default.is_integer else math.inf, default, values, given)  # D ** -0.5 where D is 0


def _bad_call(kernel: Kernel, message: str, hint: str) -> SpecError:
    return error(f"in a call of {kernel.name}, {message}", kernel.span, hint)


def _options(kernel: Kernel, passed: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for option in kernel.options:
        value = passed.get(option.name, option.default)
        values[option.name] = value = TYPE_NAMES.get(value, value)
        if option.choices is not None and value not in option.choices:
            hint = f"pick from {', '.join(map(str, option.choices))}"
            raise _bad_call(kernel, f"{option.name} cannot be {value}", hint)
    return values


def _types(kernel: Kernel, tensors: Mapping[str, torch.Tensor], options: Mapping[str, Any]) -> dict[str, Any]:
    bound = dict(options)
    for tensor in (each for each in kernel.inputs if each.name in tensors):
        element, dtype = tensor.element, tensors[tensor.name].dtype
        allowed = (bound[element.name],) if element.name in bound else element.choices
        if TYPE_NAMES.get(dtype) not in allowed:
            raise _bad_call(kernel, f"'{tensor.name}' is {dtype}", f"it must be {' or '.join(allowed)}")
        bound[element.name] = TYPE_NAMES[dtype]
    return {each.name: bound.get(each.name, each.choices[0]) for each in kernel.type_variables}


def _solve_sizes(
    kernel: Kernel, tensors: Mapping[str, torch.Tensor], values: dict[str, Any], given: frozenset[str]
) -> None:
    dimensions = [
        (tensor, size, length)
        for tensor in kernel.inputs
        if tensor.name in tensors
        for size, length in zip(tensor.shape, _folded_shape(kernel, tensor, tensors[tensor.name]), strict=True)
    ]
    while unknown := [name for name in kernel.sizes if name not in values]:
        solutions = (_solve(size, length, values) for _, size, length in dimensions)
        name, value = next(filter(None, solutions), (unknown[0], 1))
        values[name] = value
    if (fault := size_fault(kernel, Case("", values, given))) is not None:
        raise _bad_call(kernel, fault, "change the shapes of the arguments")
    for tensor, size, length in dimensions:
        if (wanted := static.evaluate(size, values, given)) != length:
            message = f"'{tensor.name}' has a dimension of {length} where the other arguments imply {wanted}"
            raise _bad_call(kernel, message, "change the shapes of the arguments")


def _folded_shape(kernel: Kernel, tensor: Tensor, argument: torch.Tensor) -> tuple[int, ...]:
    shape, rank = tuple(argument.shape), len(tensor.shape)
    if tensor.folded and len(shape) >= rank - 1:
        split = len(shape) - rank + 1
        return (math.prod(shape[:split]), *shape[split:])
    if rank == 0 and argument.numel() == 1:
        return ()
    if len(shape) != rank:
        raise _bad_call(kernel, f"'{tensor.name}' has the shape {list(shape)}", f"give it {rank} dimensions")
    return shape


def _solve(size: Expr, length: int, values: Mapping[str, Any]) -> tuple[str, int] | None:
    """Solves a dimension `a * x + b` or `a / x + b` for its one unknown. Three values of it tell the two apart."""
    unknown = {node.name for node in walk(size) if isinstance(node, Size) and node.name not in values}
    if len(unknown) != 1:
        return None
    name = unknown.pop()

    def at(node: Expr, x: int) -> Fraction:
        if isinstance(node, Op) and node.op in _RATIONAL:
            return Fraction(_RATIONAL[node.op](*(at(arg, x) for arg in node.args)))
        return Fraction(x if node is Size(name) else static.evaluate(node, values))

    try:
        one, two, four = (at(size, x) for x in (1, 2, 4))
        if four - two == 2 * (two - one):
            solution = 1 + (length - one) / (two - one)
        elif one - two == 2 * (two - four):
            solution = 2 * (one - two) / (length + one - 2 * two)
        else:
            return None
    except (KeyError, ArithmeticError):  # the unknown is inside cdiv or the like, or an empty tensor hides it
        return None
    return name, max(0, math.floor(solution))
