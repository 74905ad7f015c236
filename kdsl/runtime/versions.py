"""Digests that tell a kernel from what it was before a rebuild."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kdsl.runtime.description import Description
    from kdsl.runtime.kernel import Kernel


def of_interface(description: Description, parameters: tuple[str, ...]) -> str:
    """Of what a compiled graph takes for granted. It outlasts a change to the Triton alone."""
    tensors = tuple(replace(each, cleared=None) for each in description.signature.tensors)
    signature = replace(description.signature, tensors=tensors, requirements=(), magnitudes=())
    derived = filter(None, [description.derived])
    return _digest(signature, parameters, description.gradients, description.multiplied, *derived)


def of_tracing(kernel: Kernel) -> str:
    """Of all that a trace of a call and its backward may depend on. With constant inputs, that is the Triton too."""
    parts = (
        (of_interface(each.description, each.parameters), each.signature, each.sources, each.digests)
        for each in (kernel, *kernel.gradient_kernels)
    )
    return _digest(_of_runtime(), *parts)


@functools.cache
def _of_runtime() -> str:
    return _digest(*(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
