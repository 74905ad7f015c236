"""What a configuration makes of a bound call: its scratch, and each launch's grid and arguments."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from kdsl.runtime.binding import Binding, element_type, exists
from kdsl.runtime.configs import SLAB_NUMBER, Config, with_knobs
from kdsl.runtime.description import Descriptor, Knob, Launch, Signature, Tensor, Variant
from kdsl.runtime.dtypes import TYPE_NAMES
from kdsl.runtime.formula import Values, evaluate
from kdsl.runtime.internals.compiler import Pointer, Request, multiplies_matrices
from kdsl.runtime.internals.descriptors import Box
from kdsl.runtime.internals.gpu import Device
from kdsl.runtime.invariance import invariance_requests
from kdsl.runtime.layout import Layout, contiguous_strides, span_of

# Short of 2 ** 31 by more than a loop's last step can overshoot.
_NARROW_LIMIT = 2**31 - 2**27
_MOST_PROGRAMS = 2**31 - 1
_Geometry = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides


@dataclass(frozen=True)
class Step:
    launch: Launch
    programs: int
    request: Request


@dataclass(frozen=True)
class Program:
    tensors: tuple[Tensor, ...]  # the signature's, then scratch
    layouts: dict[str, Layout]
    cleared: tuple[str, ...]
    steps: tuple[Step, ...]


def plan_launches(signature: Signature, binding: Binding, variant: Variant, config: Config, known: Values) -> Program:
    if (reason := missing_type(binding)) is not None:
        raise TypeError(reason)
    values = with_knobs(variant, config, known)
    values["invariance.is_requested"] = bool(invariance_requests)
    tensors = {tensor.name: tensor for tensor in signature.tensors + variant.scratch}
    layouts, steps = dict(binding.layouts), list[Step]()
    for number in range(evaluate(variant.slabs, values)):
        values[SLAB_NUMBER] = number
        geometries = {each: _scratch_geometry(each, values) for each in variant.scratch if exists(each, values)}
        values["call.int"] = "i64" if _is_wide(signature, binding, list(geometries.values()), values) else "i32"
        scratch = {each.name: Layout(element_type(each, values), *own) for each, own in geometries.items()}
        stand_ins = {each.name: each.otherwise for each in variant.scratch if each.otherwise and each not in geometries}
        launches = [_with_stand_ins(each, stand_ins) for each in (*variant.checks, *variant.launches)]
        for launch, programs in _grids(launches, len(variant.checks), config, values):
            args = _arguments(launch, signature, tensors, binding.layouts | scratch, values)
            steps.append(Step(launch, programs, _request(launch, args, config, binding.gpu, values)))
        # The slabs take turns in one allocation, which must hold the largest.
        layouts |= {name: own for name, own in scratch.items() if name not in layouts or own.span > layouts[name].span}
    cleared = (
        name for name, each in tensors.items() if name in layouts and each.cleared and evaluate(each.cleared, values)
    )
    return Program(tuple(tensors.values()), layouts, tuple(cleared), tuple(steps))


def _grids(launches: list[Launch], checks: int, config: Config, values: Values) -> Iterator[tuple[Launch, int]]:
    """Each launch that has programs, with their number. The first few launches are bounds checks."""
    checker = next((each for each in launches[checks:] if each.checkers != "0"), None)
    counts = [evaluate(launch.programs, values) for launch in launches]
    for launch, programs in zip(launches, counts, strict=True):
        if programs or (launch is checker and any(counts)):
            programs += evaluate(launch.checkers, values)
        if programs > _MOST_PROGRAMS:
            raise ValueError(f"{config} needs {programs} programs, and a launch has at most {_MOST_PROGRAMS}")
        if programs:
            yield launch, programs


def _arguments(
    launch: Launch, signature: Signature, tensors: dict[str, Tensor], layouts: dict[str, Layout], values: Values
) -> tuple[Any, ...]:
    floats = {scalar.name for scalar in signature.scalars if scalar.type == "f32"}
    args: list[Any] = [Pointer(layouts[n].dtype, layouts[n].aligned) if n in layouts else None for n in launch.tensors]
    args += [0.0 if name in floats else 0 for name in launch.scalars]
    for name in launch.tensors:
        rank = len(tensors[name].shape)
        args += layouts[name].kernel_strides(rank) if name in layouts else [0] * rank
    args += [evaluate(each, values) for each in launch.values]
    return (*args, *(_box(each, launch, layouts, values) for each in launch.descriptors))


def _request(launch: Launch, args: tuple[Any, ...], config: Config, device: Device, values: Values) -> Request:
    # One that is None is left out, since another vendor's compiler would refuse even its name.
    options = tuple((name, v) for name, each in launch.options if (v := evaluate(each, values)) is not None)
    options += _target_options(launch, config, device)
    warps, pdl = evaluate(launch.warps, values), evaluate(launch.pdl, values)
    return Request(launch.function, args, warps, pdl, values["call.int"] == "i64", options, launch.is_rare)


def _scratch_geometry(tensor: Tensor, values: Values) -> _Geometry:
    shape = tuple(evaluate(size, values) for size in tensor.shape)
    if tensor.strides is None:
        return shape, contiguous_strides(shape)
    return shape, tuple(evaluate(stride, values) for stride in tensor.strides)


def _with_stand_ins(launch: Launch, stand_ins: dict[str, str]) -> Launch:
    if stand_ins.keys().isdisjoint(launch.tensors):
        return launch
    descriptors = tuple(replace(each, tensor=stand_ins.get(each.tensor, each.tensor)) for each in launch.descriptors)
    return replace(launch, tensors=tuple(stand_ins.get(name, name) for name in launch.tensors), descriptors=descriptors)


def missing_type(binding: Binding) -> str | None:
    """Why the GPU cannot run this call at all, if so."""
    target = binding.gpu.architecture
    used = {TYPE_NAMES[layout.dtype]: name for name, layout in binding.layouts.items()}
    reasons = (f"'{used[kind]}' is {kind}, a type that {target.name} lacks" for kind in target.lacks if kind in used)
    return next(reasons, None)


def target_knobs(variant: Variant, device: Device) -> tuple[Knob, ...]:
    """The knobs that a GPU adds to the variant's own. A configuration may leave them out."""
    knobs = device.architecture.knobs
    return knobs if knobs and any(multiplies_matrices(launch.function) for launch in variant.launches) else ()


