"""`kdsl.precompile`: builds and loads the binaries that calls will need, side by side, before the first of them."""

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from kdsl.runtime import formula
from kdsl.runtime.binding import Binding
from kdsl.runtime.controls import example_binding
from kdsl.runtime.dispatch import Dispatcher, Missing, Views, views_of
from kdsl.runtime.internals import gpu
from kdsl.runtime.kernel import Kernel, is_generated, kernel_of, registered
from kdsl.runtime.nominal import representatives, with_sizes
from kdsl.runtime.tuned_calls import tuned_bindings

Sizes = Mapping[str | tuple[str, ...], Iterable[int]]  # sizes in a tuple take each value together
_MOST_SHAPES = 2**14  # beyond which each size takes only its representatives
_MOST_REPRESENTED = 2**21
_Shape = tuple[Dispatcher, Views]


def precompile(
    *targets: Callable[..., Any] | ModuleType,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    sizes: Sizes | None = None,
) -> int:
    """Compiles what `target(*args, **kwargs)` needs as `sizes` take all their values. Returns how many shapes.

    A generated function is not run. Any other callable, such as a model, is called once, and each kernel that it calls
    is compiled for the sizes that it has. A package, or a function with no example, is compiled for its tuned shapes.
    """
    sweep, shapes = Sweep(sizes or {}), list[_Shape]()
    for target in targets:
        if isinstance(target, ModuleType) or (is_generated(target) and not (args or kwargs)):
            if args or kwargs or sizes:
                raise ValueError("kdsl.precompile takes `sizes` and example arguments together, and not for a package")
            shapes += _tuned_shapes(target)
        elif is_generated(target):
            shapes += sweep.shapes_like(kernel_of(target), example_binding(target, args, kwargs or {}))
        else:
            with sweep.ahead_of_calls():
                target(*args, **(kwargs or {}))
    if unknown := sorted(sweep.names - sweep.seen):
        raise ValueError(f"no kernel has a size {', '.join(unknown)}; theirs are {', '.join(sorted(sweep.seen))}")
    return sweep.count + _load(shapes)


class Sweep:
    def __init__(self, sizes: Sizes) -> None:
        self._values = {
            (key,) if isinstance(key, str) else tuple(key): _checked(key, own) for key, own in sizes.items()
        }
        self.names = {name for names in self._values for name in names}
        self.seen: set[str] = set()  # the sizes of the kernels that it has met
        self.count = 0  # of the shapes that it has compiled ahead of calls
        self._done: set[_Shape] = set()

    def ahead_of_calls(self) -> contextlib.AbstractContextManager[None]:
        """Within it, a call first compiles for every size, so its own binaries are built beside the others."""

        def compile_ahead(kernel: Kernel, binding: Binding, _arguments: object) -> None:
            self.count += _load(self.shapes_like(kernel, binding))

        return registered(compile_ahead, Kernel.observers)

    def shapes_like(self, kernel: Kernel, example: Binding) -> Iterator[_Shape]:
        """None if they are those of an earlier example."""
        self.seen.update(kernel.signature.sizes)
        dispatcher = kernel.dispatcher(example)
        shapes = ((dispatcher, views) for views in self._views(kernel, example))
        if (first := next(shapes, None)) is not None and first not in self._done:
            self._done.add(first)
            yield from itertools.chain([first], shapes)

    def _views(self, kernel: Kernel, example: Binding) -> Iterator[Views]:
        varied = {names: own for names, own in self._values.items() if not example.values.keys().isdisjoint(names)}
        if math.prod(map(len, varied.values())) > _MOST_SHAPES:
            varied = {names: representatives(own) for names, own in varied.items()}
        if (count := math.prod(map(len, varied.values()))) > _MOST_REPRESENTED:
            raise ValueError(f"{kernel.name}: these sizes make {count:,} shapes; list fewer values of some")
        tensors, own_views = kernel.signature.tensors, views_of(kernel.signature, example)
        changing = [
            (at, each)
            for at, each in enumerate(tensors)
            if own_views[at] and any(self.names.intersection(formula.variables(text)) for text in each.shape)
        ]
        for point in itertools.product(*varied.values()):
            values = example.values | {name: size for names, size in zip(varied, point, strict=True) for name in names}
            views = list(own_views)
            with contextlib.suppress(ArithmeticError):  # then no call has these sizes
                for at, tensor in changing:
                    layout = with_sizes(tensor, example.layouts[tensor.name], values)
                    views[at] = layout.shape, layout.strides
                yield tuple(views)


def _checked(name: object, values: Iterable[int]) -> list[int]:
    try:
        numbers = list(map(operator.index, values))
    except TypeError:
        raise TypeError(f"the values of {name} must be integers, as in range(1, 8193); got {values!r}") from None
    if min(numbers, default=-1) < 0:
        raise ValueError(f"{name} needs at least one value, and none that is negative; got {values!r}")
    return numbers


def _tuned_shapes(target: Callable[..., Any] | ModuleType) -> Iterator[_Shape]:
    if not torch.cuda.is_available():
        raise RuntimeError("kdsl.precompile needs a GPU, and PyTorch finds none")
    device = torch.device("cuda", torch.cuda.current_device())
    functions = [getattr(target, name) for name in target.__all__] if isinstance(target, ModuleType) else [target]
    for kernel in map(kernel_of, functions):
        for binding in tuned_bindings(kernel, device, gpu.describe(device)):
            yield kernel.dispatcher(binding), views_of(kernel.signature, binding)


def _load(shapes: Iterable[_Shape]) -> int:
    """Returns how many of them a call can have. Where a binary fails, the next round compiles the next choice."""
    count = 0
    while shapes:
        waiting, missing = [], dict[Missing, Dispatcher]()
        for dispatcher, views in shapes:
            with contextlib.suppress(ValueError):
                if isinstance(found := dispatcher.find(views), Missing):
                    missing.setdefault(found, dispatcher)
                    waiting.append((dispatcher, views))
                else:
                    count += 1
        for device in {each.device for each in missing.values() if each.device.type == "cuda"}:
            own = (owner.requests(each) for each, owner in missing.items() if owner.device == device)
            gpu.load(itertools.chain.from_iterable(own), device)
        for each, dispatcher in missing.items():
            dispatcher.load(each)
        shapes = waiting
    return count
