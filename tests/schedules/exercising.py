"""Runs a kernel the hard way: watched, on awkward layouts, and with 64-bit addresses."""

import contextlib
from dataclasses import replace
from unittest import mock

import torch

from kdsl import reference
from kdsl.runtime import launches
from kdsl.semantics.workloads import size_fault
from tests.building import on
from tests.schedules.watching import watching


def wide(wanted=True):
    """Every call takes the 64-bit mode, as if it had a huge tensor."""
    return mock.patch.object(launches, "_NARROW_LIMIT", 0) if wanted else contextlib.nullcontext()


def watched(device):
    return watching() if device == "cpu" else contextlib.nullcontext()


def scattered(inputs):
    """The same values, with dimensions in reverse order in memory and a gap after each element."""

    def scatter(tensor):
        backwards = list(range(tensor.dim()))[::-1]
        room = torch.empty((*tensor.permute(backwards).shape, 2), dtype=tensor.dtype, device=tensor.device)
        return room[..., 1].permute(backwards).copy_(tensor)

    return {name: scatter(value) if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}


def with_sizes(case, kernel, size):
    """For each of the kernel's sizes, the case with just that one changed, if the kernel accepts it."""
    changed = (replace(case, values={**case.values, name: size}) for name in kernel.sizes)
    return [each for each in changed if size_fault(kernel, each) is None]


def exercise(built, name, device, cases=2):
    """Checks every variant on small cases, of which the odd ones are wide and scattered."""
    kernel = built.program.kernel(name)
    for number, case in enumerate(reference.small_cases(kernel, cases)):
        inputs = on(device, reference.make_inputs(kernel, case))
        if number % 2:
            inputs = scattered(inputs)
        with wide(number % 2), watched(device):
            built.check(name, inputs)


def compile_first_case(built, name):
    kernel = built.program.kernel(name)
    return built.compile(name, reference.make_inputs(kernel, reference.small_cases(kernel, 1)[0]))
