"""The calls that a kernel's tables were tuned for, and those near them, described without tensors."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kdsl.runtime import formula, tables
from kdsl.runtime.binding import Binding, element_type, exists
from kdsl.runtime.description import Signature, Value
from kdsl.runtime.dtypes import TORCH_TYPES
from kdsl.runtime.internals import gpu
from kdsl.runtime.kernel import Kernel
from kdsl.runtime.layout import Layout
from kdsl.runtime.nominal import representatives

_NEARBY = 4  # times a tuned size, or a part of it


def tuned_bindings(kernel: Kernel, device: torch.device, described: gpu.Device) -> Iterator[Binding]:
    groups = tables.entries_for(kernel.folder, kernel.name, described)
    entries = [entry for _, entry in next((found for _, found in groups if found), []) if not entry.shape.strided]
    varying = _varying_sizes([entry.shape.sizes for entry in entries], _widths(kernel.signature))
    for entry in entries:
        own = entry.shape.sizes
        changes = [
            dict.fromkeys(names, size) for names in varying if names <= own.keys() for size in _near(own[min(names)])
        ]
        for change in [{}, *changes]:
            sizes = entry.sizes | change
            if (binding := contiguous_call(kernel, entry.shape.options, sizes, device, described)) is not None:
                yield binding


def _near(size: int) -> list[int]:
    return representatives(range(max(size // _NEARBY, 1), size * _NEARBY + 1))


def _varying_sizes(shapes: list[dict[str, int]], widths: set[str]) -> set[frozenset[str]]:
    """What parts the shapes that are most alike. Sizes that are equal in both, as two lengths may be, vary as one."""
    differences = []
    for one, other in itertools.combinations(shapes, 2):
        pairs = {name: (size, other[name]) for name, size in one.items() if other.get(name, size) != size}
        differences.append({frozenset(name for name in pairs if pairs[name] == pair) for pair in pairs.values()})
    fewest = min(map(len, filter(None, differences)), default=0)
    varying = {names for groups in differences if len(groups) == fewest for names in groups}
    # Where a count of rows varies alone, two widths come from two models or layers, and no call lies between them.
    counts = {names for names in varying if fewest == 1 and names.isdisjoint(widths)}
    return counts or varying


def _widths(signature: Signature) -> set[str]:
    """The sizes in the last dimension of the matrices that every call has. Tables of integers grow with a request."""
    matrices = (each for each in signature.tensors if len(each.shape) > 1 and not each.optional and each.exists is None)
    numeric = (each for each in matrices if TORCH_TYPES.get(each.element, torch.float32).is_floating_point)
    return {name for each in numeric for name in formula.variables(each.shape[-1])}


def contiguous_call(
    kernel: Kernel, options: Mapping[str, Value], sizes: Mapping[str, int], device: torch.device, described: gpu.Device
) -> Binding | None:
    """None if there can be no such call, as when a size does not divide, or the entry is for another signature."""
    signature = kernel.signature
    values: dict[str, Any] = {**options, **sizes}
    values |= {f"given.{each.name}": options.get(each.name, True) for each in signature.tensors}
    values |= {f"given.{each.name}": options.get(each.name, True) for each in signature.scalars}
    try:
        present = [each for each in signature.tensors if values[f"given.{each.name}"] and exists(each, values)]
        shapes = {each: tuple(formula.evaluate(size, values) for size in each.shape) for each in present}
        layouts = {each.name: Layout.contiguous(element_type(each, values), shape) for each, shape in shapes.items()}
        if not all(formula.evaluate(condition, values) for condition, _ in signature.requirements):
            return None
    except (ArithmeticError, KeyError):
        return None
    supplied = frozenset(each.name for each in present if each.role != "output")
    return Binding(device, described, values, layouts, supplied, {})
