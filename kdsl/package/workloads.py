"""A workload as the runtime's formulas would see a call on its inputs. It needs no tensor, and not even PyTorch."""

from typing import Any, NamedTuple

from kdsl.runtime.layout import contiguous_strides, facts_of
from kdsl.semantics import Case, Kernel, static
from kdsl.semantics.dtypes import DTYPES
from kdsl.semantics.names import python_name


class Placed(NamedTuple):
    element: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def call_values(kernel: Kernel, case: Case) -> dict[str, Any]:
    """Its sizes, types and options, and which arguments are given."""
    names = (*kernel.sizes, *(each.name for each in kernel.type_variables), *(each.name for each in kernel.options))
    given = {each.name: each.name in case.given or not each.optional for each in kernel.scalars}
    given |= {each.name: each.name in case.given or not each.optional for each in kernel.inputs}
    given |= {each.name: False for each in kernel.outputs}
    values = {python_name(name): case.values[name] for name in names}
    return values | {f"given.{python_name(name)}": is_given for name, is_given in given.items()}


def placed_tensors(kernel: Kernel, case: Case) -> dict[str, Placed]:
    """Those that exist."""
    placed = {}
    for tensor in kernel.tensors:
        if tensor.name in case.given if tensor.optional else static.evaluate(tensor.condition, case.values, case.given):
            shape = tuple(static.evaluate(size, case.values, case.given) for size in tensor.shape)
            order = case.orders.get(tensor.name, tuple(range(len(shape))))
            strides = dict(zip(order, contiguous_strides(tuple(shape[d] for d in order)), strict=True))
            placed[python_name(tensor.name)] = Placed(
                case.type_of(tensor.element), shape, tuple(strides[d] for d in range(len(shape)))
            )
    return placed


def known_values(kernel: Kernel, case: Case) -> dict[str, Any]:
    """All that formulas may use but the GPU's values."""
    values = call_values(kernel, case)
    for name, (element, shape, strides) in placed_tensors(kernel, case).items():
        values |= {f"{fact}.{name}": n for fact, n in facts_of(shape, strides, DTYPES[element].size, True).items()}
    return values
