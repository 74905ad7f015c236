"""Tensor descriptors, through which a kernel moves whole tiles with the Tensor Memory Accelerator (TMA)."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from kdsl.runtime.dtypes import TRITON_TYPES, TYPE_NAMES

_REMEMBERED_ADDRESSES = 256


@dataclass(frozen=True)
class _Address:
    dtype: torch.dtype
    address: int

    def data_ptr(self) -> int:
        return self.address


@dataclass(frozen=True)
class Box:
    """Stands in for a descriptor among a launch's arguments, until its tensor's address is known."""

    pointer: int  # which argument gives that address
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    block: tuple[int, ...]

    def base(self, address: int) -> int:
        return address + self.offset * self.dtype.itemsize

    def at(self, address: int, function: Any) -> Any:
        fields = (_Address(self.dtype, self.base(address)), list(self.shape), list(self.strides), list(self.block))
        if not function.is_gluon():
            return TensorDescriptor(*fields)
        from triton.experimental.gluon.language import NVMMASharedLayout
        from triton.experimental.gluon.nvidia import hopper

        layout = NVMMASharedLayout.get_default_for(list(self.block), TRITON_TYPES[TYPE_NAMES[self.dtype]])
        return hopper.TensorDescriptor(*fields, layout)


def for_compiling(function: Any, args: Sequence[Any]) -> list[Any]:
    return [arg.at(0, function) if isinstance(arg, Box) else arg for arg in args]


def with_descriptors(
    run: Callable[..., None], grid: tuple[int, ...], compiled: Any, function: Any, args: Sequence[Any]
) -> Callable[..., None]:
    """`run` on that grid, with a descriptor made in place of each box. Boxes are a launch's last arguments."""
    first = next((at for at, arg in enumerate(args) if isinstance(arg, Box)), None)
    if first is None:
        return functools.partial(run, *grid)
    encodings = iter(compiled.metadata.tensordesc_meta or ())
    # Triton 3.6 would encode every descriptor on every call, in a wrapper around the C stub.
    is_wrapper = inspect.isfunction(run) and triton.__version__.startswith("3.6.")
    stub = inspect.getclosurevars(run).nonlocals["launcher"] if is_wrapper else run

    def expander(box: Box | None) -> Callable[[int], Sequence[Any]]:
        if box is None:
            return lambda _: (None,)
        if not is_wrapper:
            return lambda address: (box.at(address, function),)
        from triton.backends.nvidia.driver import make_tensordesc_arg

        encoding = next(encodings)
        return lambda address: make_tensordesc_arg(box.at(address, function), encoding)

    tail = first - len(args)
    expanders = [
        (functools.lru_cache(_REMEMBERED_ADDRESSES)(expander(box)), box.pointer - len(args) if box else tail)
        for box in args[first:]
    ]

    def launch(*passed: Any) -> None:
        stub(*grid, *passed[:tail], *[each for expand, at in expanders for each in expand(passed[at])])

    return launch
