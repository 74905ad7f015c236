"""Every variant of a kernel against the reference."""

from collections.abc import Iterator
from dataclasses import dataclass

from kdsl.runtime import configs
from kdsl.runtime.configs import Config
from kdsl.runtime.description import Variant
from kdsl.runtime.formula import Values
from kdsl.tuning.results import describe_failure
from kdsl.tuning.trial import Trial


@dataclass(frozen=True)
class Outcome:
    config: Config
    fault: str | None


def check_variants(trial: Trial) -> Iterator[Outcome]:
    """Each variant's default, and the same with smaller tiles, so that even a small shape has several and a tail."""
    values = trial.binding.known
    for variant in trial.built.variants:
        default = configs.variant_default(variant, values)
        if default is not None:
            finer = _finer(variant, default, values)
            for config in [default] if finer == default else [default, finer]:
                yield Outcome(config, fault_of(trial, config))


def fault_of(trial: Trial, config: Config) -> str | None:
    trial.expected  # noqa: B018 (a fault in the made-up inputs is not the kernel's)
    try:
        return trial.mismatch(config)
    except Exception as failure:  # whatever Triton raises, this configuration cannot be used
        return describe_failure(failure)


def _finer(variant: Variant, config: Config, values: Values) -> Config:
    for knob in variant.knobs:
        step = (
            -1 if knob.name.startswith("tile.") else 1 if knob.name.startswith("split.") or knob.name == "order" else 0
        )
        step -= knob.name == "loads"  # from the copy engine to pointers
        at = min(max(knob.values.index(config[knob.name]) + step, 0), len(knob.values) - 1)
        if configs.is_legal(variant, changed := {**config, knob.name: knob.values[at]}, values):
            config = changed
    return config
