"""Checks a call's arguments against the signature, and solves its types and sizes."""

import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import torch

from kdsl.runtime import formula
from kdsl.runtime.description import Option, Scalar, Signature, Tensor
from kdsl.runtime.dtypes import TORCH_TYPES, TYPE_NAMES
from kdsl.runtime.internals import gpu
from kdsl.runtime.layout import Layout


@dataclass(frozen=True)
class Binding:
    """All that a call's configuration and compiled code depend on. It holds no tensor."""

    device: torch.device
    gpu: gpu.Device
    values: dict[str, Any]  # sizes, types, options, and `given.NAME` for each optional
    layouts: dict[str, Layout]  # of each tensor that exists
    supplied: frozenset[str]  # the tensors that the caller passed
    defaults: dict[str, Any]  # for the scalars that the caller did not

    @cached_property
    def known(self) -> dict[str, Any]:
        """What formulas may use, before any knob is set."""
        layouts = {f"{fact}.{name}": n for name, each in self.layouts.items() for fact, n in each.facts().items()}
        return self.values | layouts | self.gpu.values

    def knowing(self, known: dict[str, Any], layouts: dict[str, Layout]) -> "Binding":
        """Another call of its kind, for which a trace has already worked out what formulas may use."""
        other = Binding(self.device, self.gpu, known, layouts, self.supplied, {})
        vars(other)["known"] = known
        return other


def bind(
    name: str, signature: Signature, tensors: Sequence[Any], scalars: Sequence[Any], options: Sequence[Any]
) -> Binding:
    with named_faults(name):
        for scalar, value in zip(signature.scalars, scalars, strict=True):
            _check_scalar(scalar, value)
        passed = passed_tensors(signature, tensors)
        for tensor, value in passed.items():
            _check_memory(tensor.name, value)
        device = common_device(passed)
        solver = Solver(signature, {tensor: Layout.of(value) for tensor, value in passed.items()}, scalars, options)
        layouts, defaults = solver.solve(), solver.defaults()
    supplied = frozenset(tensor.name for tensor in passed)
    return Binding(device, gpu.describe(device), solver.values, layouts, supplied, defaults)


