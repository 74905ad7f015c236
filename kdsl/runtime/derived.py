"""Runs a derived gradient: the forward that saves, and then those kernels of the backward that are needed."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Collection, Mapping, Set
from typing import TYPE_CHECKING, Any

import torch

from kdsl.runtime.description import BackwardStep, DerivedGradient
from kdsl.runtime.internals import tracing

if TYPE_CHECKING:
    from kdsl.runtime.kernel import Kernel

_Blank = Callable[[str], Any]
_Needs = tuple[tuple[int, ...], frozenset[str]]
_needs: weakref.WeakKeyDictionary[Kernel, dict[tuple[str, ...], _Needs]] = weakref.WeakKeyDictionary()


def saves_more(kernel: Kernel, derived: DerivedGradient) -> bool:
    """Whether the backward reads a value that the caller's own call does not give."""
    return derived.forward != kernel.name or bool(derived.switches)


def run_forward(kernel: Kernel, derived: DerivedGradient, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Every output that exists, by name."""
    named = {name: arguments[name] for name in kernel.parameters} | dict.fromkeys(derived.switches, True)
    return _results(kernel.sibling(derived.forward), named)


def needed_steps(kernel: Kernel, derived: DerivedGradient, inputs: Collection[str]) -> _Needs:
    """The places of the steps that these inputs' gradients take, and all that those steps must write or read."""
    known, key = _needs.setdefault(kernel, {}), tuple(inputs)
    if key not in known:
        known[key] = _find_needs(kernel, derived, inputs)
    return known[key]


def _find_needs(kernel: Kernel, derived: DerivedGradient, inputs: Collection[str]) -> _Needs:
    needed, places = {result for name, result in derived.results if name in inputs}, list[int]()
    for place, step in reversed(list(enumerate(derived.steps))):
        callee = kernel.sibling(step.kernel)
        if any(each.name in needed for each in callee.signature.outputs):
            places.insert(0, place)
            needed.update(set(callee.parameters) - _unread(step, needed))
    return tuple(places), frozenset(needed)


def _unread(step: BackwardStep, needed: Set[str]) -> set[str]:
    return {*step.unread, *(name for name, outputs in step.read_for if needed.isdisjoint(outputs))}


def run_backward(
    kernel: Kernel, derived: DerivedGradient, inputs: Collection[str], known: dict[str, Any], blank: _Blank
) -> dict[str, torch.Tensor]:
    """`known` has the scalars, the options, the saved tensors and the upstream gradients.

    `blank` gives a tensor that has a forward argument's shape and type, and takes no memory.
    """
    places, needed = needed_steps(kernel, derived, inputs)
    upstream = (known.get(name) for _, name in derived.upstream)
    if all(each is None or tracing.example_size(each.numel()) == 0 for each in upstream):
        places = ()  # the steps would follow subscripts that the forward, with nothing to write, never read
    for step in (derived.steps[place] for place in places):
        if step.scatters and torch.are_deterministic_algorithms_enabled():
            _refuse_scatter(kernel, step.kernel)
        callee = kernel.sibling(step.kernel)
        known |= {flag: output in needed for output, flag in step.flags}
        unread = _unread(step, needed)
        named = {name: blank(name) if name in unread else known.get(name) for name in callee.parameters}
        known |= _results(callee, named)
    results = {name: known.get(result) for name, result in derived.results if name in inputs}
    return {name: torch.zeros_like(blank(name)) if each is None else each for name, each in results.items()}


def _results(kernel: Kernel, named: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    pairs = zip(kernel.signature.outputs, kernel.call_by_name(named), strict=True)
    return {output.name: value for output, value in pairs if value is not None}


def _refuse_scatter(kernel: Kernel, step: str) -> None:
    fault = f"the backward of {kernel.name} is not deterministic, since {step} adds atomically, in no fixed order"
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(f"{fault}; pass warn_only=True to torch.use_deterministic_algorithms to run it anyway")
    warnings.warn(fault, stacklevel=2)
