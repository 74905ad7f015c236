"""Targets to compile for with no GPU."""

from triton.backends.compiler import GPUTarget


def nvidia_target(capability):
    return GPUTarget("cuda", capability, 32)
