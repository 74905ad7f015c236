"""Which configuration a call gets: a pinned one, this GPU's table, a sibling GPU's, or the default.

Where one is not legal for the call or does not compile, the next is a function of those setbacks and the call alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kdsl.runtime import configs, tables
from kdsl.runtime.binding import Binding
from kdsl.runtime.choice import Choice, pinned_choice, refuse_old_gpu, shape_of, sizes_that_count, tuned_choices
from kdsl.runtime.configs import Config
from kdsl.runtime.description import Launch, Signature, Variant
from kdsl.runtime.formula import Values
from kdsl.runtime.internals.compiler import Failure
from kdsl.runtime.internals.gpu import Device
from kdsl.runtime.invariance import invariance_requests, invariant_choice, is_deterministic, variants_with_atomics
from kdsl.runtime.nominal import nominal_call
from kdsl.runtime.trace import is_among


@dataclass(frozen=True, eq=False)
class Setback:
    """A configuration that a call cannot have. With no failure, it is not legal for the call's own sizes."""

    config: Config
    failure: Failure | None = None
    launch: Launch | None = None  # the one that did not compile


class Chooser:
    """For a kernel on one GPU, with the pin and the mode that held when it was made."""

    def __init__(
        self,
        name: str,
        folder: Path,
        signature: Signature,
        variants: tuple[Variant, ...],
        device: Device,
        pin: Config | None,
    ) -> None:
        self._name, self._folder, self._signature, self._variants, self._pin = name, folder, signature, variants, pin
        if pin is None:
            refuse_old_gpu(variants, device, name)
        self._is_invariant = bool(invariance_requests)
        self.is_fixed = pin is not None or self._is_invariant  # so it has nothing to fall back to
        self._avoided = variants_with_atomics(variants) if pin is None and is_deterministic() else frozenset()
        self._counted = sizes_that_count(signature, variants)
        groups = [] if self.is_fixed else tables.entries_for(folder, name, device)
        self._tuned_sizes = frozenset(
            tuple(entry.sizes.get(size, -1) for size in self._counted) for _, entries in groups for _, entry in entries
        )

    def nominal(self, binding: Binding) -> Binding:
        """Sizes that a table has are not rounded. Under batch invariance, no layout may decide how a size is."""
        if is_among([binding.values[size] for size in self._counted], self._tuned_sizes):
            return binding
        return nominal_call(self._signature, binding, all_are_widths=self._is_invariant)

    def for_class(self, nominal: Binding, setbacks: Sequence[Setback]) -> Choice | None:
        """The nominal call's next choice. It may not be legal for every call of the class."""
        try:
            return self._next(nominal, setbacks)
        except (ArithmeticError, ValueError):  # only a call's own sizes may refuse it
            return None

    def for_call(self, binding: Binding, setbacks: Sequence[Setback]) -> Choice:
        """Where its class has none left."""
        if (choice := self._next(binding, setbacks)) is None:
            raise self._refusal(binding, setbacks)
        return choice

    def _next(self, call: Binding, setbacks: Sequence[Setback]) -> Choice | None:
        passed = [each.config for each in setbacks]
        choices = (each for each in self._choices(call, setbacks) if each.config["variant"] not in self._avoided)
        return next((each for each in choices if each.config not in passed), None)

    def _choices(self, call: Binding, setbacks: Sequence[Setback]) -> Iterator[Choice]:
        if self._pin is not None:
            yield from filter(None, [pinned_choice(self._pin, self._variants, call)])
        elif self._is_invariant:
            yield invariant_choice(self._name, self._variants, call)
        else:
            if self._tuned_sizes:
                yield from tuned_choices(self._name, self._folder, self._variants, call, self._shape(call))
            reason = f"the default, since no table for {call.gpu.name} has an entry that suits the call"
            yield from (Choice(each, "default", reason) for each in _defaults(self._variants, call.known, setbacks))

    def _shape(self, binding: Binding) -> tables.Shape:
        return shape_of(self._signature, self._variants, binding)

    def _refusal(self, binding: Binding, setbacks: Sequence[Setback]) -> Exception:
        shape = self._shape(binding)
        if self._pin is not None:
            return ValueError(f"{self._name}: the pinned configuration {self._pin} is not legal for {shape}")
        for setback in setbacks:
            if setback.failure is not None:
                fault = f"{self._name}: no configuration compiles for {shape}. The first, {setback.config}, gave"
                return RuntimeError(f"{fault}\n{setback.failure.message}")
        return ValueError(f"{self._name}: its tune block leaves no configuration for {shape}; widen the block")


def _defaults(variants: tuple[Variant, ...], values: Values, setbacks: Sequence[Setback]) -> Iterator[Config]:
    """The best first. One that is too large gives way to smaller ones, and then to the best without its launch."""
    for config in configs.ranked(variants, values):
        yield config
        setback = next((each for each in setbacks if each.config == config), None)
        if setback is None or setback.failure is None:
            continue
        variant = next(each for each in variants if each.name == config["variant"])
        if setback.failure.depends_on_configuration:
            yield from configs.smaller(variant, config, values)
        rest = tuple(_without(each, setback.launch) if each is variant else each for each in variants)
        yield from _defaults(rest, values, [each for each in setbacks if each is not setback])
        return


def _without(variant: Variant, launch: Launch | None) -> Variant:
    """A knob may decide whether the launch runs, as when it picks the schedule of an earlier stage."""
    if launch is None:
        return replace(variant, applies="False")
    fits, *others = variant.legal or ("True",)
    return replace(variant, legal=(f"({launch.programs}) == 0 and ({fits})", *others))