@contextmanager
def named_faults(kernel: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as failure:
        raise type(failure)(f"{kernel}: {failure}") from None


def passed_tensors(signature: Signature, tensors: Sequence[Any]) -> dict[Tensor, torch.Tensor]:
    passed = {}
    for tensor, value in zip(signature.tensors, tensors, strict=True):
        if isinstance(value, torch.Tensor):
            passed[tensor] = value
        elif value is not None or not (tensor.optional or tensor.role == "output"):
            raise TypeError(f"'{tensor.name}' must be a tensor, got {type(value).__name__}")
    return passed


def element_type(tensor: Tensor, values: formula.Values) -> torch.dtype:
    return TORCH_TYPES[tensor.element if tensor.element in TORCH_TYPES else values[tensor.element]]


def exists(tensor: Tensor, values: formula.Values) -> bool:
    return tensor.exists is None or bool(formula.evaluate(tensor.exists, values))


class Solver:
    """It knows the options and types once it is made, and the sizes after `solve`."""

    def __init__(
        self, signature: Signature, passed: dict[Tensor, Layout], scalars: Sequence[Any], options: Sequence[Any]
    ) -> None:
        self.signature, self.passed = signature, passed
        self.inputs = {tensor: layout for tensor, layout in passed.items() if tensor.role != "output"}
        self.values: dict[str, Any] = {f"given.{tensor.name}": tensor in passed for tensor in signature.tensors}
        self.bound_by: dict[str, str] = {}
        self.leading: dict[str, tuple[tuple[int, ...], str]] = {}
        for option, value in zip(signature.options, options, strict=True):
            self.values[option.name] = _option_value(option, value)
        for scalar, value in zip(signature.scalars, scalars, strict=True):
            self.values[f"given.{scalar.name}"] = value is not None
        self._bind_types(self.inputs)

    def solve(self) -> dict[str, Layout]:
        """The layout of each tensor that exists."""
        self._solve_sizes(self.inputs)
        for condition, message in self.signature.requirements:
            if not self._evaluate(condition, "a requirement"):
                raise ValueError(f"{message} ({self._explain(formula.variables(condition))})")
        layouts = {tensor.name: layout for tensor, layout in self.passed.items()}
        for output in self.signature.outputs:
            if exists(output, self.values):
                layouts[output.name] = self._output_layout(output, self.passed.get(output))
            elif output in self.passed:
                raise ValueError(f"a buffer was passed for '{output.name}', which exists only if {output.exists}")
        return layouts

    def defaults(self) -> dict[str, Any]:
        return {
            each.name: 0 if each.default is None else self._evaluate(each.default, f"the default of '{each.name}'")
            for each in self.signature.scalars
            if not self.values[f"given.{each.name}"]
        }

    def solution(self, text: str, unknown: str, length: int) -> int | Fraction | None:
        """The size that makes a dimension this long. It is a fraction only if it is not whole."""
        size = formula.solve(text, unknown, length, self.values)
        return size if size is None or size.denominator > 1 else int(size)

    def _bind_types(self, inputs: dict[Tensor, Layout]) -> None:
        choices = dict(self.signature.types)
        for tensor, value in inputs.items():
            if tensor.element in choices and tensor.element not in self.values:
                if TYPE_NAMES.get(value.dtype) not in choices[tensor.element]:
                    wanted = " or ".join(str(TORCH_TYPES[choice]) for choice in choices[tensor.element])
                    raise TypeError(f"'{tensor.name}' has dtype {value.dtype}, expected {wanted}")
                self.values[tensor.element], self.bound_by[tensor.element] = TYPE_NAMES[value.dtype], tensor.name
            self._check_type(tensor, value)
        for name, names in choices.items():
            self.values.setdefault(name, names[0])

    def _check_type(self, tensor: Tensor, value: Layout) -> None:
        wanted = element_type(tensor, self.values)
        if value.dtype != wanted:
            reason = f", like '{self.bound_by[tensor.element]}'" if tensor.element in self.bound_by else ""
            raise TypeError(f"'{tensor.name}' has dtype {value.dtype}, expected {wanted}{reason}")

    def _solve_sizes(self, inputs: dict[Tensor, Layout]) -> None:
        pending = [
            (tensor, text, length)
            for tensor, value in inputs.items()
            for text, length in zip(tensor.shape, self._folded_shape(tensor, value), strict=True)
        ]
        pending.sort(key=lambda dimension: not dimension[1].isidentifier())
        while unknown := [size for size in self.signature.sizes if size not in self.values]:
            if not any(self._solve_one(*dimension, inputs) for dimension in pending):
                self.values[self._left_open(unknown, pending)] = 1
        for tensor, text, length in pending:
            try:
                matches = formula.evaluate(text, self.values) == length
            except ArithmeticError:
                matches = False
            if not matches:
                raise self._wrong_shape(tensor, inputs[tensor])

    def _left_open(self, unknown: list[str], pending: list[tuple[Tensor, str, int]]) -> str:
        """A size that is alone in a dimension and still unsolved is multiplied by 0, so any value will do."""
        open_names = ([name for name in formula.variables(text) if name in unknown] for _, text, _ in pending)
        return next((names[0] for names in open_names if len(names) == 1), unknown[0])

    def _solve_one(self, tensor: Tensor, text: str, length: int, inputs: dict[Tensor, Layout]) -> bool:
        unknown = [name for name in formula.variables(text) if name not in self.values]
        if len(unknown) != 1:
            return False
        try:
            size = length if text == unknown[0] else self.solution(text, unknown[0], length)
        except ArithmeticError:
            raise self._wrong_shape(tensor, inputs[tensor]) from None
        if size is None:
            return False
        if size < 0 or isinstance(size, Fraction):
            raise self._wrong_shape(tensor, inputs[tensor], f"; no whole {unknown[0]} makes {text} equal {length}")
        self.values[unknown[0]], self.bound_by[unknown[0]] = size, tensor.name
        return True

    def _folded_shape(self, tensor: Tensor, value: Layout) -> tuple[int, ...]:
        shape, extra = value.shape, len(value.shape) - len(tensor.shape)
        if not tensor.shape and value.count == 1:
            return ()
        if extra < -1 if tensor.folded else extra != 0:
            raise self._wrong_shape(tensor, value)
        if not tensor.folded:
            return shape
        leading, source = self.leading.setdefault(tensor.shape[0], (shape[: extra + 1], tensor.name))
        if leading != shape[: extra + 1]:
            raise self._wrong_shape(tensor, value, f"; *{tensor.shape[0]} is {list(leading)} in '{source}'")
        return (math.prod(leading), *shape[extra + 1 :])

    def _output_layout(self, output: Tensor, buffer: Layout | None) -> Layout:
        shape = tuple(self._evaluate(text, f"the shape of '{output.name}'") for text in output.shape)
        if any(size < 0 for size in shape):
            raise ValueError(f"'{output.name}' would have shape {list(shape)}, from {self._pattern(output)}")
        if output.folded:
            shape = self.leading.get(output.shape[0], (shape[:1], ""))[0] + shape[1:]
        if buffer is None:
            return Layout.contiguous(element_type(output, self.values), shape)
        self._check_type(output, buffer)
        if buffer.shape != shape and (output.shape or buffer.count != 1):
            raise ValueError(f"'{output.name}' has shape {list(buffer.shape)}, expected {list(shape)}")
        return buffer

    def _evaluate(self, text: str, what: str) -> Any:
        try:
            return formula.evaluate(text, self.values)
        except (ArithmeticError, ValueError) as failure:
            raise ValueError(
                f"in {what}, {text} has no value: {failure} ({self._explain(formula.variables(text))})"
            ) from None

    def _wrong_shape(self, tensor: Tensor, value: Layout, detail: str = "") -> ValueError:
        wanted = self._pattern(tensor) if tensor.shape else "one element"
        return ValueError(f"'{tensor.name}' has shape {list(value.shape)}, expected {wanted}{detail}")

    def _pattern(self, tensor: Tensor) -> str:
        names = (name for text in tensor.shape for name in formula.variables(text))
        known = self._explain(name for name in names if self.bound_by.get(name) != tensor.name)
        return f"[{'*' * tensor.folded}{', '.join(tensor.shape)}]" + (f" with {known}" if known else "")

    def _explain(self, names: Iterable[str]) -> str:
        return ", ".join(
            f"{name} = {self.values[name]}" + (f" from '{self.bound_by[name]}'" if name in self.bound_by else "")
            for name in dict.fromkeys(names)
            if name in self.values
        )


def _option_value(option: Option, value: Any) -> Any:
    if option.is_type and isinstance(value, torch.dtype):
        value = TYPE_NAMES.get(value, value)
    kind = type(option.default)
    if not (isinstance(value, str) if kind is str else _is_number_of_kind(value, kind)) and option.choices is None:
        raise TypeError(f"'{option.name}' must be {_KIND_NAMES[kind]}, got {value!r}")
    if option.choices is not None and (isinstance(value, torch.Tensor) or value not in option.choices):
        raise ValueError(f"'{option.name}' must be one of {', '.join(map(repr, option.choices))}, got {value!r}")
    if kind is int and -(2**31) <= int(option.default) < 2**31 and not -(2**31) <= value < 2**31:
        raise ValueError(f"'{option.name}' must fit in i32, got {value}")
    return kind(value)


_KIND_NAMES = {bool: "True or False", int: "an int", float: "a float", str: "a string"}


def _is_number_of_kind(value: Any, kind: type) -> bool:
    if kind is bool or isinstance(value, bool):
        return isinstance(value, bool) and kind is bool
    return isinstance(value, numbers.Integral if kind is int else numbers.Real)


def _check_scalar(scalar: Scalar, value: Any) -> None:
    kind = {"f32": float, "bool": bool}.get(scalar.type, int)
    if not _is_number_of_kind(value, kind) and not (value is None and (scalar.optional or scalar.default is not None)):
        raise TypeError(f"'{scalar.name}' must be {_KIND_NAMES[kind]}, got {type(value).__name__}")


def _check_memory(name: str, value: torch.Tensor) -> None:
    if value.layout != torch.strided or value.is_nested or value.is_neg():
        raise TypeError(f"'{name}' must be an ordinary strided tensor, not a sparse, nested or lazily negated one")
    if value.device.type not in ("cuda", "cpu"):
        raise ValueError(f"'{name}' is on {value.device}, expected a GPU or the CPU")
    if not has_memory(value):
        raise TypeError(f"'{name}' has no memory of its own, as with freed storage")


def has_memory(tensor: torch.Tensor) -> bool:
    try:
        return not has_null_storage(tensor) or not tensor.numel()
    except RuntimeError:
        return False


def has_null_storage(tensor: torch.Tensor) -> bool:
    """As when it is empty or was freed. Its address is then only its offset."""
    return tensor.data_ptr() <= tensor.storage_offset() * tensor.itemsize


def common_device(passed: dict[Tensor, torch.Tensor]) -> torch.device:
    if not passed:
        return torch.empty(0).device
    (first, reference), *others = passed.items()
    for tensor, value in others:
        if value.device != reference.device:
            raise ValueError(f"'{tensor.name}' is on {value.device}, expected {reference.device}, like '{first.name}'")
    return reference.device
