"""Dispatch: from a call's arguments to a prepared launch, with two look-ups once it is warm."""

from __future__ import annotations

import functools
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import triton
from torch.compiler import is_dynamo_compiling

from kdsl.runtime import autocast, configs, symbolic, tables
from kdsl.runtime.autograd import RecordedCall, as_results
from kdsl.runtime.binding import Binding, bind, has_memory, has_null_storage
from kdsl.runtime.call import Call
from kdsl.runtime.choice import Choice, shape_of
from kdsl.runtime.chooser import Chooser, Setback
from kdsl.runtime.configs import Config
from kdsl.runtime.description import Description, Launch
from kdsl.runtime.dispatch import Dispatcher, Views, views_of
from kdsl.runtime.internals.compiler import failures
from kdsl.runtime.internals.gpu import Device
from kdsl.runtime.internals.tracing import has_own_ops, is_any_autocast_enabled, is_shape_only, is_watched
from kdsl.runtime.invariance import invariance_requests, is_deterministic, variants_with_atomics
from kdsl.runtime.keys import Key, keys_for
from kdsl.runtime.launches import Program, missing_type, plan_launches
from kdsl.runtime.ops import Operator

if TYPE_CHECKING:
    from kdsl.runtime.exports import LazyExports

PACKAGE_FORMAT = 2
_MOST_WARM_CALLS = 8192

