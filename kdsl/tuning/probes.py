"""All that `kdsl check` runs for one kernel, and what it must leave out."""

import copy
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from kdsl import reference, runtime
from kdsl.diagnostics import SpecError
from kdsl.reference.cases import changed, labelled
from kdsl.reference.scalars import defaults_of, with_other_scalars
from kdsl.runtime import configs
from kdsl.runtime.binding import Binding
from kdsl.runtime.configs import Config
from kdsl.runtime.description import Variant
from kdsl.runtime.internals import gpu
from kdsl.runtime.internals.compiler import depends_on_configuration
from kdsl.runtime.targets import TARGETS
from kdsl.schedules.plan import Plan
from kdsl.semantics import Case, Kernel
from kdsl.tuning.checking import fault_of, usual_configs
from kdsl.tuning.coverage import Run, covering_runs, with_few_rows, with_round_sizes, with_several_tiles
from kdsl.tuning.results import describe_failure
from kdsl.tuning.thresholds import Calls, transposed
from kdsl.tuning.trial import Trial

# The elements of all tensors, the points of a domain, and the programs of all launches. Each takes a few seconds.
_MOST_INTERPRETED, _MOST_ON_A_GPU = (2**22, 2**24, 512), (2**26, 2**32, 2**24)
# On so small a GPU, a small call takes several waves of programs, and several tiles where there is no knob for them.
_SMS, _TILE = 3, 512
# Any other loop nest may rely on its condition, as `flat` does on contiguous tensors.
_FALLBACKS = {"looped", "snapshot"}


