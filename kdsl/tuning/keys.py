"""How the store tells calls apart."""

import json

import torch
import triton

from kdsl import runtime
from kdsl.runtime.binding import Binding
from kdsl.runtime.internals import gpu
from kdsl.runtime.layout import Layout
from kdsl.tuning.store import Problem


def problem_of(built: runtime.Kernel, binding: Binding, data_digest: str = "") -> Problem:
    layouts = {
        name: [str(each.dtype), each.shape, each.strides, each.aligned] for name, each in binding.layouts.items()
    }
    call = json.dumps({"values": binding.values, "layouts": layouts, "data": data_digest}, sort_keys=True)
    return Problem(built.name, binding.gpu.name, triton.__version__, call)


def stored_binding(call: str) -> Binding:
    """The sizes and layouts of a problem's call. Its GPU is not known."""
    data = json.loads(call)
    layouts = {
        name: Layout(getattr(torch, dtype.removeprefix("torch.")), tuple(shape), tuple(strides), aligned)
        for name, (dtype, shape, strides, aligned) in data["layouts"].items()
    }
    return Binding(torch.device("meta"), gpu.describe(torch.device("cpu")), data["values"], layouts, frozenset(), {})
