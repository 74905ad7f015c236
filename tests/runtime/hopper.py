"""Calls on CPU tensors that are planned for an H100, and whose launches are only noted."""

import contextlib
from unittest import mock

import torch

from kdsl.runtime import call
from kdsl.runtime.internals import gpu
from kdsl.runtime.kernel import Kernel
from kdsl.runtime.targets import TARGETS

H100 = gpu.typical(TARGETS["sm90"])


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


@contextlib.contextmanager
def as_on_an_h100(load=lambda requests: None):
    """Gives a list of each launch's binary, programs and arguments. `load` sees the requests that need a binary."""
    launched = []

    def launcher(step):
        binary, passed = step.request.key(H100.target), len(step.launch.tensors)
        return lambda _, args, sized: launched.append((binary, sized[0], sum(sized[1:], args[passed:])))

    def launchers(steps, _device):
        load([step.request for step in steps])
        return list(map(launcher, steps))

    with mock.patch.object(gpu, "describe", lambda _: H100), mock.patch.object(call, "_launchers", launchers):
        Kernel.choose_afresh()
        try:
            yield launched
        finally:
            Kernel.choose_afresh()
