"""Which configuration a call gets: a pinned one, this GPU's table, a sibling GPU's, or the default."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kdsl.runtime import configs, formula, tables
from kdsl.runtime.binding import Binding
from kdsl.runtime.configs import Config
from kdsl.runtime.description import Signature, Value, Variant
from kdsl.runtime.internals.compiler import multiplies_matrices
from kdsl.runtime.internals.gpu import Device

invariance_requests: list[None] = []  # one for each open `kdsl.batch_invariant()`
_COSTLIER = 1.25
_USUAL_SIZES = {"invariance.batch": 1024, "invariance.columns": 4096}
_OBSTACLES = {
    "invariance.has_atomics": "it adds to colliding targets atomically, in no fixed order",
    "invariance.outgrows_plan": "this batch would need more scratch than the plan for smaller ones may take",
    "invariance.follows_sizes": "it has sums beside its main GEMM, whose tiles follow the size of the batch",
}


@dataclass(frozen=True)
class Choice:
    """`source` is "pinned", "tuned", "sibling", "default" or "invariant", and `reason` says the same for people."""

    config: Config
    source: str
    reason: str


def shape_of(signature: Signature, variants: tuple[Variant, ...], binding: Binding) -> tables.Shape:
    """Only sizes that a tile or a grid depends on count, so a cache's capacity does not."""
    formulas = [each for variant in variants for each in variant.sensible]
    formulas += [
        term for each in variants for name, term in each.terms if not name.startswith(("invariance.", "estimate."))
    ]
    formulas += [launch.programs for variant in variants for launch in variant.launches]
    used = {name for each in formulas for name in formula.variables(each)}
    values = binding.values
    options = {name: values[name] for name in (*dict(signature.types), *(each.name for each in signature.options))}
    optional = [each.name for each in signature.tensors if each.optional]
    optional += [each.name for each in signature.scalars if each.optional]
    return tables.Shape(
        options | {name: values[f"given.{name}"] for name in optional},
        {size: values[size] for size in signature.sizes if size in used},
        sorted(name for name, layout in binding.layouts.items() if layout.has_strided_rows),
    )


def refuse_old_gpu(variants: tuple[Variant, ...], device: Device, name: str = "this kernel") -> None:
    """A newer GPU's defaults would not compile for it, or would spill most of their registers."""
    target = device.architecture
    if not target.is_supported:
        reason = "Triton does not reliably compile for it"
    elif not target.matrix_units and any(multiplies_matrices(e.function) for v in variants for e in v.launches):
        reason = "it has no matrix units that Triton can use"
    else:
        return
    needs = "NVIDIA's sm80 or later, or AMD's CDNA, RDNA 3 or later"
    raise RuntimeError(f"{device.name} ({target.name}) is too old for {name}: {reason}. Use {needs}.")


def tuned_choices(
    name: str, package: Path, variants: tuple[Variant, ...], binding: Binding, shape: tables.Shape
) -> Iterator[Choice]:
    """The entries that are near enough to the shape and suit it, best first. A GPU that is too old is refused."""
    refuse_old_gpu(variants, binding.gpu, name)
    if invariance_requests:
        yield invariant_choice(name, variants, binding)
    digests = {each.name: each.digest for each in variants}
    for is_own, entries in tables.entries_for(package, name, binding.gpu):
        # A user's own table and the package's may both have the shape.
        for gpu, entry in sorted(entries, key=lambda e: (shape.distance(e[1].shape), bool(e[1].staleness(digests)))):
            distance, variant = shape.distance(entry.shape), configs.variant_of(entry.config, variants)
            if distance > tables.FARTHEST or variant is None or not configs.applies(variant, binding.known):
                continue
            entry = replace(
                entry, config={**entry.config, **configs.with_defaults(variant, entry.config, binding.known)}
            )
            if not configs.is_legal(variant, entry.config, binding.known):
                continue
            stale = entry.staleness(digests)
            config = _extended(entry, variant, binding.known) if distance else entry.config
            if config is not None:
                label = entry.shape.label([each.shape for where, each in entries if where == gpu])
                reason = f"tuned on {gpu} for {label}" + (f" (stale: {stale})" if stale else "")
                yield Choice(config, "tuned" if is_own else "sibling", reason)


