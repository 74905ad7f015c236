"""Tensor descriptors, through which a kernel moves whole tiles with the Tensor Memory Accelerator (TMA)."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from kdsl.runtime.dtypes import TRITON_TYPES, TYPE_NAMES

View = tuple[int, tuple[int, ...], tuple[int, ...]]  # a box's offset, shape and strides
_Expander = Callable[[int, View], tuple[Any, ...]]  # from those and an address, to arguments
# From a launch's addresses and scalars, and its boxes' views, to the arguments that stand for the boxes.
Expansion = Callable[[tuple[Any, ...], tuple[View | None, ...]], tuple[Any, ...]]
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


def as_passed(args: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[View | None, ...]]:
    """Those before the boxes, and the view of each box, since one binary serves boxes of any size."""
    first = _first_box(args)
    return tuple(args[:first]), tuple(box and (box.offset, box.shape, box.strides) for box in args[first:])


def _first_box(args: Sequence[Any]) -> int:
    """Boxes are a launch's last arguments, and one that it has no use for is None."""
    return next((at for at, arg in enumerate(args) if isinstance(arg, Box)), len(args))


def descriptors_for(function: Any, args: Sequence[Any]) -> Expansion:
    """For a launcher of Triton's, which encodes each descriptor on every call."""
    return _expansion(args, lambda box: lambda address, view: (box.with_view(view).at(address, function),))


def tensor_maps_for(compiled: Any, args: Sequence[Any]) -> Expansion:
    """For NVIDIA's C stub, which takes an encoded tensor map, the shape and the strides in place of a descriptor."""
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    utils, encodings = triton.runtime.driver.active.utils, iter(compiled.metadata.tensordesc_meta or ())
    encode = getattr(utils, "fill_tma_descriptor_tiled", None) or utils.fill_tma_descriptor

    def expander(box: Box) -> _Expander:
        own, size = next(encodings), box.dtype.itemsize
        swizzle, element_bytes, block = own["swizzle"], own["elem_size"], own["block_size"]
        element = TMA_DTYPE_DEVICE_TO_HOST[own["elem_type"]]

        def expand(address: int, view: View) -> tuple[Any, ...]:
            offset, shape, strides = view
            base = address + offset * size
            encoded = encode(base, swizzle, element_bytes, element, block, shape, strides, _PAD_WITH_ZEROS)
            return encoded, *shape, *strides

        return expand

    return _expansion(args, expander)


def _expansion(args: Sequence[Any], expander: Callable[[Box], _Expander]) -> Expansion:
    """A warm call takes one look-up. Each box also keeps the last view at each address, which serves for weights."""
    boxes = args[_first_box(args) :]
    used = [at for at, box in enumerate(boxes) if box]
    steps: list[tuple[int, int, _Expander, tuple[None, ...], dict[int, Any]]] = [
        (at, boxes[at].pointer, expander(boxes[at]), (None,) * (following - at - 1), {})
        for at, following in itertools.pairwise([*used, len(boxes)])
    ]

    @functools.lru_cache(_REMEMBERED_VIEWS)
    def expand(passed: tuple[Any, ...], views: tuple[Any, ...]) -> tuple[Any, ...]:
        expanded: tuple[Any, ...] = ()
        for at, pointer, expand_box, unused_after, last in steps:
            address, view = passed[pointer], views[at]
            if (known := last.get(address)) is None or known[0] != view:
                if len(last) >= _REMEMBERED_VIEWS:
                    last.clear()
                known = last[address] = view, expand_box(address, view) + unused_after
            expanded += known[1]
        return expanded

    return expand
