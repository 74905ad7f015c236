"""Tuned tables: one JSON file for each GPU model, in a package's `tuned` folder."""

from __future__ import annotations

import functools
import json
import math
import os
import re
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path

from kdsl.runtime.description import Value
from kdsl.runtime.dtypes import TORCH_TYPES

TABLE_FORMAT = 1
# An entry serves shapes within this many doublings of its own, summed over the sizes.
FARTHEST = 2.5


class DamagedTable(Exception):
    pass


@dataclass(frozen=True)
class Shape:
    """What the best configuration depends on."""

    options: dict[str, Value]  # with the types, and which optional arguments are present
    sizes: dict[str, int]
    strided: list[str]  # the tensors whose last dimension is not contiguous

    def distance(self, other: Shape) -> float:
        if self.strided != other.strided or self.sizes.keys() != other.sizes.keys():
            return math.inf
        doublings = sum(abs(math.log2(max(size, 1) / max(other.sizes[name], 1))) for name, size in self.sizes.items())
        return doublings + sum(_option_distance(value, other.options.get(name)) for name, value in self.options.items())


@dataclass(frozen=True)
class Entry:
    shape: Shape
    config: dict[str, Value]
    microseconds: float
    code: str  # of the kernel that was measured
    triton: str


Table = dict[str, list[Entry]]


def table_path(package: Path, gpu: str) -> Path:
    return package / "tuned" / f"{re.sub(r'[^a-z0-9]+', '-', gpu.lower()).strip('-')}.json"


def read_table(path: Path) -> Table:
    try:
        data = json.loads(path.read_text(encoding="utf-8"))
        if data["format"] != TABLE_FORMAT:
            raise ValueError(f"its format is {data['format']}, and this kdsl reads {TABLE_FORMAT}")
        return {kernel: list(map(_entry, entries)) for kernel, entries in data["kernels"].items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as failure:
        raise DamagedTable(f"cannot use the tuned table {path}: {type(failure).__name__}: {failure}") from None


@functools.cache
def table_for_calls(path: Path) -> Table:
    """Read once for each process. Calls go on without a table that is damaged."""
    try:
        return read_table(path)
    except DamagedTable as failure:
        warnings.warn(f"{failure}; using default configurations", RuntimeWarning, stacklevel=2)
        return {}


def write_table(path: Path, gpu: str, table: Table) -> None:
    """One entry a line, so that a retune reads well as a diff."""
    kernels = []
    for kernel, entries in sorted(table.items()):
        ordered = sorted(entries, key=lambda each: (repr(each.shape.options), list(each.shape.sizes.values())[::-1]))
        lines = ",\n".join(f"      {json.dumps(asdict(entry))}" for entry in ordered)
        kernels.append(f"    {json.dumps(kernel)}: [\n{lines}\n    ]")
    body = ",\n".join(kernels)
    path.parent.mkdir(exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    header = f'  "format": {TABLE_FORMAT},\n  "gpu": {json.dumps(gpu)}'
    temporary.write_text(f'{{\n{header},\n  "kernels": {{\n{body}\n  }}\n}}\n', encoding="utf-8")
    temporary.replace(path)
    table_for_calls.cache_clear()


def _entry(data: dict[str, object]) -> Entry:
    entry = Entry(**{**data, "shape": Shape(**data["shape"])})  # type: ignore[arg-type]
    scalars = [*entry.config.values(), *entry.shape.options.values()]
    if not all(isinstance(size, int) for size in entry.shape.sizes.values()) or not all(
        isinstance(each, Value) for each in scalars
    ):
        raise TypeError("a size, option or knob is not a plain value")
    return entry


def _option_distance(a: Value, b: Value | None) -> float:
    """Most options barely change the best configuration. A type's width does."""
    if a == b:
        return 0
    if isinstance(a, str) and isinstance(b, str) and a in TORCH_TYPES and b in TORCH_TYPES:
        return 0.1 + abs(math.log2(TORCH_TYPES[a].itemsize / TORCH_TYPES[b].itemsize))
    return 0.1
