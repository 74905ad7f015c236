"""`kdsl.autotune()`: tunes the shapes that a block of code really uses."""

from __future__ import annotations

import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import torch

from kdsl.diagnostics import SpecError
from kdsl.package import read_manifest
from kdsl.runtime import Kernel, tables
from kdsl.runtime.binding import Binding
from kdsl.runtime.kernel import Arguments, registered
from kdsl.semantics import Kernel as Spec
from kdsl.semantics.names import python_name
from kdsl.tuning.contents import contents_to_keep
from kdsl.tuning.jobs import Job, Observed, program_of
from kdsl.tuning.lengths import length_tensors, total_length

_NEAR = 0.5  # doublings; a shape this close to one that is tuned already is left to that entry


@contextmanager
def autotune(budget: float | None = None) -> Iterator[None]:
    """Records the GPU calls made inside the block, then tunes them and keeps the results in their packages' tables.

    The calls themselves run as usual. Tuning happens as the block ends, in another process, on copies of the
    calls' index tensors and otherwise on made-up data. `budget` bounds the seconds of search for each shape.
    """
    if budget is not None and not budget > 0:
        raise ValueError(f"the budget must be a positive number of seconds, got {budget!r}")
    with recording() as recorder:
        yield
    if jobs := [job for job, device in recorder.jobs if device.type == "cuda"]:
        try:
            _tune_elsewhere(jobs, budget)
        finally:
            Kernel.choose_afresh()
    if recorder.faults:
        raise RuntimeError("kdsl.autotune could not tune every kernel:\n" + "\n".join(recorder.faults.values()))


@contextmanager
def recording() -> Iterator[Recorder]:
    recorder = Recorder()
    with registered(recorder.observe, Kernel.observers), registered(recorder.keep_longest, Kernel.checks):
        yield recorder


@dataclass
class _Kept:
    """The call that stands for a shape."""

    spec: Spec
    job: Job
    device: torch.device
    length: int | None = None  # the sum of its lengths, once its tensors have been read


class Recorder:
    def __init__(self) -> None:
        self.faults: dict[Kernel, str] = {}  # why a kernel cannot be tuned; its calls, and the block, go on
        self._shapes: dict[tuple[Kernel, str], list[tuple[tables.Shape, float]]] = {}  # each with how far it covers
        self._kept: dict[Kernel, dict[tuple[str, str], _Kept]] = {}  # by GPU and shape
        self._unsettled: set[Kernel] = set()  # those of which a later call may be the better one to tune

    @property
    def jobs(self) -> list[tuple[Job, torch.device]]:
        return [(each.job, each.device) for calls in self._kept.values() for each in calls.values()]

    def observe(self, built: Kernel, binding: Binding, arguments: Arguments) -> None:
        shape, key = built.shape(binding), (built, binding.gpu.name)
        if key not in self._shapes:
            own = tables.entries_for(built.folder, built.name, binding.gpu)[0][1]
            fresh = (entry for _, entry in own if entry.staleness(built.digests) is None)
            self._shapes[key] = [(entry.shape, _NEAR if entry.extends else 0) for entry in fresh]
        covering = (shape.options == each.options and shape.distance(each) <= near for each, near in self._shapes[key])
        if any(covering) or 0 in shape.sizes.values():
            return
        self._shapes[key].append((shape, _NEAR))
        try:
            spec, job = _job_of(built, str(shape))
            kept = _Kept(spec, replace(job, observed=_observed(spec, binding, arguments)), binding.device)
        except (SpecError, OSError, LookupError, ValueError) as failure:
            self.faults[built] = f"{built.name}: its spec in {built.folder} is missing or changed: {failure}"
            return
        self._kept.setdefault(built, {})[binding.gpu.name, repr(shape)] = kept
        self._unsettled.add(built)

    def keep_longest(self, built: Kernel, arguments: Arguments) -> None:
        """Sees every call, since new contents alone do not bring one to `observe`."""
        if built not in self._unsettled:
            return
        binding, calls = built.bind(arguments), self._kept[built]
        # A graph that is being captured has no contents to read yet.
        is_readable = binding.device.type == "cpu" or not torch.cuda.is_current_stream_capturing()
        if not is_readable or (kept := calls.get((binding.gpu.name, repr(built.shape(binding))))) is None:
            return
        tensors = _tensors(kept.spec, arguments)
        length = total_length(kept.spec, tensors)
        if kept.length is None or length > kept.length:
            seen = replace(_observed(kept.spec, binding, arguments), contents=contents_to_keep(kept.spec, tensors))
            kept.job, kept.length = replace(kept.job, observed=seen), length
        if not length_tensors(kept.spec) and all(each.length is not None for each in calls.values()):
            self._unsettled.discard(built)


def _job_of(built: Kernel, label: str) -> tuple[Spec, Job]:
    if (manifest := read_manifest(built.folder)) is None:
        raise LookupError("there is no manifest")
    name = {python_name(name): name for name in manifest.kernels}[built.name]
    specs = (built.folder / manifest.kernels[name]["spec"],)
    return program_of(specs).kernel(name), Job(specs, built.folder, name, label)


def _tensors(spec: Spec, arguments: Arguments) -> dict[str, torch.Tensor]:
    return {each.name: value for each, value in zip(spec.tensors, arguments[0], strict=True) if value is not None}


def _observed(spec: Spec, binding: Binding, arguments: Arguments) -> Observed:
    tensors = _tensors(spec, arguments)
    scalars = {each.name: value for each, value in zip(spec.scalars, arguments[1], strict=True) if value is not None}
    names = (*spec.sizes, *(each.name for each in spec.type_variables), *(each.name for each in spec.options))
    return Observed(
        {name: binding.values[python_name(name)] for name in names} | scalars,
        frozenset(spec.optional_names) & {*tensors, *scalars},
        {name: binding.layouts[python_name(name)] for name in tensors},
    )


def _tune_elsewhere(jobs: list[Job], budget: float | None) -> None:
    """Workers started from here would import the user's script again, and most scripts have no guard against that."""
    torch.cuda.empty_cache()
    # The pipe stays open, and its closing ends the tuner, however this process ends.
    with (
        suppress(BrokenPipeError),
        subprocess.Popen([sys.executable, "-m", "kdsl.cli.recorded"], stdin=subprocess.PIPE) as tuner,
    ):
        assert tuner.stdin is not None
        pickle.dump((jobs, budget), tuner.stdin)
        tuner.stdin.flush()
        tuner.wait()
    if tuner.returncode:
        raise RuntimeError("kdsl.autotune could not tune every shape; the reasons are above, and the rest are kept")
