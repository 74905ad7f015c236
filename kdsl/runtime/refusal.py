"""A gradient that cannot be had. It is an op, so a compiled forward still runs and only its backward raises."""

from collections.abc import Sequence

import torch

from kdsl.runtime import library


def _raise(upstream: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, fault: str) -> torch.Tensor:
    raise RuntimeError(fault)


def _fake(upstream: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, fault: str) -> torch.Tensor:
    return upstream.new_empty(shape, dtype=dtype)


_library, _name = library.claim("kdsl_runtime", "refuse_gradient")
refuse_gradient = library.define(
    _library, _name, "(Tensor upstream, SymInt[] shape, ScalarType dtype, str fault) -> Tensor"
)
_library.impl(_name, _raise, "CompositeExplicitAutograd")
torch.library.register_fake(refuse_gradient, _fake, lib=_library)
