"""What users can ask of a generated function besides calling it. `kdsl` exports these."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from kdsl.runtime import autocast, configs
from kdsl.runtime.binding import Binding
from kdsl.runtime.choice import Choice
from kdsl.runtime.description import Value
from kdsl.runtime.invariance import invariance_requests
from kdsl.runtime.kernel import kernel_of, registered
from kdsl.runtime.targets import TARGETS


def which(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Choice:
    """The configuration that `function(*args, **kwargs)` would run with, and why. The kernel is not run."""
    return kernel_of(function).choose(example_binding(function, args, kwargs))


def example_binding(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding:
    kernel = kernel_of(function)
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    tensors, scalars, options = kernel.arrange(bound.arguments)
    tensors = autocast.converted(tensors, autocast.conversions(kernel.signature, kernel.multiplied, tensors))
    return kernel.bind((tensors, scalars, options))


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
