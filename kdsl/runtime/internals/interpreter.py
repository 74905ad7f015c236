"""Runs a Triton function on the CPU, one call at a time, with the interpreter's faults mended.

Left alone it computes bf16 on raw bits, truncates casts to bf16, misrounds some to fp8, rounds twice in an fma,
and has no libdevice.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language import core  # noqa: F401 (Triton patches the language modules among a function's globals)
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from kdsl.runtime import language
from kdsl.runtime.dtypes import TORCH_TYPES, TRITON_TYPES, TYPE_NAMES
from kdsl.runtime.internals import TRITON_LOCK
from kdsl.runtime.internals.compiler import Launcher, Pointer, Request
from kdsl.runtime.internals.descriptors import Box

_RAW_BITS = {TRITON_TYPES[n].name: TORCH_TYPES[n] for n in ("bf16", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz")}
_LIBDEVICE = {"tanh": np.tanh, "rint": np.rint, "pow": np.power, "fmod": np.fmod}


def launcher(request: Request, programs: int) -> Launcher:
    def launch(_stream: int, *args: Any) -> None:
        function = request.function
        with TRITON_LOCK, _patched(), np.errstate(all="ignore"):
            values = [
                _descriptor(value, args[value.pointer])
                if isinstance(value, Box)
                else _argument(parameter, described, value, request.wide)
                for parameter, described, value in zip(function.params, request.args, args, strict=True)
            ]
            interpreter.interpreter_builder.set_grid_dim(programs, 1, 1)
            for program in range(programs):
                interpreter.interpreter_builder.set_grid_idx(program, 0, 0)
                _as_python(function.fn)(*values)

    return launch, ()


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
    return tl.make_tensor_descriptor(base, list(box.shape), list(box.strides), list(map(tl.constexpr, box.block)))


def _scalar(value: Any, storage: type, dtype: Any) -> Any:
    return tl.tensor(interpreter.TensorHandle(np.array([value], dtype=storage), dtype), dtype)


@functools.cache
def _as_python(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    scope = interpreter._patch_lang(_scalar)
    try:
        builder = interpreter.interpreter_builder
        scope.set_attr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        scope.set_attr(JITFunction, "__call__", lambda self, *args, **kwargs: _as_python(self.fn)(*args, **kwargs))
        scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        _mend_casts(scope)
        _mend_comparisons(scope)
        _mend_reductions(scope)
        scope.set_attr(interpreter.InterpreterBuilder, "create_dot", _dot)
        scope.set_attr(interpreter.InterpreterBuilder, "create_fma", _fused_multiply_add)
        scope.set_attr(interpreter.InterpreterBuilder, "create_broadcast", _broadcast)
        for name, function in _LIBDEVICE.items():
            scope.set_attr(libdevice, name, functools.partial(_elementwise, function))
        yield
    finally:
        scope.restore()


def _elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    shaped = tl.broadcast(*operands) if len(operands) == 2 else operands
    data = function(*(operand.handle.data for operand in shaped))
    return tl.tensor(interpreter.TensorHandle(data, tl.float32), shaped[0].type)


def _broadcast(_builder: Any, value: Any, shape: Any) -> Any:
    """A copy, because loads and stores refuse the read-only view that NumPy gives."""
    return interpreter.TensorHandle(np.broadcast_to(value.data, shape).copy(), value.dtype.scalar)


def _fused_multiply_add(_builder: Any, a: Any, b: Any, c: Any) -> Any:
    return interpreter.TensorHandle((a.data.astype(np.float64) * b.data + c.data).astype(np.float32), tl.float32)


def _dot(_builder: Any, a: Any, b: Any, total: Any, *_precision: Any) -> Any:
    """In f64, since in f32 BLAS rounds a row by where it lies in the tile, which tensor cores do not."""
    product = np.matmul(_numbers(a).data, _numbers(b).data, dtype=np.float64).astype(total.data.dtype)
    return interpreter.TensorHandle(product + total.data, total.dtype.scalar)


def _numbers(value: Any) -> Any:
    """In f32, if NumPy lacks its type."""
    if (stored := _RAW_BITS.get(value.dtype.scalar.name)) is None:
        return value
    return interpreter.TensorHandle(torch.from_numpy(np.array(value.data)).view(stored).float().numpy(), tl.float32)


def _mend_casts(scope: Any) -> None:
    """Generated kernels compute in f32, so casts and dots are all that touch the narrow floats."""
    builder = interpreter.InterpreterBuilder
    plain_cast = builder.cast_impl

    def cast(self: Any, source: Any, dtype: Any, _rounding: Any = None) -> Any:
        source = _numbers(source)
        if (stored := _RAW_BITS.get(dtype.scalar.name)) is None:
            return plain_cast(self, source, dtype)
        values = torch.from_numpy(np.array(source.data, dtype=np.float32))
        if stored.itemsize == 1:
            values = values.clamp(torch.finfo(stored).min, torch.finfo(stored).max)
        bits = values.to(stored).view(torch.uint8 if stored.itemsize == 1 else torch.uint16)
        return interpreter.TensorHandle(bits.numpy(), dtype.scalar)

    # Triton 3.6's interpreter does not know AMD's formats.
    plain_type = tl.dtype.to_ir
    scope.set_attr(tl.dtype, "to_ir", lambda self, ir: self if self.is_fp8() else plain_type(self, ir))
    scope.set_attr(builder, "cast_impl", cast)
    scope.set_attr(builder, "create_fp_to_fp", cast)


def _mend_comparisons(scope: Any) -> None:
    """Their results are labelled with the operands' type, which a broadcast of a scalar then converts them to."""
    plain_operation = interpreter.InterpreterBuilder.binary_op

    def operation(*args: Any) -> Any:
        result = plain_operation(*args)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    scope.set_attr(interpreter.InterpreterBuilder, "binary_op", operation)


def _mend_reductions(scope: Any) -> None:
    """A reduction with a combiner of our own would otherwise call it once for each element."""
    plain_apply = interpreter.ReduceOps.apply_impl

    def apply(self: Any, inputs: Any) -> Any:
        if self.combine_fn is language.maximum or self.combine_fn is language.minimum:
            return self.min_max(inputs[0], np.max if self.combine_fn is language.maximum else np.min)
        if self.combine_fn is language.add_both:
            return tuple(map(self.sum, inputs))
        return plain_apply(self, inputs)

    scope.set_attr(interpreter.ReduceOps, "apply_impl", apply)
