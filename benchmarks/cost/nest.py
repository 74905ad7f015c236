"""The shapes that the loop nests' estimate is fitted to."""

import functools
import random
from dataclasses import replace

from benchmarks.cost.fit import Shape
from benchmarks.cost.subjects import Subject, Swept
from benchmarks.cost.sweep import Effort
from benchmarks.kernel_contest import ROOT
from kdsl.runtime import configs
from kdsl.runtime.configs import Config
from kdsl.tuning.jobs import program_of
from kdsl.tuning.space import Space

_SPEC = "benchmarks/cost/nest.kspec"
_DRAWS, _KEPT, _PLAUSIBLE = 400, 10, 1.5
_LEFT_AT_DEFAULTS = ("cache", "overlap", "order", "merge")


def _stock(kernel: str, size: str, widths: tuple[int, ...], rows: tuple[int, ...]) -> list[Subject]:
    return [Subject(kernel, {"M": count, size: width}) for width in widths for count in rows]


SUBJECTS = [
    *_stock("layer_norm", "N", (768, 5120), (8, 400, 20000)),
    *_stock("rms_norm", "N", (197, 7168, 50257), (16, 300, 1024)),
    *_stock("softmax", "N", (197,), (2364, 100000)),
    *_stock("softmax", "N", (16384, 32000, 50257, 128256), (4, 100, 512, 1024)),
    *_stock("act_and_mul", "N", (197, 2880), (8, 400, 3000, 10000)),
    *(Subject(each.name, spec=_SPEC) for each in program_of((ROOT / _SPEC,)).kernels),
    *_stock("rms_norm_backward", "N", (1024, 5120), (64, 1000, 10000)),
    *_stock("layer_norm_backward", "N", (768,), (1000, 20000)),
    *_stock("cross_entropy", "V", (32000, 50257, 151936), (4, 100, 1024)),
    *_stock("group_quant", "N", (2048,), (8, 400, 10000)),
]


def _extra(subject: Subject) -> list[Config]:
    """The same for all row counts of one width, so that they share their binaries."""
    places = (place for place, each in enumerate(SUBJECTS) if _without_rows(each) == _without_rows(subject))
    return _plausible(max(places))


def _without_rows(subject: Subject) -> Subject:
    return replace(subject, values={name: value for name, value in subject.values.items() if name != "M"})


@functools.cache
def _plausible(place: int) -> list[Config]:
    """Random configurations whose estimates are not far from the least."""
    shape, rng = Shape.of(Swept(SUBJECTS[place], "H100", "")), random.Random(place)
    space, rated = Space(shape.variants, shape.known), {}
    for drawn in filter(None, (space.draw(rng) for _ in range(_DRAWS))):
        partial = {name: value for name, value in drawn.items() if name not in _LEFT_AT_DEFAULTS}
        variant = configs.variant_of(partial, shape.variants)
        assert variant is not None
        rated[tuple(partial.items())] = configs.estimate(
            variant, configs.with_defaults(variant, partial, shape.known), shape.known
        )
    near = [dict(each) for each, time in rated.items() if time <= _PLAUSIBLE * min(rated.values())]
    return rng.sample(near, min(_KEPT, len(near)))


EFFORT = Effort(candidates=8, climbs=0, extra=_extra, checks=True)
