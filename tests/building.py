"""Builds specs, and runs what comes out."""

import functools
import textwrap
from collections import namedtuple
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import triton

from kdsl.gradients import with_gradients
from kdsl.package import render_package, write_package
from kdsl.runtime import configs, tables
from kdsl.runtime.internals.compiler import compile_request
from kdsl.runtime.internals.gpu import typical
from kdsl.runtime.kernel import Kernel, kernel_of
from kdsl.runtime.launches import plan_launches
from kdsl.runtime.targets import TARGETS
from kdsl.semantics import Program, load_files, load_text
from kdsl.semantics.names import python_name
from kdsl.tuning.checking import fault_of, usual_configs
from kdsl.tuning.packages import import_package
from kdsl.tuning.trial import Trial
from tests.targets import nvidia_target

ROOT = Path(__file__).parent.parent
H100 = typical(TARGETS["sm90"]).values


@dataclass(frozen=True)
class Built:
    program: Program
    folder: Path

    @property
    def module(self):
        return import_package(self.folder)

    def trial(self, name, inputs):
        return Trial(self.program.kernel(name), kernel_of(getattr(self.module, python_name(name))), inputs)

    def check(self, name, inputs):
        """Every variant against the reference. Returns the variants' names."""
        outcomes = list(check_variants(self.trial(name, inputs)))
        assert outcomes
        assert [each for each in outcomes if each.fault is not None] == []
        return list(dict.fromkeys(each.config["variant"] for each in outcomes))

    def results(self, name, inputs):
        """What each variant, with two sizes of tile, leaves in the outputs and inouts."""
        trial = self.trial(name, inputs)
        return [trial.run(outcome.config) for outcome in check_variants(trial)]

    def compile(self, name, inputs):
        """Compiles each variant's H100 default, since the interpreter accepts code that the compiler does not."""
        trial = self.trial(name, inputs)
        values = trial.binding.known | H100
        compiled = []
        for variant in trial.built.variants:
            if (config := configs.variant_default(variant, values)) is not None:
                steps = plan_launches(trial.built.signature, trial.binding, variant, config, values).steps
                compiled += [compile_request(step.request, nvidia_target(90)) for step in steps]
        return compiled


def build_text(text, folder):
    program = with_gradients(load_text(textwrap.dedent(text)))
    write_package(render_package(program), folder)
    return Built(program, folder)


class _Committed(Built):
    @functools.cached_property
    def module(self):
        """Importing hashes every file, and these do not change."""
        return import_package(self.folder)


@functools.cache
def stock():
    """The committed package."""
    return _Committed(load_files(sorted((ROOT / "specs").glob("*.kspec"))), ROOT / "generated")


def table_entry(built, binding, config=None, **changes):
    """As tuning this call would leave it. With no `config`, the winner is what the call gets now."""
    winner = dict(config or built.choose(binding).config)
    digest = built.digests.get(winner["variant"], "")
    return replace(tables.Entry(built.shape(binding), winner, 1.0, digest, triton.__version__), **changes)


def on(device, inputs):
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}


def failing(monkeypatch, failure, when):
    """The list of configurations that calls go on to try."""
    plain, tried = Kernel.prepare, []

    def prepare(kernel, binding, config):
        tried.append(config)
        if when(config):
            raise failure
        return plain(kernel, binding, config)

    monkeypatch.setattr(Kernel, "prepare", prepare)
    return tried


Outcome = namedtuple("Outcome", ["config", "fault"])


def check_variants(trial):
    for config in usual_configs(trial.built.variants, trial.binding.known):
        yield Outcome(config, fault_of(trial, config))
