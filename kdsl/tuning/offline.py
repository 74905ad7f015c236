"""Calls that are described without tensors, so that they can be planned and compiled with no GPU and no memory."""

from typing import Any

import torch

from kdsl import runtime
from kdsl.runtime.binding import Binding, element_type, exists
from kdsl.runtime.formula import evaluate
from kdsl.runtime.internals import gpu
from kdsl.runtime.layout import Layout
from kdsl.semantics import Case, Kernel
from kdsl.semantics.names import python_name


def case_binding(kernel: Kernel, built: runtime.Kernel, case: Case, device: gpu.Device) -> Binding:
    """What a call on the case's made-up inputs would be bound to."""
    signature, given = built.signature, set(map(python_name, case.given))
    names = (*kernel.sizes, *(each.name for each in kernel.type_variables), *(each.name for each in kernel.options))
    values: dict[str, Any] = {python_name(name): case.values[name] for name in names}
    values |= {f"given.{each.name}": each.name in given or not each.optional for each in signature.scalars}
    values |= {f"given.{each.name}": each.name in given or not each.optional for each in signature.tensors}
    values |= {f"given.{each.name}": False for each in signature.outputs}
    supplied = frozenset(each.name for each in signature.tensors if values[f"given.{each.name}"])
    orders = {python_name(name): order for name, order in case.orders.items()}
    layouts = {}
    for tensor in signature.tensors:
        if tensor.name in supplied or (tensor.role == "output" and exists(tensor, values)):
            shape, dtype = tuple(evaluate(size, values) for size in tensor.shape), element_type(tensor, values)
            order = orders.get(tensor.name, tuple(range(len(shape))))
            strides = Layout.contiguous(dtype, tuple(shape[d] for d in order)).strides
            layouts[tensor.name] = Layout(dtype, shape, tuple(strides[order.index(d)] for d in range(len(shape))))
    return Binding(torch.device("meta"), device, values, layouts, supplied, {})
