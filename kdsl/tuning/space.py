"""The configurations worth trying for one call: every variant times its knobs, less what an estimate rules out."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace

from kdsl.runtime import configs, formula
from kdsl.runtime.choice import refuse_old_gpu
from kdsl.runtime.configs import Config
from kdsl.runtime.description import Value, Variant
from kdsl.runtime.internals.gpu import Device
from kdsl.runtime.launches import target_knobs

_DRAWS = 50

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
        self._admitted: dict[Key, bool] = {}
        default = configs.default_config(variants, values)
        self.default = default and self.adapted(default)
        others = (self.adapted(config) for each in variants if (config := configs.variant_default(each, values)))
        self.defaults = list({key_of(each): each for each in (self.default, *others) if each is not None}.values())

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
            yield from self._completions(self._variant(default), {"variant": default["variant"]})

    def _completions(self, variant: Variant, partial: dict[str, Value]) -> Iterator[Config]:
        """Drops a choice as soon as a condition has all its knobs and fails."""
        if len(partial) > len(variant.knobs):
            yield partial
            return
        knob = variant.knobs[len(partial) - 1]
        for value in knob.values:
            if configs.may_be_sensible(variant, longer := {**partial, knob.name: value}, self._values):
                yield from self._completions(variant, longer)

    def draw(self, rng: random.Random) -> Config | None:
        variant = self._variant(rng.choice(self.defaults))
        for _ in range(_DRAWS):
            config: dict[str, Value] = {"variant": variant.name}
            for knob in variant.knobs:
                shuffled = ({**config, knob.name: value} for value in rng.sample(knob.values, len(knob.values)))
                config = next((each for each in shuffled if configs.may_be_sensible(variant, each, self._values)), {})
                if not config:
                    break
            else:
                return config
        return None

    def neighbours(self, config: Config) -> list[Config]:
        return [each for each in configs.neighbours(self._variant(config), config) if each in self]

    def wander(self, config: Config, steps: int, rng: random.Random) -> Config | None:
        """Knobs such as a tile and the warps often have to move together, through settings that make no sense."""
        for _ in range(steps):
            config = rng.choice([*configs.neighbours(self._variant(config), config)] or [config])
        return config if config in self else None

    def features(self, config: Config) -> dict[str, float]:
        """Counts as logarithms, names as flags, and what the knobs make of a thread's and the grid's work."""
        key = key_of(config)
        if key not in self._features:
            variant = self._variant(config)
            known = configs.with_knobs(variant, config, self._values)
            counts = {name: value for name, value in config.items() if isinstance(value, int)}
            counts |= {name: known[name] for name in dict(variant.terms)}
            counts["programs"] = formula.evaluate(variant.launches[0].programs, known)
            found = {name: math.log2(max(count, 1)) for name, count in counts.items()}
            found |= {f"{name} per warp": found[name] - found.get("warps", 0) for name in dict(variant.terms)}
            self._features[key] = found | {
                f"{name}={value}": 1.0 for name, value in config.items() if isinstance(value, str)
            }
        return self._features[key]

    def _variant(self, config: Config) -> Variant:
        return self._variants[str(config["variant"])]
