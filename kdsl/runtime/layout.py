"""Where a tensor's elements are, without the tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

# An integer, or for leading dimensions that no one stride can stand for: (stride, size, stride, size, stride...).
Stride = int | tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool = True

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout:
        return Layout(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.data_ptr() % 16 == 0)

    @staticmethod
    def contiguous(dtype: torch.dtype, shape: tuple[int, ...]) -> Layout:
        return Layout(dtype, shape, contiguous_strides(shape))

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The elements from the first to the last, gaps included."""
        return span_of(self.shape, self.strides)

    @property
    def has_strided_rows(self) -> bool:
        return len(self.shape) > 1 and self.shape[-1] > 1 and self.strides[-1] != 1

    def facts(self) -> dict[str, int]:
        return facts_of(self.shape, self.strides, self.dtype.itemsize, self.aligned)

    def filled(self, values: torch.Tensor) -> torch.Tensor:
        """A new tensor that is laid out this way. Along a dimension of stride 0 it holds the first value."""
        start = 0 if self.aligned else 1
        room = values.new_empty(start + self.span, dtype=self.dtype)
        tensor = room.as_strided(self.shape, self.strides, start)
        distinct = tuple(slice(None if stride else 1) for stride in self.strides)
        tensor[distinct] = values[distinct]
        return tensor

    def kernel_strides(self, rank: int, folded: bool) -> list[Stride]:
        """One for each dimension of the signature. Those that never count are 0, so they cause no compile."""
        pairs = [(n, step if n > 1 and self.count else 0) for n, step in zip(self.shape, self.strides, strict=True)]
        leading = len(pairs) - rank + 1 if folded else 0
        trailing: list[Stride] = [step for _, step in pairs[leading:]] if rank else []
        return [_fold(pairs[:leading]), *trailing] if folded else trailing


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(n or 1 for n in shape[at + 1 :]) for at in range(len(shape)))


def facts_of(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, aligned: bool) -> dict[str, int]:
    """For formulas. Dimensions count from the last, and `foldedN` is the stride of the Nth and all before it."""
    facts = {"aligned": aligned, "bytes": itemsize, "span": span_of(shape, strides)}
    pairs = list(zip(shape, strides, strict=True))
    for place in range(1, len(pairs) + 2):
        stride = _fold(pairs[: len(pairs) + 1 - place])
        facts[f"folded{place}"] = -1 if isinstance(stride, tuple) else stride
    passed = (step if n > 1 and all(shape) else 0 for n, step in reversed(pairs))  # as a kernel gets them
    return facts | {f"stride{place}": step for place, step in enumerate(passed, 1)}


def span_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) if all(shape) else 0


def _fold(dimensions: list[tuple[int, int]]) -> Stride:
    merged: list[tuple[int, int]] = []
    for size, stride in dimensions:
        if size > 1 and merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size > 1:
            merged.append((size, stride))
    if len(merged) < 2:
        return merged[0][1] if merged else 0
    return tuple(number for pair in merged for number in pair)[1:]
