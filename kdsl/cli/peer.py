"""The user's own PyTorch function that `kdsl bench --against` names: how it is found, called and compared."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kdsl.diagnostics import count, error
from kdsl.semantics import Kernel
from kdsl.semantics.names import python_name
from kdsl.tuning.results import describe_failure

Inputs = Mapping[str, Any]
_ROUNDINGS = 4  # eager PyTorch rounds after each operation, and a kernel only where its spec says
_LEAST_TOLERANCE = 1e-4


class Agreement(NamedTuple):
    largest_difference: float | None  # among finite values; None if nothing could be compared
    fault: str | None


@dataclass(frozen=True)
class Peer:
    function: Callable[..., Any]
    by_position: tuple[str, ...]  # the kernel's parameters that it is given in each way
    by_name: tuple[str, ...]

    def __call__(self, inputs: Inputs) -> Any:
        named = {python_name(name): inputs[name] for name in self.by_name}
        return self.function(*(inputs[name] for name in self.by_position), **named)


def peer_of(function: Callable[..., Any], kernel: Kernel) -> Peer:
    """It is called by name if the kernel has all the names that it needs, and otherwise in the kernel's order."""
    names = {python_name(each.name): each.name for each in kernel.parameters}
    try:
        own = inspect.signature(function).parameters.values()
    except ValueError:  # PyTorch's built-in functions have none
        return Peer(function, tuple(each.name for each in kernel.inputs if not each.optional), ())
    plain = [each for each in own if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    needed = [each for each in plain if each.default is each.empty]
    if needed and all(each.name in names and each.kind != each.POSITIONAL_ONLY for each in needed):
        return Peer(function, (), tuple(names[each.name] for each in plain if each.name in names))
    takes_all = any(each.kind == each.VAR_POSITIONAL for each in own)
    positions = len(names) if takes_all else sum(each.kind != each.KEYWORD_ONLY for each in plain)
    return Peer(function, tuple(names.values())[:positions], ())


def find_function(reference: str) -> Callable[..., Any]:
    usage = "give MODULE:FUNCTION, such as model.layers:rms_norm for the file model/layers.py"
    module, colon, name = reference.partition(":")
    if not (colon and name) or "/" in module or module.endswith(".py"):
        raise error(f"--against cannot take '{reference}'", None, usage)
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    try:
        function = pkgutil.resolve_name(reference)
    except Exception as failure:  # importing runs the user's code
        raise error(f"cannot import {reference}: {describe_failure(failure)}", None, usage) from None
    if not callable(function):
        raise error(f"{reference} is not a function", None, usage)
    return function  # type: ignore[no-any-return]


def compare(kernel: Kernel, own: Mapping[str, torch.Tensor], returned: Any, used: Inputs) -> Agreement:
    """`own` has the kernel's outputs and inouts. The peer returned `returned`, and may have updated `used`."""
    outputs = [each.name for each in kernel.outputs if each.name in own]
    values = list(returned) if isinstance(returned, tuple | list) else [returned]
    values = [each for each in values if each is not None]
    if len(values) not in (len(outputs), len(own)) or not all(isinstance(each, torch.Tensor) for each in values):
        kinds = ", ".join(type(each).__name__ for each in values) or "nothing"
        return Agreement(None, f"yours returns {kinds}, but the kernel has {count(len(outputs), 'output')}")
    order = [*outputs, *(name for name in own if name not in outputs)]
    theirs = {**used, **dict(zip(order, values, strict=False))}
    tensors = [each for each in (*used.values(), *own.values()) if isinstance(each, torch.Tensor)]
    steps = [torch.finfo(each.dtype).eps for each in tensors if each.is_floating_point() and each.itemsize > 1]
    tolerance = max(_LEAST_TOLERANCE, _ROUNDINGS * max(steps, default=0))
    found = [_compare(name, own[name], theirs[name].detach(), tolerance) for name in order]
    differences = [each.largest_difference for each in found if each.largest_difference is not None]
    return Agreement(max(differences, default=None), next((each.fault for each in found if each.fault), None))


def _compare(name: str, own: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> Agreement:
    if own.shape != theirs.shape:
        return Agreement(None, f"{name} has the shape {list(own.shape)}, but yours has {list(theirs.shape)}")
    got, wanted = own.float(), theirs.to(own.device, torch.float32)
    if own.is_floating_point():
        tolerance = max(tolerance, torch.finfo(own.dtype).eps)
        typical = float(_finite(wanted).square().mean().sqrt().nan_to_num(0, posinf=0))
        wrong = ~torch.isclose(got, wanted, rtol=tolerance, atol=tolerance * typical, equal_nan=True)
    else:
        wrong = own.long() != (theirs.double() if theirs.is_floating_point() else theirs.long()).to(own.device)
    largest = float(_finite(got - wanted).abs().max()) if own.numel() else 0.0
    if not wrong.any():
        return Agreement(largest, None)
    at = tuple(int(each) for each in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape))
    values = f"{name}{list(at)} is {own[at].item():.9g}, but yours gives {theirs[at].item():.9g}"
    return Agreement(largest, f"{values}; {int(wrong.sum())} of its {wrong.numel()} elements differ")


def _finite(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(0, posinf=0, neginf=0)