def _extended(entry: tables.Entry, variant: Variant, known: formula.Values) -> Config | None:
    """For another shape, if it suits that. A knob that the tuner left at its default follows the default there."""
    tuned_on = {**known, **entry.other_sizes, **entry.shape.sizes}
    kept = {knob.name: entry.config[knob.name] for knob in variant.knobs if not knob.is_fragile}
    try:
        usual = configs.at_their_defaults(variant, entry.config, tuned_on)
        # Where the entry was timed, it was no slower than the default, whatever the estimate says.
        allowed = _COSTLIER * max(_cost_against_default(variant, entry.config, tuned_on), 1)
    except ArithmeticError:
        usual, allowed = set(), _COSTLIER
    for fixed in ({name: value for name, value in kept.items() if name not in usual}, kept):
        config = {**entry.config, **configs.with_defaults(variant, fixed, known)}
        if configs.is_sensible(variant, config, known) and _cost_against_default(variant, config, known) <= allowed:
            return config
    return None


def _cost_against_default(variant: Variant, config: Config, values: formula.Values) -> float:
    """By the variant's estimate, if it has one. It sees when tiles that filled the GPU once need a second wave."""
    default = configs.variant_default(variant, values) or config
    own, usual = (configs.estimate(variant, each, values) for each in (config, default))
    return own / usual if 0 < usual < math.inf else 1


def invariant_choice(name: str, variants: tuple[Variant, ...], binding: Binding) -> Choice:
    """The default for a batch of the usual size, whatever this one's is, with no row's sums split among programs."""
    terms = dict(variants[0].terms)
    sizes = {size: length for term, length in _USUAL_SIZES.items() for size in formula.variables(terms.get(term, "0"))}
    usual = binding.known | sizes | {formula.NOMINAL: True}
    offered = [each for each in variants if each.is_portable and configs.applies(each, binding.known)]
    reason = "no configuration suits every batch"
    for variant in sorted(offered, key=lambda each: not configs.is_preferred(each, usual)):
        own = dict(variant.terms)
        obstacles = [why for term, why in _OBSTACLES.items() if formula.evaluate(own.get(term, "False"), binding.known)]
        reason = obstacles[0] if obstacles else reason
        splits = (knob for knob in variant.knobs if knob.name.startswith("split.") and not knob.splits_batch)
        fixed: dict[str, Value] = {knob.name: 1 for knob in splits}
        fixed |= {knob.name: "whole" for knob in variant.knobs if re.fullmatch(r"tail(_\d+)?", knob.name)}
        try:
            config = configs.nearest_legal(replace(variant, applies="True"), fixed, usual)
        except ZeroDivisionError:
            config, listed = None, ", ".join(f"{size} = {length}" for size, length in sizes.items())
            reason = f"it divides by zero at the sizes that its configuration is chosen for ({listed})"
        if not obstacles and config is not None and configs.is_legal(variant, config, binding.known):
            return Choice(config, "invariant", "the same for every batch, under kdsl.batch_invariant()")
    raise ValueError(f"{name} cannot be batch-invariant: {reason}")


def pinned_choice(pin: Config, variants: tuple[Variant, ...], binding: Binding) -> Choice | None:
    """Knobs that the pin leaves out take their defaults. None if it is not legal for this call."""
    variant = configs.variant_of(pin, variants)
    if variant is None or not configs.applies(variant, binding.known):
        return None
    config = configs.with_defaults(variant, pin, binding.known)
    if not configs.is_legal(variant, config, binding.known):
        return None
    added = {knob.name: pin[knob.name] for knob in binding.gpu.architecture.knobs if knob.name in pin}
    return Choice({**config, **added}, "pinned", "pinned with kdsl.pin")
