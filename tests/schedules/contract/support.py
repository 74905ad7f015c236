"""Runs a product under configurations that take different paths."""

import re
from dataclasses import replace

from kdsl import reference
from kdsl.runtime import configs
from kdsl.runtime.internals.compiler import compile_request
from kdsl.runtime.internals.gpu import typical
from kdsl.runtime.targets import TARGETS
from tests.building import ROOT, on

TEXT = (ROOT / "tests/schedules/contract/products.kspec").read_text(encoding="utf-8")
HOPPER = typical(TARGETS["sm90"])

# Tiles divide none of them, and all are aligned for TMA.
SIZES = {"M": 40, "N": 48, "K": 192, "B": 2, "E": 3, "P": 45, "R": 8, "V": 40, "S": 5, "H": 3, "D": 16, "G": 2}
SIZES |= {"W": 16, "C": 24, "O": 24, "L": 24, "Z": 32, "I": 3, "J": 40}
OWN_SIZES = {
    "block_scaled_linear": {"K": 384, "N": 144},
    "either_way": {"K": 48},
    "scattered": {"S": 50},
    "shared_heads": {"B": 1, "R": 2, "M": 20, "N": 24},
    "convolution": {"W": 5, "C": 8},
    "causal_convolution": {"R": 3, "C": 7},
}
COPIED = {"tile": 32, "loads": "tma", "grid": "persistent", "pieces": 2, "swap": "no", "split": 1}
SPLIT = {"tile": 32, "loads": "pointers", "split": 3, "swap": "yes"}


def made_up(built, name, device, case=0, **values):
    kernel = built.program.kernel(name)
    small = reference.small_cases(kernel, case + 1)[case]
    sizes = {size: (SIZES | OWN_SIZES.get(name, {}))[size] for size in kernel.sizes}
    return on(device, reference.make_inputs(kernel, replace(small, values={**small.values, **sizes, **values})))


def configuration(trial, settings, variant="product"):
    """The default, with each setting that is legal. `tile` and `split` stand for all such knobs."""
    (variant,) = (each for each in trial.built.variants if each.name == variant)
    chosen = {}
    for knob in variant.knobs:
        value = settings.get(knob.name, settings.get(knob.name.partition(".")[0]))
        if value in knob.values:
            config = configs.with_defaults(variant, chosen | {knob.name: value}, trial.binding.known)
            chosen |= {knob.name: value} if configs.is_legal(variant, config, trial.binding.known) else {}
    return configs.nearest_legal(variant, chosen, trial.binding.known)


def on_hopper(trial, settings=None, variant="product"):
    """The launches of a configuration on an H100, and the first product's compiled kernel."""
    trial.binding = replace(trial.binding, gpu=HOPPER)
    program = trial.built.launches(trial.binding, configuration(trial, settings or {}, variant))
    step = next(each for each in program.steps if re.search(r"tl\.dot\(|warp_specialize", each.launch.function.src))
    return program, compile_request(step.request, HOPPER.target)
