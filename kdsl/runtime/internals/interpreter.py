"""Runs a Triton function on the CPU, with the interpreter's faults mended, and with nothing of Triton's changed.

Left alone it computes bf16 on raw bits, truncates casts to bf16, misrounds some to fp8, rounds twice in an fma,
and has no libdevice.
"""

from __future__ import annotations

import builtins
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from kdsl.runtime.dtypes import TORCH_TYPES, TRITON_TYPES, TYPE_NAMES
from kdsl.runtime.internals.compiler import Launcher, Pointer, Request, Sized
from kdsl.runtime.internals.descriptors import Box
from kdsl.runtime.internals.translation import Function, Translator, as_jit

_RAW_BITS = {TRITON_TYPES[n].name: TORCH_TYPES[n] for n in ("bf16", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz")}
_LIBDEVICE = {
    "tanh": np.tanh,
    "nearbyint": np.rint,
    "pow": np.power,
    "fmod": np.fmod,
    "log1p": np.log1p,
    "expm1": np.expm1,
}


def launcher(request: Request) -> Launcher:
    function, parameters = _TRANSLATOR.translate(request.function), as_jit(request.function).params

    def launch(_stream: int, passed: tuple[Any, ...], sized: Sized) -> None:
        programs, fixed, views = sized
        args = passed + fixed + views
        with np.errstate(all="ignore"):
            values = [
                _descriptor(described.with_view(value), args[described.pointer])
                if isinstance(described, Box)
                else _argument(parameter, described, value, request.wide)
                for parameter, described, value in zip(parameters, request.args, args, strict=True)
            ]
            _BUILDER.set_grid_dim(programs, 1, 1)
            for program in range(programs):
                _BUILDER.set_grid_idx(program, 0, 0)
                function(*values)

    return launch


def _argument(parameter: Any, described: Any, value: Any, wide: bool) -> Any:
    """As compiled code would see it, with a specialised 1 as a constant."""
    if parameter.is_constexpr or value is None:
        return value
    if isinstance(described, Pointer):
        return _scalar(value, np.uint64, tl.pointer_type(TRITON_TYPES[TYPE_NAMES[described.dtype]]))
    if isinstance(value, tuple):
        return tl.tuple([_argument(parameter, each, each, wide) for each in value])
    if parameter.annotation_type == "fp32":
        return _scalar(value, np.float32, tl.float32)
    if value == 1 and not parameter.do_not_specialize:
        return 1
    if wide or parameter.annotation_type == "i64":
        return _scalar(value, np.int64, tl.int64)
    return _scalar(value, np.int32, tl.int32)


def _descriptor(box: Box, address: int) -> Any:
    base = _scalar(box.base(address), np.uint64, tl.pointer_type(TRITON_TYPES[TYPE_NAMES[box.dtype]]))
    return _TL.make_tensor_descriptor(base, list(box.shape), list(box.strides), list(map(tl.constexpr, box.block)))


def _scalar(value: Any, storage: type, dtype: Any) -> Any:
    return _TRANSLATOR.adopt(tl.tensor(TensorHandle(np.array([value], dtype=storage), dtype), dtype))


def _elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    shaped = _TL.broadcast(*operands) if len(operands) == 2 else operands
    data = function(*(operand.handle.data for operand in shaped))
    return _TRANSLATOR.adopt(tl.tensor(TensorHandle(data, tl.float32), shaped[0].type))


def _dot(a: Any, b: Any, total: Any) -> Any:
    """In f64, since in f32 BLAS rounds a row by where it lies in the tile, which tensor cores do not."""
    product = np.matmul(_numbers(a).data, _numbers(b).data, dtype=np.float64).astype(total.data.dtype)
    return TensorHandle(product + total.data, total.dtype.scalar)


def _numbers(value: Any) -> Any:
    """In f32, if NumPy lacks its type."""
    if (stored := _RAW_BITS.get(value.dtype.scalar.name)) is None:
        return value
    return TensorHandle(torch.from_numpy(np.array(value.data)).view(stored).float().numpy(), tl.float32)


class _Builder(interpreter.InterpreterBuilder, threading.local):  # type: ignore[misc]
    """Each thread has its own place in its own grid."""

    def __init__(self) -> None:
        super().__init__()
        self.options: Any = dataclasses.replace(interpreter.InterpreterOptions(), debug=True, sanitize_overflow=False)

    def cast_impl(self, source: Any, dtype: Any, _rounding: Any = None) -> Any:
        """Generated kernels compute in f32, so casts and dots are all that touch the narrow floats."""
        source = _numbers(source)
        if (stored := _RAW_BITS.get(dtype.scalar.name)) is None:
            return super().cast_impl(source, dtype)
        values = torch.from_numpy(np.array(source.data, dtype=np.float32))
        if stored.itemsize == 1:
            values = values.clamp(torch.finfo(stored).min, torch.finfo(stored).max)
        bits = values.to(stored).view(torch.uint8 if stored.itemsize == 1 else torch.uint16)
        return TensorHandle(bits.numpy(), dtype.scalar)

    create_fp_to_fp = cast_impl

    def create_fp_to_ui(self, source: Any, dtype: Any) -> Any:
        return self.cast_impl(source, getattr(tl, f"uint{dtype.scalar.primitive_bitwidth}"))

    def binary_op(self, *args: Any) -> Any:
        """A comparison is labelled with its operands' type, which a broadcast of a scalar would convert it to."""
        result = super().binary_op(*args)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    def create_assert(self, condition: Any, message: str) -> None:
        if not condition.data.all():
            raise ValueError(message)

    def create_dot(self, a: Any, b: Any, total: Any, *_precision: Any) -> Any:
        return _dot(a, b, total)

    def create_fma(self, a: Any, b: Any, c: Any) -> Any:
        return TensorHandle((a.data.astype(np.float64) * b.data + c.data).astype(np.float32), tl.float32)

    def create_broadcast(self, value: Any, shape: Any) -> Any:
        """A copy, because loads and stores refuse the read-only view that NumPy gives."""
        return TensorHandle(np.broadcast_to(value.data, shape).copy(), value.dtype.scalar)


def _signed(method: Callable[..., Any]) -> Callable[..., Any]:
    """The builder is given types of Triton's IR, whose integers have no sign. NumPy has to know it."""

    def relabelled(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if result.dtype.is_int_unsigned() or result.dtype.is_ptr():
            result.handle = _BUILDER.create_bitcast(result.handle, result.dtype)
        return result

    return relabelled


class _Semantic(TritonSemantic):  # type: ignore[misc]
    cast = _signed(TritonSemantic.cast)
    bitcast = _signed(TritonSemantic.bitcast)
    scalar_constant = _signed(TritonSemantic.scalar_constant)
    minus = _signed(TritonSemantic.minus)


class _Reduction(interpreter.ReduceOps):  # type: ignore[misc]
    def __init__(self, axis: int | None, combiner: Function, keep_dims: bool) -> None:
        super().__init__(axis, combiner.original, keep_dims)
        self._combiner = combiner

    def to_tensor(self, data: Any, dtype: Any) -> Any:
        return _TRANSLATOR.adopt(super().to_tensor(data, dtype))

    def generic_reduce(self, inputs: Any) -> Any:
        """A tree reduction. Triton's own calls the combiner once for each element."""
        parts, axis = self.unravel(inputs, self.axis)
        arrays = [np.moveaxis(each.handle.data, axis, 0) for each in parts]
        while half := len(arrays[0]) // 2:  # every side of a tile is a power of two
            sides = (slice(half), slice(half, None))
            pairs = list(zip(arrays, inputs, strict=True))
            merged = self._combiner(*(self.to_tensor(data[side], each.dtype) for side in sides for data, each in pairs))
            arrays = [each.handle.data for each in (merged if len(inputs) > 1 else [merged])]
        shape = np.any(inputs[0].handle.data, self.axis, keepdims=self.keep_dims).shape
        return [self.to_tensor(data.reshape(shape), each.dtype) for data, each in zip(arrays, inputs, strict=True)]


class _Scan(interpreter.ScanOps):  # type: ignore[misc]
    def __init__(self, axis: int, combiner: Function, reverse: bool) -> None:
        super().__init__(axis, combiner.original, reverse)
        self._combiner = combiner

    def to_tensor(self, data: Any, dtype: Any) -> Any:
        return _TRANSLATOR.adopt(super().to_tensor(data, dtype))

    def generic_scan(self, inputs: Any) -> Any:
        """By doubling. Triton's own calls the combiner once for each element."""
        arrays = [np.moveaxis(each.handle.data, self.axis, 0).copy() for each in inputs]
        pairs = list(zip(arrays, inputs, strict=True))
        for gap in (2**power for power in range(len(arrays[0]).bit_length() - 1)):
            sides = ((np.roll(data, shift, 0), each.dtype) for shift in (gap, 0) for data, each in pairs)
            merged = self._combiner(*(self.to_tensor(*each) for each in sides))
            for data, each in zip(arrays, merged if len(inputs) > 1 else [merged], strict=True):
                data[gap:] = each.handle.data[gap:]
        return [self.to_tensor(np.moveaxis(data, 0, self.axis), each.dtype) for data, each in pairs]


def _static_range(first: Any, second: Any = None, step: Any = 1) -> range:
    return range(0, first, step) if second is None else range(first, second, step)


def _range(first: Any, second: Any = None, step: Any = 1, **_hints: Any) -> Iterator[Any]:
    """Compiled code has the variable as a tensor, as wide as the widest bound."""
    bounds = [_SEMANTIC.to_tensor(each) for each in (first, second, step) if each is not None]
    kind = (np.int64, tl.int64) if any(each.dtype.primitive_bitwidth > 32 for each in bounds) else (np.int32, tl.int32)
    return (_scalar(value, *kind) for value in _static_range(first, second, step))


def _static_assert(condition: Any, message: str = "") -> None:
    assert condition, message


# What would otherwise need the compiler's code generator.
_CONTROL = {
    "range": _range,
    "static_range": _static_range,
    "static_assert": _static_assert,
    "condition": lambda value, **_hints: value,
    **dict.fromkeys(("multiple_of", "max_contiguous"), lambda value, _hint: value),
    "reduce": lambda inputs, axis, combine_fn, keep_dims=False: _Reduction(axis, combine_fn, keep_dims).apply(inputs),
    "associative_scan": lambda inputs, axis, combiner, reverse: _Scan(axis, combiner, reverse).apply(inputs),
}
_BUILDER = _Builder()
_SEMANTIC = _Semantic(_BUILDER)
_TRANSLATOR = Translator(
    _SEMANTIC,
    {(module, name): function for module in (tl, tl.core) for name, function in _CONTROL.items()}
    | {(builtins, "range"): _range}
    | {(libdevice, name): functools.partial(_elementwise, function) for name, function in _LIBDEVICE.items()},
)
_TL = _TRANSLATOR.translate(tl)
