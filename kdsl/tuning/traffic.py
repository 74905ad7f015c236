"""`kdsl.autotune()`: tunes the shapes that a block of code really uses."""

from __future__ import annotations

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from kdsl.emit import read_manifest
from kdsl.runtime import Kernel, tables
from kdsl.runtime.binding import Binding
from kdsl.runtime.kernel import Arguments
from kdsl.semantics import Kernel as Spec
from kdsl.semantics.names import python_name
from kdsl.tuning.jobs import Job, Observed, program_of
from kdsl.tuning.lengths import length_tensors, total_length

_NEAR = 0.5  # doublings; a shape this close to one that is tuned already is left to that entry


@contextmanager
def autotune(budget: float | None = None) -> Iterator[None]:
    """Records the GPU calls made inside the block, then tunes them and keeps the result in their packages.

    The calls themselves run as usual. Tuning happens as the block ends, in another process and on made-up data.
    `budget` bounds the seconds of search for each shape.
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


@contextmanager
def recording() -> Iterator[Recorder]:
    recorder = Recorder()
    Kernel.observers.append(recorder.observe)
    Kernel.checks.append(recorder.keep_longest)
    Kernel.choose_afresh()
    try:
        yield recorder
    finally:
        Kernel.observers.remove(recorder.observe)
        Kernel.checks.remove(recorder.keep_longest)
        Kernel.choose_afresh()  # or calls that were warmed in the block would still look for checks


class Recorder:
    def __init__(self) -> None:
        self.jobs: list[tuple[Job, torch.device]] = []
        self._shapes: dict[tuple[Kernel, str], list[tables.Shape]] = {}
        # For each kernel that has lengths, its spec, and by GPU and shape the places in `jobs`.
        self._ragged: dict[Kernel, tuple[Spec, dict[tuple[str, str], int]]] = {}

    def observe(self, built: Kernel, binding: Binding, arguments: Arguments) -> None:
        shape, key = built.shape(binding), (built, binding.gpu.name)
        if key not in self._shapes:
            own = tables.entries_for(built.folder, built.name, binding.gpu)[0][1]
            self._shapes[key] = [entry.shape for _, entry in own if entry.staleness(built.code) is None]
        is_covered = any(shape.options == each.options and shape.distance(each) <= _NEAR for each in self._shapes[key])
        if is_covered or 0 in shape.sizes.values():
            return
        self._shapes[key].append(shape)
        manifest = read_manifest(built.folder)
        if manifest is None:
            raise RuntimeError(f"{built.folder} lacks the specs that it was built from; build it again")
        name = next(name for name in manifest.kernels if python_name(name) == built.name)
        specs = (built.folder / manifest.kernels[name]["spec"],)
        spec = program_of(specs).kernel(name)
        job = Job(specs, built.folder, name, str(shape), _observed(spec, binding, arguments))
        self.jobs.append((job, binding.device))
        if length_tensors(spec):
            self._ragged.setdefault(built, (spec, {}))[1][binding.gpu.name, repr(shape)] = len(self.jobs) - 1

    def keep_longest(self, built: Kernel, arguments: Arguments) -> None:
        """Sees every call, since new lengths alone do not bring one to `observe`."""
        if built not in self._ragged:
            return
        (spec, places), binding = self._ragged[built], built.bind(arguments)
        if (at := places.get((binding.gpu.name, repr(built.shape(binding))))) is None:
            return
        job, seen = self.jobs[at][0], _observed(spec, binding, arguments)
        kept = job.observed.lengths if job.observed else {}
        if seen.lengths and (not kept or total_length(spec, seen.lengths) > total_length(spec, kept)):
            self.jobs[at] = replace(job, observed=seen), binding.device


def _observed(spec: Spec, binding: Binding, arguments: Arguments) -> Observed:
    tensors = {each.name: value for each, value in zip(spec.tensors, arguments[0], strict=True) if value is not None}
    scalars = {each.name: value for each, value in zip(spec.scalars, arguments[1], strict=True) if value is not None}
    names = (*spec.sizes, *(each.name for each in spec.type_variables), *(each.name for each in spec.options))
    optional = {each.name for each in spec.inputs if each.optional} | {
        each.name for each in spec.scalars if each.optional
    }
    # A graph that is being captured has no contents to read yet.
    is_readable = binding.device.type == "cpu" or not torch.cuda.is_current_stream_capturing()
    bounding = [each.name for each in length_tensors(spec) if each.name in tensors and is_readable]
    return Observed(
        {name: binding.values[python_name(name)] for name in names} | scalars,
        frozenset(optional & {*tensors, *scalars}),
        {name: binding.layouts[python_name(name)] for name in tensors},
        {name: tensors[name].tolist() for name in bounding},
    )


def _tune_elsewhere(jobs: list[Job], budget: float | None) -> None:
    """Workers started from here would import the user's script again, and most scripts have no guard against that."""
    torch.cuda.empty_cache()
    with tempfile.NamedTemporaryFile(prefix="kdsl-jobs-") as file:
        Path(file.name).write_bytes(pickle.dumps((jobs, budget)))
        status = subprocess.run([sys.executable, "-m", "kdsl.cli.recorded", file.name], check=False).returncode
    if status:
        raise RuntimeError("kdsl.autotune could not tune every shape; the reasons are printed above")
