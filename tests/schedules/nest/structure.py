"""What an untuned call on an H100 would launch, worked out without a GPU."""

import re

import torch

from kdsl.runtime import configs
from kdsl.runtime.dtypes import TORCH_TYPES
from kdsl.runtime.internals.compiler import compile_request
from kdsl.runtime.launches import plan_launches
from kdsl.semantics import static
from kdsl.tuning.packages import built_kernel
from tests.building import H100
from tests.targets import nvidia_target


def default_launches(built, name):
    """The configuration and the launches for the kernel's first workload."""
    spec, kernel = built.program.kernel(name), built_kernel(built.folder, name)
    values = spec.cases[0].values
    inputs = {each.name: values[each.name] for each in spec.options}
    for tensor in spec.inputs:
        shape = [static.evaluate(size, values) for size in tensor.shape]
        inputs[tensor.name] = torch.empty(shape, dtype=TORCH_TYPES[tensor.element.name])  # never touched, so free
    bound = kernel.bind(kernel.arrange(inputs))
    config = configs.default_config(kernel.variants, bound.known | H100)
    variant = configs.variant_of(config, kernel.variants)
    return config, plan_launches(kernel.signature, bound, variant, config, bound.known | H100)


def access_widths(step):
    """The bytes that each global load and store moves, in the sm90 assembly."""
    widths = {"ld": [], "st": []}
    for kind, form in re.findall(
        r"\b(ld|st)\.global(\S*)", compile_request(step.request, nvidia_target(90)).asm["ptx"]
    ):
        lanes = re.search(r"\.v(\d)", form)
        widths[kind].append(int(lanes[1] if lanes else 1) * int(re.search(r"\d+$", form)[0]) // 8)
    return widths["ld"], widths["st"]
