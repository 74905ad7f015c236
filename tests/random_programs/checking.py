"""Builds one program, and checks it in the interpreter, on a GPU, or just through the compiler."""

import contextlib
import functools
import itertools
import random
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.runtime.interpreter import InterpreterBuilder

from kdsl.diagnostics import SpecError
from kdsl.package import render_package, write_package
from kdsl.runtime import configs
from kdsl.runtime.internals import gpu
from kdsl.runtime.internals.compiler import compile_request
from kdsl.runtime.targets import TARGETS
from kdsl.schedules import plan_kernel
from kdsl.semantics import load_text
from kdsl.tuning.packages import built_kernel
from kdsl.tuning.results import describe_failure
from tests.assembly import assembly, early_writes, stray_descriptors, unset_operands
from tests.ir.functions import verifying
from tests.random_programs import configurations
from tests.random_programs.crossing import crossings
from tests.random_programs.inputs import StridedTrial
from tests.schedules.exercising import watched, wide

_MOST_CONFIGURATIONS = 3
_MOST_OPERATIONS = 3000  # about a second


@dataclass
class Outcome:
    schedule: str = "none"  # that the kernel landed on
    offered: set = field(default_factory=set)  # that one, and those of its other plans
    configs: list = field(default_factory=list)  # that were tried; a fault is the last one's
    fault: str | None = None  # one line, and then the details
    crossed: tuple | None = None  # a threshold's condition, and 0 or 1 for the side below or above it
    program: object = None  # with the sizes that it ran on
    is_refused: bool = False  # its inputs break a promise, so the call must fail
    seconds: float = 0  # of one core


def check(program, device):
    """`device` is "cpu", "cuda", or a target such as "sm90" to compile for."""
    outcome, modules, start = Outcome(program=program), set(sys.modules), time.process_time()
    with tempfile.TemporaryDirectory(prefix="kdsl-") as folder:
        try:
            outcome.fault = _fault(program, device, Path(folder), outcome)
        except Exception as failure:
            outcome.fault = f"{describe_failure(failure)}\n{traceback.format_exc()}"
    for name in set(sys.modules) - modules:
        if name.startswith("kdsl_package_"):
            del sys.modules[name]
    outcome.seconds = time.process_time() - start
    return outcome


def _fault(program, device, folder, outcome):
    loaded, planner, rng = load_text(program.text), functools.cache(plan_kernel), random.Random(program.seed)
    kernel = loaded.kernel("random")
    outcome.schedule = planner(kernel).schedule
    outcome.offered = {outcome.schedule, *(each.schedule for each in planner(kernel).variants)}
    with verifying():
        write_package(render_package(loaded, planner=planner), folder)
    described = _described(device, rng)
    with mock.patch.object(gpu, "describe", lambda _: described), wide(program.wide), watched(device):
        trial = _trial(program, kernel, built_kernel(folder, "random"), described, device, outcome)
        if device == "cpu":
            outcome.is_refused = trial.broken_promise is not None
            return _interpreted(trial, rng, outcome)
        outcome.configs.append(config := configurations.to_compile(trial, rng))
        if device == "cuda":
            return _on_the_gpu(trial, config, outcome)
        for step in trial.built.launches(trial.binding, config).steps:
            compiled = compile_request(step.request, described.target)
            if device == "sm90" and (fault := _misassembly(assembly(compiled))):
                return fault
    return None


def _trial(program, kernel, built, described, device, outcome):
    """Sizes that are moved may leave no legal inputs, as with more rows than there are slots for them."""
    program = replace(program, spoils=program.spoils and device == "cpu")  # a failed check ends a GPU's context
    where, rng = "cuda" if device == "cuda" else "cpu", random.Random(program.seed + 1)
    for moved, *crossed in itertools.islice(crossings(program, kernel, built, described, rng), 3):
        with contextlib.suppress(SpecError):
            trial = StridedTrial(moved, kernel, built, where)
            trial.broken_promise or trial.expected  # noqa: B018
            outcome.program, outcome.crossed = moved, tuple(crossed)
            return trial
    return StridedTrial(program, kernel, built, where)


def _misassembly(lines):
    faults = [f"a running dot's registers are overwritten by {each}" for each in early_writes(lines)]
    faults += [f"a descriptor is made from other values in {each}" for each in stray_descriptors(lines)]
    faults += [f"an operand's register is never set for {each}" for each in unset_operands(lines)]
    return next(iter(faults), None)


def _described(device, rng):
    """With few SMs, a small shape takes several waves, as a large one does on the real number.

    Likewise with a small usual tile, launches that have no knobs take several tiles in the interpreter.
    """
    real = gpu.typical(TARGETS[device]) if device in TARGETS else gpu.describe(torch.empty(0, device=device).device)
    tile = rng.choice((real.tile, 2048, 256)) if device == "cpu" else real.tile
    return replace(real, tile=tile, sms=rng.choice((real.sms, 2, 3, 5)))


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
    known = trial.binding.known | configurations.LARGE_TILES
    outcome.configs.append(config := configs.default_config(trial.built.variants, known))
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
