"""Dispatch: from a call's arguments to a prepared launch, with one look-up once it is warm."""

from __future__ import annotations

import functools
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
import triton
from torch.compiler import is_dynamo_compiling

from kdsl.runtime import autocast, configs, symbolic, tables
from kdsl.runtime.autograd import RecordedCall, as_results
from kdsl.runtime.binding import Binding, bind
from kdsl.runtime.call import Call
from kdsl.runtime.choice import Choice, pinned_choice, shape_of, tuned_choices
from kdsl.runtime.configs import Config
from kdsl.runtime.description import Description, Launch
from kdsl.runtime.internals import TRITON_LOCK
from kdsl.runtime.internals.compiler import depends_on_configuration
from kdsl.runtime.internals.tracing import has_own_ops, is_any_autocast_enabled, is_shape_only, is_watched
from kdsl.runtime.launches import Program, plan_launches
from kdsl.runtime.ops import Operator

PACKAGE_FORMAT = 2
_MOST_WARM_CALLS = 8192
_NULL = 0.5  # keeps a tensor with no memory apart from every alignment
_address = torch.Tensor.data_ptr

Arguments = tuple[Sequence[Any], Sequence[Any], Sequence[Any]]  # tensors, scalars and options
_WarmCall = Callable[[Sequence[Any], Sequence[Any]], Any]


