"""Dispatch: from a call's arguments to a prepared launch, with one look-up once it is warm."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton

from kdsl.runtime import configs, formula, tables
from kdsl.runtime.autograd import RecordedCall
from kdsl.runtime.binding import Binding, bind
from kdsl.runtime.call import Call
from kdsl.runtime.configs import Config
from kdsl.runtime.description import Gradient, Signature, Variant
from kdsl.runtime.internals import gpu
from kdsl.runtime.launches import Program, plan_launches

PACKAGE_FORMAT = 1
_MOST_WARM_CALLS = 8192

Arguments = tuple[Sequence[Any], Sequence[Any], Sequence[Any]]  # tensors, scalars and options


@dataclass(frozen=True)
class Choice:
    config: Config
    entry: tables.Entry | None  # None for the default


class Kernel:
    """Generated code constructs and calls it. Its other methods serve kdsl's own tools."""

    def __init__(
        self,
        format: int,
        name: str,
        code: str,
        module: str,
        signature: Signature,
        variants: tuple[Variant, ...],
        gradients: tuple[Gradient, ...] = (),
    ) -> None:
        if format > PACKAGE_FORMAT:
            raise ImportError(f"{module} has package format {format}, which needs a newer kdsl")
        self.name, self.code, self.signature, self.variants = name, code, signature, variants
        self.folder = Path(sys.modules[module].__file__ or "").parent
        self._package = module.rpartition(".")[0]
        self._gradients = gradients
        self._warm: dict[tuple[Any, ...], Callable[[Sequence[Any], Sequence[Any]], Any]] = {}

    def __call__(self, tensors: Sequence[Any], scalars: Sequence[Any], options: Sequence[Any]) -> Any:
        key = None
        try:
            # All that a check, the choice of configuration or the compiled code depends on.
            key = (
                *[
                    None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15, t.requires_grad)
                    for t in tensors
                ],
                *map(type, scalars),
                options,
            )
            call = self._warm[key]
        except (KeyError, AttributeError, TypeError, RuntimeError):
            call = None
        if call is None:
            call = self._warm_up(key, (tensors, scalars, options))
        return call(tensors, scalars)

    def _warm_up(
        self, key: tuple[Any, ...] | None, arguments: Arguments
    ) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
        binding = self.bind(arguments)
        if key is None:
            raise TypeError(
                f"{self.name}: a tensor has no memory of its own; tracing and functorch transforms are not supported"
            )
        try:
            plain = self.prepare(binding, self.choose(binding).config)
        except triton.OutOfResources:  # tuned on a smaller shape, or with narrower types
            plain = self.prepare(binding, self._default(binding))
        call: Callable[[Sequence[Any], Sequence[Any]], Any] = plain
        if any(tensor is not None and tensor.requires_grad for tensor in arguments[0]):
            call = RecordedCall(self.name, self._package, self.signature, self._gradients, binding, plain)
        if len(self._warm) >= _MOST_WARM_CALLS:
            self._warm.clear()
        self._warm[key] = call
        return call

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

    def values(self, binding: Binding) -> dict[str, Any]:
        return binding.values | gpu.describe(binding.device).values

    def shape(self, binding: Binding) -> tables.Shape:
        """Only sizes that a tile or a grid depends on count, so a cache's capacity does not."""
        signature, values = self.signature, binding.values
        formulas = [each for v in self.variants for each in (*v.sensible, *(launch.programs for launch in v.launches))]
        formulas += [each for variant in self.variants for _, each in variant.terms]
        used = {name for each in formulas for name in formula.variables(each)}
        names = [*(name for name, _ in signature.types), *(option.name for option in signature.options)]
        optional = [each.name for each in (*signature.tensors, *signature.scalars) if each.optional]  # type: ignore[attr-defined]
        options = {name: values[name] for name in names} | {name: values[f"given.{name}"] for name in optional}
        strided = [
            n
            for n, each in binding.layouts.items()
            if len(each.shape) > 1 and each.shape[-1] > 1 and each.strides[-1] != 1
        ]
        return tables.Shape(options, {size: values[size] for size in signature.sizes if size in used}, sorted(strided))

    def choose(self, binding: Binding) -> Choice:
        """The nearest tuned shape's configuration if it suits this one, and otherwise the default."""
        values, shape = self.values(binding), self.shape(binding)
        table = tables.table_for_calls(tables.table_path(self.folder, gpu.describe(binding.device).name))
        ranked = sorted(
            ((shape.distance(each.shape), each) for each in table.get(self.name, ())), key=lambda pair: pair[0]
        )
        for distance, entry in ranked:
            variant = configs.variant_of(entry.config, self.variants)
            suits = configs.is_sensible if distance else configs.is_legal
            if distance <= tables.FARTHEST and variant is not None and suits(variant, entry.config, values):
                return Choice(entry.config, entry)
        return Choice(self._default(binding), None)

    def _default(self, binding: Binding) -> Config:
        default = configs.default_config(self.variants, self.values(binding))
        if default is None:
            sizes = ", ".join(f"{name} = {size}" for name, size in self.shape(binding).sizes.items())
            raise ValueError(f"{self.name}: its tune block leaves no configuration for {sizes}; widen the block")
        return default

    def launches(self, binding: Binding, config: Config) -> Program:
        variant, values = configs.variant_of(config, self.variants), self.values(binding)
        if variant is None or not configs.is_legal(variant, config, values):
            raise ValueError(f"{self.name}: {config} is not a legal configuration for this call")
        return plan_launches(self.signature, binding, variant, config, values)

    def prepare(self, binding: Binding, config: Config) -> Call:
        return Call(self.name, self.signature, binding, self.launches(binding, config))
