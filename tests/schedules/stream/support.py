"""Runs a stream under configurations that take different paths."""

from dataclasses import replace

from kdsl import reference
from kdsl.runtime import configs
from tests.building import on

SIZES = {"B": 2, "G": 2, "R": 3, "H": 4, "I": 37, "J": 53, "N": 45, "L": 58, "D": 24, "E": 40, "F": 16}
SIZES |= {"S": 12, "W": 5, "P": 11}
SMALL_TILES = {"tile": 16, "loads": "pointers", "group": 1, "empty": "compute"}
SPLIT = {"tile": 16, "split": 3}


def made_up(kernel, device, case=0, **values):
    small = reference.small_cases(kernel, case + 1)[case]
    sizes = {name: SIZES[name] for name in kernel.sizes if name in SIZES}
    return on(device, reference.make_inputs(kernel, replace(small, values={**small.values, **sizes, **values})))


def configuration(trial, variant, settings):
    """The default, with each setting that is legal. `tile` and `split` stand for all such knobs."""
    (variant,) = (each for each in trial.built.variants if each.name == variant)
    config = configs.variant_default(variant, trial.binding.known)
    assert config is not None
    for knob in variant.knobs:
        changed = {**config, knob.name: settings.get(knob.name, settings.get(knob.name.partition(".")[0]))}
        config = changed if configs.is_legal(variant, changed, trial.binding.known) else config
    return config


def portable_configurations(trial):
    return [configuration(trial, "stream", each) for each in ({}, SMALL_TILES, SPLIT)]
