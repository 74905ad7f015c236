"""Evaluates a kernel at every element."""

from collections.abc import Mapping
from typing import Any

import torch

from kdsl.reference.binding import Binding, bind
from kdsl.reference.output_buffer import OutputBuffer
from kdsl.semantics import Kernel
from kdsl.semantics.expr import Tensor
from kdsl.semantics.kernel import Equation


def evaluate(kernel: Kernel, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Every output that exists and every inout's final value. The arguments are left as they are."""
    binding = bind(kernel, arguments)
    results = {}
    for target in binding.results:
        values = initial_contents(binding, target)
        OutputBuffer(values).write_all(equations_of(kernel, target), binding)
        results[target.name] = values.view(binding.real_shape(target))
    return results


def equations_of(kernel: Kernel, target: Tensor) -> list[Equation]:
    return [equation for equation in kernel.equations if equation.target.name == target.name]


def initial_contents(binding: Binding, target: Tensor) -> torch.Tensor:
    shape = binding.shape(target)
    if target.role == "output":
        return torch.zeros(shape, dtype=binding.dtype(target.element), device=binding.device)
    return binding.tensors[target.name].clone(memory_format=torch.contiguous_format).view(shape)
