"""The nominal call, whose configuration a call takes: the same, with its sizes rounded up to a few significant bits.

So one search serves a whole class of sizes, and what a call gets does not depend on which call came first.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from kdsl.runtime import formula
from kdsl.runtime.binding import Binding
from kdsl.runtime.description import Signature, Tensor
from kdsl.runtime.layout import Layout
from kdsl.runtime.trace import opaque

_BITS = 4
_VECTOR = 16  # elements; what Triton specialises a width or a stride on
_ROUND_WIDTH = 64  # a multiple of it is likely a model's, and its exact count of tiles decides the waves


@opaque
def nominal_count(count: int) -> int:
    spare = count.bit_length() - _BITS
    return -(-count >> spare) << spare if spare > 0 else count


@opaque
def _nominal_stride(stride: int) -> int:
    """It stays a multiple of 2, 4, 8 or 16 just if it was one, since that decides how wide a load can be."""
    rounded, lowest = nominal_count(stride), stride & -stride
    return rounded - lowest if rounded != stride and lowest < _VECTOR else rounded


@opaque
def _nominal_width(width: int) -> int:
    return _nominal_stride(width) if width % _ROUND_WIDTH else width


def representatives(values: Iterable[int]) -> list[int]:
    """One of those that take the same configuration and are multiples of the same powers of two."""
    return list({(nominal_count(each), each & -each): each for each in values}.values())


def nominal_call(signature: Signature, binding: Binding, all_are_widths: bool = False) -> Binding:
    """A width is a size along which some matrix is contiguous."""
    described = {each.name: each for each in signature.tensors if each.shape and each.name in binding.layouts}
    layouts = {name: _as_kernels_see(tensor, binding.layouts[name]) for name, tensor in described.items()}
    widths = {
        size
        for name, layout in layouts.items()
        if len(described[name].shape) > 1
        for text, stride in zip(reversed(described[name].shape), reversed(layout.strides), strict=False)
        if stride == 1
        for size in formula.variables(text)
    }
    values = binding.values | {formula.NOMINAL: True}
    for size in signature.sizes:
        values[size] = (_nominal_width if all_are_widths or size in widths else nominal_count)(values[size])
    for name, layout in layouts.items():
        try:
            shape = [formula.evaluate(text, values) for text in described[name].shape]
        except ArithmeticError:
            return binding
        if unfolded := len(layout.shape) - len(shape):
            shape[:1] = map(nominal_count, layout.shape[: unfolded + 1])
        if any(length < 1 for length in shape):
            return binding
        layouts[name] = resized(layout, shape, _nominal_stride)
    return replace(binding, values=values, layouts=binding.layouts | layouts)


def with_sizes(tensor: Tensor, layout: Layout, values: formula.Values) -> Layout:
    """The like of an example's layout for other sizes. A folded size that changes goes into its last dimension."""
    if not tensor.shape:
        return layout
    shape = [formula.evaluate(text, values) for text in tensor.shape]
    if len(layout.shape) < len(shape):  # a folded size that the example has no dimension for
        layout = replace(layout, shape=(1, *layout.shape), strides=(layout.span, *layout.strides))
    if unfolded := len(layout.shape) - len(shape):
        leading = layout.shape[: unfolded + 1]
        shape[:1] = leading if math.prod(leading) == shape[0] else [*[1] * unfolded, shape[0]]
    return resized(layout, shape, int)


def resized(layout: Layout, shape: Sequence[int], other_stride: Callable[[int], int]) -> Layout:
    """A dimension that began where the one inside it ended still does."""
    strides, end, new_end = [0] * len(shape), 1, 1
    stepping = [at for at in reversed(range(len(shape))) if layout.strides[at]]
    for at in sorted(stepping, key=layout.strides.__getitem__):
        strides[at] = new_end if layout.strides[at] == end else other_stride(layout.strides[at])
        end, new_end = layout.strides[at] * layout.shape[at], strides[at] * shape[at]
    return Layout(layout.dtype, tuple(shape), tuple(strides), layout.aligned)


def _as_kernels_see(tensor: Tensor, layout: Layout) -> Layout:
    """With its leading dimensions folded if they can be, and 0 for each stride that never counts."""
    leading = len(layout.shape) - len(tensor.shape) + 1
    if isinstance(first := layout.folded_stride(leading), tuple):
        return replace(layout, strides=layout.steps)
    shape = (math.prod(layout.shape[:leading]), *layout.shape[leading:])
    return replace(layout, shape=shape, strides=(first, *layout.steps[leading:]))
