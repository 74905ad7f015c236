"""Calls that are described without tensors, so that they can be planned and compiled with no GPU and no memory."""

import torch

from kdsl import runtime
from kdsl.package.workloads import call_values, placed_tensors
from kdsl.runtime.binding import Binding
from kdsl.runtime.dtypes import TORCH_TYPES
from kdsl.runtime.internals import gpu
from kdsl.runtime.layout import Layout
from kdsl.semantics import Case, Kernel


def case_binding(kernel: Kernel, built: runtime.Kernel, case: Case, device: gpu.Device) -> Binding:
    """What a call on the case's made-up inputs would be bound to."""
    values, placed = call_values(kernel, case), placed_tensors(kernel, case)
    layouts = {name: Layout(TORCH_TYPES[each.element], each.shape, each.strides) for name, each in placed.items()}
    supplied = frozenset(each.name for each in built.signature.tensors if values[f"given.{each.name}"])
    return Binding(torch.device("meta"), device, values, layouts, supplied, {})
