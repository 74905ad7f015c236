"""A contest of one generated kernel, on one of its workloads."""

import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import kdsl
from benchmarks import entries
from benchmarks.contest import OURS, TUNED, Call, Contender, Contest, Inputs, WrongResult, as_tensors
from benchmarks.results import fastest_of_families
from kdsl import reference, semantics
from kdsl.cost.roofline import traffic_of
from kdsl.diagnostics import SpecError
from kdsl.runtime import places, tables
from kdsl.runtime.choice import pinned_choice
from kdsl.runtime.configs import Config
from kdsl.semantics import Kernel
from kdsl.semantics.kernel import Value
from kdsl.tuning import timing
from kdsl.tuning.checking import fault_of
from kdsl.tuning.keys import problem_of
from kdsl.tuning.packages import built_kernel, import_package
from kdsl.tuning.store import Comparison, Store
from kdsl.tuning.trial import Trial

ROOT = Path(__file__).parent.parent
STOCK = ROOT / "generated"


@functools.cache
def stock_program() -> semantics.Program:
    return semantics.load_files(sorted(STOCK.glob("specs/*.kspec")))


@functools.cache
def package_of(*specs: Path) -> Path:
    return Path(kdsl.load(*specs).__file__ or "").parent


def caption(kernel: Kernel, workload: semantics.Case) -> str:
    sizes = (f"{name}={workload.values[name]}" for name in kernel.sizes)
    return " ".join([f"`{kernel.name}`", *sizes]) + " fast" * bool(workload.values.get("fast"))


def resized(workload: semantics.Case, **values: Value) -> semantics.Case:
    return replace(workload, values={**workload.values, **values})


class KernelContest(Contest):
    def __init__(
        self,
        kernel: Kernel,
        workload: semantics.Case,
        device: str,
        peers: Mapping[str, Contender] = MappingProxyType({}),
        package: Path = STOCK,
    ) -> None:
        inputs, function = (
            reference.make_inputs(kernel, workload, device),
            getattr(import_package(package), kernel.name),
        )
        super().__init__(device, inputs, {OURS: by_keyword(kernel, function), **peers})
        self.peers = tuple(peers)
        self.trial = Trial(kernel, built_kernel(package, kernel.name), inputs)
        self.work = traffic_of(kernel, workload)
        self.configs = {OURS: kdsl.which(function, **inputs).config}
        self._workload, self._package, self._has_entry = workload, package, False

    def enter(self, name: str, config: Config) -> None:
        """Adds the same kernel with another configuration."""
        self.configs[name] = config
        compiled = functools.cache(lambda: self.trial.built.prepare(self.trial.binding, config))

        def function(**inputs: Any) -> Any:
            return compiled()(*self.trial.arrange(inputs)[:2])

        self.contenders[name] = by_keyword(self.trial.kernel, function)

    def enter_tuned(self, found: Config | None) -> None:
        built, binding = self.trial.built, self.trial.binding
        path = tables.table_path(places.folder_to_write(self._package), binding.gpu.name)
        listed = (each for each in entries.read([path], built.name) if entries.distance(each, self._workload) == 0)
        if found is None and (entry := next(listed, None)):
            self._has_entry = True
            choice = pinned_choice(entry.config, built.variants, binding)  # the code may have changed since
            found = choice.config if choice else self.configs[OURS]
        if found == self.configs[OURS]:
            self.configs[TUNED] = self.configs[OURS]
        elif found is not None:
            self.enter(TUNED, found)

    def race(self) -> dict[str, float]:
        """A tuner keeps the default unless it finds better."""
        times = super().race()
        if TUNED in self.configs and TUNED not in self.not_run:
            times[TUNED] = min(times.get(TUNED, math.inf), times[OURS])
        return times

    def fresh_inputs(self) -> Inputs:
        return {**self.inputs, **{name: self.inputs[name].clone() for name in _inouts(self.trial.kernel)}}

    def input_sets(self) -> Sequence[Inputs]:
        return timing.input_sets(self.inputs, self.work.read)

    def check(self) -> None:
        for name, config in self.configs.items():
            if name in self.contenders and (fault := fault_of(self.trial, config)) is not None:
                raise WrongResult(f"{name}, with {config}: {fault}")

    def figures(self) -> dict[str, str]:
        return {"Variant": f"`{self.configs[OURS]['variant']}`"}

    def keep(self, times: Mapping[str, float], store: Path, out: Path | None) -> None:
        peers = fastest_of_families({name: times[name] for name in self.peers if name in times})
        best = TUNED if times.get(TUNED, math.inf) < times[OURS] else OURS
        keep_comparisons(self.trial, times[best], peers, store)
        if out is not None and self._has_entry and self._package == STOCK:
            entries.add(out, self.trial, self.configs[best], times[best])


def by_keyword(kernel: Kernel, function: Callable[..., Any]) -> Contender:
    """For a function that takes the kernel's arguments. Its results are its outputs, then the inouts."""

    def contender(inputs: Inputs) -> Call:
        return lambda: [*as_tensors(function(**inputs)), *(inputs[name] for name in _inouts(kernel))]

    return contender


def _inouts(kernel: Kernel) -> list[str]:
    return [each.name for each in kernel.inputs if each.role == "inout"]


def keep_comparisons(trial: Trial, ours: float, peers: Mapping[str, float], store: Path) -> None:
    """Puts microseconds from one race where `kdsl report` finds them."""
    comparisons = (Comparison(name, taken, ours) for name, taken in peers.items())
    try:
        with closing(Store(store)) as opened:
            opened.add_comparison(problem_of(trial.built, trial.binding), *comparisons)
    except SpecError as failure:  # the caller still has its times
        print(failure, file=sys.stderr)
