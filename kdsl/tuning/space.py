"""The configurations worth trying for one call: every variant times its knobs, less those that make no sense.

The stages of a plan add their times, so only one stage's knobs vary at a time.
"""

import contextlib
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kdsl.runtime import configs, formula
from kdsl.runtime.choice import refuse_old_gpu
from kdsl.runtime.configs import Config
from kdsl.runtime.description import Knob, Value, Variant
from kdsl.runtime.internals.gpu import Device
from kdsl.runtime.launches import target_knobs

_DRAWS = 50
_OF_THE_ESTIMATE = ("estimate.", "fitted.")  # terms that it sums up, and that would drown out the knobs as features

Key = tuple[tuple[str, Value], ...]


def key_of(config: Config) -> Key:
    return tuple(sorted(config.items()))


class Space:
    def __init__(self, variants: tuple[Variant, ...], values: formula.Values, device: Device | None = None) -> None:
        if device is not None:
            refuse_old_gpu(variants, device)
        self._values = values
        self._added = {variant.name: target_knobs(variant, device) if device else () for variant in variants}
        self._variants = {each.name: replace(each, knobs=each.knobs + self._added[each.name]) for each in variants}
        self._features: dict[Key, dict[str, float]] = {}
        self._estimates: dict[Key, float] = {}
        self._candidates: dict[Value, list[Config]] = {}
        self._admitted: dict[Key, bool] = {}
        default = configs.default_config(variants, values)
        self.default = default and self.adapted(default)
        others = (self.adapted(config) for each in variants if (config := configs.variant_default(each, values)))
        ordered = (self.default, *sorted(others, key=self.estimate))
        self.defaults = list({key_of(each): each for each in ordered if each is not None}.values())

    def estimate(self, config: Config) -> float:
        """Microseconds, or infinity if the variant has no estimate."""
        if (key := key_of(config)) not in self._estimates:
            self._estimates[key] = configs.estimate(self._variant(config), config, self._values)
        return self._estimates[key]

    def candidates(self, config: Config) -> list[Config]:
        """Those that an untuned call weighs for this one's variant, from the least estimate up."""
        if config["variant"] not in self._candidates:
            found = map(self.adapted, configs.candidates(self._variant(config), self._values))
            self._candidates[config["variant"]] = sorted(filter(self.__contains__, found), key=self.estimate)
        return self._candidates[config["variant"]]

    def adapted(self, config: Config) -> Config:
        """In the knobs' own order, with those that this GPU adds and without another's."""
        if (variant := self._variants.get(str(config.get("variant")))) is None:
            return config
        known = {knob.name: formula.evaluate(knob.default, {}) for knob in self._added[variant.name]} | dict(config)
        return {name: known[name] for name in ("variant", *(knob.name for knob in variant.knobs)) if name in known}

    def __contains__(self, config: Config) -> bool:
        key = key_of(config)
        if key not in self._admitted:
            variant = self._variants.get(str(config.get("variant")))
            exact = variant is not None and len(config) == 1 + len(variant.knobs)
            sensible = exact and variant is not None and configs.is_sensible(variant, config, self._values)
            self._admitted[key] = sensible or config in self.defaults
        return self._admitted[key]

    def __iter__(self) -> Iterator[Config]:
        for default in self.defaults:
            for at, knobs in enumerate(_stages(self._variant(default))):
                varied = map(self.adapted, self._completions(_without(default, knobs), knobs))
                yield from (each for each in varied if not at or each != default)

    def _completions(self, partial: Config, knobs: Sequence[Knob]) -> Iterator[Config]:
        """Drops a choice as soon as a condition has all its knobs and fails."""
        if not knobs:
            yield partial
            return
        for value in knobs[0].values:
            if self._may_be_sensible(longer := {**partial, knobs[0].name: value}):
                yield from self._completions(longer, knobs[1:])

    def _may_be_sensible(self, partial: Config) -> bool:
        return configs.may_be_sensible(self._variant(partial), partial, self._values)

    def draw(self, rng: random.Random, among: Sequence[Config] = ()) -> Config | None:
        """At random from a variant, or from one of those whose defaults are given."""
        default = rng.choice(among or self.defaults)
        knobs = rng.choice(_stages(self._variant(default)))
        for _ in range(_DRAWS):
            config = _without(default, knobs)
            for knob in knobs:
                shuffled = ({**config, knob.name: value} for value in rng.sample(knob.values, len(knob.values)))
                if not (config := next(filter(self._may_be_sensible, shuffled), {})):
                    break
            else:
                return self.adapted(config)
        return None

    def neighbours(self, config: Config) -> list[Config]:
        return [each for each in configs.neighbours(self._variant(config), config) if each in self]

    def crossed(self, config: Config, donor: Config) -> list[Config]:
        """With one stage's knobs from another of its variant. A stage's own variant cannot change without the rest."""
        stages = _stages(self._variant(config))
        mixed = ({**config, **{knob.name: donor[knob.name] for knob in knobs}} for knobs in stages)
        return [each for each in mixed if each != config and each in self]

    def wander(self, config: Config, steps: int, rng: random.Random) -> Config | None:
        """Knobs such as a tile and the warps often have to move together, through settings that make no sense."""
        for _ in range(steps):
            config = rng.choice([*configs.neighbours(self._variant(config), config)] or [config])
        return config if config in self else None

    def features(self, config: Config) -> dict[str, float]:
        """The estimate and counts as logarithms, names as flags, and what the knobs make of a thread's work."""
        key = key_of(config)
        if key not in self._features:
            counts = {name: value for name, value in config.items() if isinstance(value, int)}
            terms = self._terms(config)
            found = {name: math.log2(max(count, 1)) for name, count in (counts | terms).items()}
            found |= {f"{name} per warp": found[name] - found.get("warps", 0) for name in terms}
            found |= {f"{name}={value}": 1.0 for name, value in config.items() if isinstance(value, str)}
            if 0 < (estimate := self.estimate(config)) < math.inf:
                found["estimate"] = math.log2(estimate)
            self._features[key] = found
        return self._features[key]

    def _terms(self, config: Config) -> dict[str, float]:
        """The last stage's terms that are numbers, and the programs of the largest launch."""
        variant = self._variant(config)
        known, found = configs.with_knobs(variant, config, self._values), dict[str, float]()
        for name in variant.term_formulas:
            if not name.startswith(_OF_THE_ESTIMATE) and not name.rpartition("_")[2].isdigit():
                with contextlib.suppress(
                    ArithmeticError, ValueError, TypeError, KeyError
                ):  # this call has no use for it
                    found[name] = float(known[name])
        found["programs"] = max(formula.evaluate(launch.programs, known) for launch in variant.launches)
        return {name: value for name, value in found.items() if math.isfinite(value)}

    def _variant(self, config: Config) -> Variant:
        return self._variants[str(config["variant"])]


def _stages(variant: Variant) -> list[list[Knob]]:
    """Its knobs, by the launches that they steer."""
    groups: dict[str, list[Knob]] = {}
    for knob in variant.knobs:
        groups.setdefault(knob.group, []).append(knob)
    return list(groups.values()) or [[]]


def _without(config: Config, knobs: Sequence[Knob]) -> dict[str, Value]:
    names = {knob.name for knob in knobs}
    return {name: value for name, value in config.items() if name not in names}
