"""What users can ask of a generated function besides calling it. `kdsl` exports these."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from kdsl.runtime import autocast, configs, formula, tables
from kdsl.runtime.binding import Binding, element_type, exists
from kdsl.runtime.choice import Choice, invariance_requests
from kdsl.runtime.description import Signature, Value
from kdsl.runtime.dtypes import TORCH_TYPES
from kdsl.runtime.internals import gpu
from kdsl.runtime.kernel import Kernel, kernel_of, registered
from kdsl.runtime.layout import Layout
from kdsl.runtime.targets import TARGETS

# The doublings around a tuned size that its entry serves too, each with neighbours that tiles do not divide.
_NEARBY = [(2.0**power, offset) for power in range(-2, 3) for offset in (0, 1, 16)]


def which(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Choice:
    """The configuration that `function(*args, **kwargs)` would run with, and why. The kernel is not run."""
    kernel = kernel_of(function)
    tensors, scalars, options = kernel.arrange(inspect.signature(function).bind(*args, **kwargs).arguments)
    tensors = autocast.converted(tensors, autocast.conversions(kernel.signature, kernel.multiplied, tensors))
    return kernel.choose(kernel.bind((tensors, scalars, options)))


def pin(function: Callable[..., Any], config: Mapping[str, Value] | None) -> None:
    """Makes every call use this configuration, until it is pinned to None. Knobs left out take their defaults."""
    kernel = kernel_of(function)
    if config is not None:
        variants = {variant.name: variant for variant in kernel.variants}
        if not isinstance(config, Mapping) or config.get("variant") not in variants:
            raise ValueError(
                f"{kernel.name}: a configuration is a dict that needs a 'variant', one of {', '.join(variants)}"
            )
        knobs = {knob.name: knob for knob in variants[str(config["variant"])].knobs}
        knobs |= {knob.name: knob for each in TARGETS.values() for knob in each.knobs if knob.name in config}
        for name, value in config.items():
            if name != "variant" and name not in knobs:
                raise ValueError(f"{kernel.name}: that variant has no knob '{name}', only {', '.join(knobs)}")
            if name != "variant" and not configs.offers(knobs[name], value):
                raise ValueError(f"{kernel.name}: '{name}' must be one of {knobs[name].values}, got {value!r}")
    kernel.pin(None if config is None else dict(config))


@contextmanager
def batch_invariant() -> Iterator[None]:
    """Gives a row's result the same bits whatever else is in the batch, for every call on any thread.

    Calls take one configuration for all batch sizes, and so are slower. A kernel that cannot do so raises ValueError.
    """
    with registered(None, invariance_requests):
        yield


def precompile(*targets: Callable[..., Any] | ModuleType) -> int:
    """Compiles, for the current GPU, what the tables of these functions or packages need. Returns how many shapes.

    That covers contiguous arguments of each tuned shape, and of nearby ones along the sizes that seem to vary by call.
    """
    if not torch.cuda.is_available():
        raise RuntimeError("kdsl.precompile needs a GPU, and PyTorch finds none")
    device = torch.device("cuda", torch.cuda.current_device())
    functions = [
        f for t in targets for f in ([getattr(t, name) for name in t.__all__] if isinstance(t, ModuleType) else [t])
    ]
    count = 0
    for kernel in map(kernel_of, functions):
        for binding in tuned_bindings(kernel, device, gpu.describe(device)):
            kernel.prepare_best(binding)
            count += 1
    return count


def tuned_bindings(kernel: Kernel, device: torch.device, described: gpu.Device) -> Iterator[Binding]:
    groups = tables.entries_for(kernel.folder, kernel.name, described)
    entries = [entry for _, entry in next((found for _, found in groups if found), []) if not entry.shape.strided]
    varying = _varying_sizes([entry.shape.sizes for entry in entries], _widths(kernel.signature))
    for entry in entries:
        own = entry.shape.sizes
        changes = [
            {name: max(int(own[name] * scale), 1) + offset for name in names & own.keys()}
            for names, (scale, offset) in itertools.product(varying, _NEARBY)
        ]
        for change in [{}, *changes]:
            sizes = entry.other_sizes | own | change
            if (binding := contiguous_call(kernel, entry.shape.options, sizes, device, described)) is not None:
                yield binding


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
    return Binding(device, described, values, layouts, frozenset(), {})
