"""Moves a case's numbers away from their defaults, at which a small call often shows nothing of them."""

import random
from dataclasses import replace

from kdsl.diagnostics import SpecError
from kdsl.reference.binding import default_value
from kdsl.reference.cases import labelled
from kdsl.reference.expectation import expect
from kdsl.reference.inputs import make_inputs
from kdsl.semantics import Case, Kernel
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import Option, walk
from kdsl.semantics.kernel import Value
from kdsl.semantics.workloads import size_fault


def with_other_scalars(kernel: Kernel, case: Case) -> Case:
    """The case with other numbers. One keeps its default only if each other value tried makes the call illegal."""
    others = _other_values(kernel, case)
    if not others:
        return case
    if (varied := _if_legal(kernel, case, {name: values[0] for name, values in others.items()})) is not None:
        return varied
    for name, values in others.items():
        case = next(filter(None, (_if_legal(kernel, case, {name: value}) for value in values)), case)
    return case


def defaults_of(kernel: Kernel, case: Case) -> dict[str, Value]:
    """The defaults of the scalars, and of the options that may be any number and are in no shape."""
    shapes = (size for tensor in kernel.tensors for size in tensor.shape)
    in_shapes = {node.name for node in walk(*shapes) if isinstance(node, Option)}
    free = (each for each in kernel.options if each.choices is None and not isinstance(each.default, bool))
    defaults = {each.name: each.default for each in free if each.name not in in_shapes}
    for scalar in kernel.scalars:
        if scalar.default is not None:
            value = default_value(scalar.default, case.values, case.given)
            defaults[scalar.name] = {ValueType.F32: float, ValueType.BOOL: bool}.get(scalar.type, int)(value)
    return defaults


def _other_values(kernel: Kernel, case: Case) -> dict[str, list[Value]]:
    """Values to try. An integer is often a window or offset, which at half the longest size masks only some points."""
    half = max((int(case.values[name]) for name in kernel.sizes), default=0) // 2
    rng, others = random.Random(case.label), dict[str, list[Value]]()
    for name, default in defaults_of(kernel, case).items():
        if isinstance(default, bool):
            others[name] = [not default]
        elif isinstance(default, float):
            others[name] = [round(rng.uniform(0.25, 0.75), 3)]
        else:
            others[name] = [each for each in dict.fromkeys((max(half, 2), 3, 2, 1, 0)) if each != default]
    return others


def _if_legal(kernel: Kernel, case: Case, values: dict[str, Value]) -> Case | None:
    case = labelled(kernel, replace(case, values={**case.values, **values}))
    if size_fault(kernel, case) is not None:
        return None
    try:
        expect(kernel, make_inputs(kernel, case))
    except SpecError:
        return None
    return case
