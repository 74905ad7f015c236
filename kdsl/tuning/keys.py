"""How the store tells calls apart, and versions of a kernel's code."""

import functools
import hashlib
import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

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


def code_of(variant: runtime.Variant) -> str:
    """Changes with what runs, but not with comments or the ranges of knobs, so a wider space keeps its measurements."""
    launches = [replace(each, function=_source(each.function)) for each in variant.launches]
    return hashlib.sha256(repr((launches, variant.scratch, _helpers())).encode()).hexdigest()[:12]


def _source(function: Any) -> str:
    """With that of the functions of its own module that it reaches, such as a Hopper variant's partitions."""
    module, reached, sources = vars(sys.modules[function.__module__]), [function], []
    for caller in reached:
        sources.append(re.sub(r"\n\s*#.*", "", caller.src))
        for named in map(module.get, re.findall(r"\w+", sources[-1])):
            is_own = isinstance(named, triton.JITFunction) and named.__module__ == function.__module__
            if is_own and not any(named is each for each in reached):
                reached.append(named)
    return "".join(sources)


@functools.cache
def _helpers() -> list[str]:
    """The runtime's own Triton, which kernels call."""
    texts = (
        path.read_text(encoding="utf-8") for path in sorted(Path(runtime.__file__).parent.parent.glob("device/**/*.py"))
    )
    return [text for text in texts if ".jit\n" in text]
