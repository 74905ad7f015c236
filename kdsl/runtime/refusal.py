"""Gradients that cannot be had. These are ops, so a compiled forward still runs and only its backward raises."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kdsl.runtime import library
from kdsl.runtime.internals.tracing import assert_on_device


def _define(name: str, schema: str, real: Callable[..., torch.Tensor], fake: Callable[..., torch.Tensor]) -> Any:
    owner, name = library.claim("kdsl_runtime", name)
    op = library.define(owner, name, schema)
    owner.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=owner)
    return op


def _raise(upstream: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, fault: str) -> torch.Tensor:
    raise RuntimeError(fault)


def _zero_or_raise(upstream: torch.Tensor, fault: str) -> torch.Tensor:
    """A compiled backward is given zeros for each output that the loss does not use, so the values must decide."""
    is_zero = ~upstream.float().any()
    if upstream.is_cuda and torch.cuda.is_current_stream_capturing():
        assert_on_device(is_zero, fault)
    elif not is_zero:
        raise RuntimeError(fault)
    return upstream.new_zeros((), dtype=torch.float32)


refuse_gradient = _define(
    "refuse_gradient",
    "(Tensor upstream, SymInt[] shape, ScalarType dtype, str fault) -> Tensor",
    _raise,
    lambda upstream, shape, dtype, fault: upstream.new_empty(shape, dtype=dtype),
)
refuse_unless_zero = _define(
    "refuse_unless_zero",
    "(Tensor upstream, str fault) -> Tensor",
    _zero_or_raise,
    lambda upstream, fault: upstream.new_empty((), dtype=torch.float32),
)
