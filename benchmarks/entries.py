"""The benchmarks' own reading and writing of tuned tables, which the kernels that they time never see."""

import math
from collections.abc import Iterable
from pathlib import Path

import triton

from kdsl.runtime import tables
from kdsl.runtime.configs import Config
from kdsl.semantics import Case
from kdsl.tuning.trial import Trial


def read(paths: Iterable[Path], kernel: str) -> list[tables.Entry]:
    return [entry for path in paths if path.exists() for entry in tables.read_table(path).kernels.get(kernel, ())]


def distance(entry: tables.Entry, case: Case) -> float:
    """Over all the sizes, since those that count may have changed with the kernel's code."""
    sizes = entry.sizes
    options = {name: case.values.get(name, name in case.given) for name in entry.shape.options}
    options |= dict.fromkeys(case.given, True)
    if entry.shape.strided:
        return math.inf
    own = tables.Shape(options, {name: int(case.values[name]) for name in sizes}, [])
    return own.distance(tables.Shape(entry.shape.options, sizes, []))


def add(folder: Path, trial: Trial, config: Config, microseconds: float) -> None:
    """To the table in the folder's `tuned`."""
    built, binding = trial.built, trial.binding
    shape, digest = built.shape(binding), built.digests[str(config["variant"])]
    others = {size: binding.values[size] for size in built.signature.sizes if size not in shape.sizes}
    entry = tables.Entry(shape, dict(config), round(microseconds, 2), digest, triton.__version__, others, extends=False)
    tables.add_entry(folder, binding.gpu, built.name, entry)
