"""A kernel as a torch.library op, which is what tracers see in place of a launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from kdsl.runtime import autocast, library, symbolic, versions
from kdsl.runtime.autograd import RecordedCall, as_results, packed
from kdsl.runtime.description import Description, Signature
from kdsl.runtime.dtypes import TYPE_NAMES
from kdsl.runtime.internals import tracing

if TYPE_CHECKING:
    from kdsl.runtime.kernel import Arguments, Kernel

_CHANGING = {"": "changing", "into": "into_changing"}
_Loader = Callable[[], "Kernel"]  # it may have to import the kernel's modules


class Operator:
    """`NAME` returns every output, with None for one that does not exist.

    `NAME.into` first takes a buffer or None for each, and returns None for those that had a buffer too.
    `NAME.changing` and `NAME.into_changing` then take a tensor or None for each float, which a graph does not fix.
    """

    def __init__(self, package: str, description: Description, parameters: tuple[str, ...], load: _Loader) -> None:
        signature = description.signature
        self._names = tuple(each.name for each in signature.tensors + signature.scalars + signature.options)
        self._outputs = tuple(each.name for each in signature.outputs)
        self._load, self._parameters = load, parameters
        owner, name = library.claim(package, description.name)
        versioned = f"{name}_{versions.of_interface(description, parameters)}"
        floats = tuple(each.name for each in signature.scalars if each.type == "f32")
        self._floats = floats if len(self._names) + len(floats) <= library.MOST_PARAMETERS else ()
        forms = {"": parameters} | ({"into": self._outputs + parameters} if self._outputs else {})
        if held := tuple(each + library.IN_TENSOR for each in self._floats):
            forms |= {_CHANGING[form]: listed + held for form, listed in forms.items()}
        self._ops = {}
        for form, listed in forms.items():
            names = f"{name}.{form}".rstrip("."), f"{versioned}.{form}".rstrip(".")
            self._ops[form] = _Overload(load, signature, owner, *names, listed).op

    def call(self, tensors: Sequence[Any], scalars: Sequence[Any], options: Sequence[Any]) -> Any:
        """Gives what the generated function does. Dynamo traces this."""
        options = [TYPE_NAMES.get(each, str(each)) if isinstance(each, torch.dtype) else each for each in options]
        named = dict(zip(self._names, (*tensors, *scalars, *options), strict=True))
        held = [tracing.float_as_tensor(named[name]) for name in self._floats]
        changing = {name: 0.0 for name, tensor in zip(self._floats, held, strict=True) if tensor is not None}
        args = [changing.get(name, named[name]) for name in self._parameters] + (held if changing else [])
        buffers = [named[name] for name in self._outputs]
        form = "" if all(buffer is None for buffer in buffers) else "into"
        op = self._ops[_CHANGING[form] if changing else form]
        if not form:
            return packed(as_results(op(*args)))
        results = op(*buffers, *args)
        pairs = zip(buffers, results if len(buffers) > 1 else [results], strict=True)
        return packed([result if buffer is None else buffer for buffer, result in pairs])

    def call_symbolically(
        self, tracer: Any, tensors: Sequence[Any], scalars: Sequence[Any], options: Sequence[Any]
    ) -> Any:
        """torch.fx knows no sizes, and so not which outputs exist. It records the generated function itself."""
        named = dict(zip(self._names, (*tensors, *scalars, *options), strict=True))
        kernel, buffers = self._load(), {name: named[name] for name in self._outputs if named[name] is not None}
        if buffers or any(each.role == "inout" for each in kernel.signature.tensors):
            torch.fx.node.has_side_effect(kernel.function)
        args = tuple(named[name] for name in self._parameters)
        return tracer.create_proxy("call_function", kernel.function, args, buffers)


class _Overload:
    """In a compiled graph a versioned op takes its place, which code compiled for another interface cannot find.

    That one returns an empty tensor in place of None, which AOTInductor does not allow.
    """

    def __init__(
        self,
        load: _Loader,
        signature: Signature,
        owner: torch.library.Library,
        name: str,
        versioned: str,
        parameters: tuple[str, ...],
    ) -> None:
        self._load, self._parameters = load, parameters
        self._outputs = [t.name for t in signature.outputs]
        schema = library.schema_of(signature, parameters)
        self.op, self._versioned = library.define(owner, name, schema), library.define(owner, versioned, schema)
        owner.impl(name, tracing.untraced(lambda *args: self._launch(*args)), "CompositeExplicitAutograd")
        owner.impl(name, self._record, "Autograd", with_keyset=True)
        for key in tracing.AUTOCAST_KEYS:
            owner.impl(name, self._convert, key)
        torch.library.register_fake(self.op, self._trace, lib=owner)
        written = [parameters.index(t.name) for t in signature.tensors if t.role != "input" and t.name in parameters]
        torch.library.register_vmap(self.op, functools.partial(_each_sample, self.op, written), lib=owner)
        tracing.replace_when_compiled(self.op, self._call_versioned, owner)
        launch = tracing.untraced(lambda *args: self._filled(self._launch(*args), args))
        owner.impl(versioned, launch, "CompositeExplicitAutograd")
        owner.impl(versioned, self._record_versioned, "Autograd", with_keyset=True)
        torch.library.register_fake(self._versioned, lambda *args: self._filled(self._fake(*args), args), lib=owner)

    @functools.cached_property
    def _kernel(self) -> Kernel:
        return self._load()

    def _arguments(self, args: Sequence[Any]) -> Arguments:
        """The dispatcher leaves out trailing defaults."""
        pairs = zip(self._parameters, args, strict=False)
        named = {name: value for name, value in pairs if value is not None}
        for name in [each for each in named if each.endswith(library.IN_TENSOR)]:
            is_traced = tracing.is_shape_only(named[name]) or tracing.has_own_ops(named[name])
            named[name.removesuffix(library.IN_TENSOR)] = named[name] if is_traced else named[name].item()
        return self._kernel.arrange(named)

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

    def _trace(self, *args: Any) -> Any:
        """Dynamo comes here before PyTorch looks for the graph in its caches."""
        tracing.add_to_cache_keys(f"torch.ops.{self.op}", versions.of_tracing(self._kernel))
        return self._fake(*args)

    def _filled(self, result: Any, args: Sequence[Any]) -> Any:
        def filled(each: torch.Tensor | None) -> torch.Tensor:
            if each is not None:
                return each
            return torch.empty(0, dtype=torch.uint8, device=next((a.device for a in args if torch.is_tensor(a)), None))

        return filled(result) if len(self._outputs) == 1 else result and tuple(map(filled, result))

    def _call_versioned(self, *args: Any) -> Any:
        arguments = self._arguments(args)
        present = symbolic.outline(self._kernel.name, self._kernel.signature, *arguments).outputs
        pairs = zip(self._outputs, as_results(self._versioned(*args)), strict=True)
        return self._returns([each if name in present else None for name, each in pairs], arguments)

    def _convert(self, *args: Any) -> Any:
        tensors = self._arguments(args)[0]
        dtypes = autocast.conversions(self._kernel.signature, self._kernel.multiplied, tensors)
        return tracing.below_autocast(self.op, self._with_tensors(args, autocast.converted(tensors, dtypes)))

    def _needs_recording(self, args: Sequence[Any]) -> bool:
        tensors = [pair for pair in zip(self._parameters, args, strict=False) if isinstance(pair[1], torch.Tensor)]
        for name, tensor in tensors:
            if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
                fault = f"'{name}' has a tangent, but there is no forward-mode derivative; use reverse mode"
                raise NotImplementedError(f"{self._kernel.name}: {fault}")
        return torch.is_grad_enabled() and any(tensor.requires_grad for _, tensor in tensors)

    def _record_versioned(self, keys: Any, *args: Any) -> Any:
        """A decomposed exported program has this op, and may yet be trained."""
        if self._needs_recording(args):
            return self._filled(self._record(keys, *args), args)
        return tracing.below_autograd(self._versioned, keys, args)

    def _record(self, keys: Any, *args: Any) -> Any:
        kernel, (tensors, scalars, options) = self._kernel, (arguments := self._arguments(args))
        pairs = [pair for pair in zip(kernel.signature.tensors, tensors, strict=True) if pair[1] is not None]

        def call(tensors: Sequence[Any], _scalars: Sequence[Any]) -> Any:
            result = tracing.below_autograd(self.op, keys, self._with_tensors(args, tensors))
            torch.autograd.graph.increment_version([tensor for each, tensor in pairs if each.role != "input"])
            return result

        if not self._needs_recording(args):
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


def _each_sample(op: Any, written: Sequence[int], batch: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
    """`torch.vmap` of an op, one sample at a time. A kernel may mix its rows, so samples cannot join its `*M`.

    Returns the results and their batch dimensions. `written` has the positions of the inouts and buffers.
    """
    if not batch.batch_size:
        raise ValueError(f"{op}: vmap needs at least one sample")
    if any(args[at] is not None and dims[at] is None for at in written if at < len(args)):
        raise ValueError(f"{op}: under vmap, every tensor that is written must be batched")
    samples = [
        as_results(op(*(arg if dim is None else arg.select(dim, at) for arg, dim in zip(args, dims, strict=True))))
        for at in range(batch.batch_size)
    ]
    results = tuple(None if each[0] is None else torch.stack(each) for each in zip(*samples, strict=True))
    result_dims = tuple(None if each is None else 0 for each in results)
    return (results, result_dims) if len(results) > 1 else (results[0], result_dims[0]) if results else (None, None)
