"""The outputs of a call that is being traced, whose sizes may be symbols.

The arguments are checked at the sizes of the traced example, which adds no guard. Each real call is checked anyway.
"""

import ast
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kdsl.runtime import formula
from kdsl.runtime.binding import Solver, common_device, element_type, exists, named_faults, passed_tensors
from kdsl.runtime.description import Signature, Tensor
from kdsl.runtime.internals.tracing import example_size
from kdsl.runtime.layout import Layout


@dataclass(frozen=True)
class Outline:
    device: torch.device
    values: dict[str, Any]  # as in a Binding
    outputs: dict[str, tuple[tuple[Any, ...], torch.dtype]]  # the shape and type of each that exists


def outline(
    name: str, signature: Signature, tensors: Sequence[Any], scalars: Sequence[Any], options: Sequence[Any]
) -> Outline:
    with named_faults(name):
        passed = passed_tensors(signature, tensors)
        device = common_device(passed)
        examples: dict[Tensor, Any] = {each: tuple(map(example_size, value.shape)) for each, value in passed.items()}
        solver = Solver(
            signature,
            {each: Layout(passed[each].dtype, shape, ()) for each, shape in examples.items()},
            scalars,
            options,
        )
        values = dict(solver.values)
        if not any(None in shape for shape in examples.values()):
            solver.solve()
        lengths: dict[str, Any] = {}
        leading: dict[str, tuple[Any, ...]] = {}
        for tensor, value in passed.items():
            shape = tuple(value.shape)
            if tensor.folded:
                split = len(shape) - len(tensor.shape) + 1
                shape = (math.prod(leading.setdefault(tensor.shape[0], shape[:split])), *shape[split:])
            if tensor.role != "output":
                lengths = dict(zip(tensor.shape, shape, strict=False)) | lengths
        _solve_sizes(signature, lengths, values, solver.values)
    outputs = {}
    for output in (each for each in signature.outputs if exists(each, values)):
        shape = tuple(lengths[text] if text in lengths else evaluate(text, values) for text in output.shape)
        shape = leading.get(output.shape[0], shape[:1]) + shape[1:] if output.folded else shape
        outputs[output.name] = shape, element_type(output, values)
    return Outline(device, values, outputs)


def evaluate(text: str, values: formula.Values) -> Any:
    """Integer arithmetic stays symbolic. Anything else fixes the sizes that it uses."""
    if any(mark in text for mark in ("float", "**", ".")):
        return formula.evaluate(text, {name: _fixed(values[name]) for name in formula.variables(text)})
    return formula.evaluate(text.replace(" / ", " // "), values)


def _fixed(value: Any) -> Any:
    return int(value) if isinstance(value, torch.SymInt) else value


def _solve_sizes(
    signature: Signature, lengths: dict[str, Any], values: dict[str, Any], example: formula.Values
) -> None:
    values |= {size: lengths[size] for size in signature.sizes if size in lengths}
    while unknown := [size for size in signature.sizes if size not in values]:
        solutions = (
            (names[0], invert(formula.parse(text), names[0], length, values))
            for text, length in lengths.items()
            if len(names := [name for name in formula.variables(text) if name in unknown]) == 1
        )
        size, solution = next((pair for pair in solutions if pair[1] is not None), (unknown[0], None))
        if solution is None:  # the example's value holds for as long as no dimension changes
            if size not in example:
                raise ValueError(f"{size} cannot be worked out from sizes that depend on data")
            for length in lengths.values():
                _fixed(length)
            solution = example[size]
        values[size] = solution


def invert(node: ast.expr, unknown: str, result: Any, values: formula.Values) -> Any:
    """The unknown's value, if it appears once, under nothing but + - * and /."""
    if not isinstance(node, ast.BinOp):
        return result if isinstance(node, ast.Name) else None
    on_left, on_right = (unknown in formula.variables(ast.unparse(side)) for side in (node.left, node.right))
    if on_left and on_right:
        return None
    other = evaluate(ast.unparse(node.right if on_left else node.left), values)
    match node.op:
        case ast.Add():
            inner = result - other
        case ast.Sub():
            inner = result + other if on_left else other - result
        case ast.Mult() if example_size(other) != 0:
            inner = result // other
        case ast.Div() if on_left or example_size(result) != 0:
            inner = result * other if on_left else other // result
        case _:
            return None
    return invert(node.left if on_left else node.right, unknown, inner, values)
