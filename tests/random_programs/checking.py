"""Builds one program, and checks it in the interpreter, on a GPU, or just through the compiler."""

import itertools
import random
import sys
import tempfile
import traceback
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.runtime.interpreter import InterpreterBuilder

from kdsl.runtime import configs
from kdsl.runtime.internals import gpu
from kdsl.runtime.internals.compiler import compile_request
from kdsl.runtime.targets import TARGETS
from kdsl.schedules import plan_kernel
from kdsl.tuning.results import describe_failure
from tests.assembly import assembly, early_writes, stray_descriptors
from tests.building import build_text
from tests.random_programs import configurations
from tests.random_programs.inputs import StridedTrial
from tests.schedules.exercising import watched, wide

_MOST_CONFIGURATIONS = 2
_MOST_OPERATIONS = 3000  # about a second


@dataclass
class Outcome:
    schedule: str = "none"  # that the kernel landed on
    configs: list = field(default_factory=list)  # that were tried; a fault is the last one's
    fault: str | None = None  # one line, and then the details


def check(program, device):
    """`device` is "cpu", "cuda", or a target such as "sm90" to compile for."""
    outcome, modules = Outcome(), set(sys.modules)
    with tempfile.TemporaryDirectory(prefix="kdsl-") as folder:
        try:
            outcome.fault = _fault(program, device, Path(folder), outcome)
        except Exception as failure:
            outcome.fault = f"{describe_failure(failure)}\n{traceback.format_exc()}"
    for name in set(sys.modules) - modules:
        if name.startswith("kdsl_package_"):
            del sys.modules[name]
    return outcome


def _fault(program, device, folder, outcome):
    built, rng = build_text(program.text, folder), random.Random(program.seed)
    outcome.schedule = plan_kernel(built.program.kernel("random")).schedule
    described = _described(device, rng)
    with mock.patch.object(gpu, "describe", lambda _: described), wide(program.wide), watched(device):
        trial = StridedTrial(program, built, "cuda" if device == "cuda" else "cpu")
        if device == "cpu":
            return _interpreted(trial, rng, outcome)
        outcome.configs.append(config := configurations.to_compile(trial, rng))
        if device == "cuda":
            return _on_the_gpu(trial, config, outcome)
        for step in trial.built.launches(trial.binding, config).steps:
            compiled = compile_request(step.request, described.target)
            if device == "sm90" and (fault := _misassembly(assembly(compiled))):
                return fault
    return None


def _misassembly(lines):
    faults = [f"a running dot's registers are overwritten by {each}" for each in early_writes(lines)]
    faults += [f"a descriptor is made from other values in {each}" for each in stray_descriptors(lines)]
    return next(iter(faults), None)


def _described(device, rng):
    """With few multiprocessors, a small shape takes several waves, as a large one does on the real number."""
    real = gpu.typical(TARGETS[device]) if device in TARGETS else gpu.describe(torch.empty(0, device=device).device)
    return replace(real, multiprocessors=rng.choice((real.multiprocessors, 2, 3, 5)))


def _interpreted(trial, rng, outcome):
    """A configuration that takes too long is given up, and if all do, the default runs however long it takes."""
    for config in configurations.to_interpret(trial, rng):
        outcome.configs.append(config)
        try:
            with _at_most(_MOST_OPERATIONS):
                if (mismatch := trial.mismatch(config)) is not None:
                    return mismatch
        except _TooLong:
            outcome.configs.pop()
        if len(outcome.configs) == _MOST_CONFIGURATIONS:
            break
    if outcome.configs:
        return None
    outcome.configs.append(config := configs.default_config(trial.built.variants, trial.binding.known))
    return trial.mismatch(config)


class _TooLong(Exception):
    pass


def _at_most(operations):
    plain, counter = InterpreterBuilder.binary_op, itertools.count()

    def counted(*arguments):
        if next(counter) > operations:
            raise _TooLong
        return plain(*arguments)

    return mock.patch.object(InterpreterBuilder, "binary_op", counted)


def _on_the_gpu(trial, config, outcome):
    """Legality goes by an estimate of the shared memory, so a configuration may have to shrink, as in a call."""
    variant = configs.variant_of(config, trial.built.variants)
    for smaller in configs.smaller(variant, config, trial.binding.known):
        try:
            return trial.mismatch(config)
        except triton.OutOfResources:
            config = outcome.configs[-1] = dict(smaller)
    return trial.mismatch(config)
