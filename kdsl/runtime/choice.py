"""The configurations that a pin and the tuned tables give a call."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kdsl.runtime import configs, formula, tables
from kdsl.runtime.binding import Binding
from kdsl.runtime.configs import Config
from kdsl.runtime.description import Signature, Variant
from kdsl.runtime.internals.compiler import multiplies_matrices
from kdsl.runtime.internals.gpu import Device
from kdsl.runtime.targets import TARGETS

_COSTLIER, _MISJUDGED = 1.1, 1.25  # ratios of estimates
_NOT_OF_TILES = ("invariance.", "estimate.")  # the prefixes of terms


@dataclass(frozen=True)
class Choice:
    """`source` is "pinned", "tuned", "sibling", "default" or "invariant", and `reason` says the same for people."""

    config: Config
    source: str
    reason: str


def sizes_that_count(signature: Signature, variants: tuple[Variant, ...]) -> list[str]:
    """Those that a tile or a grid depends on, so a cache's capacity is not among them."""
    used = _names_that_count(variants)
    return [size for size in signature.sizes if size in used]


@functools.lru_cache(maxsize=1024)
def _names_that_count(variants: tuple[Variant, ...]) -> frozenset[str]:
    formulas = [each for variant in variants for each in variant.sensible]
    formulas += [term for each in variants for name, term in each.terms if not name.startswith(_NOT_OF_TILES)]
    formulas += [launch.programs for variant in variants for launch in variant.launches]
    return frozenset(name for each in formulas for name in formula.variables(each))


def shape_of(signature: Signature, variants: tuple[Variant, ...], binding: Binding) -> tables.Shape:
    values = binding.values
    options = {name: values[name] for name in (*dict(signature.types), *(each.name for each in signature.options))}
    optional = [each.name for each in signature.tensors if each.optional]
    optional += [each.name for each in signature.scalars if each.optional]
    return tables.Shape(
        options | {name: values[f"given.{name}"] for name in optional},
        {size: values[size] for size in sizes_that_count(signature, variants)},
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
    """The entries that are near enough to the shape and suit it, best first."""
    digests = {each.name: each.digest for each in variants}
    for is_own, entries in tables.entries_for(package, name, binding.gpu):
        near = [(distance, *pair) for pair in entries if (distance := pair[1].distance(shape)) <= tables.FARTHEST]
        # A user's own table and the package's may both have the shape.
        for distance, gpu, entry in sorted(near, key=lambda each: (each[0], bool(each[2].staleness(digests)))):
            config = _completed(entry.config, variants, binding.known)
            if config is not None and distance:
                config = _extended(replace(entry, config=dict(config)), variants, binding.known)
            if config is not None:
                label = entry.shape.label([each.shape for where, each in entries if where == gpu])
                stale = entry.staleness(digests)
                reason = f"tuned on {gpu} for {label}" + (f" (stale: {stale})" if stale else "")
                yield Choice(config, "tuned" if is_own else "sibling", reason)


def _completed(partial: Config, variants: tuple[Variant, ...], known: formula.Values) -> Config | None:
    """With the defaults of the knobs that it leaves out. None if it is not legal for this call."""
    variant = configs.variant_of(partial, variants)
    if variant is None or not configs.applies(variant, known):
        return None
    if any(knob.name in partial and not configs.offers(knob, partial[knob.name]) for knob in variant.knobs):
        return None
    config = {**partial, **configs.with_defaults(variant, partial, known)}
    return config if configs.is_legal(variant, config, known) else None


def _extended(entry: tables.Entry, variants: tuple[Variant, ...], known: formula.Values) -> Config | None:
    """For another shape, if it suits that."""
    variant = next(each for each in variants if each.name == entry.config["variant"])
    tuned_on = {**known, **entry.sizes}
    kept = {knob.name: entry.config[knob.name] for knob in variant.knobs if not knob.is_fragile}
    following = _following_defaults(variant, entry.config, tuned_on, known)
    # Where the entry was timed it beat the default, so an estimate that is far from seeing that has no say.
    behind = _against_default(variants, variant, entry.config, tuned_on)
    limit = math.inf if behind > _MISJUDGED else _COSTLIER * max(behind, 1)
    for fixed in ({name: value for name, value in kept.items() if name not in following}, kept):
        config = {**entry.config, **configs.with_defaults(variant, fixed, known)}
        if configs.is_sensible(variant, config, known) and _against_default(variants, variant, config, known) <= limit:
            return config
    return None


def _following_defaults(variant: Variant, config: Config, tuned_on: formula.Values, known: formula.Values) -> set[str]:
    """The knobs that the tuner left at their defaults, and the modes whose default differs between the two shapes.

    The estimate does not weigh those modes, so only their defaults know where one stops paying.
    """
    try:
        there, here = (configs.defaults_given(variant, config, each) for each in (tuned_on, known))
    except ArithmeticError:
        return set()
    modes = {knob.name for knob in variant.knobs if isinstance(config[knob.name], str) and not knob.alternatives}
    return {name for name, usual in there.items() if config[name] == usual or (name in modes and here[name] != usual)}


def _against_default(variants: tuple[Variant, ...], variant: Variant, config: Config, values: formula.Values) -> float:
    """Its estimate as a multiple of the default's, or 1 if that has none."""
    least = math.inf
    with contextlib.suppress(ArithmeticError):
        default = configs.default_config(variants, values) or config
        least = configs.estimate(configs.variant_of(default, variants) or variant, default, values)
    return configs.estimate(variant, config, values) / least if 0 < least < math.inf else 1


def pinned_choice(pin: Config, variants: tuple[Variant, ...], binding: Binding) -> Choice | None:
    """Knobs that the pin leaves out take their defaults. None if it is not legal for this call."""
    foreign = {knob.name for each in TARGETS.values() for knob in each.knobs}
    foreign -= {knob.name for knob in binding.gpu.architecture.knobs}
    config = _completed({name: value for name, value in pin.items() if name not in foreign}, variants, binding.known)
    return None if config is None else Choice(config, "pinned", "pinned with kdsl.pin")
