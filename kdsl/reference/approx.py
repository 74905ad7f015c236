"""A high-precision value, with how far from it a correct f32 kernel may be."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kdsl.reference.elements import round_to, widen

ROUNDOFF = 2.0**-24  # the relative error of one rounding to f32
SMALLEST_NORMAL = 2.0**-126  # fast functions flush what is below it to zero
F32_MAX = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Approx:
    """A value with its error bound. The three tensors broadcast together."""

    value: Tensor  # f64, i64 or bool
    # An f64 bound on the absolute error, or None if all are exact. It is positive for a truth value that may
    # go either way. Where it is infinite nothing is known, and even NaN is right.
    error: Tensor | None = None
    # Positive where the value depends on an illegal access, which matters only if a live point uses it.
    fault: Tensor | None = None

    @property
    def is_float(self) -> bool:
        return self.value.is_floating_point()

    @functools.cached_property
    def magnitude(self) -> Tensor:
        """The absolute value, but 0 for infinities and NaN, which rounding does not change."""
        return self.value.double().abs().nan_to_num_(0.0, 0.0)

    @property
    def radius(self) -> Tensor:
        return self.value.new_zeros((), dtype=torch.float64) if self.error is None else self.error

    @property
    def low(self) -> Tensor:
        return self.value.double() - self.radius

    @property
    def high(self) -> Tensor:
        return self.value.double() + self.radius

    @property
    def possibly(self) -> Tensor:
        """Where a truth value may be true."""
        return self.value if self.error is None else self.value | (self.error > 0)

    def map(self, change: Callable[[Tensor], Tensor]) -> Approx:
        error, fault = (None if part is None else change(part) for part in (self.error, self.fault))
        return Approx(change(self.value), error, fault)

    def with_faults(self, *faults: Tensor | None) -> Approx:
        fault = greatest(self.fault, *faults)
        return self if fault is self.fault else replace(self, fault=fault)


def greatest(*parts: Tensor | None) -> Tensor | None:
    present = [part for part in parts if part is not None]
    return functools.reduce(torch.maximum, present) if present else None


def total(*parts: Tensor | None) -> Tensor | None:
    present = [part for part in parts if part is not None]
    return functools.reduce(torch.add, present) if present else None


def only_where(mask: Tensor, part: Tensor | None) -> Tensor | None:
    return None if part is None else torch.where(mask, part, 0)


def unknown_where(mask: Tensor) -> Tensor:
    return torch.zeros_like(mask, dtype=torch.float64).masked_fill_(mask, math.inf)


def nan_as_unknown(error: Tensor) -> Tensor:
    return error.nan_to_num(math.inf, math.inf)


def distance(a: Tensor, b: Tensor) -> Tensor:
    """The absolute difference, but 0 between equal infinities and between NaNs."""
    same = (a == b) | (a.isnan() & b.isnan())
    return torch.where(same, 0.0, nan_as_unknown((a.double() - b.double()).abs()))


def enclose(value: Tensor, extremes: list[Tensor], *operands: Approx) -> Tensor:
    """The error of a result that lies between the extremes. What comes of an unknown operand is unknown."""
    unknown = (unknown_where(each.error == math.inf) for each in operands if each.error is not None)
    return functools.reduce(torch.maximum, [*(distance(value, each) for each in extremes), *unknown])


def through_monotone(function: Callable[[Tensor], Tensor], x: Approx) -> Approx:
    value = function(x.value)
    return Approx(value, None if x.error is None else enclose(value, [function(x.low), function(x.high)], x))


def computed_in_f32(exact: Approx, roundoffs: float | Tensor, absolute: float | Tensor = SMALLEST_NORMAL) -> Approx:
    """Adds the error of the operation itself to what its operands brought. Past f32's range nothing is known."""
    reach = exact.magnitude if exact.error is None else exact.magnitude + exact.error
    error = reach * (roundoffs * ROUNDOFF) + absolute
    if exact.error is not None:
        error = error + exact.error
    return Approx(exact.value, torch.where(reach <= F32_MAX, error, math.inf), exact.fault)


def correctly_rounded(exact: Approx) -> Approx:
    """Adds the error of an IEEE operation, which is none where the operands are exact and f32 holds the result.

    Without this, every tie in a later cast could go either way, and sums of narrow floats are often ties.
    """
    is_exact = exact.value.float() == exact.value
    if exact.error is not None:
        is_exact = is_exact & (exact.error == 0)
    return Approx(exact.value, torch.where(is_exact, 0.0, computed_in_f32(exact, 2).radius), exact.fault)


def as_float(x: Approx) -> Approx:
    return x if x.is_float else correctly_rounded(replace(x, value=x.value.double()))


@dataclass(frozen=True)
class Rounded:
    """A value in an element type, widened again, and the least and greatest that a correct kernel may have."""

    value: Tensor
    low: Tensor
    high: Tensor
    unknown: Tensor | None = None


def rounded(x: Approx, dtype: torch.dtype) -> Rounded:
    if dtype.is_floating_point:
        x = as_float(x)
    value = round_to(x.value, dtype)
    unknown = None if x.error is None else x.error == math.inf
    if x.error is None:
        return Rounded(value, value, value, unknown)
    if not x.is_float and not dtype.is_floating_point and dtype.itemsize > 1:  # it may wrap, or not
        limits = torch.iinfo(dtype)
        unknown = greatest(unknown, (x.error > 0) & ((x.low < float(limits.min)) | (x.high > float(limits.max))))
    if dtype == torch.bool:
        either = (x.error > 0) & (x.value.double().abs() <= x.error)
        return Rounded(value, value & ~either, value | either, unknown)
    low, high = (torch.where(x.error > 0, round_to(end, dtype), value) for end in (x.low, x.high))
    return Rounded(value, low, high, unknown)


def cast(x: Approx, dtype: torch.dtype) -> Approx:
    """A cast, whose result is exact again unless the operand's interval straddles a rounding boundary."""
    result = rounded(x, dtype)
    if result.unknown is None:
        return Approx(result.value, None, x.fault)
    error = enclose(result.value, [result.low, result.high])
    return Approx(result.value, torch.where(result.unknown, math.inf, error), x.fault)


def bitcast(x: Approx, source: torch.dtype, dtype: torch.dtype) -> Approx:
    """The bits of a value that `source` holds, read as `dtype`. A computed NaN, unlike a loaded one, has any bits."""
    doubt = only_where(x.value.isnan(), x.radius + 1) if x.value.dtype == torch.float64 else None
    doubt = total(doubt, x.error)
    value = widen(x.value.detach().to(source).view(dtype))
    return Approx(value, None if doubt is None else unknown_where(doubt > 0), x.fault)