class Kernel:
    """Generated code constructs and calls it. Its other members serve kdsl's own tools."""

    # Each hears of a call when it first comes with new shapes, strides, types or options.
    observers: ClassVar[list[Callable[[Kernel, Binding, Arguments], None]]] = []
    # Each sees every call before it runs, and may refuse it.
    checks: ClassVar[list[Callable[[Kernel, Arguments], None]]] = []
    _all: ClassVar[weakref.WeakSet[Kernel]] = weakref.WeakSet()

    def __init__(self, function: Callable[..., Any], description: Description, digest: str) -> None:
        """`digest` is the one that the function's module was built with."""
        module = function.__module__
        if description.digest != digest:  # its launches would pass the wrong arguments
            advice = "build the package again, and import it afresh"
            raise ImportError(f"{module} and its launch description are from different builds; {advice}")

        def linked(launches: tuple[Launch, ...]) -> tuple[Launch, ...]:
            return tuple(replace(each, function=function.__globals__[each.function]) for each in launches)

        self.function, self.name, self.signature = function, description.name, description.signature
        self.variants = tuple(
            replace(each, checks=linked(each.checks), launches=linked(each.launches)) for each in description.variants
        )
        self.digests = {each.name: each.digest for each in self.variants}
        self.gradients, self.sources = description.gradients, description.sources
        self.multiplied = description.multiplied
        self.package, self.folder = module.rpartition(".")[0], Path(sys.modules[module].__file__ or "").parent
        self.parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
        self._exports = vars(sys.modules[self.package])  # a rebuilt package may be imported under the same name
        self._siblings: dict[str, Kernel] = {}
        self._pinned: Config | None = None
        self._warm: dict[tuple[Any, ...], _WarmCall] = {}
        self._operator = Operator(self)
        Kernel._all.add(self)

    def __call__(
        self, tensors: Sequence[Any], scalars: Sequence[Any], options: Sequence[Any], traceable: bool = True
    ) -> Any:
        if (is_dynamo_compiling() or is_watched()) and traceable:
            return self._operator.call(tensors, scalars, options)
        key: tuple[Any, ...] = ()  # stays so only for arguments that will be refused
        try:
            # All that a check, the choice of configuration or the compiled code depends on.
            key = (
                *[
                    None
                    if t is None
                    else (
                        (_address(t) or _NULL) % 16,  # first, so that it fails before torch.fx records anything
                        type(t),
                        t.shape,
                        t.stride(),
                        t.dtype,
                        t.device,
                        t.requires_grad,
                        t.is_neg(),
                    )
                    for t in tensors
                ],
                *map(type, (*scalars, *options)),
                options,
                traceable,
                is_any_autocast_enabled() and autocast.state(),
            )
            call = self._warm[key]
        except (KeyError, AttributeError, TypeError, RuntimeError):
            call = None
        if call is None:
            call = self._warm_up(key, (tensors, scalars, options), traceable)
        return call(tensors, scalars)

    def _warm_up(self, key: tuple[Any, ...], arguments: Arguments, traceable: bool) -> _WarmCall:
        tensors, scalars, options = arguments
        if proxies := [each for each in (*tensors, *scalars, *options) if isinstance(each, torch.fx.Proxy)]:
            return functools.partial(self._operator.call_symbolically, proxies[0].tracer, options=options)
        if any(map(is_shape_only, tensors)) or (traceable and any(map(has_own_ops, tensors))):
            return functools.partial(self._operator.call, options=options)
        call: _WarmCall
        if is_any_autocast_enabled() and (dtypes := autocast.conversions(self.signature, self.multiplied, tensors)):
            call = functools.partial(self._call_converted, dtypes, options)
        else:
            binding = self.bind(arguments)
            for observer in Kernel.observers:
                observer(self, binding, arguments)
            with TRITON_LOCK:
                call = self.prepare_best(binding)[1]
            if any(tensor is not None and tensor.requires_grad for tensor in tensors):
                call = RecordedCall(self, binding.values, binding.defaults, call)
            if Kernel.checks:
                call = functools.partial(self._call_checked, call, options)
        if len(self._warm) >= _MOST_WARM_CALLS:
            self._warm.clear()
        if key:
            self._warm[key] = call
        return call

    def _call_converted(
        self, dtypes: dict[int, torch.dtype], options: Sequence[Any], tensors: Sequence[Any], scalars: Sequence[Any]
    ) -> Any:
        return self(autocast.converted(tensors, dtypes), scalars, options, traceable=False)

    def _call_checked(
        self, call: _WarmCall, options: Sequence[Any], tensors: Sequence[Any], scalars: Sequence[Any]
    ) -> Any:
        for check in Kernel.checks:
            check(self, (tensors, scalars, options))
        return call(tensors, scalars)

    def sibling(self, name: str) -> Kernel:
        """A kernel of the same package."""
        if name not in self._siblings:
            self._siblings[name] = kernel_of(self._exports[name])
        return self._siblings[name]

    def siblings(self) -> list[Kernel]:
        return [self.sibling(name) for name in self._exports["__all__"]]

    def call_by_name(self, named: Mapping[str, Any]) -> list[torch.Tensor | None]:
        return self.by_output(self.function(**named), self.arrange(named))

    def by_output(self, result: Any, arguments: Arguments) -> list[torch.Tensor | None]:
        """A call's result with a place for each output, and None for one that does not exist."""
        results, outputs = list(as_results(result)), [each for each in self.signature.tensors if each.role == "output"]
        if len(results) == len(outputs):
            return results
        if sum(each.exists is None for each in outputs) == len(results):
            return [None if each.exists else results.pop(0) for each in outputs]
        present = symbolic.outline(self.name, self.signature, *arguments).outputs
        return [results.pop(0) if each.name in present else None for each in outputs]

    def prepare_best(self, binding: Binding) -> tuple[Choice, Call]:
        """An entry was tuned on another call, and a default goes by estimates, so either may fail to compile."""
        for choice in self._choices_to_try(binding):
            try:
                return choice, self.prepare(binding, choice.config)
            except Exception as failure:
                if not depends_on_configuration(failure):
                    raise
                last = failure
        raise last

    def _choices_to_try(self, binding: Binding) -> Iterator[Choice]:
        for choice in self._choices(binding):
            yield choice
            if choice.source in ("pinned", "invariant"):
                return
        variant = configs.variant_of(choice.config, self.variants)
        assert variant is not None
        yield from (replace(choice, config=each) for each in configs.smaller(variant, choice.config, binding.known))

    @classmethod
    def choose_afresh(cls) -> None:
        """Makes every kernel's next calls read the tables again."""
        tables.tables_of.cache_clear()
        for kernel in list(cls._all):
            kernel._warm.clear()

    def pin(self, config: Config | None) -> None:
        self._pinned = config
        self._warm.clear()

    def arrange(self, named: Mapping[str, Any]) -> Arguments:
        """Arguments by keyword as the groups that a call takes."""
        signature = self.signature
        return (
            tuple(named.get(tensor.name) for tensor in signature.tensors),
            tuple(named.get(scalar.name) for scalar in signature.scalars),
            tuple(named.get(option.name, option.default) for option in signature.options),
        )

    def bind(self, arguments: Arguments) -> Binding:
        return bind(self.name, self.signature, *arguments)

    def shape(self, binding: Binding) -> tables.Shape:
        return shape_of(self.signature, self.variants, binding)

    def choose(self, binding: Binding) -> Choice:
        return next(self._choices(binding))

    def _choices(self, binding: Binding) -> Iterator[Choice]:
        shape = self.shape(binding)
        if self._pinned is not None:
            if (pinned := pinned_choice(self._pinned, self.variants, binding)) is None:
                raise ValueError(f"{self.name}: the pinned configuration {self._pinned} is not legal for {shape}")
            yield pinned
        yield from tuned_choices(self.name, self.folder, self.variants, binding, shape)
        if (default := configs.default_config(self.variants, binding.known)) is None:
            raise ValueError(f"{self.name}: its tune block leaves no configuration for {shape}; widen the block")
        yield Choice(
            default, "default", f"the default, since no table for {binding.gpu.name} has an entry near {shape}"
        )

    def launches(self, binding: Binding, config: Config) -> Program:
        variant = configs.variant_of(config, self.variants)
        if variant is None or not configs.is_legal(variant, config, binding.known):
            raise ValueError(f"{self.name}: {config} is not a legal configuration for this call")
        return plan_launches(self.signature, binding, variant, config, binding.known)

    def prepare(self, binding: Binding, config: Config) -> Call:
        if binding.device.type != "cpu" and triton.knobs.runtime.interpret:
            raise ValueError(f"{self.name}: Triton cannot compile under TRITON_INTERPRET; unset it, or use CPU tensors")
        return Call(self.name, self.signature, binding, self.launches(binding, config))


@contextmanager
def registered(item: Any, registry: list[Any]) -> Iterator[None]:
    """Lists an observer, a check or a request within a block. A warm call would miss both its coming and its going."""
    registry.append(item)
    Kernel.choose_afresh()
    try:
        yield
    finally:
        registry.remove(item)
        Kernel.choose_afresh()


def begin_import(package: str, format: int) -> None:
    """A package that is imported again may have been rebuilt, so it reads its helpers and descriptions again too."""
    if format > PACKAGE_FORMAT:
        raise ImportError(f"{package} has package format {format}, which needs a newer kdsl")
    own = re.compile(rf"{re.escape(package)}\.(_kdsl_device\b.*|_\w+_launches(_\d+)?)")
    for name in filter(own.fullmatch, list(sys.modules)):
        del sys.modules[name]


def kernel_of(function: Callable[..., Any]) -> Kernel:
    found = [value for value in getattr(function, "__globals__", {}).values() if isinstance(value, Kernel)]
    if not found:
        raise TypeError(f"expected a function of a package that kdsl built without --standalone, got {function!r}")
    return found[0]
