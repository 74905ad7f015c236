"""Element types in PyTorch: widening, rounding, and indexing that works for all of them."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

TORCH_DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2fnuz": torch.float8_e5m2fnuz,
    "i8": torch.int8,
    "u8": torch.uint8,
    "i16": torch.int16,
    "u16": torch.uint16,
    "i32": torch.int32,
    "u32": torch.uint32,
    "i64": torch.int64,
    "bool": torch.bool,
}
TYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
_FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, *_FNUZ)

_SAME_WIDTH = {**dict.fromkeys(FP8, torch.uint8), torch.uint16: torch.int16, torch.uint32: torch.int32}
_EXPONENT_BITS = 0x7FF << 52


def widen(values: Tensor) -> Tensor:
    """The values as f64, i64 or bool."""
    if values.dtype == torch.bool:
        return values
    return values.double() if values.is_floating_point() else values.long()


def round_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Wide values rounded as a cast or a store rounds them, and still wide."""
    if dtype == torch.bool:
        return values != 0
    if dtype.is_floating_point:
        return _round_to_float(values.double(), dtype)
    limits = torch.iinfo(dtype)
    if values.is_floating_point():
        whole = values.nan_to_num(0.0).round()
        # The greatest i64 is not an f64, so it cannot be the limit of a clamp.
        clamped = whole.clamp(float(limits.min), math.nextafter(limits.max + 1.0, 0)).long()
        return torch.where(whole >= limits.max + 1.0, limits.max, clamped)
    return values.long().clamp(limits.min, limits.max) if limits.bits == 8 else values.to(dtype).long()


def _round_to_float(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds once. PyTorch narrows f64 by way of f32, which rounds twice, and does not saturate."""
    if dtype == torch.float32:
        return values.float().double()
    limits = torch.finfo(dtype)
    binade = (values.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    epsilon = 0.25 if dtype == torch.float8_e5m2fnuz else limits.eps  # PyTorch gives half of that
    step = binade.clamp(limits.smallest_normal, 2.0**128) * epsilon
    rounded = (values / step).round() * step
    if dtype in FP8:
        return rounded.clamp(limits.min, limits.max)
    return torch.where(rounded.abs() > limits.max, rounded * math.inf, rounded)


def joint_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    """The broadcast of shapes without zeros. PyTorch's own spends a second importing SymPy."""
    return tuple(map(max, itertools.zip_longest(*map(reversed, shapes), fillvalue=1)))[::-1]


def indexable(tensor: Tensor) -> Tensor:
    """A view that every indexing operator accepts, which fp8 and the wider unsigned types are not."""
    return tensor.view(_SAME_WIDTH[tensor.dtype]) if tensor.dtype in _SAME_WIDTH else tensor


def gather(tensor: Tensor, subscripts: Sequence[Tensor]) -> Tensor:
    """The elements at subscripts that are in range. The first stands for all the leading dimensions."""
    if not subscripts:
        return tensor.reshape(())
    leading = tensor.shape[: tensor.dim() - len(subscripts) + 1]
    if not leading:
        tensor, leading = tensor.unsqueeze(0), torch.Size([1])
    # Folding the tensor itself could copy it.
    row, *rest = subscripts
    for size in reversed(leading[1:]):
        row, rest = row // size, [row % size, *rest]
    return indexable(tensor)[(row, *rest)].view(tensor.dtype)


def holds_nan(tensor: Tensor) -> Tensor:
    """Whether a floating tensor that is not empty has a NaN, found without a temporary."""
    if tensor.dtype not in FP8:
        return tensor.amax().isnan()
    if tensor.dtype in _FNUZ:
        return tensor.view(torch.int8).amin() == -0x80
    first_nan = 0x7F if tensor.dtype == torch.float8_e4m3fn else 0x7D
    return (tensor.view(torch.int8).amax() >= first_nan) | (tensor.view(torch.uint8).amax() >= 0x80 + first_nan)
