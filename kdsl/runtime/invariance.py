"""Batch-invariant mode: one configuration for every size of batch. And determinism, which only rules atomics out."""

import re
from dataclasses import replace

import torch

from kdsl.runtime import configs, formula
from kdsl.runtime.binding import Binding
from kdsl.runtime.choice import Choice
from kdsl.runtime.description import Value, Variant
from kdsl.runtime.internals.tracing import backward_pass
from kdsl.runtime.layout import Layout

invariance_requests: list[None] = []  # one for each open `kdsl.batch_invariant()`
_determinism_requests: list[int] = []  # by backward pass, so that one which raises leaves no other deterministic
_USUAL_SIZES = {"invariance.batch": 1024, "invariance.columns": 4096}
_OBSTACLES = {
    "invariance.has_atomics": "it adds to colliding targets atomically, in no fixed order",
    "invariance.outgrows_plan": "this batch would need more scratch than the plan for smaller ones may take",
    "invariance.follows_sizes": "it has sums beside its main GEMM, whose tiles follow the size of the batch",
}


def invariant_choice(name: str, variants: tuple[Variant, ...], binding: Binding) -> Choice:
    """The default for a batch of the usual size, whatever this one's is, with no row's sums split among programs."""
    terms = variants[0].term_formulas
    sizes = {size: length for term, length in _USUAL_SIZES.items() for size in formula.variables(terms.get(term, "0"))}
    layouts = {tensor: _with_several_rows(each) for tensor, each in binding.layouts.items()}
    usual = replace(binding, layouts=layouts).known | sizes | {formula.NOMINAL: True}
    offered = [each for each in variants if each.is_portable and configs.applies(each, binding.known)]
    reason = "no configuration suits every batch"
    for variant in sorted(offered, key=lambda each: not configs.is_preferred(each, usual)):
        own = variant.term_formulas
        obstacles = [why for term, why in _OBSTACLES.items() if formula.evaluate(own.get(term, "False"), binding.known)]
        if obstacles:
            reason = obstacles[0]
            continue
        try:  # not by the estimate, which reads spans and strides that would give the batch away
            config = configs.nearest_legal(replace(variant, applies="True"), _unsplit(variant), usual)
        except ZeroDivisionError:
            config, listed = None, ", ".join(f"{size} = {length}" for size, length in sizes.items())
            reason = f"it divides by zero at the sizes that its configuration is chosen for ({listed})"
        if config is not None and configs.is_legal(variant, config, binding.known):
            return Choice(config, "invariant", "the same for every batch, under kdsl.batch_invariant()")
    raise ValueError(f"{name} cannot be batch-invariant: {reason}")


def is_deterministic() -> bool:
    is_requested = bool(_determinism_requests) and backward_pass() in _determinism_requests
    return is_requested or torch.are_deterministic_algorithms_enabled()


def make_backward_deterministic(output: torch.Tensor) -> None:
    """Of the one kernel whose result this is."""
    if (node := output.grad_fn) is not None:
        node.register_prehook(lambda _: _determinism_requests.append(backward_pass()))
        node.register_hook(lambda *_: _determinism_requests.remove(backward_pass()))


def variants_with_atomics(variants: tuple[Variant, ...]) -> frozenset[str]:
    """Those that a deterministic call passes over, which are none if the kernel has no other."""
    names = frozenset(each.name for each in variants if "invariance.has_atomics" in each.term_formulas)
    return names if len(names) < len(variants) else frozenset()


def _with_several_rows(layout: Layout) -> Layout:
    """Formulas see a stride of 0 along one element, which would make a single row look aligned where two are not."""
    shape, strides = list(layout.shape), list(layout.strides)
    for at in reversed(range(len(shape) - 1)):
        if shape[at] == 1:
            inner = zip(shape[at + 1 :], strides[at + 1 :], strict=True)
            shape[at], strides[at] = 2, max((length * step for length, step in inner if length > 1), default=1)
    return replace(layout, shape=tuple(shape), strides=tuple(strides))


def _unsplit(variant: Variant) -> dict[str, Value]:
    splits = (knob for knob in variant.knobs if knob.name.startswith("split.") and not knob.splits_batch)
    tails = (knob for knob in variant.knobs if re.fullmatch(r"tail(_\d+)?", knob.name))
    return {**{knob.name: 1 for knob in splits}, **{knob.name: "whole" for knob in tails}}
