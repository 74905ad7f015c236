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
    def steps(self) -> tuple[int, ...]:
        return _steps(self.shape, self.strides)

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

    def folded_stride(self, dimensions: int) -> Stride:
        """Of this many leading dimensions."""
        return _fold(list(zip(self.shape, self.steps, strict=True))[:dimensions])

    def kernel_strides(self, rank: int) -> list[Stride]:
        """One for each dimension of the signature. A last one of length 1 gets 1, and so the binary of a longer one."""
        if not rank:
            return []
        leading = len(self.shape) - rank + 1
        *outer, last = self.folded_stride(leading), *self.steps[leading:]
        length = self.shape[-1] if rank > 1 else self.count
        return [*outer, 1 if length == 1 else last]


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(n or 1 for n in shape[at + 1 :]) for at in range(len(shape)))


def facts_of(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, aligned: bool) -> dict[str, int]:
    """For formulas. Dimensions count from the last, and `foldedN` is the stride of the Nth and all before it."""
    facts = {"aligned": aligned, "bytes": itemsize, "span": span_of(shape, strides)}
    pairs = list(zip(shape, strides, strict=True))
    for place in range(1, len(pairs) + 2):
        stride = _fold(pairs[: len(pairs) + 1 - place])
        facts[f"folded{place}"] = -1 if isinstance(stride, tuple) else stride
    return facts | {f"stride{place}": step for place, step in enumerate(reversed(_steps(shape, strides)), 1)}


def _steps(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """The strides as a kernel gets them. Those that never count are 0, so they cause no compile."""
    is_empty = not all(shape)
    return tuple(step if n > 1 and not is_empty else 0 for n, step in zip(shape, strides, strict=True))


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