class Probes:
    def __init__(self, plan: Plan, built: runtime.Kernel, device: str, is_quick: bool = False) -> None:
        """With `is_quick`, it runs only the small cases."""
        self.kernel, self._device, self._is_interpreted = plan.kernel, device, device == "cpu"
        real = gpu.describe(torch.empty(0, device=device).device)
        self._gpu = replace(real, sms=_SMS, tile=_TILE) if self._is_interpreted else real
        # Defaults keep the interpreter's large tiles, since its cost is by the tile.
        self._strict = Calls(self.kernel, built, replace(self._gpu, tile=real.tile))
        self._calls = Calls(self.kernel, _with_general_everywhere(plan, built), self._strict.device)
        self._variants = [each for each in self._calls.built.variants if each.is_portable or not self._is_interpreted]
        self._varied: dict[str, Case] = {}
        self.omissions: list[str] = []  # what is not run, and why
        first, *others = self._small = reference.small_cases(self.kernel)
        self.small_cases = [first, *map(self._with_other_scalars, others)]
        self._least = [with_few_rows(self._calls, each) for each in self._small]
        self._workloads = () if self._is_interpreted or is_quick else self.kernel.cases
        self._own = [*self.small_cases, *self._workloads]
        self.runs = list(self._usual_runs())
        if not is_quick:
            self.runs += [*self._tiled_runs(), *self._threshold_runs()]
            self._note_what_is_left()

    def outcomes(self, runs: list[Run]) -> Iterator[tuple[Run, str | None]]:
        """Each run of one case, with its fault. A case that was worked out here may have no legal inputs."""
        case = runs[0].case
        try:
            inputs = reference.make_inputs(self.kernel, case, self._device)
            expected = reference.expect(self.kernel, inputs)
        except SpecError as failure:
            if any(case is each for each in self._own):
                raise
            if all(case.values[name] for name in self.kernel.sizes):
                self.omissions.append(f"{case.label}, since {failure.diagnostics[0].message}")
            return
        for run in runs:
            built = _wide(self._calls.built) if run.is_wide else self._calls.built
            trial = _TrialOn(self._gpu, self.kernel, built, inputs)
            trial.expected = expected
            if (refusal := self._refusal(trial, run)) is not None:
                self.omissions.append(f"one configuration of {run.config['variant']}, for which Triton gives {refusal}")
            else:
                yield run, fault_of(trial, run.config)

    def by_case(self) -> list[list[Run]]:
        grouped: dict[str, list[Run]] = {}
        for run in self.runs:
            if run not in (runs := grouped.setdefault(run.case.label, [])):
                runs.append(run)
        return list(grouped.values())

    def to_compile(self) -> Iterator[tuple[Variant, Binding | None]]:
        """The variants that need a kind of GPU that is not here, each with a call on an H100 that it serves."""
        calls = Calls(self.kernel, self._calls.built, gpu.typical(TARGETS["sm90"]))
        for variant in calls.built.variants:
            if not variant.is_portable and not self._has_run(variant):
                case = next(filter(None, (calls.served_by(variant, each) for each in self._small)), None)
                yield variant, None if case is None else calls.binding(case)

    def _usual_runs(self) -> Iterator[Run]:
        for case in (*map(self._with_other_scalars, self._least), *self._workloads):
            known = self._strict.binding(case).known
            yield from (Run(case, each) for each in usual_configs(self._strict.built.variants, known))
        for case, variant in itertools.product(self.small_cases, self._variants):
            if (config := configs.variant_default(variant, self._calls.binding(case).known)) is not None:
                yield Run(case, config)

    def _tiled_runs(self) -> Iterator[Run]:
        calls, fullest_first = self._calls, sorted(self._least, key=lambda each: -len(each.given))
        for variant in self._variants:
            served = self._served(variant, fullest_first)
            if not (bases := [with_several_tiles(calls, variant, each) for each in itertools.islice(served, 4)]):
                continue
            odd, wide, even, turned = itertools.islice(itertools.cycle(bases), 4)
            even, turned = (with_round_sizes(calls, variant, each) for each in (even, turned))
            turned = transposed(self.kernel, turned, (each.name for each in self.kernel.inputs))
            cases = [self._with_other_scalars(labelled(self.kernel, each)) for each in (odd, wide, even, turned)]
            yield from covering_runs(calls, variant, [(each, at == 1) for at, each in enumerate(cases)])

    def _threshold_runs(self) -> Iterator[Run]:
        """On each side, the default of the variant whose threshold it is, and of the one that the call gets."""
        calls, on_the_device = self._strict, Calls(self.kernel, self._strict.built, self._gpu)
        for lenient in self._variants:
            variant = next(each for each in calls.built.variants if each.name == lenient.name)
            base = next(self._served(lenient, self._least), self._least[0])
            sides = {(each.name, side): None for each in on_the_device.thresholds(variant, base) for side in each.sides}
            for name, side in sides:
                if (case := changed(self.kernel, base, {name: side})) is not None:
                    known = calls.binding(case).known
                    both = configs.variant_default(variant, known), configs.default_config(calls.built.variants, known)
                    yield from (Run(case, each) for each in both if each and self._is_affordable(case, each, name))

    def _refusal(self, trial: Trial, run: Run) -> str | None:
        """Drawn tiles may be too much for the compiler. A call or the tuner would then go on to others."""
        if self._is_interpreted or any(run.case is each for each in self._own):
            return None
        try:
            trial.prepare(run.config)
        except Exception as failure:  # any other is a fault, and comes again when it is run
            return describe_failure(failure) if depends_on_configuration(failure) else None
        return None

    def _served(self, variant: Variant, cases: list[Case]) -> Iterator[Case]:
        """Those that it serves as they are come first."""
        ordered = sorted(cases, key=lambda each: not self._calls.serves(variant, each))
        return filter(None, (self._calls.served_by(variant, each) for each in ordered))

    def _is_affordable(self, case: Case, config: Config, name: str) -> bool:
        most_elements, most_points, most_programs = _MOST_INTERPRETED if self._is_interpreted else _MOST_ON_A_GPU
        binding = replace(self._strict.binding(case), gpu=self._gpu)
        if (count := self._strict.elements(case)) > most_elements:
            reason = f"its tensors would have {count:,} elements"
        elif (count := self._strict.points(case)) > most_points:
            reason = f"a domain would have about {count:,} points"
        elif (
            count := sum(each.programs for each in self._calls.built.launches(binding, config).steps)
        ) > most_programs:
            reason = f"it would take {count:,} programs"
        else:
            return True
        self.omissions.append(f"{config['variant']} at {name}={case.values[name]}, since {reason}")
        return False

    def _with_other_scalars(self, case: Case) -> Case:
        if case.label not in self._varied:
            self._varied[case.label] = with_other_scalars(self.kernel, case)
        return self._varied[case.label]

    def _has_run(self, variant: Variant) -> bool:
        return any(run.config["variant"] == variant.name for run in self.runs)

    def _note_what_is_left(self) -> None:
        for variant in self._variants:
            if variant.is_portable and not self._has_run(variant):
                self.omissions.append(f"{variant.name}, since no call was found for which {variant.applies}")
        for name in defaults_of(self.kernel, self._small[0]):
            if all(run.case.values.get(name) in (None, defaults_of(self.kernel, run.case)[name]) for run in self.runs):
                self.omissions.append(f"{name} away from its default, since the values tried made illegal calls")


class _TrialOn(Trial):
    """Its launches are laid out for the GPU that is described, whatever runs them."""

    def __init__(self, described: gpu.Device, kernel: Kernel, built: runtime.Kernel, inputs: Mapping[str, Any]) -> None:
        super().__init__(kernel, built, inputs)
        self._binding_with_outputs = replace(self._binding_with_outputs, gpu=described)


def _with_general_everywhere(plan: Plan, built: runtime.Kernel) -> runtime.Kernel:
    """A fallback is right for every call, so it need not be checked only on the huge ones that it gets."""
    nests = {each.name for each in plan.variants if all(launch.body is None for launch in each.launches)}
    general = nests & _FALLBACKS
    built = copy.copy(built)
    built.variants = tuple(replace(each, applies="True") if each.name in general else each for each in built.variants)
    return built


def _wide(built: runtime.Kernel) -> runtime.Kernel:
    built = copy.copy(built)
    built.signature = replace(built.signature, magnitudes=("2 ** 31",))
    return built
