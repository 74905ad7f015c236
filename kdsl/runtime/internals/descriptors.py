"""Tensor descriptors, through which a kernel moves whole tiles with the Tensor Memory Accelerator (TMA)."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from kdsl.runtime.dtypes import TRITON_TYPES, TYPE_NAMES

if TYPE_CHECKING:
    from kdsl.runtime.internals.compiler import Launcher

View = tuple[int, tuple[int, ...], tuple[int, ...]]  # a box's offset, shape and strides
_Expander = Callable[[int, View], tuple[Any, ...]]  # from those and an address, to arguments
_REMEMBERED_VIEWS = 2048
_PAD_WITH_ZEROS = 0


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

    def with_view(self, view: View) -> Box:
        offset, shape, strides = view
        return replace(self, offset=offset, shape=shape, strides=strides)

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


def as_passed(args: Sequence[Any]) -> tuple[Any, ...]:
    """A launcher takes the view of each box, since one binary serves boxes of any size."""
    return tuple((arg.offset, arg.shape, arg.strides) if isinstance(arg, Box) else arg for arg in args)


def with_descriptors(launch: Launcher, function: Any, args: Sequence[Any]) -> Launcher:
    """For a launcher of Triton's, which encodes each descriptor on every call."""
    return _expanding(launch, args, lambda box: lambda address, view: (box.with_view(view).at(address, function),))


def with_tensor_maps(launch: Launcher, compiled: Any, args: Sequence[Any]) -> Launcher:
    """For NVIDIA's C stub, which takes an encoded tensor map, the shape and the strides in place of a descriptor."""
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    utils, encodings = triton.runtime.driver.active.utils, iter(compiled.metadata.tensordesc_meta or ())
    encode = getattr(utils, "fill_tma_descriptor_tiled", None) or utils.fill_tma_descriptor

    def expander(box: Box) -> _Expander:
        own, size = next(encodings), box.dtype.itemsize
        tile = own["swizzle"], own["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[own["elem_type"]], own["block_size"]

        def expand(address: int, view: View) -> tuple[Any, ...]:
            offset, shape, strides = view
            return encode(address + offset * size, *tile, shape, strides, _PAD_WITH_ZEROS), *shape, *strides

        return expand

    return _expanding(launch, args, expander)


def _expanding(launch: Launcher, args: Sequence[Any], expander: Callable[[Box], _Expander]) -> Launcher:
    """Boxes are a launch's last arguments, and one that it has no use for is None."""
    first = next((at for at, arg in enumerate(args) if isinstance(arg, Box)), None)
    if first is None:
        return launch
    remembered = functools.lru_cache(_REMEMBERED_VIEWS)
    expanders = [remembered(expander(box)) if box else lambda *_: (None,) for box in args[first:]]
    addresses_of = operator.itemgetter(*(box.pointer if box else 0 for box in args[first:]), 0)  # always a tuple

    @remembered  # a warm call takes one look-up, and a new size still finds its weights' descriptor
    def expand_all(addresses: tuple[int, ...], views: tuple[View, ...]) -> tuple[Any, ...]:
        return sum(map(operator.call, expanders, addresses, views), ())

    def with_boxes(programs: int, stream: int, passed: tuple[Any, ...]) -> None:
        launch(programs, stream, passed[:first] + expand_all(addresses_of(passed), passed[first:]))

    return with_boxes
