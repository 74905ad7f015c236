"""A kernel as a torch.library op, which is what tracers see in place of a launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from kdsl.runtime import autocast, library, symbolic
from kdsl.runtime.autograd import RecordedCall, as_results, packed
from kdsl.runtime.dtypes import TYPE_NAMES
from kdsl.runtime.internals import tracing

if TYPE_CHECKING:
    from kdsl.runtime.kernel import Arguments, Kernel


class Operator:
    """`NAME` returns every output, with None for one that does not exist.

    `NAME.into` first takes a buffer or None for each, and returns None for those that had a buffer too.
    """

    def __init__(self, kernel: Kernel, parameters: tuple[str, ...]) -> None:
        signature = kernel.signature
        self._names = tuple(each.name for each in signature.tensors + signature.scalars + signature.options)
        self._outputs = tuple(each.name for each in signature.tensors if each.role == "output")
        self._parameters = parameters
        owner, name = library.claim(kernel.package, kernel.name)
        self._returning = _Overload(kernel, owner, name, parameters).op
        if self._outputs:
            self._into = _Overload(kernel, owner, f"{name}.into", self._outputs + parameters).op

    def call(self, tensors: Sequence[Any], scalars: Sequence[Any], options: Sequence[Any]) -> Any:
        """Gives what the generated function does. Dynamo traces this."""
        options = [TYPE_NAMES.get(each, str(each)) if isinstance(each, torch.dtype) else each for each in options]
        named = dict(zip(self._names, (*tensors, *scalars, *options), strict=True))
        args, buffers = [named[name] for name in self._parameters], [named[name] for name in self._outputs]
        if all(buffer is None for buffer in buffers):
            return packed(as_results(self._returning(*args)))
        results = self._into(*buffers, *args)
        pairs = zip(buffers, results if len(buffers) > 1 else [results], strict=True)
        return packed([result if buffer is None else buffer for buffer, result in pairs])


class _Overload:
    def __init__(self, kernel: Kernel, owner: torch.library.Library, name: str, parameters: tuple[str, ...]) -> None:
        self._kernel, self._parameters = kernel, parameters
        self._outputs = [t.name for t in kernel.signature.tensors if t.role == "output"]
        self.op = library.define(owner, name, library.schema_of(kernel.signature, parameters))
        owner.impl(name, tracing.untraced(lambda *args: self._launch(*args)), "CompositeExplicitAutograd")
        owner.impl(name, self._record, "Autograd", with_keyset=True)
        for key in tracing.AUTOCAST_KEYS:
            owner.impl(name, self._convert, key)
        torch.library.register_fake(self.op, self._fake, lib=owner)

    def _arguments(self, args: Sequence[Any]) -> Arguments:
        """The dispatcher leaves out trailing defaults."""
        pairs = zip(self._parameters, args, strict=False)
        return self._kernel.arrange({name: value for name, value in pairs if value is not None})

    def _with_tensors(self, args: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
        named = {each.name: tensor for each, tensor in zip(self._kernel.signature.tensors, tensors, strict=True)}
        return [named.get(name, value) for name, value in zip(self._parameters, args, strict=False)]

    def _returns(self, results: Sequence[torch.Tensor | None], arguments: Arguments) -> Any:
        buffers = arguments[0][len(arguments[0]) - len(results) :]
        fresh = tuple(result if buffer is None else None for result, buffer in zip(results, buffers, strict=True))
        return fresh[0] if len(fresh) == 1 else fresh or None

    def _launch(self, *args: Any) -> Any:
        arguments = self._arguments(args)
        return self._returns(self._kernel.by_output(self._kernel(*arguments, traceable=False), arguments), arguments)

    def _fake(self, *args: Any) -> Any:
        arguments = self._arguments(args)
        outline = symbolic.outline(self._kernel.name, self._kernel.signature, *arguments)
        made = {
            name: torch.empty(shape, dtype=dtype, device=outline.device)
            for name, (shape, dtype) in outline.outputs.items()
        }
        return self._returns([made.get(name) for name in self._outputs], arguments)

    def _convert(self, *args: Any) -> Any:
        tensors = self._arguments(args)[0]
        dtypes = autocast.conversions(self._kernel.signature, self._kernel.multiplied, tensors)
        return tracing.below_autocast(self.op, self._with_tensors(args, autocast.converted(tensors, dtypes)))

    def _record(self, keys: Any, *args: Any) -> Any:
        kernel, (tensors, scalars, options) = self._kernel, (arguments := self._arguments(args))
        pairs = [pair for pair in zip(kernel.signature.tensors, tensors, strict=True) if pair[1] is not None]

        def call(tensors: Sequence[Any], _scalars: Sequence[Any]) -> Any:
            result = tracing.below_autograd(self.op, keys, self._with_tensors(args, tensors))
            torch.autograd.graph.increment_version([tensor for each, tensor in pairs if each.role != "input"])
            return result

        if not (torch.is_grad_enabled() and any(tensor.requires_grad for _, tensor in pairs)):
            return call(tensors, scalars)
        values = symbolic.outline(kernel.name, kernel.signature, tensors, scalars, options).values
        used = {source for gradient in kernel.gradients for _, source in gradient.arguments}
        defaults = {
            scalar.name: symbolic.evaluate(scalar.default, values)
            for scalar, value in zip(kernel.signature.scalars, scalars, strict=True)
            if value is None and scalar.default is not None and scalar.name in used
        }
        recorded = RecordedCall(kernel, values, defaults, lambda *both: packed(as_results(call(*both))))
        return self._returns(kernel.by_output(recorded(tensors, scalars), arguments), arguments)
