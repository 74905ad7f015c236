"""The tensors of a call whose values decide what it reads and writes, and so cannot be made up."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from kdsl.semantics import Kernel
from kdsl.semantics.expr import Expr, Index, Reduce, Select, Tensor, loads_in, walk
from kdsl.semantics.kernel import expressions_of

_MOST_PLAIN_INTEGERS = 2**20  # more than this, if they steer nothing, are quantised weights or a cache


@dataclass(frozen=True)
class Contents:
    """A copy on the host, in bytes so that it pickles by value. A dimension of stride 0 keeps one element."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    data: bytes

    @staticmethod
    def of(tensor: torch.Tensor) -> Contents:
        distinct = tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        flat = torch.empty(distinct.numel(), dtype=tensor.dtype, device="cpu")
        flat.view(distinct.shape).copy_(distinct)
        return Contents(tensor.dtype, tuple(distinct.shape), flat.view(torch.uint8).numpy().tobytes())

    def tensor(self) -> torch.Tensor:
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        values.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(self.data, np.uint8)
        return values


def contents_to_keep(kernel: Kernel, tensors: dict[str, torch.Tensor]) -> dict[str, Contents]:
    """Of these arguments, those in a subscript or a bound, masks, scalars, and integers that are not bulk data."""
    addresses, conditions = _steering(kernel)
    tested = {load.tensor for load in loads_in(*conditions)}
    data = {load.tensor for load in loads_in(*expressions_of(kernel.equations), skipping=conditions)}

    def is_kept(tensor: Tensor, value: torch.Tensor) -> bool:
        if value.is_floating_point():
            return tensor in addresses or tensor in tested - data or not tensor.shape
        return tensor in addresses | tested or value.dtype == torch.bool or value.numel() <= _MOST_PLAIN_INTEGERS

    given = (each for each in kernel.inputs if each.name in tensors)
    return {each.name: Contents.of(tensors[each.name]) for each in given if is_kept(each, tensors[each.name])}


def subscripts_of(kernel: Kernel) -> list[Expr]:
    written = [subscript for each in kernel.equations for subscript in each.subscripts]
    return written + [each for load in loads_in(*expressions_of(kernel.equations)) for each in load.subscripts]


def _steering(kernel: Kernel) -> tuple[set[Tensor], list[Expr]]:
    """The tensors in subscripts and bounds, and the conditions."""
    nodes = list(walk(*expressions_of(kernel.equations)))
    addresses = [*subscripts_of(kernel), *(node for node in nodes if isinstance(node, Index))]
    conditions = [each.predicate for each in kernel.equations]
    conditions += [node.predicate for node in nodes if isinstance(node, Reduce)]
    conditions += [node.condition for node in nodes if isinstance(node, Select)]
    return {load.tensor for load in loads_in(*addresses)}, conditions