Arguments = tuple[Sequence[Any], Sequence[Any], Sequence[Any]]  # tensors, scalars and options
_WarmCall = Callable[[Sequence[Any], Sequence[Any]], Any]
# The calls that differ only in their views: those that are warm, and what prepares another.
_Family = tuple[dict[Key, _WarmCall], Callable[[Views, Arguments], _WarmCall]]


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
        self._may_avoid_atomics = bool(variants_with_atomics(self.variants))
        self.gradients, self.derived, self.sources = description.gradients, description.derived, description.sources
        self.description, self.multiplied = description, description.multiplied
        self.package, self.folder = module.rpartition(".")[0], Path(sys.modules[module].__file__ or "").parent
        self.parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
        self._exports = vars(sys.modules[self.package])  # a rebuilt package may be imported under the same name
        self._siblings: dict[str, Kernel] = {}
        self._pinned: Config | None = None
        self._keys = keys_for(self.signature)
        self._families: dict[Key, _Family] = {}
        self._dispatchers: dict[tuple[Any, ...], Dispatcher] = {}
        self._lazy: LazyExports | None = self._exports.get("__getattr__")
        if self._lazy is None:
            self._operator = Operator(self.package, description, self.parameters, lambda: self)
        else:
            self._operator = self._lazy.operator_of(description, self.parameters)
        Kernel._all.add(self)

    def __call__(
        self, tensors: Sequence[Any], scalars: Sequence[Any], options: Sequence[Any], traceable: bool = True
    ) -> Any:
        if (is_dynamo_compiling() or is_watched()) and traceable:
            return self._operator.call(tensors, scalars, options)
        casts = is_any_autocast_enabled() and autocast.state()
        modes = traceable, casts, self._may_avoid_atomics and is_deterministic()
        try:
            key, views = self._keys(tensors, scalars, options, modes)
            family = self._families.get(key)
        except (AttributeError, TypeError, RuntimeError):  # such arguments are traced or refused
            key, views, family = (), (), None
        if family is None:
            if (symbolic_call := self._symbolic_call((tensors, scalars, options), traceable)) is not None:
                return symbolic_call(tensors, scalars)
            family = self._family_of((tensors, scalars, options))
            if key:
                self._families[key] = family
        warm, warm_up = family
        call = warm.get(views)
        if call is None:
            if len(warm) >= _MOST_WARM_CALLS:
                warm.clear()
            call = warm[views] = warm_up(views, (tensors, scalars, options))
        return call(tensors, scalars)

    def _symbolic_call(self, arguments: Arguments, traceable: bool) -> _WarmCall | None:
        tensors, scalars, options = arguments
        if proxies := [each for each in (*tensors, *scalars, *options) if isinstance(each, torch.fx.Proxy)]:
            return functools.partial(self._operator.call_symbolically, proxies[0].tracer, options=options)
        if any(map(is_shape_only, tensors)) or (traceable and any(map(has_own_ops, tensors))):
            return functools.partial(self._operator.call, options=options)
        return None

    def _family_of(self, arguments: Arguments) -> _Family:
        tensors, _, options = arguments
        if is_any_autocast_enabled() and (dtypes := autocast.conversions(self.signature, self.multiplied, tensors)):
            converting = functools.partial(self._call_converted, dtypes, options)
            return {}, lambda *_: converting
        dispatcher = self.dispatcher(self.bind(arguments))
        needs_gradient = any(tensor is not None and tensor.requires_grad for tensor in tensors)
        may_be_freed = any(tensor is not None and has_null_storage(tensor) for tensor in tensors)

        def warm_up(views: Views, arguments: Arguments) -> _WarmCall:
            for observer in Kernel.observers:
                observer(self, self.bind(arguments), arguments)
            bare = dispatcher.call_for(views)
            call: _WarmCall = RecordedCall(self, bare.values, bare.defaults, bare) if needs_gradient else bare
            return functools.partial(self._call_checked, call, options) if Kernel.checks or may_be_freed else call

        return {}, warm_up

    def dispatcher(self, binding: Binding) -> Dispatcher:
        """For this call, and those that differ from it only in shapes and strides."""
        key = (
            binding.device,
            *((name, each.dtype, each.aligned) for name, each in binding.layouts.items() if name in binding.supplied),
            *(pair for pair in binding.values.items() if pair[0] not in self.signature.sizes),
            bool(invariance_requests),
            self._may_avoid_atomics and is_deterministic(),
        )
        if key not in self._dispatchers:
            self._dispatchers[key] = Dispatcher(self, binding)
        return self._dispatchers[key]

    def _call_converted(
        self, dtypes: dict[int, torch.dtype], options: Sequence[Any], tensors: Sequence[Any], scalars: Sequence[Any]
    ) -> Any:
        return self(autocast.converted(tensors, dtypes), scalars, options, traceable=False)

    def _call_checked(
        self, call: _WarmCall, options: Sequence[Any], tensors: Sequence[Any], scalars: Sequence[Any]
    ) -> Any:
        if not all(tensor is None or has_memory(tensor) for tensor in tensors):
            self.bind((tensors, scalars, options))  # which refuses it
        for check in Kernel.checks:
            check(self, (tensors, scalars, options))
        return call(tensors, scalars)

    def sibling(self, name: str) -> Kernel:
        """A kernel of the same package."""
        if name not in self._siblings:
            self._siblings[name] = kernel_of(self._exports[name]) if self._lazy is None else self._lazy.kernel(name)
        return self._siblings[name]

    @functools.cached_property
    def gradient_kernels(self) -> list[Kernel]:
        """The kernels that its gradients run."""
        return list(map(self.sibling, self.description.gradient_kernels))

    def sibling_descriptions(self) -> list[Description]:
        """It imports no kernel, so they may lack their variants."""
        if self._lazy is not None:
            return self._lazy.descriptions()
        return [self.sibling(name).description for name in self._exports["__all__"]]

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

    @classmethod
    def choose_afresh(cls) -> None:
        """Makes every kernel's next calls read the tables again."""
        tables.tables_of.cache_clear()
        for kernel in list(cls._all):
            kernel.pin(kernel._pinned)

    @classmethod
    def forget_warm_calls(cls) -> None:
        for kernel in list(cls._all):
            kernel._families.clear()

    def pin(self, config: Config | None) -> None:
        self._pinned = config
        self._dispatchers.clear()
        self._families.clear()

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

    def chooser(self, device: Device) -> Chooser:
        return Chooser(self.name, self.folder, self.signature, self.variants, device, self._pinned)

    def choose(self, binding: Binding) -> Choice:
        """It compiles nothing, so it passes over only what has already failed to compile in this process."""
        chooser, setbacks = self.chooser(binding.gpu), list[Setback]()
        nominal = chooser.nominal(binding)
        while True:
            choice = chooser.for_class(nominal, setbacks) or chooser.for_call(binding, setbacks)
            if not configs.allows(self.variants, choice.config, binding.known):
                setbacks.append(Setback(choice.config))
            elif not chooser.is_fixed and (setback := self.known_setback(binding, choice.config)):
                setbacks.append(setback)
            else:
                return choice

    def settle(self, binding: Binding) -> Choice:
        """What a call gets in the end. It compiles whatever it takes to know that."""
        self.dispatcher(binding).call_for(views_of(self.signature, binding))
        return self.choose(binding)

    def known_setback(self, binding: Binding, config: Config) -> Setback | None:
        """If one of its binaries has failed to compile."""
        if not failures or binding.gpu.target is None or missing_type(binding):
            return None
        steps = self.launches(binding, config).steps
        found = ((failures.get(step.request.key(binding.gpu.target)), step.launch) for step in steps)
        return next((Setback(config, failure, launch) for failure, launch in found if failure), None)

    def launches(self, binding: Binding, config: Config) -> Program:
        variant = configs.variant_of(config, self.variants)
        if variant is None or not configs.is_legal(variant, config, binding.known):
            raise ValueError(f"{self.name}: {config} is not a legal configuration for this call")
        return plan_launches(self.signature, binding, variant, config, binding.known)

    def prepare(self, binding: Binding, config: Config) -> Call:
        if binding.device.type != "cpu" and triton.knobs.runtime.interpret:
            raise ValueError(f"{self.name}: Triton cannot compile under TRITON_INTERPRET; unset it, or use CPU tensors")
        return Call.load(self.name, self.signature, binding, self.launches(binding, config))


@contextmanager
def registered(item: Any, registry: list[Any]) -> Iterator[None]:
    """Lists an observer, a check or a request within a block. A warm call would miss both its coming and its going."""
    registry.append(item)
    Kernel.forget_warm_calls()
    try:
        yield
    finally:
        registry.remove(item)
        Kernel.forget_warm_calls()


def begin_import(package: str, format: int) -> None:
    """A package that is imported again may have been rebuilt, so it reads its helpers and descriptions again too."""
    if format > PACKAGE_FORMAT:
        raise ImportError(f"{package} has package format {format}, which needs a newer kdsl")
    own = re.compile(rf"{re.escape(package)}\.(_kdsl_device\b.*|_\w+_launches(_\d+)?)")
    for name in filter(own.fullmatch, list(sys.modules)):
        del sys.modules[name]


def is_generated(function: object) -> bool:
    return any(each.function is function for each in _kernels_beside(function))


def kernel_of(function: Callable[..., Any]) -> Kernel:
    if not (found := _kernels_beside(function)):
        raise TypeError(f"expected a function of a package that kdsl built without --standalone, got {function!r}")
    return found[0]


def _kernels_beside(function: object) -> list[Kernel]:
    return [value for value in getattr(function, "__globals__", {}).values() if isinstance(value, Kernel)]
