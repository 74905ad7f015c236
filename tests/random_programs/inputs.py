"""A program's arguments, laid out as it says, with junk between their elements."""

import math

import torch

from kdsl import reference
from kdsl.semantics import Case

_JUNK = 0xFF  # in every byte, a NaN of each float type, and -1


def arguments_of(program, kernel, device):
    case = Case("random", program.values, frozenset(program.given))
    arguments = reference.make_inputs(kernel, case, seed=program.seed)
    for tensor in kernel.inputs:
        if (value := arguments[tensor.name]) is not None:
            layout = program.layouts.get(tensor.name, "contiguous")
            if layout == "broadcast" and (tensor.role == "inout" or not value.is_floating_point()):
                layout = "contiguous"  # its elements would overlap, or its promise be broken
            arguments[tensor.name] = laid_out(value.to(device), layout)
    return arguments


def laid_out(tensor, layout):
    if layout == "contiguous" or not tensor.dim() or not tensor.numel():
        return tensor
    if layout == "broadcast":
        return tensor[:1].expand(tensor.shape)
    order = list(range(tensor.dim()))  # in memory, slowest first
    if layout == "reversed":
        order.reverse()
    elif layout == "swapped":
        order[:2] = order[1::-1]
    room = [tensor.shape[at] for at in order]
    room[-1] += {"padded": 16 + -room[-1] % 16, "odd_rows": 3}.get(layout, 0)
    step, start = 2 if layout == "gaps" else 1, int(layout == "offset")
    strides = [step * math.prod(room[order.index(at) + 1 :]) for at in range(tensor.dim())]
    size = (start + step * math.prod(room)) * tensor.element_size()
    memory = torch.full((size,), _JUNK, dtype=torch.uint8, device=tensor.device).view(tensor.dtype)
    return memory.as_strided(tensor.shape, strides, start).copy_(tensor)
