"""Tuned tables: one JSON file for each GPU model, in a package's `tuned` folder."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import triton

from kdsl.runtime.description import Value
from kdsl.runtime.dtypes import TORCH_TYPES
from kdsl.runtime.internals.gpu import Device
from kdsl.runtime.places import folders_to_read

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

    def label(self, among: Sequence[Shape]) -> str:
        """With those of its types and options that most of these shapes do not share."""
        words = [f"{name}={size}" for name, size in self.sizes.items()]
        for name, value in self.options.items():
            if 2 * sum(each.options.get(name) == value for each in among) <= len(among):
                words.append(f"{name}={str(value).lower() if isinstance(value, bool) else value}")
        return " ".join([*words, f"strided={','.join(self.strided)}"] if self.strided else words)

    def __str__(self) -> str:
        return self.label([self])


@dataclass(frozen=True)
class Entry:
    shape: Shape
    config: dict[str, Value]
    microseconds: float
    code: str  # the digest of the variant that was measured
    triton: str
    other_sizes: dict[str, int] = field(default_factory=dict)  # as they were, though they do not count
    extends: bool = True  # to nearby sizes; the stock tables leave those to the estimate

    @property
    def sizes(self) -> dict[str, int]:
        return self.other_sizes | self.shape.sizes

    def distance(self, call: Shape) -> float:
        """By the sizes that count for the call, which may not be those that did when the entry was measured."""
        own = self.sizes
        sizes = {name: own[name] for name in call.sizes if name in own}
        return call.distance(replace(self.shape, sizes=sizes)) if self.extends or sizes == call.sizes else math.inf

    def staleness(self, digests: Mapping[str, str]) -> str | None:
        """Given the kernel's digests, by variant."""
        if self.code != digests.get(str(self.config.get("variant"))):
            return "measured on other code"
        return None if self.triton == triton.__version__ else f"measured with Triton {self.triton}"


@dataclass(frozen=True)
class Table:
    gpu: str
    family: str  # GPUs of one family may borrow each other's tables
    kernels: dict[str, list[Entry]]


def table_path(package: Path, gpu: str) -> Path:
    return package / "tuned" / f"{re.sub(r'[^a-z0-9]+', '-', gpu.lower()).strip('-')}.json"


def table_paths(package: Path) -> list[Path]:
    found = []
    for folder in folders_to_read(package):
        with contextlib.suppress(OSError):
            found += sorted(folder.glob("tuned/[!.]*.json"))
    return found


def entries_for(package: Path, kernel: str, device: Device) -> list[tuple[bool, list[tuple[str, Entry]]]]:
    """This GPU's entries, then its siblings', each with the name of the GPU that it was measured on."""
    tables = [table for table in tables_of(package) if table.family == device.family]
    found = [(table.gpu, entry) for table in tables for entry in table.kernels.get(kernel, ())]
    return [(is_own, [pair for pair in found if (pair[0] == device.name) == is_own]) for is_own in (True, False)]


@functools.cache
def tables_of(package: Path) -> list[Table]:
    """Read once for each process. Calls go on without a table that is damaged."""
    tables, damaged = read_tables(package)
    for failure in damaged.values():
        warnings.warn(f"{failure}; going on without it", RuntimeWarning, stacklevel=2)
    return tables


def read_tables(package: Path) -> tuple[list[Table], dict[Path, str]]:
    """The package's tables for every GPU, and what is wrong with each that cannot be read."""
    tables, damaged = [], {}
    for path in table_paths(package):
        try:
            tables.append(read_table(path))
        except DamagedTable as failure:
            damaged[path] = str(failure)
    return tables, damaged


def read_table(path: Path) -> Table:
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != TABLE_FORMAT:
            raise ValueError(f"its format is {data['format']}, and this kdsl reads {TABLE_FORMAT}")
        kernels = {kernel: list(map(_entry, entries)) for kernel, entries in data["kernels"].items()}
        return Table(str(data["gpu"]), str(data["family"]), kernels)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as failure:
        raise DamagedTable(f"cannot use the tuned table {path}: {type(failure).__name__}: {failure}") from None


def add_entry(package: Path, device: Device, kernel: str, *entries: Entry) -> Path:
    """Replaces any entry for the same shape. Other processes may be doing the same, and readers see all or none."""
    path = table_path(package, device.name)
    path.parent.mkdir(parents=True, exist_ok=True)
    target = path.resolve()  # a table that is a link stays one
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        data: dict[str, Any] = {"format": TABLE_FORMAT, "gpu": device.name, "family": device.family, "kernels": {}}
        if path.exists():
            read_table(path)  # refuses one that is damaged
            data = json.loads(path.read_bytes())  # with any keys that a person or a later kdsl added
        for entry in entries:
            data["kernels"][kernel] = _with_entry(data["kernels"].get(kernel, []), entry)
        temporary = target.with_name(f".{target.name}.tmp")
        temporary.write_text(_text(data), encoding="utf-8")
        temporary.replace(target)
    finally:
        os.close(folder)
    tables_of.cache_clear()
    return path


def _with_entry(held: list[dict[str, Any]], entry: Entry) -> list[dict[str, Any]]:
    replaced = [each for each in held if entry.shape.distance(_entry(each).shape) == 0]
    entries = [*(each for each in held if each not in replaced), next(iter(replaced), {}) | asdict(entry)]
    return sorted(entries, key=lambda e: (repr(e["shape"]["options"]), list(e["shape"]["sizes"].values())[::-1]))


def _text(data: dict[str, Any]) -> str:
    """One entry a line, so that a retune reads well as a diff."""
    kernels = []
    for kernel, entries in sorted(data["kernels"].items()):
        lines = ",\n".join(f"      {json.dumps(entry)}" for entry in entries)
        kernels.append(f"    {json.dumps(kernel)}: [\n{lines}\n    ]")
    lines = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in data.items() if key != "kernels")
    return "{\n" + lines + '  "kernels": {\n' + ",\n".join(kernels) + "\n  }\n}\n"


def _entry(data: dict[str, Any]) -> Entry:
    entry = Entry(**{**_known(Entry, data), "shape": Shape(**_known(Shape, data["shape"]))})
    sizes = (*entry.shape.sizes.values(), *entry.other_sizes.values())
    if not all(type(size) is int and 0 <= size < 2**63 for size in sizes):
        raise ValueError("a size is not one that a tensor can have")
    if not all(isinstance(each, str) for each in (entry.code, entry.triton, *entry.shape.strided)):
        raise TypeError("a digest, a version or a tensor's name is not a string")
    if not isinstance(entry.microseconds, int | float):
        raise TypeError("a time is not a number")
    if not all(isinstance(each, Value) for each in (*entry.config.values(), *entry.shape.options.values())):
        raise TypeError("an option or knob is not a plain value")
    return entry


def _known(kind: type, data: dict[str, Any]) -> dict[str, Any]:
    """A later kdsl may add keys within the format."""
    names = {each.name for each in fields(kind)}
    return {key: value for key, value in data.items() if key in names}


def _option_distance(a: Value, b: Value | None) -> float:
    """Most options barely change the best configuration. A type's width does."""
    if a == b or (a is False and b is None):  # an optional argument that the kernel gained later
        return 0
    if isinstance(a, str) and isinstance(b, str) and a in TORCH_TYPES and b in TORCH_TYPES:
        return 0.1 + abs(math.log2(TORCH_TYPES[a].itemsize / TORCH_TYPES[b].itemsize))
    return 0.1
