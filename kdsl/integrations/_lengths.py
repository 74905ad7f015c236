"""Compiles a layer's kernels for every length in its first call, so that no later request waits for a compile."""

from collections.abc import Callable, Hashable

import torch

from kdsl.runtime.internals.tracing import is_watched
from kdsl.runtime.nominal import representatives
from kdsl.runtime.precompilation import Sweep

_Function = Callable[..., torch.Tensor]
_met: set[Hashable] = set()


def for_every_length(function: _Function, sizes: tuple[str, ...], lengths: range, kind: Hashable) -> _Function:
    """The named sizes take each length together. `kind` stands for all else that the kernels' binaries depend on."""
    if torch.compiler.is_compiling() or is_watched() or (key := (sizes, lengths, kind)) in _met:
        return function

    def first_call(*tensors: torch.Tensor) -> torch.Tensor:
        _met.add(key)
        if not lengths or not tensors[0].is_cuda:
            return function(*tensors)
        with Sweep({sizes: representatives(lengths)}).ahead_of_calls():
            return function(*tensors)

    return first_call
