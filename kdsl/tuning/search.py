"""Climbs from each variant's default towards its fastest configuration, a batch of neighbours at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from kdsl.runtime import configs
from kdsl.runtime.configs import Config
from kdsl.runtime.description import Variant
from kdsl.runtime.formula import Values

# Times for a batch of configurations, in order. One that failed takes for ever.
Measure = Callable[[Sequence[Config]], Sequence[float]]

_LEADERS = 2
_NOISE = 0.005
_MOST_CANDIDATES = 400
# A variant this much slower than the best is left, after one step of climbing and then after more.
_FIRST_MARGIN, _LATER_MARGIN = 3.0, 1.25


def search(
    variants: tuple[Variant, ...], values: Values, seeds: Iterable[Config], measure: Measure
) -> list[tuple[Config, float]]:
    """All that was tried, fastest first."""
    tried: dict[tuple[object, ...], tuple[Config, float]] = {}

    def run(batch: Iterable[Config]) -> None:
        fresh = {_key(config): config for config in batch if _key(config) not in tried}
        chosen = list(fresh.values())[: _MOST_CANDIDATES - len(tried)]
        tried.update((_key(config), (config, time)) for config, time in zip(chosen, measure(chosen), strict=True))

    def ranked(variant: Variant | None = None) -> list[tuple[Config, float]]:
        own = (pair for pair in tried.values() if variant is None or pair[0]["variant"] == variant.name)
        return sorted(own, key=lambda pair: pair[1])

    def bests() -> list[float]:
        return [min((time for _, time in ranked(variant)), default=math.inf) for variant in variants]

    def around(margin: float, leaders: int, steps: int) -> Iterator[Config]:
        for variant in variants:
            for config, time in ranked(variant)[:leaders]:
                if time <= margin * ranked()[0][1] or ranked()[0][1] == math.inf:
                    yield from (
                        each for each in _within(steps, variant, config) if configs.is_sensible(variant, each, values)
                    )

    defaults = (configs.variant_default(variant, values) for variant in variants)
    usable = (
        s for s in seeds if (v := configs.variant_of(s, variants)) is not None and configs.is_sensible(v, s, values)
    )
    run([*filter(None, defaults), *usable])
    run(around(_FIRST_MARGIN, 1, steps=1))
    steps = 1
    while steps <= 2:
        before = bests()
        run(around(_LATER_MARGIN, _LEADERS if steps == 1 else 1, steps))
        # Knobs such as a tile and the warps often have to move together, which a single step cannot find.
        steps = 1 if any(now < (1 - _NOISE) * then for now, then in zip(bests(), before, strict=True)) else steps + 1
    return ranked()


def _within(steps: int, variant: Variant, config: Config) -> Iterator[Config]:
    for each in configs.neighbours(variant, config):
        yield each
        if steps > 1:
            yield from _within(steps - 1, variant, each)


def _key(config: Config) -> tuple[object, ...]:
    return tuple(sorted(config.items()))
