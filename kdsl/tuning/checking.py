"""Every variant of a kernel against the reference."""

from collections.abc import Iterator

from kdsl.runtime import configs
from kdsl.runtime.configs import Config
from kdsl.runtime.description import Variant
from kdsl.runtime.formula import Values
from kdsl.tuning.results import describe_failure
from kdsl.tuning.trial import Trial

_LAYOUT_CHOICES = ("order", "loads", "swap", "grid", "pieces")


def usual_configs(variants: tuple[Variant, ...], values: Values) -> Iterator[Config]:
    """Each variant's default, and then other layouts and smaller tiles, so that even a small shape has a tail."""
    for variant in variants:
        if (default := configs.variant_default(variant, values)) is not None:
            finer = _finer(variant, default, values)
            yield from [default] if finer == default else [default, finer]


def fault_of(trial: Trial, config: Config) -> str | None:
    trial.expected  # noqa: B018 (a fault in the made-up inputs is not the kernel's)
    try:
        return trial.mismatch(config)
    except Exception as failure:  # whatever Triton raises, this configuration cannot be used
        return describe_failure(failure)


def _finer(variant: Variant, config: Config, values: Values) -> Config:
    for knob in variant.knobs:
        at = knob.values.index(config[knob.name])
        if knob.name in _LAYOUT_CHOICES:
            at = (at + 1) % len(knob.values)
        else:
            step = -1 if knob.name.startswith("tile.") else 1 if knob.name.startswith("split.") else 0
            at = min(max(at + step, 0), len(knob.values) - 1)
        if configs.is_legal(variant, changed := {**config, knob.name: knob.values[at]}, values):
            config = changed
    return config