def _target_options(launch: Launch, config: Config, device: Device) -> tuple[tuple[str, Any], ...]:
    chosen = tuple((k.name, config[k.name]) for k in device.architecture.knobs if config.get(k.name) in k.values)
    return chosen if chosen and multiplies_matrices(launch.function) else ()


def _box(descriptor: Descriptor, launch: Launch, layouts: dict[str, Layout], values: Values) -> Box | None:
    if not evaluate(descriptor.when, values):
        return None
    shape, strides, block = (
        tuple(evaluate(each, values) for each in group)
        for group in (descriptor.shape, descriptor.strides, descriptor.block)
    )
    # The stride of a dimension of one element never counts, but is still checked.
    strides = (*(step if n > 1 else 16 for n, step in zip(shape[:-1], strides, strict=False)), strides[-1])
    dtype, offset = layouts[descriptor.tensor].dtype, evaluate(descriptor.offset, values)
    return Box(launch.tensors.index(descriptor.tensor), dtype, shape, strides, offset, block)


def _is_wide(signature: Signature, binding: Binding, scratch: list[_Geometry], values: Values) -> bool:
    numbers = [number for layout in binding.layouts.values() for number in (layout.span, layout.count)]
    numbers += [*itertools.starmap(span_of, scratch), *(values[size] for size in signature.sizes)]
    for magnitude in signature.magnitudes:
        with contextlib.suppress(ArithmeticError, ValueError):  # then it is in a branch that the options do not take
            numbers.append(evaluate(magnitude, values))
    return any(number >= _NARROW_LIMIT for number in numbers)
